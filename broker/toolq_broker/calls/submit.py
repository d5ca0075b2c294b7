"""Submitting a call. Once Redis has accepted it, it will reach a final state."""

import hashlib
from base64 import b64encode
from collections.abc import Awaitable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from toolq_broker.calls.record import Record, encode_summary, read_record
from toolq_broker.partitions import placement, quotas
from toolq_broker.redis import large_values
from toolq_broker.redis.large_values import Parts
from toolq_broker.redis.link import Link
from toolq_broker.redis.sender import Unanswered
from toolq_broker.storage.usage import tidy
from toolq_core.arguments import Arguments
from toolq_core.calls import CallRequest, ToolSummary, checked_key, milliseconds, new_id
from toolq_core.errors import BrokerUnavailable, Expired, KeyConflict, Overloaded, ToolqError, error_class
from toolq_core.limits import QueueLimits
from toolq_core.names import LONGEST_NAME, SCRIPTS_SERVER, caller_scope, checked_name
from toolq_core.policy import AgentPolicy
from toolq_core.text import one_line
from toolq_core.tools import Tool

_LONGEST_AUDITED = 8192
_FINGERPRINT_LENGTH = 8  # as in lib/idempotency.lua


class AsStep(NamedTuple):
    """What a worker adds when it submits a step for the call that it runs."""

    saved_at: int  # when Redis last confirmed that the parent is this worker's
    is_only_one: bool  # no other step is open, so this one takes its parent's place under maxPending
    patience_ms: int  # if a limit refuses it for no longer than this, it will be sent again


class Submission(msgspec.Struct, frozen=True):
    """A request that has been checked against the catalog, with what was looked up there."""

    request: CallRequest
    tool: Tool
    arguments: Arguments
    queue_limits: QueueLimits
    session: str | None = None  # as `session_digest` gives it
    retry_of: str | None = None
    key_mark: str | None = None  # of the call that it retries
    retried_by: str | None = None
    is_prepaid: bool = False  # it is part of a larger request, which the agent's rate has been charged for
    agent_policy: AgentPolicy | None = None
    as_step: AsStep | None = None

    @property
    def summary(self) -> ToolSummary | None:
        """None if the tool is a stand-in for one that isn't listed yet. The worker then puts it in the record."""
        return self.tool.summary if self.tool.transport or self.request.server else None


async def submit(link: Link, call: Submission, notify: str | None) -> tuple[str, bool]:
    """Returns the accepted call's id, and whether the call is new.

    If the idempotency key was used before, the id is the earlier call's. Redis announces a new call's end on the
    channel `notify`.
    """
    request, record = call.request, _new_record(call, notify)
    link = await placement.of_server(link, call.tool.server)
    placement.note_call(link, request.id)
    charged = await quotas.charge(link, request.id, record, call.agent_policy, is_prepaid=call.is_prepaid)
    try:
        reply = await _send(link, call, record, charged)
    except Unanswered as error:
        raise _maybe_accepted(request.id, error.message) from None
    if reply == b"accepted":
        return request.id, True
    verdict, call_id, *refusal = reply
    placement.note_call(link, call_id.decode())
    if (verdict, call_id.decode()) == (b"existing", request.id):
        await _require_same_call(link, request.id, record)
        return request.id, False
    await quotas.refund(link, request.id, record, charged)
    if verdict == b"existing":
        return call_id.decode(), False
    if verdict == b"unknown":
        raise _maybe_accepted(request.id, "The connection to Redis broke for longer than calls are kept.")
    if verdict == b"full":
        with suppress(BrokerUnavailable):
            await tidy(link, is_full=True)
        message = "Redis is out of memory. Try again later, or raise its maxmemory."
        raise Overloaded(message, call_id=request.id, retry_after=1.0)
    kind, (words, retry_after) = error_class(verdict.decode()), refusal
    seconds = retry_after and float(retry_after)
    raise kind(
        words.decode(errors="replace"), call_id=call_id.decode(), may_have_run=kind is Expired, retry_after=seconds
    )


def _new_record(call: Submission, notify: str | None) -> Record:
    request, options = call.request, call.request.options
    options.check()
    return Record(
        server=call.tool.server,
        tool=call.tool.name,
        agent=request.agent,
        user=options.user,
        method=request.method,
        summary=encode_summary(call.tool.summary),
        digest=call.arguments.digest,
        key=key_digest(request.agent, options.key, options.user),
        key_mark=key_mark(options.key) if options.key else call.key_mark,
        session=call.session,
        priority=int(options.priority),
        timeout_ms=milliseconds("timeout", options.timeout),
        wait=milliseconds("queue_timeout", options.queue_timeout) or call.queue_limits.queue_timeout_ms,
        is_firm=bool(options.queue_timeout),
        owner=request.owner,
        waiters=notify,
        retry_of=call.retry_of,
        retried_by=call.retried_by,
        parent=request.parent,
        is_kept=call.as_step is not None,
        session_name=session_for_steps(call.tool.server, options.session),
    )


