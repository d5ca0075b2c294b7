"""What a caller does with calls: submit, read, find and cancel them."""

import asyncio
import hashlib
import heapq
import math
import os
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec

from toolq_broker.link import Link, Unanswered
from toolq_core.arguments import Arguments
from toolq_core.calls import CallContext, CallInfo, State, ToolFacts
from toolq_core.errors import BrokerUnavailable, Expired, InvalidArguments, ServerError, ToolqError, error_class
from toolq_core.limits import QueueTerms, Retention
from toolq_core.results import Result
from toolq_core.text import one_line
from toolq_core.tools import Tool

TOOLS_CALL = "tools/call"
LONGEST_SECONDS = 366 * 86_400
LONGEST_NAME = 200
_LONGEST_AUDITED = 4096


class Submission(NamedTuple):
    id: str
    tool: Tool
    arguments: Arguments
    terms: QueueTerms
    agent: str | None = None
    key: str | None = None
    timeout: float | None = None
    queue_timeout: float | None = None
    priority: int = 0
    session: str | None = None  # as `session_digest` gives it
    retry_of: str | None = None
    retried_by: str | None = None
    method: str = TOOLS_CALL
    is_prepaid: bool = False  # part of a request that its agent's rate has been charged for
    context: CallContext | None = None
    owner: str | None = None  # the MCP session that alone may answer its questions


def new_id() -> str:
    """Shaped like the UUIDs of Celery's own tasks, and several times quicker to make."""
    digits = os.urandom(16).hex()
    return f"{digits[:8]}-{digits[8:12]}-4{digits[13:16]}-a{digits[17:20]}-{digits[20:]}"


def key_digest(agent: str | None, key: object) -> str | None:
    if key is None:
        return None
    if not isinstance(key, str) or not key:
        raise InvalidArguments("An idempotency key must be a string, and not an empty one.")
    return hashlib.sha256(f"{agent or ''}\0{key}".encode(errors="backslashreplace")).hexdigest()[:40]


def session_digest(agent: str | None, name: object, server: str) -> str:
    """A session belongs to its agent, and has a connection to each stateful server that it calls."""
    named = f"{agent or ''}\0{checked_name('session', name)}\0{server}"
    return hashlib.sha256(named.encode()).hexdigest()[:40]


async def close_session(link: Link, agent: str | None, name: str, servers: Iterable[str]) -> bool:
    """Whether there was one. Its accepted calls run first."""
    return any(
        await asyncio.gather(*(link.run("close_session", id=session_digest(agent, name, each)) for each in servers))
    )


def milliseconds(name: str, seconds: object) -> int | None:
    if seconds is None:
        return None
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not 0 < seconds <= LONGEST_SECONDS:
        raise InvalidArguments(f"`{name}` must be a number of seconds above 0, and at most a year.")
    return math.ceil(seconds * 1000)


def checked_name(what: str, name: object) -> str:
    if not isinstance(name, str) or not 0 < len(name) <= LONGEST_NAME or not name.isprintable():
        raise InvalidArguments(f"The {what} must be printable text of 1 to {LONGEST_NAME} characters.")
    return name


@lru_cache(maxsize=4096)
def encode_facts(facts: ToolFacts) -> bytes:
    return msgspec.json.encode(facts)


async def submit(link: Link, call: Submission, notify: str | None) -> tuple[str, bool]:
    """The accepted call's id, and whether this made it. If so, its end is announced on channel `notify`."""
    if call.priority not in range(10):
        raise InvalidArguments("`priority` must be a whole number from 0, the first, to 9.")
    try:
        verdict, call_id, *refusal = await link.run(
            "submit",
            id=call.id,
            server=call.tool.server,
            tool=call.tool.name,
            facts=encode_facts(call.tool.facts),
            method=call.method,
            context=msgspec.json.encode(call.context) if call.context else None,
            owner=call.owner,
            arguments=call.arguments.json,
            digest=call.arguments.digest,
            agent=call.agent,
            key=key_digest(call.agent, call.key),
            priority=int(call.priority) or None,
            timeout=milliseconds("timeout", call.timeout),
            queue_timeout=milliseconds("queue_timeout", call.queue_timeout) or call.terms.queue_timeout_ms,
            is_firm=1 if call.queue_timeout else None,
            max_queued=call.terms.max_queued,
            session=call.session,
            is_prepaid=1 if call.is_prepaid else None,
            notify=notify,
            retry_of=call.retry_of,
            by=call.retried_by,
        )
    except Unanswered as error:
        raise _maybe_accepted(call.id, error.message) from None
    if verdict in (b"accepted", b"existing"):
        return call_id.decode(), verdict == b"accepted"
    if verdict == b"unknown":
        raise _maybe_accepted(call.id, "The connection to Redis broke for longer than calls are kept.")
    kind, (message, retry_after) = error_class(verdict.decode()), refusal
    raise kind(
        message.decode(),
        call_id=call_id.decode(),
        may_have_run=kind is Expired,
        retry_after=retry_after and float(retry_after),
    )


async def audit_refusal(
    link: Link, error: ToolqError, name: str, tool: Tool | None, agent: str | None, arguments: Arguments | None
) -> None:
    """Puts on the audit trail a call that its own client refused."""
    error.call_id = new_id()
    await link.run(
        "submit",
        id=error.call_id,
        server=tool.server if tool else "",
        tool=one_line(name, LONGEST_NAME),
        facts=encode_facts(tool.facts) if tool else None,
        agent=agent,
        digest=arguments.digest if arguments else None,
        arguments=arguments.json[:_LONGEST_AUDITED] if arguments else None,
        code=error.code,
        message="",
    )


