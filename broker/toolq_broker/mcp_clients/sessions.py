"""The sessions of clients that speak a 2025 revision of MCP. They live in Redis, so any gateway can serve them."""

import asyncio
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, Protocol

import msgspec

from toolq_broker.calls import control
from toolq_broker.calls.record import read_record
from toolq_broker.mcp_clients import changes
from toolq_broker.redis.link import Link
from toolq_core.errors import Interrupted
from toolq_core.loops import silence

_WATCHING, _USER = "watching ", "user "
_CANCELLED, _TIMED_OUT = b"cancelled", b"timed out"
# How long a gateway caches a session. Changes are announced, so this matters only if an announcement is lost.
_REMEMBERED_SECONDS = 1.0
_MOST_REMEMBERED = 10_000


class Opener(Protocol):
    """The agent that opened a session, the user that it did so for, and the server that its endpoint stands in for."""

    @property
    def agent(self) -> str | None: ...
    @property
    def user(self) -> str | None: ...
    @property
    def server(self) -> str | None: ...


class _Settings(msgspec.Struct):
    agent: str | None
    server: str | None
    capabilities: dict[str, Any]
    revision: str | None = None  # a session that an earlier release opened has none
    user: str | None = None


class McpSession(NamedTuple):
    id: str
    capabilities: dict[str, Any]
    log_level: str | None
    revision: str | None


class McpSessions:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._remembered: dict[str, tuple[float, _Settings, McpSession]] = {}
        self._on_timeout: dict[tuple[str, str], list[Callable[[], None]]] = {}  # by session and request

    def forget(self, session_id: str) -> None:
        self._remembered.pop(session_id, None)

    async def open(self, caller: Opener, capabilities: dict[str, Any], revision: str | None) -> str:
        settings = _Settings(caller.agent, caller.server, capabilities, revision, caller.user)
        session_id = secrets.token_hex(16)
        await self._run(session_id, agent=caller.agent or "", user=caller.user, terms=msgspec.json.encode(settings))
        return session_id

    async def read(self, session_id: str, caller: Opener) -> McpSession | None:
        """Returns None if the session has ended, or belongs to another agent, user or endpoint."""
        known = self._remembered.get(session_id)
        if known is None or known[0] < time.monotonic():
            if not (stored := await self._run(session_id[:64])):
                return None
            settings = msgspec.json.decode(stored[0], type=_Settings)
            session = McpSession(session_id, settings.capabilities, stored[1] and stored[1].decode(), settings.revision)
            if len(self._remembered) >= _MOST_REMEMBERED:
                self._remembered.clear()
            known = (time.monotonic() + _REMEMBERED_SECONDS, settings, session)
            self._remembered[session_id] = known
        _, opener, session = known
        is_own = (opener.agent, opener.user, opener.server) == (caller.agent, caller.user, caller.server)
        return session if is_own else None

    async def close(self, session_id: str) -> None:
        await self._run(session_id, close=1)
        await self._announce(session_id)

    async def set_log_level(self, session_id: str, level: str) -> None:
        await self._run(session_id, field="level", value=level)
        await self._announce(session_id)

    def note_call(self, session_id: str, request_id: object, call_id: str, *, is_keyed: bool = False) -> None:
        """Records which call a request became, so that any gateway can cancel it. An empty `call_id` forgets it."""

        def cancel_if_overtaken(noted: asyncio.Future[Any]) -> None:
            if noted.exception() or not isinstance(reason := noted.result(), bytes) or reason == b"full":
                return
            if reason == _TIMED_OUT and is_keyed:
                self.on_timeout(session_id, field)
            else:
                control.cancel_soon(self._link, call_id)

        field = _request_field(request_id)
        self._run(session_id, field=field, value=call_id).add_done_callback(cancel_if_overtaken)

    def note_user(self, session_id: str, user: str) -> None:
        """Records that one of the session's requests named this user. A session that is full records no more."""
        self._run(session_id, field=_USER + user, value="1").add_done_callback(silence)

    async def users(self, session_id: str) -> list[str]:
        fields = await self._link.read_hash(self._link.keys.mcp_session + session_id)
        return [name.removeprefix(_USER) for name in fields if name.startswith(_USER)]

    async def cancel_request(self, session_id: str, request_id: object, *, is_timeout: bool) -> None:
        """Cancels a request's call. If the call isn't recorded yet, `note_call` cancels it when it gets there.

        After a timeout the client will come back for a keyed call, so that goes on, and only the wait for it ends.
        """
        field = _request_field(request_id)
        stored = await self._run(session_id, field=field, take=_TIMED_OUT if is_timeout else _CANCELLED)
        if not stored or not stored[2]:
            return
        call_id = stored[2].decode()
        with suppress(Interrupted):  # the record is damaged
            if is_timeout and (record := await read_record(self._link, call_id)) and record.key:
                await changes.announce(self._link, session=session_id, timed_out=field)
                return
        await control.cancel(self._link, call_id)

    @contextmanager
    def if_timed_out(self, session_id: str, request_id: object, callback: Callable[[], None]) -> Iterator[None]:
        """Runs `callback` if the client tells any gateway that this request, whose call has a key, has timed out."""
        callbacks = self._on_timeout.setdefault(request := (session_id, _request_field(request_id)), [])
        callbacks.append(callback)
        try:
            yield
        finally:
            callbacks.remove(callback)
            if not callbacks:
                del self._on_timeout[request]

    def on_timeout(self, session_id: str, field: str) -> None:
        for callback in self._on_timeout.get((session_id, field), ()):
            callback()

    async def watch(self, session_id: str, uri: str, server: str) -> bool:
        """Subscribes to a resource, or unsubscribes if `server` is empty. Returns False if the session is full."""
        reply = await self._run(session_id, field=_WATCHING + uri, value=server)
        await self._announce(session_id)
        return bool(reply != b"full")

    async def watched(self, session_id: str) -> set[tuple[str, str]] | None:
        """The server and URI of each of the session's subscriptions, or None if the session has ended."""
        if not await self._run(session_id):
            return None
        fields = await self._link.read_hash(self._link.keys.mcp_session + session_id)
        return {(fields[name], name.removeprefix(_WATCHING)) for name in fields if name.startswith(_WATCHING)}

    def _run(self, session_id: str, **fields: str | bytes | int | None) -> asyncio.Future[Any]:
        return self._link.run("mcp_clients/session", id=session_id, **fields)

    async def _announce(self, session_id: str) -> None:
        self.forget(session_id)
        await changes.announce(self._link, session=session_id)


def _request_field(request_id: object) -> str:
    return f"request {request_id!r:.200}"
