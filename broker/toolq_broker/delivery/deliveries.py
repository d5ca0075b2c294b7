"""What a worker does with calls: take them under its lease, claim them, and finish or release them."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import msgspec

from toolq_broker.calls import linked_resources
from toolq_broker.calls.record import Record, decode_record, decode_summary, encode_summary, read_payload, read_record
from toolq_broker.redis import large_values
from toolq_broker.redis.large_values import Parts
from toolq_broker.redis.link import Link
from toolq_core.arguments import Arguments
from toolq_core.calls import DEFAULT_CONTEXT, CallContext, State
from toolq_core.errors import Interrupted, ToolqError
from toolq_core.limits import Rate
from toolq_core.loops import silence
from toolq_core.results import TOOL_ERROR, Result, linked_uris
from toolq_core.text import one_line
from toolq_core.tools import Tool

# Celery's producers read a call's result from this.
_OUTCOME_HEAD = b'{"task_id":%b,"status":"%b","traceback":null,"children":[],"date_done":null,"result":'
_LONGEST_QUOTED_RESULT = 1_000_000
_LONGEST_DELAY = 86_400
_STATES = {state.encode(): state for state in State}
_decode_context = msgspec.json.Decoder(CallContext).decode


class SessionSlot(NamedTuple):
    """The session that a delivered call belongs to, and the connection that it must run on."""

    session: str
    connection_id: str  # changes whenever the session is opened anew
    is_unused: bool  # no call has been sent on it, so there is no state yet

    async def report(self, link: Link, cause: str | None, *, if_idle: bool = False) -> bool:
        """Ends the session for this cause, or with no cause only checks on it. Returns whether it is over."""
        fields = {"connection_id": self.connection_id, "cause": cause, "if_idle": 1 if if_idle else None}
        return bool(await link.run("delivery/end_session", id=self.session, **fields))


class Delivery(msgspec.Struct, gc=False):
    """A call that a worker has taken.

    Each request carries the lease and the delivery number, so Redis refuses it once the call has been delivered again.
    """

    link: Link
    worker: str
    id: str
    record: Record
    session: SessionSlot | None
    arguments: bytes = b""  # empty if they, or the context, have yet to be read by `load`
    context: CallContext = DEFAULT_CONTEXT

    @property
    def is_approved(self) -> bool:
        """If so, `arguments` are the approved ones, and hooks have already run on them."""
        return self.record.decided_by is not None

    def follows(self, earlier: "Delivery") -> bool:
        """Whether Redis can tell it from an earlier delivery of the same call."""
        return self.record.lease != earlier.record.lease or self.record.deliveries > earlier.record.deliveries

    async def load(self) -> bool:
        """Reads the arguments and the context. Returns False if the call's payloads have gone, as when it has ended."""
        link, record = self.link, self.record
        arguments = await read_payload(link, self.id, record, record.arguments_to_send)
        if record.has_payload("context"):
            if not (context := await read_payload(link, self.id, record, "context")):
                return False
            self.context = _decode_context(context)
        self.arguments = arguments or b""
        return arguments is not None

    def claim(self, tool: Tool, policy: str, *, is_resumable: bool = False) -> Awaitable[int]:
        """Asks Redis whether the call may go to its server. `policy` is the stamp of the policy that allowed it.

        A call that `is_resumable` saves a checkpoint before each effect, so it too is sent again after a crash.
        """
        summary = encode_summary(tool.summary)
        return self._step(
            "delivery/claim",
            worker=self.worker,
            # Never repeat a session's call: the crash also destroyed the session's state.
            repeatable=(tool.repeatable and not self.session) or is_resumable or None,
            is_woken=self.record.is_woken or None,
            summary=None if summary == self.record.summary else summary,
            policy=policy,
            rate_ms=self.record.rate_ms,
            session=self.session.session if self.session else None,
            connection_id=self.session.connection_id if self.session else None,
        )

    async def hold(self, tool: Tool, arguments: Arguments, life_ms: int, reason: str | None = None) -> State | None:
        """Leaves the call to wait for approval of these arguments."""
        changed: dict[str, Parts] = {} if arguments.json == self.arguments else {"arguments": (arguments.json,)}
        fields = {"summary": encode_summary(tool.summary), "digest": arguments.digest, "reason": reason}
        return _state(await self._step_with("delivery/hold", changed, life_ms=life_ms, **fields))

    def report_progress(self, progress: float, total: float | None, message: str | None) -> asyncio.Future[object]:
        fields = {"progress": progress, "total": total, "message": message}
        update = {"type": "progress"} | {name: value for name, value in fields.items() if value is not None}
        # MessagePack has no integers as long as JSON's.
        numbers = {"progress": _as_float(progress), "total": total and _as_float(total)}
        return self._step("delivery/progress", update=msgspec.json.encode(update), **fields | numbers)

    def report_log(self, params: dict[str, Any], message: str) -> None:
        update = msgspec.json.encode({"type": "log", **params})
        self._step("delivery/progress", update=update, level=params["level"], message=message)

    def ask(self, name: str, question: dict[str, Any], on_refusal: Callable[[], None]) -> None:
        """Calls `on_refusal` if the question can't be stored, as when the budget has no room for it."""

        def check(asked: asyncio.Future[object]) -> None:
            if asked.cancelled() or asked.exception() or asked.result():
                on_refusal()

        asking = self._step_with("delivery/ask", {"question": (msgspec.json.encode(question),)}, name=name)
        asyncio.ensure_future(asking).add_done_callback(check)

    def withdraw(self, name: str) -> None:
        self._step("delivery/ask", name=name)

    async def read_answers(self, names: list[str]) -> dict[str, Any]:
        if not names or not (record := await read_record(self.link, self.id)):
            return {}
        answers = {name: await read_payload(self.link, self.id, record, f"answer {name}") for name in names}
        return {name: msgspec.json.decode(answer) for name, answer in answers.items() if answer}

    def _step(self, script: str, **fields: object) -> asyncio.Future[Any]:
        fields["id"], fields["lease"], fields["delivery"] = self.id, self.record.lease, self.record.deliveries
        return self.link.run_with(script, fields)

    def _step_with(self, script: str, values: dict[str, Parts], **fields: Any) -> Awaitable[Any]:
        lease, number = self.record.lease, self.record.deliveries
        return large_values.run(self.link, script, values, id=self.id, lease=lease, delivery=number, **fields)

    async def complete(self, result: bytes, *, is_error: bool) -> State | None:
        if uris := linked_uris(result):  # first, since the caller may read one as soon as it has the result
            await linked_resources.note(self.link.home, self.record.server, self.record.agent, uris, self.record.user)
        raises = is_error and self.record.raise_on_error
        head = _OUTCOME_HEAD % (msgspec.json.encode(self.id), b"FAILURE" if raises else b"SUCCESS")
        if raises:
            head += _as_exception(self.record, result) + b',"tool_result":'
        outcome: dict[str, Parts] = {"outcome": (head, result, b"}")}
        return _state(await self._step_with("delivery/finish", outcome, in_order=False, is_error=is_error or None))

    async def fail(self, error: ToolqError, tool: Tool | None) -> State | None:
        state = await self._step(
            "delivery/finish",
            worker=self.worker,
            summary=encode_summary(tool.summary) if tool else None,
            code=error.code,
            message=error.message.encode(errors="replace"),
            retry_after=error.retry_after,
            upstream=msgspec.json.encode(error.upstream) if error.upstream else None,
            unsent=None if error.may_have_run else 1,
        )
        return _state(state)

    async def release(self, *, note: str | None = None, to: str | None = None, delay: float = 0) -> State | None:
        """Hands back a call that didn't reach its server. `note` explains the wait, should it expire.

        With a `delay`, no worker gets it for that many seconds, and other calls pass it, except those of its session.
        Its queue timeout runs on meanwhile.
        """
        delay_ms = math.ceil(min(delay, _LONGEST_DELAY) * 1000) if delay > 0 else None
        return _state(await self._step("delivery/release", note=note, to=to, delay_ms=delay_ms))

    async def abandon(self, cause: str) -> State | None:
        """Gives up on a call that may have reached its server."""
        return _state(await self._step("delivery/release", cause=cause))

    async def set_aside(self, damage: str) -> State | None:
        """Gives up on a call that can't be run as it is stored."""
        return _state(await self._step("delivery/release", damage=damage))


