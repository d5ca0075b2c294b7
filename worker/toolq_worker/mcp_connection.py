"""MCP on top of a JSON-RPC peer, in any of its revisions.

The SDK's session isn't used for this. It waits 10 s on a server that ignores `server/discover`, rejects a
whole tool list for one odd schema, and rewrites results through its models.
"""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from importlib.metadata import version
from typing import Any

import anyio
import msgspec

from toolq_broker.wakeup import Wakeup
from toolq_config.launch import Launch
from toolq_config.models import ToolSettings
from toolq_core.errors import ServerError, TooLarge, ToolqError, root_cause
from toolq_core.limits import Limits
from toolq_core.tools import Tool
from toolq_worker.connection import Connection, Lost, OnProgress, Unsent
from toolq_worker.rpc import METHOD_NOT_FOUND, ErrorReply, Peer
from toolq_worker.transports import WrongEndpoint, load_transport
from toolq_worker.warden import Warden

MODERN = "2026-07-28"
HANDSHAKE_REVISIONS = ("2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25")

_CLIENT = {"name": "toolq", "version": version("toolq")}
_MODERN_META = {
    "io.modelcontextprotocol/protocolVersion": MODERN,
    "io.modelcontextprotocol/clientInfo": _CLIENT,
    "io.modelcontextprotocol/clientCapabilities": {},
}
_DISCOVER_PATIENCE = 2.0
_LIST_CHANGES = ("notifications/tools/list_changed", "notifications/subscriptions/acknowledged")


class _DiedOnDiscover(Lost):
    pass


class Dialer:
    """Makes a fresh peer and transport for each attempt, and remembers which fallbacks the server needed."""

    def __init__(
        self, launch: Launch, warden: Warden, limits: Callable[[], Limits], log: Callable[[str], None]
    ) -> None:
        self.transport = launch.transport
        self._launch = launch
        self._warden = warden
        self._limits = limits
        self._log = log
        self._initialize_first = False

    async def __call__(self, use: Callable[[Connection], Awaitable[None]]) -> None:
        try:
            await self._dial(use)
            return
        except Exception as error:
            cause = root_cause(error)
            is_guessed = self._launch.settings.transport is None
            if isinstance(cause, _DiedOnDiscover):
                self._initialize_first = True
            elif isinstance(cause, WrongEndpoint) and is_guessed and self.transport == "streamable-http":
                self.transport = "sse"
            else:
                raise
        try:
            await self._dial(use)
        except Exception as error:
            if isinstance(root_cause(error), WrongEndpoint):
                self.transport = self._launch.transport
            raise

    async def _dial(self, use: Callable[[Connection], Awaitable[None]]) -> None:
        peer = Peer(self._limits, self._log)
        open_transport = await load_transport(self.transport)
        async with open_transport(self._launch, peer, self._warden), anyio.create_task_group() as tasks:
            connection = McpConnection(peer, over_http=self.transport == "streamable-http")
            try:
                await connection.shake_hands(initialize_first=self._initialize_first or self.transport == "sse")
                tasks.start_soon(connection.listen)
                await use(connection)
            finally:
                peer.drop("its connection was closed")
            tasks.cancel_scope.cancel()


