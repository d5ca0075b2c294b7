"""The route for many calls at once, with which a client waits for thousands over a few connections."""

import asyncio
from collections import deque
from contextlib import suppress

import anyio
import msgspec

from toolq_broker.calls import records
from toolq_broker.redis.pacing import for_each
from toolq_core.api import JSON_LINES, Batch, BatchLine, Error, NewCall
from toolq_core.errors import Interrupted, InvalidArguments, ToolqError
from toolq_core.results import Result
from toolq_core.wakeup import Wakeup
from toolq_gateway.api.calls import as_call_request
from toolq_gateway.api.ownership import cancel_own, own_call
from toolq_gateway.api.routes import ApiRequest, Routes, WaitQuery

_HEARTBEAT_SECONDS = 5.0
# A quick call's `accepted` goes out with its result, which saves a write.
_HOLD_BACK_SECONDS = 0.05
# Past this, results are dropped from memory, and read from Redis again when the caller has caught up.
_MOST_UNSENT_BYTES = 4 * 1024 * 1024
_RECORDS_AT_ONCE = 500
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
            await cancel_own(request.fleet, request.agent, call_id)

    await for_each(batch.cancel, cancel)
    request.reply.stream_as(JSON_LINES)
    stream = _BatchStream(request, batch)
    try:
        with request.waits.room_for(request.agent, len(batch.call) + len(batch.submit) + len(batch.wait)):
            await request.reply.during(stream.run(query.wait))
    finally:
        stream.is_open = False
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
        self._is_urgent = False  # whether there is news that shouldn't be held back
        self._news = Wakeup()

    async def run(self, seconds: float) -> None:
        self._start_calls()
        await self._start_waits()
        await self._read_ended()
        while self._unaccepted:
            await self._news.wait()
            if self._unaccepted:
                await self._flush()
        self.unsent += b"\n"
        deadline, pause = anyio.current_time() + seconds, _HOLD_BACK_SECONDS
        while self._unfinished:
            with self._request.waits.at_most(deadline - anyio.current_time()) as waiting:
                if not self._is_urgent:
                    await self._news.wait(pause)
            if waiting.cancel_called or not self._unfinished:
                return
            self.unsent += b"" if self.unsent else b"\n"
            await self._flush()
            await self._read_ended()
            pause = _HEARTBEAT_SECONDS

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
        else:
            self._finish(entry, outcome)
        self._is_urgent = True
        self._news.set()

    def _finish(self, entry: int, outcome: Result | ToolqError) -> None:
        self._unfinished -= 1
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
                request.waits.call(made, self, entry, waits=entry < self._first_submit)
        batch.call, batch.submit = [], []  # they would keep the whole body in memory

    async def _start_waits(self) -> None:
        request, entries = self._request, enumerate(self._batch.wait, self._first_wait)
        new = [(entry, each) for entry, each in entries if not request.waits.join(request.agent, each, self, entry)]
        for start in range(0, len(new), _RECORDS_AT_ONCE):
            some = new[start : start + _RECORDS_AT_ONCE]
            try:
                infos = {info.id: info for info in await records.read_infos(request.fleet.link, dict(some).values())}
            except ToolqError as error:
                for entry, _ in new[start:]:
                    self.on_end(entry, error)
                return
            for entry, call_id in some:
                info = infos.get(call_id)
                if info and info.agent == request.agent and not info.state.final:
                    request.waits.follow(info, self, entry)
                else:
                    self._ended.append((entry, call_id))

    async def _read_ended(self) -> None:
        """A record that wasn't found comes here too: it may be damaged, or on a shard that is down."""
        request = self._request

        async def read(entry: int, call_id: str) -> None:
            try:
                if (info := await own_call(request.fleet, request.agent, call_id)).state.final:
                    self._finish(entry, await request.fleet.wait(call_id))
                else:
                    request.waits.follow(info, self, entry)
            except ToolqError as error:
                self._finish(entry, error)

        while self._ended:
            await self._flush()
            some = [self._ended.popleft() for _ in range(min(len(self._ended), _RESULTS_AT_ONCE))]
            await asyncio.gather(*(read(*each) for each in some))
            self._is_urgent = True

    def _post(self, line: BatchLine) -> None:
        if self.is_open:
            _encode_into(line, self.unsent, -1)
            self.unsent += b"\n"

    async def _flush(self) -> None:
        self._is_urgent = False
        if self.unsent:
            chunk, self.unsent = bytes(self.unsent), bytearray()
            await self._request.reply.write(chunk)