class Capacity(NamedTuple):
    """How many of one server's calls a worker can start. With no slots, `take` only counts the waiting calls."""

    slots: int
    free_sessions: int | None = None  # for new sessions, if the server has any
    rate: Rate | None = None
    user_slots: int | None = None  # the most for one user, if each has a connection of their own
    full_users: frozenset[str] = frozenset()  # those who have no room for now


class Take(NamedTuple):
    waiting: int  # above 0 if more calls may be waiting; their number, if the worker had no slots
    deliveries: list[Delivery]
    has_messages: bool  # Celery messages wait in the server's inlets
    again_after: float | None  # seconds until the worker should ask again, if calls wait only for time to pass
    occupied: int  # how many of the keys that a worker watches exist


async def take(
    link: Link, lease: str, worker: str, server: str, capacity: Capacity, policy: str, *, has_adopted: bool = True
) -> Take | None:
    """Takes waiting calls under the lease. Returns None if the worker's `policy` stamp is out of date.

    Unless the worker `has_adopted` messages just now, it gets no calls while some wait, as they may be more urgent.
    """
    reply = await link.run(
        "delivery/take",
        lease=lease,
        server=server,
        policy=policy,
        has_adopted=has_adopted or None,
        free_slots=capacity.slots,
        free_sessions=capacity.free_sessions,
        user_slots=capacity.user_slots,
        full_users=list(capacity.full_users) or None,
        rate=capacity.rate.count if capacity.rate else None,
        rate_ms=capacity.rate.span_ms if capacity.rate else None,
    )
    if reply is None:
        return None
    waiting, found, inlets, queues, again_ms = reply
    calls = (_delivery(link, lease, worker, *found[at : at + 3]) for at in range(0, len(found), 3))
    return Take(waiting, list(filter(None, calls)), bool(inlets), again_ms and again_ms / 1000, inlets + queues)