def _maybe_accepted(call_id: str, cause: str) -> BrokerUnavailable:
    return BrokerUnavailable(
        f"{cause} Call {call_id} may have been accepted; ask for it before you send it again.",
        call_id=call_id,
        may_have_run=True,
    )


async def cancel(link: Link, call_id: str, *, spare_running: bool = False, by: str | None = None) -> State | None:
    """The call's state afterwards. None if it has no record; a Celery message with that id won't run."""
    state = await link.run("cancel", id=call_id, spare_running=1 if spare_running else None, by=by)
    return State(state.decode()) if state else None


_INFO_FIELDS = msgspec.structs.fields(CallInfo)[1:]


async def read_info(link: Link, call_id: str) -> CallInfo | None:
    names = (field.name for field in _INFO_FIELDS)
    asking, *values = await link.command("HMGET", link.keys.call + call_id, "asking", *names)
    if values[0] is None:
        return None
    stored = {
        field.encode_name: value.decode(errors="replace")
        for field, value in zip(_INFO_FIELDS, values, strict=True)
        if value is not None
    }
    # To the transitions, a call that waits for an answer is one that is running.
    stored |= {"state": State.INPUT_REQUIRED} if int(asking or 0) else {}
    return msgspec.convert(stored | {"id": call_id}, CallInfo, strict=False)


async def read_questions(link: Link, call_id: str) -> dict[str, Any]:
    stored = await link.command("HGETALL", link.keys.questions + call_id)
    return {
        name.decode(): msgspec.json.decode(text) for name, text in sorted(zip(stored[::2], stored[1::2], strict=True))
    }


async def answer(
    link: Link, call_id: str, answers: Mapping[str, object], *, agent: str | None, owner: str | None = None
) -> bool:
    """Each answer has a `result` or an `error`. False if one of their questions isn't open to this caller."""
    taken = [
        link.run("answer", id=call_id, name=name, answer=msgspec.json.encode(given), agent=agent, owner=owner)
        for name, given in answers.items()
    ]
    return all(await asyncio.gather(*taken))


async def read_results_ms(link: Link) -> int:
    return int(await link.command("HGET", link.keys.retention, "results_ms") or Retention().results_ms)


class Order(NamedTuple):
    """What a call was asked to do. A completed call's arguments aren't kept."""

    arguments: bytes | None
    bound_arguments: bytes | None  # what hooks made of them, if the call was held
    timeout: float | None
    priority: int
    session: str | None

    @property
    def arguments_to_run(self) -> bytes | None:
        return self.bound_arguments or self.arguments


async def read_order(link: Link, call_id: str) -> Order:
    arguments, bound, timeout, priority, session = await link.command("HMGET", link.keys.call + call_id, *Order._fields)
    return Order(arguments, bound, timeout and int(timeout) / 1000, int(priority or 0), session and session.decode())


async def read_infos(link: Link, ids: Iterable[str]) -> list[CallInfo]:
    """Of those that are still kept."""
    return list(filter(None, await asyncio.gather(*(read_info(link, call_id) for call_id in ids))))


class _Outcome(msgspec.Struct):
    result: dict[str, Any]


_decode_outcome = msgspec.json.Decoder(_Outcome).decode


async def read_result(
    link: Link, call_id: str, *, outcome: bytes = b"", facts: ToolFacts | None = None
) -> Result | None:
    """A completed call's result. `outcome` is what was announced of it: itself, its size, or nothing."""
    if not outcome.startswith(b"{"):
        outcome = await link.for_size(int(outcome or 0)).command("GET", link.keys.outcome + call_id)
    if not outcome:
        return None
    try:
        raw = _decode_outcome(outcome).result
    except msgspec.ValidationError as error:
        raise ServerError(f"The result can't be read: {error}.", call_id=call_id, may_have_run=True) from None
    return Result(raw, facts or await _read_facts(link, call_id), call_id)


async def read_late_result(link: Link, call_id: str) -> Result | None:
    """What the server really answered to an interrupted call, if its worker came back with it."""
    late = await link.command("HGET", link.keys.call + call_id, "late_result")
    return Result(msgspec.json.decode(late), await _read_facts(link, call_id), call_id) if late else None


async def _read_facts(link: Link, call_id: str) -> ToolFacts:
    stored = await link.command("HGET", link.keys.call + call_id, "facts")
    return msgspec.json.decode(stored or b"{}", type=ToolFacts)


async def find(
    link: Link, *, state: State | None, server: str | None, agent: str | None, since: float | None, limit: int | None
) -> list[str]:
    """The ids of the matching calls, the newest first. It reads every record of the states asked for."""
    found: dict[bytes, int] = {}
    by_finality = ("open", "finished") if state is None else ("finished" if state.final else "open",)
    for index in ("held",) if state is State.HELD else by_finality:
        cursor = None
        while cursor != b"0":
            cursor, page = await link.run(
                "find",
                cursor=cursor or 0,
                index=index,
                state=state and state.value,
                server=server,
                agent=agent,
                since=since and since * 1000,
            )
            found.update((call_id, created) for created, call_id in page)
            if limit is not None:
                found = dict(_newest(found.items(), limit))
    return [call_id.decode() for call_id, _ in _newest(found.items(), len(found))]


def _newest(calls: Iterable[tuple[bytes, int]], count: int) -> list[tuple[bytes, int]]:
    return heapq.nlargest(count, calls, key=lambda call: call[1])
