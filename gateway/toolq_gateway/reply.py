"""An HTTP response. It is plain JSON, or an event stream if any message has to go out before the result."""

import asyncio
import re
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, MutableMapping, Sequence
from functools import lru_cache
from typing import Any, NoReturn, TypeVar

import msgspec

from toolq_core.wakeup import Wakeup
from toolq_gateway.exchange import Json

T = TypeVar("T")
Message = MutableMapping[str, Any]
AsgiReceive = Callable[[], Awaitable[Message]]
AsgiSend = Callable[[Message], Awaitable[None]]

_KEEP_ALIVE_SECONDS = 15.0
_START_HELPERS_SECONDS = 0.05
_START_LATE_HELPER_SECONDS = 0.5 - _START_HELPERS_SECONDS
_MOST_UNSENT = 256
_STREAM_HEADERS = [
    (b"cache-control", b"no-store"),
    (b"x-accel-buffering", b"no"),  # or nginx holds events back
]
_REFUSED = re.compile(r";\s*q=0(\.0*)?\s*(;|$)")
_encode = msgspec.json.Encoder().encode


class Disconnected(Exception):
    pass


class Reply:
    def __init__(self, receive: AsgiReceive, send: AsgiSend) -> None:
        self.headers = [(b"x-content-type-options", b"nosniff")]
        self.before_each_write: Callable[[], Awaitable[None]] | None = None  # may end a stream by raising
        self.body: bytes | None = None  # the request's, once it has been read
        self.may_stream = True  # false if the client accepts only JSON
        self.as_event: Callable[[Any], bytes] = plain_event
        self.keep_alive = b": still here\n\n"
        self.late_helper: Callable[[], Coroutine[Any, Any, NoReturn]] | None = None  # `during` starts it after 0.5 s
        self.is_stream = False  # whether a stream has begun
        self._receive = receive
        self._send = send
        self._stream_type = b"text/event-stream"
        self._unsent: deque[Json] = deque()
        self._wakeup: Wakeup | None = None
        self._working: asyncio.Task[Any] | None = None
        self._helpers: Sequence[asyncio.Task[NoReturn] | asyncio.TimerHandle] = ()
        self._helper_error: BaseException | None = None

    def close(self) -> None:
        """Lets go of what refers back to it. A cycle would keep the whole request until the next garbage collection."""
        self.late_helper, self.before_each_write, self.as_event, self._helpers = None, None, plain_event, ()

    async def read_body(self, max_bytes: int) -> bytes | None:
        """Returns the request's body, or None as soon as the body exceeds `max_bytes`."""
        chunks, size = [], 0
        while True:
            message = await self._receive()
            if message["type"] == "http.disconnect":
                raise Disconnected
            chunks.append(message["body"])
            if (size := size + len(chunks[-1])) > max_bytes:
                return None
            if not message.get("more_body"):
                self.body = b"".join(chunks)
                return self.body

    def post(self, message: Json) -> None:
        """Queues a message for the client.

        If the client has fallen too far behind, notifications are dropped. Questions are always queued, since a call
        has few of them.
        """
        if len(self._unsent) < _MOST_UNSENT or "id" in message:
            self._unsent.append(message)
            self._wake_helpers()

    async def during(self, work: Awaitable[T]) -> T:
        """Awaits `work`, and meanwhile sends the posted messages. Raises `Disconnected` if the client leaves.

        Two helper tasks do the sending and watch the connection. If either fails, it cancels the work, and its error is
        raised here.
        """
        self._working = working = asyncio.current_task()
        # The helpers start late, so a quick request that posts nothing doesn't pay for them.
        timer = asyncio.get_running_loop().call_later(_START_HELPERS_SECONDS, self._wake_helpers)
        try:
            result = await work
        except asyncio.CancelledError:
            if self._helper_error and working and not working.uncancel():
                raise self._helper_error from None
            raise
        finally:
            self._working = None
            timer.cancel()
            for task in self._helpers:
                task.cancel()
        while self._unsent:
            await self.write(self.as_event(self._unsent.popleft()))
        return result

    def stream_as(self, content_type: str) -> None:
        """Makes `write` start a stream of this type, and not an event stream."""
        self._stream_type = content_type.encode()

    async def write(self, chunk: bytes) -> None:
        """Writes to the event stream, and starts it if need be. It blocks while the client isn't reading."""
        if self.before_each_write:
            await self.before_each_write()
        if not self.is_stream:
            headers = [*self.headers, (b"content-type", self._stream_type), *_STREAM_HEADERS]
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
            self.is_stream = True
        await self._send({"type": "http.response.body", "body": chunk, "more_body": True})

    async def finish_stream(self, last: bytes = b"") -> None:
        if self.is_stream:
            await self._send({"type": "http.response.body", "body": last})
        else:
            await self.finish_with(self._stream_type.decode(), last)

    async def finish(self, status: int, message: object = None) -> None:
        """Ends the response. On a stream, each of a batch's responses is an event, since clients read no list there."""
        if self.is_stream:
            messages = message if isinstance(message, list) else [] if message is None else [message]
            await self.finish_stream(b"".join(map(self.as_event, messages)))
        else:
            await self.finish_with("application/json", b"" if message is None else _encode(message), status)

    async def finish_with(self, content_type: str, body: bytes, status: int = 200) -> None:
        described = [(b"content-type", content_type.encode()), (b"content-length", b"%d" % len(body))]
        headers = self.headers + ([] if status in (204, 304) else described[0 if body else 1 :])
        await self._send({"type": "http.response.start", "status": status, "headers": headers})
        await self._send({"type": "http.response.body", "body": body})

    def _wake_helpers(self) -> None:
        if self._working and not self._helpers:
            self._wakeup = Wakeup()
            jobs = [self._send_posts, self._wait_for_disconnect] if self.may_stream else [self._wait_for_disconnect]
            self._helpers = [asyncio.create_task(job()) for job in jobs]
            for task in self._helpers:
                task.add_done_callback(self._interrupt)
            if self.late_helper:
                loop = asyncio.get_running_loop()
                self._helpers = [*self._helpers, loop.call_later(_START_LATE_HELPER_SECONDS, self._start_late_helper)]
        if self._wakeup and self._unsent:
            self._wakeup.set()

    def _start_late_helper(self) -> None:
        assert self.late_helper
        task = asyncio.create_task(self.late_helper())
        task.add_done_callback(self._interrupt)
        self._helpers = [*self._helpers, task]

    def _interrupt(self, helper: asyncio.Task[NoReturn]) -> None:
        if not helper.cancelled() and (error := helper.exception()) and self._working and not self._helper_error:
            self._helper_error = error
            self._working.cancel()

    async def _send_posts(self) -> NoReturn:
        assert self._wakeup
        while True:
            await self._wakeup.wait(_KEEP_ALIVE_SECONDS)
            if not self._unsent:
                await self.write(self.keep_alive)
            while self._unsent:
                await self.write(self.as_event(self._unsent[0]))
                self._unsent.popleft()  # only after the write, which is cancelled if the work ends first

    async def _wait_for_disconnect(self) -> NoReturn:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        raise Disconnected


@lru_cache(maxsize=64)
def accepts_streams(accept: str) -> bool:
    """Reads an Accept header. `*/*` counts only if JSON isn't named, since HTTP libraries add it by themselves."""
    ranges = {part.partition(";")[0].strip(): not _REFUSED.search(part) for part in accept.lower().split(",")}
    if "text/event-stream" in ranges:
        return ranges["text/event-stream"]
    return ranges.get("text/*") or not (ranges.get("application/json") or ranges.get("application/*"))


def plain_event(message: object) -> bytes:
    return b"event: message\ndata: %b\n\n" % _encode(message)
