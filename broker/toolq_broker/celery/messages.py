"""Reading the messages that plain Celery producers put in the inlets."""

import base64
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

import msgspec

from toolq_broker import tracing
from toolq_broker.calls.record import Record
from toolq_broker.calls.submit import fingerprint, key_digest, key_mark, session_digest, session_for_steps
from toolq_broker.redis.large_values import Parts
from toolq_core.arguments import NotAnObject, encode_arguments, encode_value
from toolq_core.backend import Json
from toolq_core.calls import DEFAULT_CONTEXT, milliseconds
from toolq_core.errors import InvalidArguments, TooLarge, ToolqError
from toolq_core.limits import Limits, QueueLimits
from toolq_core.names import checked_name
from toolq_core.text import one_line

TASK_NAME = "toolq.call"

_OPTIONS = ("agent", "user", "key", "session", "timeout", "raise_on_error")
_CONTINUATIONS = ("callbacks", "errbacks", "chain", "chord")
_UNREADABLE = (ValueError, RecursionError)


class Envelope(msgspec.Struct):
    body: str
    content_type: str = msgspec.field(name="content-type", default="application/json")
    headers: Json | None = None
    properties: Json | None = None

    def payload(self) -> Any:
        if self.content_type != "application/json" or (self.headers or {}).get("compression"):
            raise ValueError("its body isn't plain JSON")
        encoded = (self.properties or {}).get("body_encoding") == "base64"
        return msgspec.json.decode(base64.b64decode(self.body) if encoded else self.body)


@dataclass
class TaskMessage:
    """What a Celery message asks for. A bad one has the error to fail its call with, and may have no id."""

    call: Record
    id: str | None = None
    payloads: dict[str, Parts] = field(default_factory=dict)
    error: ToolqError | None = None
    is_malformed: bool = False

    @property
    def fingerprint(self) -> str | None:
        return fingerprint(self.call) if self.call.key else None


def read_message(stored: bytes, server: str, queue_limits: QueueLimits, limits: Limits) -> TaskMessage:
    message = TaskMessage(Record(server=server, tool="", wait=queue_limits.queue_timeout_ms, is_task=True))
    try:
        envelope = msgspec.json.decode(stored, type=Envelope)
        headers = envelope.headers or {}
        if "task" in headers:
            message.id = _task_id(headers)
        headers, args, kwargs, embed = _split(headers, envelope.payload())
        message.id = _task_id(headers)
        _read_workflow(headers, embed, message)
        if headers.get("task") != TASK_NAME:
            raise ValueError(f"its task is {headers.get('task')!r}, and this queue runs only {TASK_NAME}")
        _read_call(headers, args, kwargs, limits, message)
        message.call.session_name = session_for_steps(server, kwargs.get("session"))
        if queue_limits.has_sessions and kwargs.get("session") is not None:
            message.call.session = session_digest(message.call.agent, kwargs["session"], server, message.call.user)
    except _UNREADABLE as error:
        kind = TooLarge if isinstance(error, RecursionError) else InvalidArguments
        message.error = kind(f"The Celery message is malformed: {one_line(str(error), 300)}.")
        message.is_malformed = True
    except ToolqError as error:
        message.error = error
    return message


def _task_id(headers: Json) -> str:
    try:
        return checked_name("task id", headers.get("id"))
    except InvalidArguments:
        raise ValueError("it has no usable id") from None


def _split(headers: Json, body: object) -> tuple[Json, list[Any], Json, Any]:
    match body:
        case [list(args), dict() | None as kwargs, dict() | None as embed]:
            return headers, args, kwargs or {}, embed or {}
        case dict():  # Celery's first protocol
            merged = {"group": body.get("taskset"), **body, **headers}
            return _split(merged, [body.get("args", []), body.get("kwargs"), body])
    raise ValueError("its body isn't [args, kwargs, embed]")


def _read_workflow(headers: Json, embed: Json, message: TaskMessage) -> None:
    lineage = {name: str(headers[name])[:200] for name in ("root_id", "parent_id") if headers.get(name)}
    if lineage.get("parent_id"):
        message.call.lineage = msgspec.json.encode(lineage).decode()
    if continuation := {name: embed[name] for name in _CONTINUATIONS if embed.get(name)}:
        place = {name: headers.get(name) for name in ("group", "group_index")}
        message.payloads["continuation"] = (msgspec.json.encode(continuation | lineage | place),)


def _read_call(headers: Json, args: list[Any], kwargs: Json, limits: Limits, message: TaskMessage) -> None:
    if not 1 <= len(args) <= 2 or not isinstance(args[0], str):
        raise InvalidArguments(
            f"{TASK_NAME} takes a tool's name and its arguments. In a chain, make its signature immutable."
        )
    call = message.call
    call.tool = checked_name("tool's name", args[0])
    if unknown := kwargs.keys() - _OPTIONS:
        raise InvalidArguments(f"{TASK_NAME} has no option {min(unknown)[:80]!r}; it has {', '.join(_OPTIONS)}.")
    call.agent = None if kwargs.get("agent") is None else checked_name("agent", kwargs["agent"])
    call.user = None if kwargs.get("user") is None else checked_name("user", kwargs["user"])
    time_limits = headers.get("timelimit")
    time_limit = next(filter(None, time_limits), None) if isinstance(time_limits, list) else None
    call.timeout_ms = milliseconds("timeout", kwargs.get("timeout", time_limit))
    call.eta, call.expires = _epoch_ms(headers.get("eta")), _epoch_ms(headers.get("expires"))
    if trace := tracing.context_in(headers):
        message.payloads["context"] = (msgspec.json.encode(msgspec.structs.replace(DEFAULT_CONTEXT, meta=trace)),)
    call.key = key_digest(call.agent, kwargs.get("key"), call.user)
    call.key_mark = key_mark(kwargs["key"]) if call.key else None
    if not isinstance(kwargs.get("raise_on_error"), bool | None):
        raise InvalidArguments("`raise_on_error` must be true or false.")
    call.raise_on_error = bool(kwargs.get("raise_on_error"))
    try:
        arguments = encode_arguments(args[1] if len(args) == 2 else {}, limits)
    except NotAnObject:
        # Whether they are refused depends on the tool's schema, so the worker that runs the call decides.
        arguments = encode_value(args[1], limits)
    call.digest, message.payloads["arguments"] = arguments.digest, (arguments.json,)


def _epoch_ms(text: object) -> int | None:
    if text is None:
        return None
    moment = datetime.fromisoformat(str(text))
    return int((moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp() * 1000)
