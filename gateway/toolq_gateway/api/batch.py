"""The route for many calls at once, with which a client waits for thousands over a few connections."""

import asyncio
from collections import deque
from collections.abc import Coroutine
from contextlib import closing, suppress
from typing import Any

import anyio
import msgspec

from toolq_broker.redis.pacing import for_each
from toolq_core.api import JSON_LINES, Batch, BatchLine, Error, NewCall
from toolq_core.errors import Interrupted, InvalidArguments, LoginRequired, ToolqError
from toolq_core.results import Result
from toolq_core.wakeup import Wakeup
from toolq_gateway.api.calls import as_call_request
from toolq_gateway.api.routes import ApiRequest, Routes, WaitQuery
from toolq_gateway.api.waits import as_toolq_error
from toolq_gateway.ownership import cancel_own, own_call

_HEARTBEAT_SECONDS = 5.0
# A quick call's `accepted` goes out with its result, which saves a write.
_HOLD_BACK_SECONDS = 0.05
# Past this, results are dropped from memory, and read from Redis again when the caller has caught up.
_MOST_UNSENT_BYTES = 4 * 1024 * 1024
_WAITS_AT_ONCE = 500
_RESULTS_AT_ONCE = 16

routes = Routes()

_decode_call = msgspec.json.Decoder(NewCall).decode
_encode_into = msgspec.json.Encoder().encode_into


@routes.add("POST /v1/batch", BatchLine, query=WaitQuery, body=Batch, media_type=JSON_LINES)
async def run_batch(request: ApiRequest, query: WaitQuery, batch: Batch) -> None:
    """Makes, waits for and cancels many calls, and streams a line of JSON for each piece of news.

    The response ends when every entry has had its last line, or after `wait`, but not before every new call has been
    accepted or refused. An empty line says that all the entries are in hand, and is repeated every five seconds.
    """

    async def cancel(call_id: str) -> None:
        with suppress(Interrupted):  # its record is damaged, so it has ended or is about to
            await cancel_own(request.fleet, request.identity, call_id)

    await for_each(batch.cancel, cancel)
    request.reply.stream_as(JSON_LINES)
    entries = len(batch.call) + len(batch.submit) + len(batch.wait)
    with request.waits.room_for(request.identity, entries), closing(_BatchStream(request, batch)) as stream:
        await request.reply.during(stream.run(query.wait))
    await request.reply.finish_stream(bytes(stream.unsent))


