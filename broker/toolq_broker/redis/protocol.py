"""A socket to Redis, with hiredis packing and parsing.

We don't use redis-py here: a round trip through it takes three times the CPU, and importing it doubles the time that
a CLI command takes to start.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NoReturn, cast

import hiredis

Value = str | bytes | int | float
Buffer = bytes | memoryview
Node = tuple[str, int]

# Redis is up, but can't take writes for now.
_TRANSIENT = ("BUSY", "ERR max number of clients", "MASTERDOWN", "MISCONF", "NOREPLICAS", "READONLY", "UNBLOCKED")
# A Cluster didn't run the command, because its slot is on another node, is on its way to one, or has no master.
_REDIRECTS = ("MOVED", "ASK", "TRYAGAIN", "CLUSTERDOWN")
_PUSHES = (b"message", b"smessage", b"sunsubscribe", b"invalidate")

pack_command = cast("Callable[[tuple[Value, ...]], bytes]", hiredis.pack_command)


def pack_in_pieces(words: Sequence[Value], last: Sequence[Buffer]) -> list[Buffer]:
    """Packs a command whose last argument is large and comes in pieces, without copying them."""
    head = pack_command((*words, b"")).removesuffix(b"$0\r\n\r\n")
    return [head + b"$%d\r\n" % sum(map(len, last)), *last, b"\r\n"]


def as_fields(reply: list[object] | None) -> dict[str, str]:
    """Reads a reply in which names and values alternate. A value that isn't text is empty."""
    words = [word.decode(errors="replace") if isinstance(word, bytes) else "" for word in reply or ()]
    return dict(zip(words[::2], words[1::2], strict=True))


class ReplyError(Exception):
    """Redis's error reply to one command."""

    @property
    def is_redirect(self) -> bool:
        return str(self).startswith(_REDIRECTS)

    def raise_if_transient(self) -> None:
        """Raises a `ConnectionError` if the fault is the server's or the login's, so that the caller reconnects."""
        reason = str(self)
        if reason.startswith(("NOAUTH", "WRONGPASS", "ERR AUTH")):
            raise BadLogin(reason)
        if reason.startswith("LOADING"):
            raise Loading(reason)
        if self.is_redirect:
            raise Redirected(reason)
        if reason.startswith(_TRANSIENT):
            raise ConnectionError(reason)


class BadLogin(ConnectionError):
    """Redis refused the user or the password, or wants one."""


class Loading(ConnectionError):
    """Redis will soon be usable: it is still reading its data, or its successor is being promoted."""


class Redirected(ConnectionError):
    """The request has to go to the node that has its slot now, or wait until one has."""


class RedisProtocol(asyncio.Protocol):
    """Every failure is an `OSError`. After one, or after giving up on a reply, the caller must `abort` it."""

    _transport: asyncio.Transport

    def __init__(self) -> None:
        self.on_push: Callable[[list[Any]], object] | None = None  # for a subscriber
        self.heard_at = 0.0
        self.closed = asyncio.Event()
        self._reader = hiredis.Reader(replyError=ReplyError)
        self._expected: deque[tuple[int, asyncio.Future[list[Any]]]] = deque()
        self._replies: list[Any] = []

    def exchange(self, packed: Sequence[Buffer], count: int = 1) -> asyncio.Future[list[Any]]:
        """Sends `count` packed commands. The future gets their replies, with a `ReplyError` for each refused one."""
        if self._transport.is_closing():
            raise ConnectionResetError("the connection was closed")
        replies = asyncio.get_running_loop().create_future()
        self._expected.append((count, replies))
        self._transport.writelines(packed)
        return replies

    async def ask(self, *words: Value) -> Any:
        [reply] = await self.exchange([pack_command(words)])
        if isinstance(reply, ReplyError):
            reply.raise_if_transient()
            raise reply
        return reply

    async def keep_alive(self, seconds: float) -> NoReturn:
        """Pings Redis, and raises when it falls silent, because a broken network doesn't close the socket.

        Any message counts as a sign of life, since the reply to the ping may be waiting behind many others.
        """
        while True:
            asked_at = time.monotonic()
            self.exchange([pack_command(("PING",))]).cancel()
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self.closed.wait()
            if self.closed.is_set() or self.heard_at < asked_at:
                raise ConnectionError

    def abort(self) -> None:
        """Drops the connection at once.

        A polite close would wait for an unreachable Redis, and deliver a stale batch to it when it came back.
        """
        self._transport.abort()

    def time_out(self) -> None:
        self._fail(TimeoutError())
        self.abort()

    def connection_made(self, transport: Any) -> None:
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        self.heard_at = time.monotonic()
        self._reader.feed(data)
        try:
            while (reply := self._reader.gets()) is not False:
                if self.on_push and isinstance(reply, list) and reply[0] in _PUSHES:
                    self.on_push(reply)
                elif self._expected:
                    self._take(reply)
        except hiredis.ProtocolError:
            self._fail(ConnectionError("it doesn't speak Redis's protocol"))
            self.abort()

    def connection_lost(self, error: Exception | None) -> None:
        self._fail(error if isinstance(error, OSError) else ConnectionResetError("it closed the connection"))
        self.closed.set()

    def _take(self, reply: object) -> None:
        self._replies.append(reply)
        if len(self._replies) == self._expected[0][0]:
            (_, waiting), replies, self._replies = self._expected.popleft(), self._replies, []
            if not waiting.done():
                waiting.set_result(replies)

    def _fail(self, error: OSError) -> None:
        while self._expected:
            if not (waiting := self._expected.popleft()[1]).done():
                waiting.set_exception(error)
