"""Notices when a server is down in the whole fleet, or has tools that its pin withholds."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from toolq_broker.notices.conditions import read_conditions, set_condition
from toolq_broker.redis.link import Link
from toolq_core.backend import Json
from toolq_core.fleet import Manifest, Replica, ServerState
from toolq_core.names import first_few

_DOWN_AFTER_SECONDS = 10.0  # a restart or a reconnect takes less, and is no news
_RECHECK_SECONDS = 10.0
_TOOLS_NAMED = 10


class _Condition(NamedTuple):
    name: str
    value: str | None  # None if it doesn't hold
    event: Json | None  # to tell if that is a change


class ConditionWatch:
    def __init__(self, link: Link, registry: str) -> None:
        self._link = link
        self._registry = registry
        self._failing_since: dict[str, float] = {}
        self._checked: dict[str, str | None] = {}
        self._recheck_at = 0.0

    async def step(self, manifest: Manifest, replicas: Sequence[Replica]) -> None:
        servers = {*manifest.listed, *manifest.unavailable}
        conditions = [*self._outages(servers, replicas), *_withheld_tools(manifest)]
        values = {each.name: each.value for each in conditions}
        if values == self._checked and time.monotonic() < self._recheck_at:
            return
        noted = await read_conditions(self._link)
        of_removed = [_Condition(name, None, None) for name in noted if name.partition(" ")[2] not in servers]
        for name, value, event in (*conditions, *of_removed):
            if noted.get(name) != value:
                await set_condition(self._link, self._registry, name, value, event)
        self._checked, self._recheck_at = values, time.monotonic() + _RECHECK_SECONDS

    def _outages(self, servers: set[str], replicas: Sequence[Replica]) -> Iterator[_Condition]:
        """Says nothing of a server that is starting or has only just failed, so what was last noted of it stands."""
        by_server: dict[str, list[Replica]] = defaultdict(list)
        for replica in replicas:
            if replica.state is not ServerState.REMOVED:
                by_server[replica.server].append(replica)
        now, earlier, self._failing_since = time.monotonic(), self._failing_since, {}
        for server in servers:
            own = by_server[server]
            if any(each.state.is_ready for each in own):
                yield _Condition(f"down {server}", None, {"type": "server_up", "server": server})
            elif cause := _cause_of_outage(own):
                since = self._failing_since[server] = earlier.get(server, now)
                if now - since >= _DOWN_AFTER_SECONDS:
                    yield _Condition(f"down {server}", "1", {"type": "server_down", "server": server, "message": cause})


def _cause_of_outage(replicas: list[Replica]) -> str | None:
    """A server that waits for a login isn't down. The loss of one has its own notice."""
    failing = (each for each in replicas if each.state not in (ServerState.LOGIN_REQUIRED, ServerState.DRAINING))
    return next(filter(None, (each.last_error for each in failing)), None) if replicas else "no worker serves it"


def _withheld_tools(manifest: Manifest) -> Iterator[_Condition]:
    for server, listing in manifest.listed.items():
        if not listing.withheld:
            yield _Condition(f"withheld {server}", None, None)
            continue
        names = first_few(listing.withheld, _TOOLS_NAMED)
        event = {"type": "tools_withheld", "server": server, "message": names}
        # By the names, and not by the list's digest, which changes with each listing if a description has a timestamp.
        yield _Condition(f"withheld {server}", names, event)
