"""A call: what its caller asks for, the states that it goes through, and what is on record about it."""

import fnmatch
import hashlib
import math
import os
import re
from collections.abc import Collection, Mapping
from contextvars import ContextVar
from enum import StrEnum
from typing import Any, NamedTuple, Self

import msgspec

from toolq_core.errors import InvalidArguments, ToolqError, UnknownCall, error_class
from toolq_core.names import checked_name

TOOLS_CALL = "tools/call"

_PRIORITIES = range(10)
_LONGEST_SECONDS = 366 * 86_400
_START_OF_A_UUID = re.compile(r"[0-9a-f]{4,8}(-[0-9a-f-]{0,26})?")

# Log lines carry the id of the call that the current task works on.
current_call: ContextVar[str | None] = ContextVar("current_call", default=None)


def new_id() -> str:
    """A random id in the shape of a UUID, as Celery's are. It is several times quicker to make than with `uuid4`."""
    return as_uuid(os.urandom(16).hex())


def step_id(parent: str, created: int, number: int) -> str:
    """The id of a call's step. They are numbered from 1, and any worker that sends one gives it the same id.

    A caller may use an id again once it is forgotten. `created` keeps that call's steps apart from the earlier one's.
    """
    return as_uuid(hashlib.sha256(f"step {number} of {parent} at {created}".encode()).hexdigest())


def as_uuid(digits: str) -> str:
    return f"{digits[:8]}-{digits[8:12]}-4{digits[13:16]}-a{digits[17:20]}-{digits[20:32]}"


class State(StrEnum):
    """Where a call is in its life. Each member equals its name in lower case, such as `"queued"`.

    Attributes:
        SCHEDULED: It waits for the time that its Celery message names.
        QUEUED: It waits for a worker.
        HELD: It waits for a person's approval.
        RUNNING: A worker has claimed it, and its server may have it.
        INPUT_REQUIRED: Its server has asked a question, and waits for the answer.
        WAITING: It is a script that waits for its steps. No worker has it meanwhile.
        COMPLETED: It has a result, which may be the tool's own error.
        FAILED: It has a toolq error instead of a result.
        CANCELLED: Its caller or an operator cancelled it.
        INTERRUPTED: A crash cut it short, and nobody knows whether the tool ran.
    """

    SCHEDULED = "scheduled"
    QUEUED = "queued"
    HELD = "held"
    RUNNING = "running"
    INPUT_REQUIRED = "input_required"
    WAITING = "waiting"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"
    INTERRUPTED = "interrupted"

    @property
    def final(self) -> bool:
        """Whether the call has ended. A final state never changes."""
        return self in _FINAL


_FINAL = {State.COMPLETED, State.FAILED, State.CANCELLED, State.INTERRUPTED}


