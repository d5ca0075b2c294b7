"""All that is known about one call, put together from its record and its entries in the audit trail."""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from toolq_broker.calls.record import Record
from toolq_broker.operate.audit import created_of
from toolq_core.backend import Json
from toolq_core.calls import CallInfo, State
from toolq_core.names import RUN_SCRIPT
from toolq_core.results import TOOL_ERROR

_LATE_RESULT = "Its worker came back later with the server's answer, so the tool did run."
_ADVICE = " Check its effects"  # how an interrupted call's message goes on


class Attempt(msgspec.Struct):
    """Times are in milliseconds. `outcome` is `cut_short`, or else the call's state."""

    worker: str | None
    started: int
    ended: int | None
    outcome: str


class Milestone(msgspec.Struct, omit_defaults=True):
    """`event` is `accepted`, `held`, `started`, `cut_short`, `refused`, a final state, or an audit entry's type."""

    time: int
    event: str
    by: str | None = None  # an operator, or a worker
    note: str | None = None


class CallStory(msgspec.Struct, rename="camel"):
    """A payload is None if it isn't kept, and is text if only its start is."""

    info: CallInfo
    timeline: list[Milestone]
    attempts: list[Attempt]
    actions: list[str]  # what an operator can do now: approve, deny, cancel, retry and dismiss
    is_in_redis: bool  # if not, it can no longer be waited for or retried
    arguments: Any = None
    result: Any = None
    late_result: Any = None
    steps: list[CallInfo] = []  # if it is a script; the oldest first
    warnings: list[str] = []  # why something may be missing

    @property
    def error_text(self) -> str | None:
        return explain(self.info)

    @property
    def code(self) -> str | None:
        """A script's code, if its arguments are kept whole."""
        code = self.arguments.get("code") if self.info.tool == RUN_SCRIPT and isinstance(self.arguments, dict) else None
        return code if isinstance(code, str) else None

    def to_json(self) -> Json:
        own: Json = msgspec.to_builtins(self)
        own["steps"] = [step.to_json() for step in self.steps]
        return self.info.to_json() | {name: value for name, value in own.items() if name != "info"}


def explain(info: CallInfo) -> str | None:
    """A call's error as it stands now: its own message if that is kept and still true, or else what its code means."""
    if not (error := info.error):
        return None
    if info.has_late_result:
        return _LATE_RESULT
    message = info.message or str(inspect.getdoc(type(error))).partition("\n")[0]
    return message.partition(_ADVICE)[0] if info.retried_as or info.dismissed_by else message


def info_of(entry: Json) -> CallInfo:
    """For a call's own entry in the audit trail."""
    started = (created := created_of(entry)) + entry["waitMs"]
    times = {"created": created, "started": started if entry["attempt"] else None, "finished": started + entry["runMs"]}
    return msgspec.convert({"tool": "", "server": entry.get("mcpServer", "")} | entry | times, CallInfo)


def with_later_facts(info: CallInfo, entries: Sequence[Json]) -> CallInfo:
    """Adds what has happened to a call since its own entry was written. Entries about others are passed over."""
    for entry in (each for each in entries if each.get("callId") == info.id):
        if entry["type"] == "call_retried":
            info = replace(info, retried_as=entry.get("retriedAs"))
        elif entry["type"] == "call_dismissed":
            info = replace(info, dismissed_by=entry.get("by"))
        elif entry["type"] == "late_result":
            info = replace(info, has_late_result=True)
    return info


def tell(call_id: str, record: Record | None, entries: Sequence[Json]) -> CallStory | None:
    """The entries are the call's, the oldest first. Its payloads in the story are those of the entries."""
    ends = [entry for entry in entries if entry["type"] == "call"]
    if not record and not ends:
        return None
    info = record.info(call_id) if record else info_of(ends[-1])
    # Celery's producers choose their own ids, so an earlier call may have had this one.
    entries = [entry for entry in entries if entry.get("created", _ms(entry)) >= info.created]
    ends = [entry for entry in entries if entry["type"] == "call"]
    own, info = ends[-1] if ends else {}, with_later_facts(info, entries)
    held_at, cut_short = (record.held_at, record.cut_short) if record else (own.get("heldAt"), own.get("cutShort", ()))
    attempts = [Attempt(each.get("worker"), each["started"], each["ended"], "cut_short") for each in cut_short]
    if info.started and info.attempt > len(attempts) and not info.same_as:
        attempts.append(Attempt(info.worker, info.started, info.finished, info.state))
    timeline = sorted(_milestones(info, held_at, attempts, entries, bool(own.get("wasRefused"))), key=lambda m: m.time)
    late = next((entry.get("result") for entry in entries if entry["type"] == "late_result"), None)
    actions = list(_actions(info, record)) if record else []
    return CallStory(info, timeline, attempts, actions, bool(record), own.get("arguments"), own.get("result"), late)


def _milestones(
    info: CallInfo, held_at: int | None, attempts: list[Attempt], entries: Sequence[Json], was_refused: bool
) -> Iterator[Milestone]:
    """Those of one millisecond come in the order in which they can happen."""
    if was_refused:
        yield Milestone(info.created, "refused", note=info.code)
        return
    yield Milestone(info.created, "accepted", note=info.retry_of and f"as a retry of {info.retry_of}")
    if held_at:
        yield Milestone(held_at, "held")
    actions = [_as_milestone(entry) for entry in entries if entry["type"] != "call"]
    yield from (each for each in actions if each.event in ("call_approved", "call_denied"))
    for number, attempt in enumerate(attempts, 1):
        yield Milestone(attempt.started, "started", attempt.worker, f"attempt {number}")
        if attempt.ended and attempt.outcome == "cut_short":
            yield Milestone(attempt.ended, "cut_short", attempt.worker)
    yield from (each for each in actions if each.event == "call_cancelled")
    # A call that a restore or a failover has opened again ends a second time.
    ends = [info_of(entry) for entry in entries if entry["type"] == "call"]
    for end in {each.finished: each for each in (*ends, info) if each.finished}.values():
        note = TOOL_ERROR if end.is_error else end.code
        yield Milestone(end.finished or 0, end.state, note=note if note != end.state else None)
    yield from (each for each in actions if each.event not in ("call_approved", "call_denied", "call_cancelled"))


def _as_milestone(entry: Json) -> Milestone:
    note = f"as {entry['retriedAs']}" if "retriedAs" in entry else TOOL_ERROR if entry.get("isError") else None
    return Milestone(_ms(entry), entry["type"], entry.get("by"), entry.get("message", note))


def _actions(info: CallInfo, record: Record) -> Iterator[str]:
    if info.state is State.HELD:
        yield from ("approve", "deny")
    if not info.state.final:
        yield "cancel"
    if info.error and not info.retried_as and record.has_payload("arguments") and not record.steps:
        yield "retry"
    if info.state is State.INTERRUPTED and not (info.retried_as or info.dismissed_by):
        yield "dismiss"


def _ms(entry: Json) -> int:
    return round(float(entry["time"]) * 1000)
