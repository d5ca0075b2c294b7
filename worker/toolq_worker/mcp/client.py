"""MCP on top of a JSON-RPC peer, in any of its revisions.

The SDK's session isn't used for this. It waits 10 s on a server that ignores `server/discover`, rejects a
whole tool list for one odd schema, and rewrites results through its models.
"""

import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from typing import Any

import anyio
import msgspec

from toolq_config.tool_settings import ToolSettings
from toolq_core.apps import APPS
from toolq_core.errors import LoginRequired, ServerError, TooLarge, ToolqError
from toolq_core.pages import Cursor, Pages
from toolq_core.results import is_input_required
from toolq_core.wakeup import Wakeup
from toolq_worker.mcp import tasks as server_tasks
from toolq_worker.mcp.decoding import MOST_VALUES, has_too_many_values
from toolq_worker.mcp.input_requests import gather_answers
from toolq_worker.mcp.interface import Connection, Lost, ServerRequest, Unsent
from toolq_worker.mcp.jsonrpc import METHOD_NOT_FOUND, ErrorReply, Peer
from toolq_worker.mcp.rate_limits import is_rate_limit

MODERN = "2026-07-28"
HANDSHAKE_REVISIONS = ("2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25")

_CLIENT = {"name": "toolq", "version": version("toolq")}
_CAPABILITIES_KEY = "io.modelcontextprotocol/clientCapabilities"
# Tools are listed once for all callers, and a server may name a tool's app only to a client that declares MCP Apps.
_EXTENSIONS = {"extensions": {APPS: {"mimeTypes": ["text/html;profile=mcp-app"]}}}
_MODERN_META = {
    "io.modelcontextprotocol/protocolVersion": MODERN,
    "io.modelcontextprotocol/clientInfo": _CLIENT,
    _CAPABILITIES_KEY: _EXTENSIONS,
}
_LOG_LEVEL_KEY = "io.modelcontextprotocol/logLevel"
_DISCOVER_SECONDS = 2.0
_COLD_START_SHARE = 0.25  # of the time that a server has to start
_UNSUPPORTED_REVISION = -32022
_MOST_ROUNDS = 32
_VALUES_PER_TOOL = 300  # on average; real definitions have far fewer
_SUSPICIOUS_FAILURES = 3
_SHORTEST_LISTEN_PAUSE, _LONGEST_LISTEN_PAUSE = 1.0, 15.0
_LONGEST_INSTRUCTIONS = 16_384
_LIST_KINDS = ("tools", "prompts", "resources")
_RELAYED = {*(f"notifications/{kind}/list_changed" for kind in _LIST_KINDS), "notifications/resources/updated"}
_LIST_CHANGES = ("notifications/tools/list_changed", "notifications/subscriptions/acknowledged")


class DiedOnDiscover(Lost):
    """The connection ended on `server/discover`, so the next one should start with `initialize`."""


