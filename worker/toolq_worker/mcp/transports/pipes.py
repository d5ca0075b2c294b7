"""A child's pipes, as lines in and messages out. Neither direction can fill the worker's memory or hold its loop."""

import asyncio
import itertools
import time
from collections import OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass, field

from toolq_core.limits import MIB
from toolq_worker.mcp.jsonrpc import ENVELOPE_BYTES
from toolq_worker.mcp.loop_share import TURN_SECONDS, LoopShare

# A server's log keeps only its last lines. So of the text in one read, no more than these are worth passing on.
_LAST_LINES = 200
_PIECE_BYTES = 65_536
# The calls in flight bound the requests that wait. These bound the other messages, such as answers to pings.
_MOST_OTHERS = 25_000
_MOST_OTHER_BYTES = 64 * MIB


@dataclass(eq=False)
class LineReader:
    """Splits a pipe's output into lines, and passes them on within the server's share of the loop.

    Of a line past the limit, only the two ends are kept.
    """

    share: LoopShare
    limit: Callable[[], int]
    on_line: Callable[[bytes], None]
    on_long_line: Callable[[bytes, bytes], None]
    has_messages: bool = False
    pipe: asyncio.ReadTransport = field(init=False)
    is_paused: bool = False
    _unsplit: deque[bytes] = field(default_factory=deque)  # the reads that were under way when the pipe was paused
    _lines: deque[bytes] = field(default_factory=deque)
    _parts: list[bytes] = field(default_factory=list)  # of the line that hasn't ended yet
    _size: int = 0
    _head: bytes | None = None

    def feed(self, data: bytes) -> None:
        """Takes what was read from the pipe."""
        self._unsplit.append(data)
        if not self.is_paused:
            self._take_turn()

    def flush(self) -> None:
        """Passes on the line that is being held, as if it had ended."""
        line, head = b"".join(self._parts), self._head
        self._parts, self._size, self._head = [], 0, None
        if head is not None:
            self.on_long_line(head, line)
        elif line:
            self.on_line(line)

    def _take_turn(self) -> None:
        started, limit = time.monotonic(), self.limit()
        try:
            while (self._lines or self._unsplit) and time.monotonic() - started < TURN_SECONDS:
                if not self._lines:
                    self._split(self._unsplit.popleft(), limit)
                elif len(line := self._lines.popleft()) > limit:
                    self.on_long_line(line[:ENVELOPE_BYTES], line[-ENVELOPE_BYTES:])
                else:
                    self.on_line(line)
        finally:  # or an error in one line would leave the pipe paused for ever
            rest = self.share.spend(started)
            if must_pause := bool(rest or self._lines or self._unsplit):
                asyncio.get_running_loop().call_later(rest, self._take_turn_after_rest)
            self._set_paused(must_pause)

    def _take_turn_after_rest(self) -> None:
        if self._lines or self._unsplit:
            self._take_turn()
        else:
            self._set_paused(False)

    def _set_paused(self, is_paused: bool) -> None:
        if is_paused != self.is_paused and not self.pipe.is_closing():
            self.pipe.pause_reading() if is_paused else self.pipe.resume_reading()
        self.is_paused = is_paused

    def _split(self, data: bytes, limit: int) -> None:
        if self._parts or b"\n" not in data:
            end_of_line, newline, data = data.partition(b"\n")
            self._hold(end_of_line, limit)
            if not newline:
                return
            self.flush()
        lines = data.split(b"\n")
        if rest := lines.pop():
            self._hold(rest, limit)
        if len(lines) > _LAST_LINES:
            lines = list(filter(None, lines))
            earlier = lines[:-_LAST_LINES] if self.has_messages and b"{" in data else ()
            lines[:-_LAST_LINES] = [line for line in earlier if b"{" in line and b"}" in line]
        self._lines.extend(filter(None, lines))

    def _hold(self, part: bytes, limit: int) -> None:
        self._parts.append(part)
        self._size += len(part)
        if self._size > limit:
            held = b"".join(self._parts)
            self._head, self._parts = self._head or held[:ENVELOPE_BYTES], [held[-ENVELOPE_BYTES:]]


class WriteQueue:
    """The messages that wait to be written to a pipe. Until its last byte is written, a request can be taken back."""

    pipe: asyncio.WriteTransport

    def __init__(self) -> None:
        self.is_blocked = False  # whether the pipe is full
        self.is_closed = False
        self._waiting: OrderedDict[int, bytes] = OrderedDict()  # by request id; other messages get negative numbers
        self._other_ids = itertools.count(-1, -1)
        self._written = 0  # of the first message's bytes
        self._others = 0
        self._other_bytes = 0

    @property
    def is_overflowing(self) -> bool:
        """Whether more waits than a server would ask for if it were only busy, and meant to read it."""
        return self.is_blocked and (self._others > _MOST_OTHERS or self._other_bytes > _MOST_OTHER_BYTES)

    @property
    def half_written(self) -> int | None:
        """The id of the request that is partly written, if one is."""
        first = next(iter(self._waiting), 0)
        return first if self._written and first > 0 else None

    def add(self, message: bytes, request_id: int | None) -> None:
        """Queues a message. All those from one iteration of the event loop are written at once."""
        if not self._waiting:
            asyncio.get_running_loop().call_soon(self.flush)
        self._waiting[request_id or next(self._other_ids)] = message
        if not request_id:
            self._others += 1
            self._other_bytes += len(message)

    def take_back(self, request_id: int, *, is_ending: bool) -> bool:
        """Makes sure that the server never gets this request whole, and returns False if it is too late for that.

        Nothing can follow half a message. So one that is partly written is given up only if the connection is ending.
        """
        if request_id not in self._waiting:
            return False
        if self._written and request_id == next(iter(self._waiting)):
            if not is_ending:
                return False
            self.is_closed, self._written = True, 0
        del self._waiting[request_id]
        return True

    def flush(self) -> None:
        """Writes as much as the pipe has room for."""
        while self._waiting and not (self.is_blocked or self.is_closed or self.pipe.is_closing()):
            self.pipe.write(self._next_piece())

    def _next_piece(self) -> bytes:
        parts, room = [], _PIECE_BYTES
        while self._waiting and room > 0:
            message = next(iter(self._waiting.values()))
            parts.append(part := message[self._written : self._written + room])
            self._written += len(part)
            room -= len(part)
            if self._written == len(message):
                parts.append(b"\n")
                self._written = 0
                if self._waiting.popitem(last=False)[0] < 0:
                    self._others -= 1
                    self._other_bytes -= len(message)
        return b"".join(parts)
