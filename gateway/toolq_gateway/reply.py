"""An HTTP response that is plain JSON, unless something has to be said ahead of it: then it is an event stream."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, MutableMapping
from typing import Any, TypeVar

import msgspec

from toolq_broker.wakeup import Wakeup
from toolq_gateway.exchange import Json

T = TypeVar("T")
Message = MutableMapping[str, Any]

_KEEP_ALIVE_SECONDS = 15.0
_MOST_UNSENT = 256
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-store"),
    (b"x-accel-buffering", b"no"),  # or nginx holds events back
]
_encode = msgspec.json.Encoder().encode


class Disconnected(Exception):
    pass


class Reply:
    __slots__ = ("_is_stream", "_receive", "_send", "_unsent", "_wakeup", "before_each_write", "headers")

    def __init__(self, receive: Callable[[], Awaitable[Message]], send: Callable[[Message], Awaitable[None]]) -> None:
        self.headers = [(b"x-content-type-options", b"nosniff")]
        self.before_each_write: Callable[[], Awaitable[None]] | None = None  # may end a stream by raising
        self._receive = receive
        self._send = send
        self._is_stream = False
        self._unsent: deque[Json] = deque()
        self._wakeup = Wakeup()

    async def read_body(self, max_bytes: int) -> bytes | None:
        """None as soon as it is past the limit."""
        chunks, size = [], 0
        while True:
            message = await self._receive()
            if message["type"] == "http.disconnect":
                raise Disconnected
            chunks.append(message["body"])
            if (size := size + len(chunks[-1])) > max_bytes:
                return None
            if not message.get("more_body"):
                return b"".join(chunks)

    def post(self, message: Json) -> None:
        """A slow reader misses notifications. It never misses a question, of which a call has few."""
        if len(self._unsent) < _MOST_UNSENT or "id" in message:
            self._unsent.append(message)
            self._wakeup.set()

    async def during(self, work: Coroutine[Any, Any, T]) -> T:
        """Does the work, and meanwhile sends what is posted. Raises `Disconnected` if the client leaves."""
        working, leaving = asyncio.ensure_future(work), asyncio.ensure_future(self._wait_for_disconnect())
        working.add_done_callback(self._wakeup.set)
        try:
            while not working.done():
                await self._wakeup.wait(_KEEP_ALIVE_SECONDS)
                if leaving.done():
                    raise Disconnected
                if not self._unsent and not working.done():
                    await self.write(b": still here\n\n")
                while self._unsent:
                    await self.write(_event(self._unsent.popleft()))
            while self._unsent:
                await self.write(_event(self._unsent.popleft()))
            return working.result()
        finally:
            working.cancel()
            leaving.cancel()

    async def write(self, chunk: bytes) -> None:
        """Waits while the client isn't reading."""
        if self.before_each_write:
            await self.before_each_write()
        if not self._is_stream:
            self._is_stream = True
            await self._send({"type": "http.response.start", "status": 200, "headers": self.headers + _STREAM_HEADERS})
        await self._send({"type": "http.response.body", "body": chunk, "more_body": True})

    async def finish(self, status: int, message: object = None) -> None:
        if self._is_stream:
            await self._send({"type": "http.response.body", "body": b"" if message is None else _event(message)})
        else:
            await self.finish_with("application/json", b"" if message is None else _encode(message), status)

    async def finish_with(self, content_type: str, body: bytes, status: int = 200) -> None:
        described = [(b"content-type", content_type.encode()), (b"content-length", b"%d" % len(body))]
        headers = self.headers + described[0 if body else 1 :]
        await self._send({"type": "http.response.start", "status": status, "headers": headers})
        await self._send({"type": "http.response.body", "body": body})

    async def _wait_for_disconnect(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self._wakeup.set()


def _event(message: object) -> bytes:
    return b"event: message\ndata: %b\n\n" % _encode(message)
