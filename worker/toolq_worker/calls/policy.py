"""A worker's copy of the fleet's policy. Redis lets a worker take or claim a call only if that copy is current."""

import logging
from collections.abc import Callable
from typing import NamedTuple, NoReturn

from toolq_broker.catalog import manifests
from toolq_broker.redis.link import Link
from toolq_core.policy import Policy, Verdict, by_remote_name, is_withheld, withheld_error
from toolq_core.tools import Tool
from toolq_core.wakeup import Wakeup

log = logging.getLogger("toolq.worker")

_RECHECK_SECONDS = 3.0


class PolicySnapshot(NamedTuple):
    stamp: str  # empty while there is no policy
    policy: Policy
    accepted: dict[str, dict[str, Tool]]  # the tools of the pinned lists, by digest

    def covers(self, server: str, *, must_be_pinned: bool) -> bool:
        """Whether this server's calls may run: there is a policy, and if the server is pinned, its accepted tools."""
        pin = self.policy.pins.get(server)
        return bool(self.stamp) and (pin in self.accepted if pin else not must_be_pinned)

    def require(self, agent: str | None, tool: Tool) -> Verdict:
        verdict = self.policy.require(agent, tool)
        if (pin := self.policy.pins.get(tool.server)) and is_withheld(tool, self.accepted.get(pin, {})):
            raise withheld_error(tool.name, tool.server)
        return verdict


class PolicyCache:
    def __init__(self, link: Link, is_hosted: Callable[[str], bool], on_change: Callable[[], object]) -> None:
        self.current = PolicySnapshot("", Policy(agents={}), {})
        self.wakeup = Wakeup()
        self._link = link
        self._is_hosted = is_hosted
        self._on_change = on_change

    async def run(self) -> NoReturn:
        has_said_so = False
        while True:
            await self._refresh()
            await self.wakeup.wait(_RECHECK_SECONDS)
            if not self.current.stamp and not has_said_so and not await manifests.has_registry(self._link):
                log.info("Calls wait until a registry has published the policy. Start `toolq registry CONFIG`")
                has_said_so = True

    async def _refresh(self) -> None:
        before = self.current
        if (published := await manifests.read_policy(self._link, unless=before.stamp)) is None:
            return
        stamp, policy = published
        accepted: dict[str, dict[str, Tool]] = {}
        for server, pin in policy.pins.items():
            if self._is_hosted(server):
                tools = before.accepted.get(pin) or await manifests.read_tool_list(self._link, pin)
                accepted |= {} if tools is None else {pin: by_remote_name(tools)}
        self.current = PolicySnapshot(stamp, policy, accepted)
        self._on_change()
