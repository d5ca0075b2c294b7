"""Tells open streams of changes: to the tools, to a server's prompts and resources, and to one resource."""

import asyncio
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field

import anyio
import msgspec

from toolq_broker.subscriber import Subscriber
from toolq_broker.wakeup import Wakeup
from toolq_core.errors import BrokerUnavailable
from toolq_gateway.exchange import Json, notification
from toolq_gateway.fleet import Fleet
from toolq_gateway.sessions import Sessions

TOOLS_CHANGED = "notifications/tools/list_changed"
LIST_CHANGES = {
    "toolsListChanged": TOOLS_CHANGED,
    "promptsListChanged": "notifications/prompts/list_changed",
    "resourcesListChanged": "notifications/resources/list_changed",
}

_RENEW_SECONDS = 20.0


@dataclass(eq=False)
class Audience:
    server: str | None
    methods: Collection[str]
    send: Callable[[Json], None]
    meta: Json = field(default_factory=dict)
    resources: set[tuple[str, str]] = field(default_factory=set)  # each server and URI
    session: str | None = None
    wakeup: Wakeup = field(default_factory=Wakeup)


class Changes:
    def __init__(self, fleet: Fleet, sessions: Sessions) -> None:
        self.is_closing = False
        self._fleet = fleet
        self._sessions = sessions
        self._audiences: set[Audience] = set()

    async def run(self) -> None:
        link = self._fleet.link
        subscriber = Subscriber(link.address, {link.keys.changes_channel: self._on_change}, on_connect=self._wake_all)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(subscriber.run)
            tasks.start_soon(self._follow_skills)
            await self._follow_tools()

    def close(self) -> None:
        """Ends the streams, whose clients will open them again on another gateway."""
        self.is_closing = True
        self._wake_all()

    async def serve(self, audience: Audience) -> None:
        """Returns when the audience's session has ended, or this gateway is stopping."""
        self._audiences.add(audience)
        try:
            while not self.is_closing:
                with suppress(BrokerUnavailable):
                    if audience.session:
                        if (watched := await self._sessions.watched(audience.session)) is None:
                            return
                        audience.resources = watched
                    await self.watch(audience.resources)
                await audience.wakeup.wait(_RENEW_SECONDS)
        finally:
            self._audiences.remove(audience)

    async def watch(self, resources: Collection[tuple[str, str]]) -> None:
        link, life_ms = self._fleet.link, int(3000 * _RENEW_SECONDS)
        await asyncio.gather(*(link.run("watch", server=server, uri=uri, life_ms=life_ms) for server, uri in resources))

    async def _follow_tools(self) -> None:
        known = self._fleet.manifest.digests
        while True:
            with suppress(BrokerUnavailable):
                async for _ in self._fleet.watch():
                    before, known = known, self._fleet.manifest.digests
                    if changed := {server for server, _ in before.items() ^ known.items()}:
                        self._tell(changed, TOOLS_CHANGED, None)
            await anyio.sleep(0.2)

    async def _follow_skills(self) -> None:
        while True:
            with suppress(BrokerUnavailable):
                async for _ in self._fleet.watch_skills():
                    for method in LIST_CHANGES.values():
                        self._tell(set(), method, None)
            await anyio.sleep(0.2)

    def _on_change(self, message: bytes) -> None:
        match msgspec.json.decode(message):
            case {"session": session}:
                for audience in self._audiences:
                    if audience.session == session:
                        audience.wakeup.set()
            case {"server": server, "method": method, "uri": uri}:
                self._tell({server}, method, uri)

    def _tell(self, servers: set[str], method: str, uri: str | None) -> None:
        for audience in self._audiences:
            if uri is None:
                is_wanted = method in audience.methods and audience.server in (None, *servers)
            else:
                is_wanted = any((server, uri) in audience.resources for server in servers)
            if is_wanted:
                params = {"uri": uri, "_meta": audience.meta}
                audience.send(notification(method, {name: value for name, value in params.items() if value}))

    def _wake_all(self) -> None:
        for audience in self._audiences:
            audience.wakeup.set()
