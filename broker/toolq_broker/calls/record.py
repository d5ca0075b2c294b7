"""A call's record as Redis stores it, and reading it with its payloads."""

from functools import lru_cache
from itertools import compress, repeat
from typing import Any

import msgspec

from toolq_broker.partitions import placement
from toolq_broker.redis import large_values, scripts
from toolq_broker.redis.link import Link
from toolq_broker.redis.replication import Needs
from toolq_core.calls import TOOLS_CALL, CallInfo, State, ToolSummary
from toolq_core.errors import Interrupted

_IN_ORDER = (
    *("lane", "lease", "deliveries", "deadline", "state", "attempt", "started", "worker", "repeatable", "summary"),
    *("common", "created", "finished", "generation", "outcome_bytes", "waiters", "owner"),
    *("key", "digest", "arguments"),
)
_PLAIN_SUMMARY_FIELDS = 5
_COMMON = ("server", "tool", "agent", "user", "method", "priority", "timeout_ms", "wait", "is_task", "is_bridged")


class Record(msgspec.Struct, omit_defaults=True, kw_only=True, gc=False):
    """A call, as calls/lib/layout.lua stores it. A caller's new field is added here, and needs no Lua.

    Lua keeps numbers to 14 digits. Scripts have a few more fields for themselves. Times are in milliseconds.
    """

    # What the caller gives.
    server: str
    tool: str
    agent: str | None = None
    user: str | None = None
    method: str = TOOLS_CALL
    summary: str | None = None  # of the tool, once a catalog or a worker has known it
    digest: str | None = None  # of the arguments
    key: str | None = None  # a digest, as is the session
    key_mark: str | None = None  # a digest of the key's text alone, by which an operator finds the call
    session: str | None = None
    priority: int = 0
    timeout_ms: int | None = None
    wait: int | None = None  # the queue timeout
    is_firm: bool = False  # the caller set the queue timeout, so no pause extends it
    owner: str | None = None  # the MCP session that alone may answer its questions
    waiters: str | None = None  # the channels of the clients that wait for it
    retry_of: str | None = None
    retried_by: str | None = None  # who made this retry
    parent: str | None = None  # the call that made this one, as a step of its own work
    is_kept: bool = False  # its parent has yet to save what it made of the outcome, so retention doesn't start
    session_name: str | None = None  # of a script, for its steps

    # What a Celery message adds.
    is_task: bool = False
    is_bridged: bool = False  # it came from a Redis of Celery's own, to which its outcome must be sent
    eta: int | None = None
    expires: int | None = None
    lineage: str | None = None  # the ids of the tasks that it descends from, as JSON
    raise_on_error: bool = False  # to Celery, a result with `isError` is a failure

    # What scripts add.
    state: State | None = None
    created: int = 0
    arguments: str | None = None  # this and the next three are payloads, which are here if they are small
    context: str | None = None
    continuation: str | None = None
    approved: str | None = None
    apart: dict[str, int] = {}  # the size of each payload that has a key of its own
    same_as: str | None = None  # the call whose outcome this one takes, because a message repeated its key
    lease: str = ""
    deadline: int | None = None  # when it expires, if it still waits then
    deliveries: int = 0  # how many times a worker has been given it
    rate_ms: int | None = None  # the span of the server's rate, while the call counts against it
    delayed_until: int | None = None  # a worker has handed it back, and it is in no lane until then
    attempt: int = 0
    worker: str | None = None
    started: int | None = None
    cut_short: list[dict[str, Any]] = []  # each attempt that was sent again: its `worker`, `started` and `ended`
    steps: int = 0  # how many it has begun; `step_id` gives their ids
    kept_steps: str = ""  # the numbers of those that it has yet to let go of, with spaces between
    checkpoints: int = 0  # how many times it has been saved
    is_woken: bool = False  # it has waited for its steps, and goes on in the same attempt
    held_at: int | None = None
    held_digest: str | None = None
    held_reason: str | None = None
    decided_by: str | None = None
    finished: int | None = None
    generation: int = 0
    outcome_bytes: int = 0
    is_error: bool = False  # its result has `isError`
    was_refused: bool = False  # at its submission, so only the logs have a record of it
    code: str | None = None
    message: str | None = None
    retry_after: float | None = None
    upstream: str | None = None
    retried_as: str | None = None
    dismissed_by: str | None = None
    result: str | None = None  # only in the audit trail's copy: the start of the result
    is_unpublished: bool = False  # Celery's waiters have yet to be sent its large outcome

    @property
    def questions(self) -> list[str]:
        """The names of its open questions."""
        return sorted(name.removeprefix("question ") for name in self.apart if name.startswith("question "))

    @property
    def durations(self) -> tuple[int, int]:
        """For how many milliseconds a final call waited, and ran."""
        finished = self.finished or self.created
        started = self.started if self.attempt and self.started else finished
        return started - self.created, finished - started

    @property
    def held_until(self) -> int | None:
        return self.deadline if self.state is State.HELD else None

    @property
    def has_late_result(self) -> bool:
        return "late_result" in self.apart

    @property
    def arguments_to_send(self) -> str:
        """The name of that payload. Hooks may have changed the arguments of a call that was held."""
        return "approved" if self.has_payload("approved") else "arguments"

    def has_payload(self, name: str) -> bool:
        return name in self.apart or getattr(self, name) is not None

    def as_given(self) -> msgspec.Raw:
        """A new call's fields, as a script takes them."""
        return msgspec.Raw(scripts.encode(with_common(msgspec.to_builtins(self))))

    def info(self, call_id: str) -> CallInfo:
        fields = {name: getattr(self, name) for name in CallInfo.__struct_fields__[1:]}
        # Redis stores a call that waits for an answer as `running`.
        fields["state"] = State.INPUT_REQUIRED if self.questions else self.state
        return CallInfo(call_id, **fields)


