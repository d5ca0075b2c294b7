"""Notifies clients' open streams when the tools, a server's prompts or resources, or a watched resource change."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field

import anyio

from toolq_broker.mcp_clients import changes
from toolq_broker.mcp_clients.sessions import McpSessions
from toolq_core.errors import BrokerUnavailable
from toolq_core.fleet import Manifest
from toolq_core.loops import keep_running
from toolq_core.wakeup import Wakeup
from toolq_gateway.exchange import Json, Send, notification
from toolq_gateway.fleet import Fleet
from toolq_gateway.identity import Identity

TOOLS_CHANGED = "notifications/tools/list_changed"
LIST_CHANGES = {
    "toolsListChanged": TOOLS_CHANGED,
    "promptsListChanged": "notifications/prompts/list_changed",
    "resourcesListChanged": "notifications/resources/list_changed",
}

_RENEW_SECONDS = 20.0


@dataclass(eq=False)
class ChangeStream:
    caller: Identity
    methods: Collection[str]
    send: Send
    meta: Json = field(default_factory=dict)
    resources: set[tuple[str, str]] = field(default_factory=set)  # the server and URI of each watched resource
    session: str | None = None
    wakeup: Wakeup = field(default_factory=Wakeup)

    def notify(self, method: str, uri: str | None) -> None:
        params = {"uri": uri, "_meta": self.meta}
        self.send(notification(method, {name: value for name, value in params.items() if value}))


class Changes:
    def __init__(self, fleet: Fleet, sessions: McpSessions) -> None:
        self.is_closing = False
        self._fleet = fleet
        self._sessions = sessions
        self._known = fleet.published
        self._streams: set[ChangeStream] = set()

    async def run(self) -> None:
        async with anyio.create_task_group() as tasks:
            link = self._fleet.link
            tasks.start_soon(keep_running, "Listening to Redis", changes.listen, link, self._on_change, self._wake_all)
            await keep_running("Following the registry", self._follow_registry)

    def close(self) -> None:
        """Ends every stream. Their clients will reconnect to another gateway."""
        self.is_closing = True
        self._wake_all()

    async def serve(self, stream: ChangeStream) -> None:
        """Keeps a stream open and its resources watched, until its session ends or this gateway stops."""
        self._streams.add(stream)
        try:
            while not self.is_closing:
                with suppress(BrokerUnavailable):
                    if stream.session:
                        if (watched := await self._sessions.watched(stream.session)) is None:
                            return
                        stream.resources = watched
                    await self.watch(stream.resources)
                await stream.wakeup.wait(_RENEW_SECONDS)
        finally:
            self._streams.remove(stream)

    async def watch(self, resources: Collection[tuple[str, str]]) -> None:
        await changes.watch(self._fleet.link, resources, life_ms=int(3000 * _RENEW_SECONDS))

    async def _follow_registry(self) -> None:
        async for _ in self._fleet.catalog.publications():
            await self._fleet.refresh()
            known, self._known = self._known, self._fleet.published
            if self._known != known:
                self._notify_of_publication(*known, *self._known)

    def _notify_of_publication(self, before: Manifest, skills_before: int, now: Manifest, skills: int) -> None:
        changed = {(server, TOOLS_CHANGED) for server, _ in before.offered.items() ^ now.offered.items()}
        changed |= _item_lists(before) ^ _item_lists(now)
        for stream in self._streams:
            own = now.policy.of(stream.caller.agent)
            if own != before.policy.of(stream.caller.agent) or (skills != skills_before and not stream.caller.server):
                methods = set(LIST_CHANGES.values())
            else:
                methods = {method for server, method in changed if self._concerns(stream, server)}
            for method in stream.methods:
                if method in methods:
                    stream.notify(method, None)

    def _on_change(self, change: Json) -> None:
        match change:
            case {"session": session, "timed_out": request}:
                self._sessions.on_timeout(session, request)
            case {"session": session, "elicited": link_id}:
                for stream in [each for each in self._streams if each.session == session][:1]:
                    stream.send(notification("notifications/elicitation/complete", {"elicitationId": link_id}))
            case {"session": session}:
                self._sessions.forget(session)
                for stream in self._streams:
                    if stream.session == session:
                        stream.wakeup.set()
            case {"server": server, "method": method, "uri": uri}:
                self._notify_of_change(server, method, uri)

    def _notify_of_change(self, server: str, method: str, uri: str | None) -> None:
        router = self._fleet.resources
        for stream in self._streams:
            if uri is None:
                is_wanted = method in stream.methods and self._concerns(stream, server)
            else:
                agent = stream.caller.agent
                is_wanted = (server, uri) in stream.resources and router.allows(agent, server, "resources/read", {})
            if is_wanted:
                stream.notify(method, uri)

    def _concerns(self, stream: ChangeStream, server: str) -> bool:
        caller = stream.caller
        return caller.server in (None, server) and self._fleet.manifest.policy.of(caller.agent).may_reach(server)

    def _wake_all(self) -> None:
        for stream in self._streams:
            stream.wakeup.set()


def _item_lists(manifest: Manifest) -> set[tuple[str, str]]:
    """Pairs each server that has prompts or resources with the notification that says their list has changed."""
    return {
        (server, method)
        for server, listing in manifest.listed.items()
        for kind in listing.capabilities
        if (method := LIST_CHANGES.get(f"{kind}ListChanged"))
    }
