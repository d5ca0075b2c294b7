"""Makes and waits for any number of calls over five connections, with POST /v1/batch.

A request can't be added to once it is sent, so each connection asks for a different `wait`. New calls take the free
connection with the longest one, where a lone call needs only one request. If the long ones are busy, the short ones
come round soon, and one always answers at once. Whenever a connection becomes free, it takes over the slow calls of the
shorter ones, so calls that wait for hours end up in a single request.
"""

import asyncio
import time
from itertools import chain, islice

import anyio
import msgspec

from toolq._http.gateway import Gateway, Outage, Undelivered
from toolq_core.api import JSON_LINES, MOST_IDS, MOST_NEW_CALLS, Batch, BatchLine, NewCall, call_id_for
from toolq_core.backend import OnUpdate
from toolq_core.calls import ToolSummary
from toolq_core.errors import BrokerUnavailable, ToolqError, error_class
from toolq_core.loops import silence
from toolq_core.results import Result

_WAITS = (30.0, 5.0, 0.5, 0.05, 0.0)
_BYTES_IN_A_BATCH = 256 * 1024  # of new calls; a larger call goes alone
_CANCEL_SECONDS = 2.0
_MAYBE_ACCEPTED = "may have been accepted; ask for it before you send it again"

_decode_line = msgspec.json.Decoder(BatchLine).decode
_encode = msgspec.json.Encoder().encode


class _Entry:
    """A call to make or to wait for. `done` gets its result, or else its id if it is only to be submitted."""

    def __init__(self, call_id: str, new: NewCall | None, on_update: OnUpdate | None, *, waits: bool) -> None:
        self.call_id = call_id
        self.new = new  # until it is accepted
        self.size = len(new.tool) + len(new.arguments) + len(new.key or "") if new else 0
        self.on_update = on_update
        self.waits = waits
        self.done: asyncio.Future[Result | str] = asyncio.get_running_loop().create_future()
        self.holder: dict[_Entry, None] = {}  # the set that it is in
        self.first_sent: float | None = None
        self.is_slow = False  # it has outlasted a wait
        self.may_have_run = False  # a request that may have made the call went unanswered
        self.outage: Outage | None = None

    def move_to(self, holder: dict["_Entry", None]) -> None:
        self.holder.pop(self, None)
        self.holder, holder[self] = holder, None

    def finish(self, outcome: Result | str | Exception) -> None:
        self.holder.pop(self, None)
        if self.done.done():
            return
        if isinstance(outcome, Exception):
            self.done.set_exception(outcome)
        else:
            self.done.set_result(outcome)

    def fail(self, error: Exception) -> None:
        """Ends with an error that is about the request. If the call exists or may exist, the error says so."""
        if isinstance(error, ToolqError):
            kind, message = error_class(error.code), error.message
            if self.new and not (self.may_have_run or error.may_have_run):
                error = kind(message, retry_after=error.retry_after)
            elif self.new and self.new.key:  # the key may belong to an earlier call, whose id we haven't heard
                error = kind(f"{message} It may have been accepted; send it again with its key.", may_have_run=True)
            else:
                fate = _MAYBE_ACCEPTED if self.new else "goes on, and can be asked for later"
                error = kind(f"{message} Call {self.call_id} {fate}.", call_id=self.call_id, may_have_run=True)
        self.finish(error)

    def encode(self, new: NewCall) -> msgspec.Raw:
        if self.first_sent is None:
            self.first_sent = time.monotonic()
        elif self.may_have_run:
            new.resent_after_ms = int((time.monotonic() - self.first_sent) * 1000) + 1
        return msgspec.Raw(_encode(new))


class _Connection:
    def __init__(self, wait: float) -> None:
        self.wait = wait
        self.entries: dict[_Entry, None] = {}  # those that rely on its request; a dict keeps their order
        self.task: asyncio.Task[None] | None = None