class _BatchStream:
    def __init__(self, request: ApiRequest, batch: Batch) -> None:
        self.is_open = True
        self.unsent = bytearray()
        self._request = request
        self._batch = batch
        self._first_submit, self._first_wait = len(batch.call), len(batch.call) + len(batch.submit)
        self._unaccepted = set(range(self._first_wait))
        self._unfinished = self._first_wait + len(batch.wait)
        self._ended: deque[tuple[int, str]] = deque()  # the calls whose outcomes are still to be read from Redis
        self._lookups: set[asyncio.Task[None]] = set()
        self._reads: set[asyncio.Task[None]] = set()
        self._is_urgent = False  # whether there is news that shouldn't be held back
        self._news = Wakeup()

    @property
    def _is_starting(self) -> bool:
        return bool(self._unaccepted or self._lookups or self._ended or self._reads)

    async def run(self, seconds: float) -> None:
        self._start_calls()
        await self._start_waits()
        while self._is_starting:
            self._start_reads()
            await self._news.wait()
            if self._is_starting:
                await self._flush()
        self.unsent += b"\n"
        deadline, pause = anyio.current_time() + seconds, _HOLD_BACK_SECONDS
        while self._unfinished:
            self._start_reads()
            with self._request.waits.at_most(deadline - anyio.current_time()) as waiting:
                if not self._is_urgent:
                    await self._news.wait(pause)
            if waiting.cancel_called or not self._unfinished:
                return
            self.unsent += b"" if self.unsent else b"\n"
            await self._flush()
            pause = _HEARTBEAT_SECONDS

    def close(self) -> None:
        self.is_open = False
        for task in self._lookups | self._reads:
            task.cancel()

    def on_accepted(self, entry: int, call_id: str) -> None:
        self._unaccepted.discard(entry)
        self._post(BatchLine("accepted", entry, call_id))
        self._unfinished -= entry >= self._first_submit
        if not self._unaccepted:
            self._news.set()

    def on_question(self, entry: int) -> None:
        self._post(BatchLine("question", entry))
        self._is_urgent = True
        self._news.set()

    def on_end(self, entry: int, outcome: Result | ToolqError) -> None:
        self._unaccepted.discard(entry)
        if isinstance(outcome, Result) and outcome.call_id and len(self.unsent) > _MOST_UNSENT_BYTES:
            self._ended.append((entry, outcome.call_id))
        elif isinstance(outcome, LoginRequired) and self.is_open:
            self._start(self._lookups, self._finish_with_link(entry, outcome))
        else:
            self._finish(entry, outcome)
        self._is_urgent = True
        self._news.set()

    def _finish(self, entry: int, outcome: Result | ToolqError) -> None:
        self._unfinished -= 1
        self._is_urgent = True
        if isinstance(outcome, Result):
            self._post(BatchLine("result", entry, outcome.call_id, outcome.raw, outcome.summary))
        else:
            self._post(BatchLine("error", entry, error=Error.of(outcome)))

    def _start_calls(self) -> None:
        request, batch = self._request, self._batch
        for entry, raw in enumerate([*batch.call, *batch.submit]):
            try:
                call = _decode_call(raw)
            except ValueError as error:
                self.on_end(entry, InvalidArguments(f"This isn't a call: {error}."))
            else:
                made = as_call_request(call, request.agent, request.headers)
                request.waits.call(request.identity, made, self, entry, waits=entry < self._first_submit)
        batch.call, batch.submit = [], []  # they would keep the whole body in memory

    async def _start_waits(self) -> None:
        """Each call is looked up by itself, so that one whose shard is down holds up no other."""
        for entry, call_id in enumerate(self._batch.wait, self._first_wait):
            if not self._request.waits.join(self._request.identity, call_id, self, entry):
                self._start(self._lookups, self._look_up(entry, call_id))
            if not (entry + 1) % _WAITS_AT_ONCE:
                await asyncio.sleep(0)

    def _start_reads(self) -> None:
        """It is called between writes, so results are read no faster than the caller takes them."""
        while self._ended and len(self._reads) < _RESULTS_AT_ONCE:
            self._start(self._reads, self._read(*self._ended.popleft()))

    def _start(self, tasks: set[asyncio.Task[None]], work: Coroutine[Any, Any, None]) -> None:
        tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(tasks.remove)
        task.add_done_callback(self._news.set)

    async def _look_up(self, entry: int, call_id: str) -> None:
        try:
            info = await own_call(self._request.fleet, self._request.identity, call_id)
        except Exception as error:
            self._finish(entry, as_toolq_error(error, call_id))
            return
        if info.state.final:
            self._ended.append((entry, call_id))
        else:
            self._request.waits.follow(info, self, entry)

    async def _read(self, entry: int, call_id: str) -> None:
        try:
            self._finish(entry, await self._request.fleet.wait(call_id))
        except LoginRequired as error:
            await self._finish_with_link(entry, error)
        except Exception as error:
            self._finish(entry, as_toolq_error(error, call_id))

    async def _finish_with_link(self, entry: int, error: LoginRequired) -> None:
        self._finish(entry, await self._request.with_link(error))

    def _post(self, line: BatchLine) -> None:
        if self.is_open:
            _encode_into(line, self.unsent, -1)
            self.unsent += b"\n"

    async def _flush(self) -> None:
        self._is_urgent = False
        if self.unsent:
            chunk, self.unsent = bytes(self.unsent), bytearray()
            await self._request.reply.write(chunk)