def _send(link: Link, call: Submission, record: Record, charged: Mapping[str, Any]) -> Awaitable[Any]:
    payloads: dict[str, Parts] = {"arguments": (call.arguments.json,)}
    if context := call.request.context:
        payloads["context"] = (msgspec.json.encode(context),)
    return large_values.run(
        link,
        "calls/submit",
        payloads,
        id=call.request.id,
        call=record.as_given(),
        fingerprint=fingerprint(record) if record.key or record.retry_of else None,
        max_queued=call.queue_limits.max_queued,
        by=call.retried_by,
        earlier_ms=call.request.resent_after_ms or None,
        step=call.as_step and call.as_step._asdict(),
        **charged,
    )


async def audit_refusal(
    link: Link,
    error: ToolqError,
    name: str,
    tool: Tool | None,
    agent: str | None,
    user: str | None,
    arguments: Arguments | None,
    key: object,
    step: CallRequest | None = None,
) -> None:
    """Audits a call that was refused before it was submitted, and gives the error the id that it is audited under."""
    error.call_id = step.id if step else new_id()  # its script knows it by that id
    record = Record(
        server=tool.server if tool else "",
        tool=one_line(name, LONGEST_NAME),
        agent=agent,
        user=user,
        summary=encode_summary(tool.summary) if tool else None,
        digest=arguments.digest if arguments else None,
        key_mark=key_mark(key) if isinstance(key, str) else None,
        parent=step.parent if step else None,
    )
    start = arguments.json[:_LONGEST_AUDITED] if arguments else None
    await link.run("calls/submit", id=error.call_id, call=record.as_given(), arguments=start, code=error.code)


async def find_key_holder(link: Link, agent: str | None, key: str, user: str | None) -> str | None:
    """The id of the call that has this idempotency key, in whichever partition."""
    field = str(key_digest(agent, key, user))
    asked = {each.command("HGET", link.keys.keys, field): each for each in await placement.in_use(link)}
    found = await placement.first_to_answer(asked)
    return found[1][_FINGERPRINT_LENGTH:].partition(b"\t")[0].decode() if found else None


async def _require_same_call(link: Link, call_id: str, given: Record) -> None:
    """A caller of /v1 names its own requests, and may have given one name to two."""
    if not (stored := await read_record(link, call_id)):
        raise _maybe_accepted(call_id, "The call's record is gone.")
    if (stored.agent, stored.user, stored.digest) != (given.agent, given.user, given.digest):
        raise KeyConflict("The `requestId` was used before, for another call. Give each call a random one.")


def _maybe_accepted(call_id: str, cause: str) -> BrokerUnavailable:
    message = f"{cause} Call {call_id} may have been accepted; ask for it before you send it again."
    return BrokerUnavailable(message, call_id=call_id, may_have_run=True)


def key_digest(agent: str | None, key: object, user: str | None = None) -> str | None:
    if key is None:
        return None
    named = f"{caller_scope(agent, user)}\0{checked_key(key)}"
    # A key is kept for a day, so every byte counts. Among a hundred million, 84 bits collide once in a billion days.
    return b64encode(hashlib.sha256(named.encode(errors="backslashreplace")).digest())[:14].decode()


def key_mark(key: str) -> str:
    """Unlike `key_digest`, it is the same for every agent and user, so a search needn't know whose the key was."""
    return b64encode(hashlib.sha256(key.encode(errors="backslashreplace")).digest()[:6]).decode()


def fingerprint(record: Record) -> str:
    """Tells whether a call that repeats a key has the same tool and arguments."""
    digest = hashlib.sha1(f"{record.tool}{record.digest}".encode(), usedforsecurity=False).digest()
    return b64encode(digest)[:_FINGERPRINT_LENGTH].decode()


def session_for_steps(server: str, name: object) -> str | None:
    """A script's record has its session's name, since each server that a step calls has its own digest of that."""
    return checked_name("session", name) if name is not None and server == SCRIPTS_SERVER else None


def session_digest(agent: str | None, name: object, server: str, user: str | None = None) -> str:
    """Names one caller's session on one server. A session has a connection to each stateful server that it calls."""
    named = f"{caller_scope(agent, user)}\0{checked_name('session', name)}\0{server}"
    return hashlib.sha256(named.encode()).hexdigest()[:40]