def handed_over(link: Link, worker: str, message: bytes) -> Delivery | None:
    """Decodes a call that Redis published to an idle worker."""
    call_id, _, packed = message.partition(b"\n")
    return _delivery(link, "", worker, call_id, packed, None)


def _delivery(
    link: Link, lease: str, worker: str, stored_id: bytes, packed: bytes, slot: list[Any] | None
) -> Delivery | None:
    call_id = stored_id.decode(errors="replace")
    try:
        record = decode_record(call_id, packed)
    except Interrupted:
        report = link.run("delivery/release", id=call_id, lease=lease, damage="A worker could not read its record.")
        report.add_done_callback(silence)
        return None
    session = SessionSlot(record.session, slot[0].decode(), bool(slot[1])) if slot and record.session else None
    has_more = record.apart or record.approved or record.context
    return Delivery(link, worker, call_id, record, session, b"" if has_more else (record.arguments or "").encode())


def _as_exception(record: Record, result: bytes) -> bytes:
    """A tool's own failure as Celery stores an exception. The result itself follows it in the outcome."""
    message = f"{TOOL_ERROR}: {record.tool} reported a failure"
    if len(result) <= _LONGEST_QUOTED_RESULT:
        message += ": " + one_line(Result(msgspec.json.decode(result), decode_summary(record.summary)).text, 300)
    return msgspec.json.encode({"exc_type": "ToolqError", "exc_module": None, "exc_message": [message]})


def _as_float(number: float) -> float:
    return float(max(-1e300, min(number, 1e300)))


def _state(reply: bytes | None) -> State | None:
    return _STATES[reply] if reply else None