class McpConnection:
    declared: Mapping[str, ToolSettings] = {}

    def __init__(self, peer: Peer, *, over_http: bool, questions: bool) -> None:
        self.legacy: Callable[[], Awaitable[Connection | None]] | None = None  # gets the legacy connection, if any
        self.capabilities: dict[str, Any] = {}
        self.instructions: str | None = None
        self.on_change: Callable[[str, str | None], None] = lambda method, uri: None
        self._questions = questions
        self._watched: frozenset[str] = frozenset()
        self._listening = anyio.CancelScope()
        self.protocol: str | None = None
        self.pid = peer.transport.pid
        self.ended = peer.ended
        self.tools_changed = Wakeup()
        self.tools_ttl_ms: float | None = None
        self.answered_at = time.monotonic()
        self._real_cursors: set[Cursor] = set()
        self._failed_calls = 0  # in a row
        self._lists_tools = True  # false if the latest tools/list was refused
        self._peer = peer
        self._over_http = over_http
        peer.on_notification = self._on_notification

    async def handshake(self, *, initialize_first: bool, startup_seconds: float) -> None:
        """Agrees on a revision of MCP, by `server/discover` (2026) or `initialize` (2025 and earlier).

        It sends one of the two, and then the other if the first is refused, or if `server/discover` seems to be
        ignored. The first to succeed wins.
        """
        handshakes = [self._initialize, self._discover] if initialize_first else [self._discover, self._initialize]
        errors: dict[object, Exception] = {}
        waiting_for_first = anyio.CancelScope()

        async def ask(handshake: Callable[[], Awaitable[None]]) -> None:
            try:
                await handshake()
                tasks.cancel_scope.cancel()
            except (ToolqError, Unsent, Lost) as error:
                errors[handshake] = error
                waiting_for_first.cancel()

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(ask, handshakes[0])
            with waiting_for_first:
                await (
                    anyio.sleep_forever() if initialize_first else self._until_discover_seems_ignored(startup_seconds)
                )
            if not self.ended.done():
                await ask(handshakes[1])
        if self.protocol:
            return
        if isinstance(lost := errors.get(self._discover), Lost) and not initialize_first and not self._over_http:
            raise DiedOnDiscover(str(lost))
        lack_of_login = next((error for error in errors.values() if isinstance(error, LoginRequired)), None)
        raise lack_of_login or errors.get(self._initialize) or errors[handshakes[0]]

    async def _until_discover_seems_ignored(self, startup_seconds: float) -> None:
        if self._over_http:  # a server that hasn't begun its response may only be starting, and so gets longer
            with anyio.move_on_after(_COLD_START_SHARE * startup_seconds):
                await self._peer.has_responded.wait()
        await anyio.sleep(_DISCOVER_SECONDS)

    async def listen(self) -> None:
        """Keeps a `subscriptions/listen` request open, without which a 2026 server announces no changes.

        `watch` cancels the request when the watched resources change, and this loop then sends a new one. So it
        does when the request fails or ends, after a pause that grows while that keeps happening.
        """
        pause = _SHORTEST_LISTEN_PAUSE
        while self.protocol == MODERN and not self.ended.done():
            kinds = (kind for kind in _LIST_KINDS if self._announces_changes(kind))
            wanted: dict[str, Any] = {f"{kind}ListChanged": True for kind in kinds}
            wanted |= {"resourceSubscriptions": sorted(self._watched)} if self._watched else {}
            with anyio.CancelScope() as self._listening:
                if not wanted:
                    await anyio.sleep_forever()
                opened_at = time.monotonic()
                with suppress(ToolqError, Unsent, Lost):
                    await self._send("subscriptions/listen", {"notifications": wanted})
                if time.monotonic() - opened_at > _LONGEST_LISTEN_PAUSE:
                    pause = _SHORTEST_LISTEN_PAUSE
                await anyio.sleep(pause)
                pause = min(2 * pause, _LONGEST_LISTEN_PAUSE)

    async def watch(self, uris: frozenset[str]) -> None:
        before, self._watched = self._watched, uris
        if self.protocol != MODERN:
            for uri in before ^ uris:
                with suppress(ToolqError, Unsent, Lost):
                    await self._request("resources/subscribe" if uri in uris else "resources/unsubscribe", {"uri": uri})
        elif before != uris:
            self._listening.cancel()

    def _announces_changes(self, kind: str) -> bool:
        return isinstance(offered := self.capabilities.get(kind), dict) and offered.get("listChanged") is True

    async def list_tools(self) -> list[Any]:
        most = self._peer.limits().tools
        pages = Pages("tools", self._real_cursors)
        ttls: list[float] = []

        async def fetch(params: dict[str, Any]) -> dict[str, Any]:
            page = await self._page_of_tools(params)
            # To MCP, 0 is the same as no `ttlMs`, and SDKs send it by default.
            if isinstance(ttl := page.get("ttlMs"), int | float) and ttl > 0:
                ttls.append(ttl)
            return page

        for _ in range(most + 1):
            await pages.read_next(fetch)
            if len(pages.items) > most:
                break
            if not pages.has_more:
                self._real_cursors, self.tools_ttl_ms = pages.real_cursors, min(ttls, default=None)
                return pages.items
        raise TooLarge(f"too_large: it lists over {most:,} tools; see limits.tools")

    async def _page_of_tools(self, params: dict[str, Any]) -> dict[str, Any]:
        try:
            page = await self._request("tools/list", params)
        except (ToolqError, Unsent, Lost) as error:
            if _is_unknown_method(error) and "tools" not in self.capabilities:
                return {"tools": []}
            if isinstance(error, Lost) and params.get("cursor") == "" and not self.ended.done():
                raise ServerError(str(error)) from None  # over HTTP, a 500 may be how it refuses the empty cursor
            self._lists_tools = False
            raise
        self._lists_tools = True
        if not isinstance(page.get("tools"), list):
            raise ServerError("its tool list has no `tools` array")
        return page

    async def call(self, request: ServerRequest) -> bytes:
        try:
            result = await self._call(request)
        except BaseException:
            self._failed_calls += 1
            raise
        self._failed_calls, self.answered_at = 0, time.monotonic()
        return result

    def _call(self, request: ServerRequest) -> Awaitable[bytes]:
        context = request.context
        if request.method == "tools/call":
            params: dict[str, Any] = {"name": request.tool.remote_name, "arguments": msgspec.Raw(request.arguments)}
        else:
            params = msgspec.json.decode(request.arguments)
        if self.protocol != MODERN:
            params["_meta"] = context.meta
            if server_tasks.is_required(request.tool) and server_tasks.is_offered_in_2025(self.capabilities):
                return server_tasks.run_2025_task(self._peer, params, request.conversation)
            return self._peer.request(request.method, params, None, request.conversation)
        return self._call_2026(request, params)

    async def _call_2026(self, request: ServerRequest, params: dict[str, Any]) -> bytes:
        """Calls a 2026 server. If it has the tasks extension, it decides for each call whether to make a task of it."""
        if self.legacy and _needs_legacy_connection(request) and (legacy := await self.legacy()):
            return await legacy.call(request)
        context, capabilities = request.context, request.context.capabilities
        may_be_task = request.method == "tools/call" and (
            server_tasks.has_extension(self.capabilities) or server_tasks.is_required(request.tool)
        )
        if may_be_task or "extensions" in capabilities:
            capabilities = server_tasks.with_extension(capabilities, is_declared=may_be_task)
        meta = {**context.meta, _CAPABILITIES_KEY: capabilities}
        params["_meta"] = meta | {_LOG_LEVEL_KEY: context.log_level} if context.log_level else meta
        result = await self._call_in_rounds(request, params)
        if may_be_task and (task := server_tasks.created_in_2026(result)):
            headers = self._routing_headers(request, {"name": task.task_id})
            return await server_tasks.Task2026(self._peer, task, request.conversation, meta, headers).run()
        return result

    async def _call_in_rounds(self, request: ServerRequest, params: dict[str, Any]) -> bytes:
        """Sends a request to a 2026 server, which asks its questions by returning an `input_required` result.

        A caller that `takes_rounds` gets that result as it is. For any other, this collects the answers and sends the
        request again with them, until a final result comes.
        """
        context, headers = request.context, self._routing_headers(request, params)
        result = await self._peer.request(request.method, params | context.round_params, headers, request.conversation)
        rounds = 0
        while not context.takes_rounds and is_input_required(result):
            if (rounds := rounds + 1) > _MOST_ROUNDS:
                raise ServerError(f"The server still had questions after {_MOST_ROUNDS} rounds.", may_have_run=True)
            asked = msgspec.json.decode(result)
            again = {"inputResponses": await gather_answers(asked.get("inputRequests") or {}, request.conversation)}
            again |= {"requestState": asked["requestState"]} if "requestState" in asked else {}
            try:
                result = await self._peer.request(request.method, params | again, headers, request.conversation)
            except Unsent as error:
                raise Lost(str(error)) from None  # the earlier rounds did reach the server
            except ToolqError as error:
                error.may_have_run = True
                raise
        return result

    def _routing_headers(self, request: ServerRequest, params: dict[str, Any]) -> dict[str, str]:
        if not self._over_http:
            return {}
        from toolq_worker.mcp.transports.http import routing_headers

        return routing_headers(request, params)

    async def probe(self) -> None:
        """Pings the server, and asks for its tools if that settles nothing. A server that limits its rate is alive.

        Servers that lack `ping` say so with all kinds of error, and so do broken ones. A proxy may answer pings for a
        server that fails every call. But each has listed its tools on this connection, so a working one can again.
        """
        if self._failed_calls >= _SUSPICIOUS_FAILURES or not await self._ping():
            try:
                await self._page_of_tools({})
            except (ToolqError, Unsent) as error:
                if not is_rate_limit(error):
                    raise
            self._failed_calls = 0
        self.answered_at = time.monotonic()

    async def _ping(self) -> bool:
        """Returns whether the reply shows that the server is alive."""
        try:
            await self._send("server/discover" if self.protocol == MODERN else "ping", {})
        except (ToolqError, Unsent, Lost) as error:
            lacks_ping = self.protocol != MODERN and _is_unknown_method(error) and self._lists_tools
            return lacks_ping or is_rate_limit(error)
        return True

    async def _discover(self) -> None:
        ask = partial(self._request, "server/discover", {"_meta": _MODERN_META}, {"mcp-protocol-version": MODERN})
        try:
            reply = await ask()
        except ErrorReply as error:
            # MCP has a client retry with a revision that the error names. `initialize` does that for the older ones.
            if MODERN not in _revisions_named_by(error):
                raise
            reply = await ask()
        offered = reply.get("supportedVersions")
        if not isinstance(offered, list) or MODERN not in offered:
            raise ServerError("it speaks no revision of MCP that toolq does")
        self._peer.meta = _MODERN_META
        self._adopt_revision(MODERN, reply)

    async def _initialize(self) -> None:
        params: dict[str, Any] = {"protocolVersion": HANDSHAKE_REVISIONS[-1], "clientInfo": _CLIENT}
        # In 2025, capabilities are per connection. If a call's caller takes no questions, toolq declines them.
        questions: dict[str, Any] = {"elicitation": {}, "sampling": {}} if self._questions else {}
        params["capabilities"] = {**questions, **_EXTENSIONS, "tasks": {}}
        reply = await self._request("initialize", params)
        if (revision := reply.get("protocolVersion")) not in HANDSHAKE_REVISIONS:
            raise ServerError(f"it speaks MCP revision {str(revision)[:40]!r}, which toolq doesn't")
        self._peer.meta = {}
        self._adopt_revision(str(revision), reply)
        self._peer.notify("notifications/initialized", {})

    def _adopt_revision(self, revision: str, reply: dict[str, Any]) -> None:
        self.protocol = revision
        self._peer.headers = {"mcp-protocol-version": revision}
        if isinstance(capabilities := reply.get("capabilities"), dict):
            self.capabilities = capabilities
        if isinstance(instructions := reply.get("instructions"), str):
            self.instructions = instructions[:_LONGEST_INSTRUCTIONS]

    async def _request(
        self, method: str, params: dict[str, Any], headers: dict[str, str] | None = None
    ) -> dict[str, Any]:
        reply = await self._send(method, params, headers)
        self.answered_at = time.monotonic()
        if has_too_many_values(reply, most := MOST_VALUES + _VALUES_PER_TOOL * self._peer.limits().tools):
            raise TooLarge(f"too_large: its reply to {method} has over {most:,} values; see limits.tools")
        result = msgspec.json.decode(reply)
        return result if isinstance(result, dict) else {}

    async def _send(self, method: str, params: dict[str, Any], headers: dict[str, str] | None = None) -> bytes:
        if headers or self.protocol == MODERN:
            headers = {"mcp-method": method, **(headers or {})}
        return await self._peer.request(method, params, headers)

    def _on_notification(self, method: str, params: dict[str, Any]) -> None:
        if method in _RELAYED:
            self.on_change(method, str(params.get("uri"))[:2048] if method.endswith("updated") else None)
        # Also list again when a subscription starts, in case the tools changed just before it.
        if method in _LIST_CHANGES:
            self.tools_changed.set()
        # This is how a 2026 server ends a subscription on stdio. No reply to the request will follow.
        request_id = params.get("requestId")
        if method == "notifications/cancelled" and self.protocol == MODERN and isinstance(request_id, int):
            self._peer.fail(request_id, Lost("the server cancelled the request"))


def _is_unknown_method(error: Exception) -> bool:
    return isinstance(error, ErrorReply) and error.number == METHOD_NOT_FOUND


def _revisions_named_by(error: ErrorReply) -> list[Any]:
    match error.upstream:
        case {"data": {"supported": list(revisions)}} if error.number == _UNSUPPORTED_REVISION:
            return revisions
    return []


def _needs_legacy_connection(request: ServerRequest) -> bool:
    """Whether a 2025 caller takes questions. A task asks its own in either revision."""
    context = request.context
    takes_questions = context.is_legacy and any(name != "extensions" for name in context.capabilities)
    return takes_questions and not server_tasks.is_required(request.tool)