class ToolSummary(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    """What a record keeps about its tool, so that it can be audited and rendered when the tool is gone."""

    remote_tool_name: str | None = None
    transport: str | None = None
    risk: str | None = None
    max_output_bytes: int | None = None
    risk_source: str | None = None
    renamed_to: str | None = None
    shape: str | None = None  # a digest of its fixed values and defaults
    fixed: tuple[str, ...] = ()  # the names of its fixed arguments


class CallContext(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    """What the server is told of a caller: its capabilities, its log level and its trace context."""

    capabilities: dict[str, Any] = {}
    log_level: str | None = None
    is_legacy: bool = False  # it has capabilities, and is an MCP client of a 2025 revision
    takes_rounds: bool = False  # the caller itself sends the request again after an `input_required` result
    wants_defaults: bool = False  # toolq completes its answers to forms, which an MCP client does for itself
    round_params: dict[str, Any] = {}
    meta: dict[str, str] = {}  # trace context

    @classmethod
    def answering(cls, kinds: Collection[str], meta: dict[str, str]) -> Self:
        """The context of toolq's own clients, which name the kinds of question that they answer."""
        return cls({kind: {} for kind in kinds}, log_level="info", wants_defaults="elicitation" in kinds, meta=meta)


DEFAULT_CONTEXT = CallContext(log_level="info")


class CallOptions(msgspec.Struct, frozen=True, gc=False):
    """What a caller may say about a call. `AsyncClient.submit` describes each option."""

    key: str | None = None
    timeout: float | None = None
    queue_timeout: float | None = None
    priority: int = 0
    session: str | None = None
    user: str | None = None

    @classmethod
    def among(cls, parameters: Mapping[str, Any]) -> dict[str, Any]:
        """Picks the options out of the `locals()` of a function whose parameters have the same names."""
        return {name: parameters[name] for name in cls.__struct_fields__}

    def check(self) -> None:
        """Raises `InvalidArguments`, naming the option that is wrong."""
        if self.priority not in _PRIORITIES:
            raise InvalidArguments("`priority` must be a whole number from 0, the first, to 9.")
        if self.key is not None:
            checked_key(self.key)
        if self.user is not None:
            checked_name("user", self.user)
        if self.timeout is not None or self.queue_timeout is not None:
            milliseconds("timeout", self.timeout)
            milliseconds("queue_timeout", self.queue_timeout)


def checked_key(key: object) -> str:
    if not isinstance(key, str) or not key:
        raise InvalidArguments("An idempotency key must be a string, and not an empty one.")
    return key


def milliseconds(name: str, seconds: object) -> int | None:
    if seconds is None:
        return None
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not 0 < seconds <= _LONGEST_SECONDS:
        raise InvalidArguments(f"`{name}` must be a number of seconds above 0, and at most a year.")
    return math.ceil(seconds * 1000)


class CallRequest(msgspec.Struct):
    """A call as its caller asks for it. Nothing in it has been checked yet.

    A request for a resource or a prompt is a call too. Its `name` is then the MCP method, and it names its `server`.
    """

    agent: str | None
    name: str
    arguments: object
    options: CallOptions = CallOptions()
    server: str | None = None
    context: CallContext | None = None
    owner: str | None = None  # the MCP session that alone may answer the call's questions
    id: str = msgspec.field(default_factory=new_id)
    resent_after_ms: int | None = None  # the age of an earlier sending of this request, which may have got through
    parent: str | None = None  # the call that makes this one, as a step of its own work

    @property
    def method(self) -> str:
        return self.name if self.server else TOOLS_CALL


def tool_pattern(typed: str | None) -> str | None:
    """What an operator means by a filter on tools. A bare word finds the tools whose names contain it."""
    return f"*{typed}*" if typed and not any(sign in typed for sign in ("*", "?", "[", "__")) else typed


class CallFilter(NamedTuple):
    """Which stored calls to find. `AsyncClient.calls` describes each field. An empty `agent` or `user` means none."""

    state: State | None = None
    server: str | None = None
    agent: str | None = None
    since: float | None = None
    user: str | None = None
    tool: str | None = None
    key: str | None = None
    code: str | None = None
    tool_errors: bool = False
    parent: str | None = None

    def matches(self, info: "CallInfo") -> bool:
        """Leaves out `key`, of which a `CallInfo` says nothing."""
        return (
            self.state in (None, info.state)
            and self.server in (None, info.server)
            and self.agent in (None, info.agent or "")
            and self.user in (None, info.user or "")
            and self.parent in (None, info.parent)
            and self.code in (None, info.code)
            and (info.is_error or not self.tool_errors)
            and info.created >= (self.since or 0) * 1000
            and (self.tool is None or fnmatch.fnmatchcase(info.tool, self.tool))
        )


class CallInfo(msgspec.Struct, frozen=True, rename="camel"):
    """A call's record, without its arguments and its result. Times are milliseconds since the epoch, on Redis's clock.

    Attributes:
        id: The call's id.
        state: Its state when the record was read.
        server: The name of its server.
        tool: The tool's public name.
        created: When the call was accepted.
        agent: The agent that made it, if that has a name.
        attempt: How many times it may have reached the server.
        worker: The worker that last worked on it.
        started: When its last attempt began.
        finished: When it reached a final state.
        code: Its error's code, if it ended without a result.
        message: That error's message.
        retry_after: The seconds after which a new call is worth trying, if the error says.
        retry_of: The id of the call that this one retries.
        retried_as: The id of the call that retries this one.
        same_as: For a Celery message that repeated a key, the id of the call that has the key.
        decided_by: The operator who approved or denied it.
        held_digest: The SHA-256 of the arguments that were held for approval.
        upstream: The server's own JSON-RPC error as JSON text, if that is why the call failed.
        user: The person that the agent made it for, if it named one.
        is_error: Whether it completed with a result in which the tool reports its own failure.
        held_until: While it is held, when it expires unless someone decides on it.
        has_late_result: Whether it was interrupted, and its worker then came back with the result. Its tool did run.
        dismissed_by: The operator who said that this interrupted call has been dealt with.
        parent: The id of the script that made it, if it is a step of one.
        held_reason: Why it was held, if a rule on its arguments was the cause.
    """

    id: str
    state: State
    server: str
    tool: str
    created: int
    agent: str | None = None
    attempt: int = 0
    worker: str | None = None
    started: int | None = None
    finished: int | None = None
    code: str | None = None
    message: str | None = None
    retry_after: float | None = None
    retry_of: str | None = None
    retried_as: str | None = None
    same_as: str | None = None
    decided_by: str | None = None
    held_digest: str | None = None
    upstream: str | None = None
    user: str | None = None
    is_error: bool = False
    held_until: int | None = None
    has_late_result: bool = False
    dismissed_by: str | None = None
    parent: str | None = None
    held_reason: str | None = None

    @property
    def may_have_run(self) -> bool:
        """Whether the call may have reached its server. If not, it is safe to make it again."""
        return self.attempt > 0

    def to_json(self) -> dict[str, Any]:
        """Returns the record as `toolq calls --json` prints it, with keys in camel case."""
        return {**msgspec.to_builtins(self), "mayHaveRun": self.may_have_run}

    @property
    def error(self) -> ToolqError | None:
        """The error that `result()` would raise. It is None for a call that is open or has completed."""
        if self.code is None:
            return None
        error = error_class(self.code)(
            self.message or self.code, call_id=self.id, may_have_run=self.may_have_run, retry_after=self.retry_after
        )
        error.upstream = msgspec.json.decode(self.upstream) if self.upstream else None
        return error


def unknown_call(call_id: str, advice: str = "") -> UnknownCall:
    why = "the id is wrong, the call is past retention, or Redis lost its data."
    if _START_OF_A_UUID.fullmatch(call_id):
        advice += " If that is only the start of an id, give all of it."
    advice = advice or " An operator may still find it with `toolq show`."
    return UnknownCall(f"Redis has no call {call_id}: {why}{advice}", call_id=call_id, may_have_run=True)
