"""What an operator can do to a fleet. Each action is checked and worded here, for the CLI and the dashboard alike.

The script that carries an action out also audits it, under the operator's name `by`. Agents can retry and cancel
too, so the checks for those are the backend's.
"""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Literal, NamedTuple

import msgspec

from toolq_broker.backend.redis_backend import RedisBackend
from toolq_broker.calls import control, records
from toolq_broker.catalog import pins
from toolq_broker.catalog.manifests import has_registry, read_manifest
from toolq_broker.operate.status import require_server
from toolq_broker.partitions import placement
from toolq_broker.partitions.copies import copy_pauses
from toolq_broker.redis.link import Link
from toolq_broker.redis.sender import doubting
from toolq_core.calls import CallInfo, State, unknown_call
from toolq_core.errors import (
    BrokerUnavailable,
    InvalidArguments,
    ServerUnavailable,
    ToolqError,
    UnknownCall,
    UsageError,
)
from toolq_core.names import LONGEST_NAME, checked_name, suggest
from toolq_core.policy import DEFAULT_AGENT
from toolq_core.text import one_line

Pausable = Literal["server", "agent"]


class Receipt(NamedTuple):
    """What to tell the operator about an action that was carried out."""

    message: str
    is_in_force: bool = True  # False if it is stored, and has no effect yet
    new_call: str | None = None  # the id of a retry


class Action(msgspec.Struct, tag_field="action", tag=str.lower, rename="camel", forbid_unknown_fields=True):
    """As JSON, an action is its fields and its name: `{"action": "restart", "server": "git"}`."""

    async def perform(self, backend: RedisBackend, by: str) -> Receipt:
        """Raises `ToolqError` or `UsageError` unless it was carried out.

        Nothing was done then, but for a `BrokerUnavailable` whose `may_have_run` is true.
        """
        with explaining_an_outage():
            return await self._carry_out(backend, by)

    async def _carry_out(self, backend: RedisBackend, by: str) -> Receipt:
        raise NotImplementedError


class Decision(Action):
    """A person's answer to a held call. With `digest`, it holds only for the arguments that have this digest."""

    id: str
    reason: str | None = None
    digest: str | None = None

    async def _decide(self, link: Link, by: str, *, approve: bool) -> None:
        if await control.decide(link, self.id, approve=approve, by=by, reason=self.reason or None, digest=self.digest):
            return
        await require_held(link, self.id)
        raise other_arguments(self.id)


class Approve(Decision):
    async def _carry_out(self, backend: RedisBackend, by: str) -> Receipt:
        await self._decide(backend.link, by, approve=True)
        return Receipt("Approved.")


class Deny(Decision):
    async def _carry_out(self, backend: RedisBackend, by: str) -> Receipt:
        await self._decide(backend.link, by, approve=False)
        return Receipt("Denied.")


class Cancel(Action):
    id: str

    async def _carry_out(self, backend: RedisBackend, by: str) -> Receipt:
        state = await backend.cancel(checked_name("call's id", self.id), by)
        if state is not State.CANCELLED:
            raise ToolqError(describe_cancelling(self.id, state))
        return Receipt(describe_cancelling(self.id, state))


class Retry(Action):
    """`despite_late_result` says that the operator has seen that the call's tool did run."""

    id: str
    despite_late_result: bool = False

    async def _carry_out(self, backend: RedisBackend, by: str) -> Receipt:
        info = await call_to_retry(self.id, backend.info)
        if info.retried_as:
            return Receipt(f"It had been retried already, as call {info.retried_as}.", new_call=info.retried_as)
        if (warning := late_result_warning(info)) and not self.despite_late_result:
            raise ToolqError(f"It wasn't retried. {warning}")
        new_call = await backend.retry(self.id, by)
        return Receipt(f"Retried as call {new_call}.", new_call=new_call)


class Dismiss(Action):
    """Says that an interrupted call has been dealt with. It stays interrupted, and no longer waits for anyone."""

    id: str
    reason: str | None = None

    async def _carry_out(self, backend: RedisBackend, by: str) -> Receipt:
        link, reason = await placement.of_call(backend.link, self.id), one_line(self.reason or "", 500) or None
        with doubting(f"call {self.id} was dismissed"):
            is_dismissed = await link.run("operate/dismiss", id=self.id, by=by, reason=reason)
        if is_dismissed:
            return Receipt("Dismissed.")
        if is_dismissed is None:
            raise unknown_call(self.id)
        info = await backend.info(self.id)
        if info.state is not State.INTERRUPTED:
            raise ToolqError(f"Call {self.id} isn't interrupted: it is {info.state}.")
        how = f"retried as call {info.retried_as}" if info.retried_as else f"dismissed by {info.dismissed_by}"
        raise ToolqError(f"Call {self.id} has been dealt with already: it was {how}.")


class Restart(Action):
    server: str

    async def _carry_out(self, backend: RedisBackend, by: str) -> Receipt:
        await require_server(backend.link, self.server)
        with doubting(f"the workers were asked to restart {self.server}"):
            hosts, asked = await backend.link.run("operate/restart", server=self.server, by=by)
        if not hosts:
            raise ServerUnavailable(f"No worker serves {self.server!r}. Start `toolq worker CONFIG`.")
        if not asked:
            raise ServerUnavailable(f"No worker that serves {self.server!r} listens for commands. See `toolq doctor`.")
        message = f"Asked {asked} worker{'s' if asked > 1 else ''} to restart {self.server}."
        missed = f" Workers that serve it and weren't listening: {hosts - asked}." if asked < hosts else ""
        return Receipt(message + missed, is_in_force=not missed)


