"""The endpoint on stdin and stdout, for desktop clients."""

import sys
from collections.abc import Awaitable
from contextlib import suppress
from functools import partial

import anyio
import msgspec
from anyio.abc import TaskGroup

from toolq_broker.mcp_clients.sessions import McpSession
from toolq_core.calls import new_id
from toolq_core.errors import BrokerUnavailable
from toolq_gateway.batches import is_batch, start_batch
from toolq_gateway.changes import LIST_CHANGES
from toolq_gateway.endpoint import Endpoint, is_timeout
from toolq_gateway.exchange import Exchange, Json, RpcError, as_rpc_error, notification
from toolq_gateway.identity import Identity
from toolq_gateway.messages import EDGE_BYTES, ENVELOPE_BYTES, names_its_revision, parse_message, request_id_in

# A client that pipes in its requests and closes stdin still gets the answers to the quick ones.
_SHUTDOWN_SECONDS = 2.0
_MOST_USERS = 10_000  # the sessions of any more end when they are idle
# Later requests depend on these two, so they finish before the next line is read.
_SESSION_METHODS = ("initialize", "logging/setLevel")


class StdioServer:
    _tasks: TaskGroup

    def __init__(self, endpoint: Endpoint, caller: Identity) -> None:
        self._endpoint = endpoint
        self._caller = caller
        self._session: McpSession | None = None
        self._own_session = f"stdio {new_id()}"
        self._users: set[str] = set()  # those whom `_meta` has named, and who may have a session by that name
        self._open: dict[str | int, tuple[Exchange, anyio.CancelScope]] = {}
        self._unanswered_lines = 0

    async def run(self) -> None:
        """Returns when stdin ends."""
        async with anyio.create_task_group() as self._tasks:
            while line := await anyio.to_thread.run_sync(self._read_line, abandon_on_cancel=True):
                try:
                    if line.strip():
                        await self._take_line(line)
                except (RpcError, BrokerUnavailable) as error:
                    _write(as_rpc_error(error).response(request_id_in(line)))
            with anyio.move_on_after(_SHUTDOWN_SECONDS):
                while self._unanswered_lines:  # noqa: ASYNC110
                    await anyio.sleep(0.02)
            self._tasks.cancel_scope.cancel()
        with suppress(BrokerUnavailable):
            await self._endpoint.close_tool_sessions(self._caller, self._own_session, self._users)
            if self._session:
                await self._endpoint.sessions.close(self._session.id)

    def _read_line(self) -> bytes:
        """Reads one line. If it is too long, this keeps enough to refuse it, and its end, which may have its id."""
        most = self._endpoint.fleet.manifest.limits.arguments_bytes + ENVELOPE_BYTES + 1
        line = rest = sys.stdin.buffer.readline(most)
        end = b""
        while rest and not rest.endswith(b"\n"):
            rest = sys.stdin.buffer.readline(most)
            end = (end + rest)[-EDGE_BYTES:]
        return line + end

    async def _take_line(self, line: bytes) -> None:
        limits = self._endpoint.fleet.manifest.limits
        if is_batch(line):
            revision = self._session.revision if self._session else None
            self._write_when_done(start_batch(line, limits, revision, self._start))
            return
        message = parse_message(line, limits)
        if "id" in message and message.get("method") not in (None, *_SESSION_METHODS):
            self._write_when_done(self._start(message))
        elif response := await self._start(message):
            _write(response)

    def _start(self, message: Json) -> Awaitable[Json | None]:
        """Takes a message in at once, so that a cancellation on the next line finds it. The outcome is its response."""
        if "id" not in message or "method" not in message:
            return self._handle_notice(message)
        if names_its_revision(message):
            exchange = self._endpoint.modern(message, self._caller, _write, None)
        else:
            exchange = self._endpoint.legacy(message, self._caller, _write, None, self._session)
        exchange.own_session, exchange.on_users_session = self._own_session, self._note_user
        self._open[exchange.id] = (exchange, scope := anyio.CancelScope())
        return self._respond(exchange, scope)

    def _note_user(self, user: str) -> None:
        if len(self._users) < _MOST_USERS:
            self._users.add(user)

    async def _respond(self, exchange: Exchange, scope: anyio.CancelScope) -> Json | None:
        response = None
        with scope:
            _, response = await self._endpoint.respond(exchange)
        self._open.pop(exchange.id, None)
        if exchange.session and exchange.method in _SESSION_METHODS:
            before, self._session = self._session, await self._endpoint.sessions.read(exchange.session, self._caller)
            if self._session and (not before or before.id != self._session.id):
                self._tasks.start_soon(self._follow_changes, self._session.id)
        return response

    async def _handle_notice(self, message: Json) -> None:
        if message.get("method") == "notifications/cancelled":
            request_id = message.get("params", {}).get("requestId")
            if type(request_id) in (str, int) and request_id in self._open:
                exchange, scope = self._open[request_id]
                scope.cancel()
                self._tasks.start_soon(partial(self._endpoint.cancel_call, exchange, spare_keyed=is_timeout(message)))
        elif self._session:
            await self._endpoint.handle_notice(message, self._caller, self._session)

    def _write_when_done(self, work: Awaitable[Json | list[Json] | None]) -> None:
        async def finish() -> None:
            if response := await work:
                _write(response)
            self._unanswered_lines -= 1

        self._unanswered_lines += 1
        self._tasks.start_soon(finish)

    async def _follow_changes(self, session_id: str) -> None:
        """Streams change notifications to the client, and opens a new session if Redis loses the current one.

        Over HTTP a 404 makes the client open the new session, but stdio has no such signal.
        """
        while True:
            await self._endpoint.stream_changes(self._caller, session_id, _write)
            if not self._session or self._session.id != session_id:
                return
            with suppress(BrokerUnavailable):
                lost = self._session
                session_id = await self._endpoint.sessions.open(self._caller, lost.capabilities, lost.revision)
                self._session = lost._replace(id=session_id)
                for method in LIST_CHANGES.values():
                    _write(notification(method, {}))


def _write(message: Json | list[Json]) -> None:
    # It is fine to block: this process serves only the client that isn't reading.
    sys.stdout.buffer.write(msgspec.json.encode(message) + b"\n")
    sys.stdout.buffer.flush()