def with_common(fields: dict[str, Any]) -> dict[str, Any]:
    """Moves the fields that many calls have alike into one, as a script takes them."""
    fields["common"] = _encode_common(*map(fields.pop, _COMMON, repeat(None)))
    if "key_mark" in fields:  # it shares a field, since one of its own would cost Lua time
        fields["digest"] = f"{fields.get('digest', '')} {fields.pop('key_mark')}"
    return fields


@lru_cache(maxsize=4096)
def _encode_common(*values: object) -> str:
    given = {name: value for name, value in zip(_COMMON, values, strict=True) if value is not None}
    return msgspec.json.encode(given).decode()


@lru_cache(maxsize=4096)
def _decode_common(text: str) -> dict[str, Any]:
    return msgspec.json.decode(text, type=dict[str, Any])


def unpack_fields(packed: bytes) -> dict[str, Any]:
    """Has those that only scripts know, too. The first tier's are text. Raises ValueError if the record is damaged."""
    *values, others = packed.decode(errors="replace").split("\0")
    if len(values) != len(_IN_ORDER):
        raise ValueError("it has the wrong number of fields")
    fields: dict[str, Any] = dict(compress(zip(_IN_ORDER, values, strict=False), values))
    fields |= _decode_common(fields.get("common", ""))
    if " " in fields.get("digest", ""):
        digest, fields["key_mark"] = fields.pop("digest").split(" ")
        fields |= {"digest": digest} if digest else {}
    if others:
        fields |= msgspec.json.decode(others, type=dict[str, Any])
    return fields


def outcome_bytes_of(packed: bytes) -> int:
    """Reads that field alone, which is faster. It is 0 if the call is open, or its record is damaged."""
    place = _IN_ORDER.index("outcome_bytes")
    size = b"".join(packed.split(b"\0", place + 1)[place : place + 1])
    return int(size) if size.isdigit() else 0


def unpack_record(packed: bytes) -> Record:
    """Raises ValueError if it is damaged."""
    return msgspec.convert(unpack_fields(packed), Record, strict=False)


def decode_record(call_id: str, packed: bytes) -> Record:
    try:
        if (record := unpack_record(packed)).state:
            return record
    except ValueError:
        pass
    message = f"The record of call {call_id} is damaged, and its tool may have run. See `toolq doctor`."
    raise Interrupted(message, call_id=call_id, may_have_run=True)


async def read_record(link: Link, call_id: str, needs: Needs | None = None) -> Record | None:
    link = await placement.of_call(link, call_id)
    # Unlike GET, this passes over a wrong type.
    [packed] = await link.command("MGET", link.keys.record + call_id, needs=needs)
    return decode_record(call_id, packed) if packed else None


async def read_payload(link: Link, call_id: str, record: Record, name: str) -> bytes | None:
    """Returns None if the call has no such payload, or it was deleted after the record was read."""
    if text := getattr(record, name, None):
        return str(text).encode()
    if size := record.apart.get(name):
        link = await placement.of_call(link, call_id)
        return await large_values.read(link.for_size(size), link.keys.payload_key(call_id, name)) or None
    return None


@lru_cache(maxsize=4096)
def encode_summary(summary: ToolSummary) -> str:
    fields = msgspec.structs.astuple(summary)
    is_reshaped = summary.renamed_to or summary.shape  # other tools' records are spared the fields about that
    return msgspec.json.encode(fields if is_reshaped else fields[:_PLAIN_SUMMARY_FIELDS]).decode()


@lru_cache(maxsize=4096)
def decode_summary(text: str | None) -> ToolSummary:
    fields = msgspec.json.decode(text or "[]")[: len(ToolSummary.__struct_fields__)]
    values: list[Any] = [tuple(each) if isinstance(each, list) else each for each in fields]
    return ToolSummary(*values)