class Pause(Action):
    kind: Pausable
    name: str

    async def _carry_out(self, backend: RedisBackend, by: str) -> Receipt:
        # Pausing a misspelt name would stop nothing, while the operator believes that it has.
        await (require_server if self.kind == "server" else _require_agent)(backend.link, self.name)
        already = "" if await set_paused(backend.link, self.kind, self.name, paused=True, by=by) else " already"
        return Receipt(f"The {self.kind} {self.name} is paused{already}. Calls that are running go on.")


class Resume(Action):
    kind: Pausable
    name: str

    async def _carry_out(self, backend: RedisBackend, by: str) -> Receipt:
        changed = await set_paused(backend.link, self.kind, self.name, paused=False, by=by)
        return Receipt(f"The {self.kind} {self.name} {'is resumed' if changed else 'was not paused'}.")


class Accept(Action):
    """Accepts a pinned server's changed tools. The digests are those of the two lists that the operator compared."""

    server: str
    accepted: str
    digest: str

    async def _carry_out(self, backend: RedisBackend, by: str) -> Receipt:
        review = await pins.review(backend.link, self.server)
        if (review.accepted, review.digest) != (self.accepted, self.digest):
            raise pins.changed_meanwhile(self.server)
        with doubting(f"the changes to {self.server} were accepted"):
            await pins.accept(backend.link, review, by=by)
        advice = "See `toolq status`."
        with suppress(BrokerUnavailable):
            if not await has_registry(backend.link):
                advice = "None is running: start `toolq registry CONFIG`."
            elif await pins.wait_until_published(backend.link, review):
                return Receipt("Accepted.")
        message = f"The acceptance is stored, but the tools stay withheld until a registry publishes it. {advice}"
        return Receipt(message, is_in_force=False)


@contextmanager
def explaining_an_outage() -> Iterator[None]:
    """If Redis fails before the step that changes something is sent, the error says that nothing was done."""
    try:
        yield
    except BrokerUnavailable as error:
        if error.may_have_run:
            raise
        raise BrokerUnavailable(f"Nothing was done. {error}") from None


def parse(document: bytes) -> Action:
    kinds = Approve | Deny | Cancel | Retry | Dismiss | Restart | Pause | Resume | Accept
    try:
        action: Action = msgspec.json.decode(document, type=kinds)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InvalidArguments(f"That is no action: {error}.") from None
    return action


async def call_to_retry(call_id: str, read_info: Callable[[str], Awaitable[CallInfo]]) -> CallInfo:
    """For a Celery message that repeated a key, it is the call that has the key."""
    info = await read_info(call_id)
    return await read_info(info.same_as) if info.same_as else info


def late_result_warning(info: CallInfo) -> str | None:
    """What an operator must hear before a retry, if that would repeat a tool which is known to have run."""
    if not info.has_late_result or info.retried_as:
        return None
    return f"The tool of call {info.id} did run: its worker came back with the result. A retry runs it a second time."


def describe_cancelling(call_id: str, state: State | None) -> str:
    """Says what a cancellation did, from the state that it left the call in."""
    if state is None:
        return unknown_call(call_id, " If a Celery message with this id is still on a queue, it won't run.").message
    if state is State.CANCELLED:
        return f"Call {call_id} is cancelled. If its server had it already, the tool may have acted."
    return f"Call {call_id} wasn't cancelled: it is {state} already."


async def require_held(link: Link, call_id: str) -> CallInfo:
    """The record of a call that an operator is about to approve or deny."""
    if (info := await records.read_info(link, call_id)) is None:
        raise UnknownCall(f"Redis has no call {call_id}. `toolq calls --state held` lists those that wait.")
    return checked_held(info)


def checked_held(info: CallInfo) -> CallInfo:
    if info.state is not State.HELD:
        why = f"It was decided by {info.decided_by}." if info.decided_by else info.message or ""
        raise ToolqError(f"Call {info.id} isn't held: it is {info.state}. {why}".rstrip())
    return info


def other_arguments(call_id: str) -> ToolqError:
    return ToolqError(f"Call {call_id} has other arguments than those that were shown. Review it again.")


async def set_paused(link: Link, kind: Pausable, name: str, *, paused: bool, by: str) -> bool:
    """Returns False if that changed nothing."""
    name = checked_name(kind, name)
    done = f"{kind} {name} is {'paused' if paused else 'resumed'}"
    with doubting(f"the {done}"):
        has_changed = await link.run("operate/pause", kind=kind, name=name, resume=None if paused else 1, by=by)
    try:
        await copy_pauses(link, name if kind == "server" else None)
    except BrokerUnavailable as error:
        message = f"The {done}, and a shard that is down will hear of it when it is back. {error}"
        raise BrokerUnavailable(message, may_have_run=True) from None
    return bool(has_changed)


async def note_shutdown(link: Link, worker: str, *, by: str) -> None:
    """Audits a worker's shutdown, which Flower itself carries out."""
    await link.run("operate/note_shutdown", worker=one_line(worker, LONGEST_NAME), by=by)


async def _require_agent(link: Link, name: str) -> None:
    agents = (await read_manifest(link)).policy.agents
    if agents is not None and name not in agents and DEFAULT_AGENT not in agents:
        raise UsageError(f"The fleet has no agent named {name!r}.{suggest(name, agents)}")