class McpConnection:
    declared: Mapping[str, ToolSettings] = {}

    def __init__(self, peer: Peer, *, over_http: bool) -> None:
        self.protocol: str | None = None
        self.pid = peer.transport.pid
        self.ended = peer.ended
        self.tools_changed = Wakeup()
        self._peer = peer
        self._over_http = over_http
        self._capabilities: dict[str, Any] = {}
        peer.on_notification = self._on_notification

    @property
    def heard_at(self) -> float:
        return self._peer.heard_at

    async def shake_hands(self, *, initialize_first: bool) -> None:
        """Asks in one way and, if that is refused or seems ignored, in the other too. The first yes wins."""
        ways = [self._initialize, self._discover] if initialize_first else [self._discover, self._initialize]
        errors: dict[object, Exception] = {}
        first_failed = anyio.Event()

        async def ask(way: Callable[[], Awaitable[None]]) -> None:
            try:
                await way()
                tasks.cancel_scope.cancel()
            except (ToolqError, Unsent, Lost) as error:
                errors[way] = error
                first_failed.set()

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(ask, ways[0])
            with anyio.move_on_after(None if initialize_first else _DISCOVER_PATIENCE):
                await first_failed.wait()
            if not self.ended.done():
                await ask(ways[1])
        if self.protocol:
            return
        if isinstance(lost := errors.get(self._discover), Lost) and not initialize_first and not self._over_http:
            raise _DiedOnDiscover(str(lost))
        raise errors.get(self._initialize) or errors[ways[0]]

    async def listen(self) -> None:
        """The 2026 revision tells of changes only to those who ask, on each connection anew."""
        match self.protocol, self._capabilities:
            case (revision, {"tools": {"listChanged": True}}) if revision == MODERN:
                while not self.ended.done():
                    with suppress(ToolqError, Unsent, Lost):
                        await self._request("subscriptions/listen", {"notifications": {"toolsListChanged": True}})
                    await anyio.sleep(1)

    async def list_tools(self) -> list[Any]:
        most = self._peer.limits().tools
        tools: list[Any] = []
        cursors: set[str] = set()
        params: dict[str, Any] = {}
        while True:
            try:
                page = await self._request("tools/list", params)
            except ErrorReply as error:
                if error.number == METHOD_NOT_FOUND and "tools" not in self._capabilities:
                    return []
                raise
            if not isinstance(page.get("tools"), list):
                raise ServerError("its tool list has no `tools` array")
            tools += page["tools"]
            if len(tools) > most or len(cursors) > most:
                raise TooLarge(f"too_large: it lists over {most:,} tools; see limits.tools")
            if not isinstance(cursor := page.get("nextCursor"), str):
                return tools
            if cursor in cursors:
                raise ServerError("its tool list never ends: it gave the same `nextCursor` twice")
            cursors.add(cursor)
            params = {"cursor": cursor}

    async def call(self, tool: Tool, arguments: bytes, on_progress: OnProgress) -> bytes:
        headers = None
        if self._over_http and self.protocol == MODERN:
            from toolq_worker.transports.http import routing_headers

            headers = routing_headers(tool, arguments)
        params = {"name": tool.remote_name, "arguments": msgspec.Raw(arguments)}
        return await self._peer.request("tools/call", params, headers, on_progress)

    async def probe(self) -> None:
        # Even a refusal is a sign of life.
        with suppress(ToolqError, Unsent):
            await self._request("server/discover" if self.protocol == MODERN else "ping", {})

    async def _discover(self) -> None:
        reply = await self._request("server/discover", {"_meta": _MODERN_META}, {"mcp-protocol-version": MODERN})
        offered = reply.get("supportedVersions")
        if not isinstance(offered, list) or MODERN not in offered:
            raise ServerError("it speaks no revision of MCP that toolq does")
        self._peer.meta = _MODERN_META
        self._agree(MODERN, reply)

    async def _initialize(self) -> None:
        params = {"protocolVersion": HANDSHAKE_REVISIONS[-1], "capabilities": {}, "clientInfo": _CLIENT}
        reply = await self._request("initialize", params)
        if (revision := reply.get("protocolVersion")) not in HANDSHAKE_REVISIONS:
            raise ServerError(f"it speaks MCP revision {str(revision)[:40]!r}, which toolq doesn't")
        self._peer.meta = {}
        self._agree(str(revision), reply)
        self._peer.notify("notifications/initialized", {})

    def _agree(self, revision: str, reply: dict[str, Any]) -> None:
        self.protocol = revision
        self._peer.headers = {"mcp-protocol-version": revision}
        if isinstance(capabilities := reply.get("capabilities"), dict):
            self._capabilities = capabilities

    async def _request(
        self, method: str, params: dict[str, Any], headers: dict[str, str] | None = None
    ) -> dict[str, Any]:
        if headers or self.protocol == MODERN:
            headers = {"mcp-method": method, **(headers or {})}
        reply = await self._peer.request(method, params, headers)
        result = msgspec.json.decode(reply)
        return result if isinstance(result, dict) else {}

    def _on_notification(self, method: str) -> None:
        # A change between the first list and the subscription's start would otherwise go unseen.
        if method in _LIST_CHANGES:
            self.tools_changed.set()