class Batches:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._connections = [_Connection(wait) for wait in _WAITS]
        # A cancel fails if its call's shard is down, and would take a whole batch with it.
        self._canceller = _Connection(0)
        self._to_make: dict[_Entry, None] = {}
        self._to_wait: dict[_Entry, None] = {}
        self._to_cancel: dict[_Entry, None] = {}
        self._pausing: dict[_Entry, None] = {}  # after a failure
        self._pause: asyncio.TimerHandle | None = None
        self._is_dispatch_due = False

    async def call(self, new: NewCall, on_update: OnUpdate | None, *, owns: bool) -> Result:
        entry = _Entry(call_id_for(str(new.request_id), new.tool), new, on_update, waits=True)
        try:
            result = await self._run(entry)
        except asyncio.CancelledError:
            if owns and entry.first_sent and not self._gateway.is_closed:
                await self._cancel(entry.call_id)
            raise
        assert isinstance(result, Result)
        return result

    async def submit(self, new: NewCall) -> str:
        entry = _Entry(call_id_for(str(new.request_id), new.tool), new, None, waits=False)
        return str(await self._run(entry))

    async def wait(self, call_id: str, on_update: OnUpdate | None) -> Result:
        result = await self._run(_Entry(call_id, None, on_update, waits=True))
        assert isinstance(result, Result)
        return result

    async def aclose(self) -> None:
        """Gives the cancellations a moment to go out, and then ends every wait."""
        if cancelling := [entry.done for entry in self._entries() if not entry.waits and not entry.new]:
            await asyncio.wait(cancelling, timeout=_CANCEL_SECONDS)
        self._gateway.is_closed = True
        for entry in self._entries():
            entry.may_have_run |= entry.first_sent is not None
            entry.fail(BrokerUnavailable("The client was closed."))
        tasks = [connection.task for connection in (*self._connections, self._canceller) if connection.task]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _entries(self) -> list[_Entry]:
        queues = [self._to_make, self._to_wait, self._to_cancel, self._pausing, self._canceller.entries]
        return [entry for holder in (*queues, *(each.entries for each in self._connections)) for entry in holder]

    async def _run(self, entry: _Entry) -> Result | str:
        if self._gateway.is_closed:
            raise RuntimeError("This client is closed.")
        entry.move_to(self._queue_for(entry))
        self._dispatch_soon()
        try:
            return await entry.done
        finally:
            entry.holder.pop(entry, None)

    async def _cancel(self, call_id: str) -> None:
        """The caller waits a moment, since its program may be about to exit. After that, it goes on being sent."""
        entry = _Entry(call_id, None, None, waits=False)
        entry.done.add_done_callback(silence)
        entry.move_to(self._to_cancel)
        self._dispatch_soon()
        with anyio.CancelScope(shield=True):
            await asyncio.wait([entry.done], timeout=_CANCEL_SECONDS)

    def _dispatch_soon(self) -> None:
        """Calls that are made in one turn of the loop go in one request."""
        if not self._is_dispatch_due:
            self._is_dispatch_due = True
            asyncio.get_running_loop().call_soon(self._dispatch)

    def _dispatch(self) -> None:
        self._is_dispatch_due = False
        if self._gateway.is_closed:
            return
        if not self._canceller.task and (cancels := list(islice(self._to_cancel, MOST_NEW_CALLS))):
            self._start(self._canceller, Batch(cancel=[each.call_id for each in cancels]), cancels)
        for place, connection in enumerate(self._connections):
            if connection.task:
                continue
            new, waits = self._take_new(), []
            # If the gateway refuses a request for its size, no other call may be in it.
            if connection.wait and not (new and new[0].size > _BYTES_IN_A_BATCH):
                shorter = (entry for each in self._connections[place + 1 :] for entry in each.entries if entry.is_slow)
                waits = list(islice(chain(self._to_wait, shorter), MOST_IDS))
            if new or waits:
                calls, submits = [each for each in new if each.waits], [each for each in new if not each.waits]
                made, submitted = ([each.encode(each.new) for each in some if each.new] for some in (calls, submits))
                batch = Batch(made, submitted, [each.call_id for each in waits])
                self._start(connection, batch, [*calls, *submits, *waits])

    def _take_new(self) -> list[_Entry]:
        taken, size = list[_Entry](), 0
        for entry in islice(self._to_make, MOST_NEW_CALLS):
            size += entry.size
            if taken and size > _BYTES_IN_A_BATCH:
                break
            if not entry.done.done():  # or its caller has given up, and has yet to take it out
                taken.append(entry)
        return taken

    def _start(self, connection: _Connection, batch: Batch, entries: list[_Entry]) -> None:
        for entry in entries:
            entry.move_to(connection.entries)
        connection.task = asyncio.create_task(self._send(connection, batch, entries))

    async def _send(self, connection: _Connection, batch: Batch, entries: list[_Entry]) -> None:
        try:
            await self._exchange(connection, batch, entries)
        except BrokerUnavailable as error:
            for entry in list(connection.entries):
                self._try_again(entry, error)
        except msgspec.DecodeError:
            for entry in list(connection.entries):
                self._try_again(entry, BrokerUnavailable("The gateway's answer was garbled."))
        except Exception as error:
            for entry in list(connection.entries):
                entry.fail(error)
        for entry in list(connection.entries):
            entry.is_slow = bool(connection.wait and entry.waits and not entry.new)
            entry.move_to(self._queue_for(entry))
        connection.task = None
        self._dispatch_soon()

    async def _exchange(self, connection: _Connection, batch: Batch, entries: list[_Entry]) -> None:
        async with self._gateway.open("POST", "/v1/batch", body=batch, params={"wait": connection.wait}) as response:
            if not response.headers.get("content-type", "").startswith(JSON_LINES):
                for entry in entries:
                    entry.may_have_run = True  # a proxy may have replaced the gateway's answer
                raise self._gateway.not_a_gateway("its answer can't be read")
            for entry in entries if batch.cancel else ():
                entry.finish(entry.call_id)
            is_in_hand, unread = False, bytearray()
            async for chunk in response.aiter_bytes():
                unread += chunk
                if b"\n" not in chunk:
                    continue
                *lines, unread = unread.split(b"\n")
                for line in lines:
                    if line:
                        news = _decode_line(line)
                        self._on_line(entries[news.entry], news, connection)
                    elif not is_in_hand:
                        is_in_hand = True
                        for entry in connection.entries:
                            entry.outage = None
        if not is_in_hand:
            raise BrokerUnavailable("The gateway's answer was cut short.")

    def _on_line(self, entry: _Entry, line: BatchLine, connection: _Connection) -> None:
        if line.result is not None:
            entry.finish(Result(line.result, line.summary or ToolSummary(), line.id))
        elif line.error and line.error.code != BrokerUnavailable.code:
            entry.finish(line.error.as_exception())
        elif line.error and entry.holder is connection.entries:
            self._try_again(entry, BrokerUnavailable(line.error.message), may_have_run=line.error.may_have_run)
        elif line.type == "accepted" and line.id:
            entry.call_id, entry.new = line.id, None
            if not entry.waits:
                entry.finish(line.id)
        if line.type in ("accepted", "question") and entry.on_update and not entry.done.done():
            entry.on_update(entry.call_id, {"type": line.type})

    def _try_again(self, entry: _Entry, error: BrokerUnavailable, *, may_have_run: bool = True) -> None:
        entry.may_have_run |= may_have_run and not isinstance(error, Undelivered)
        entry.outage = entry.outage or Outage(self._gateway)
        if entry.outage.should_give_up(error):
            entry.fail(error)
            return
        entry.move_to(self._pausing)
        self._pause = self._pause or asyncio.get_running_loop().call_later(entry.outage.next_pause(), self._end_pause)

    def _end_pause(self) -> None:
        self._pause = None
        for entry in list(self._pausing):
            entry.move_to(self._queue_for(entry))
        self._dispatch()

    def _queue_for(self, entry: _Entry) -> dict[_Entry, None]:
        return self._to_make if entry.new else self._to_wait if entry.waits else self._to_cancel
