"""Changing a call after it was accepted: cancelling it, answering its questions, deciding on it, ending its session."""

import asyncio
from collections.abc import Iterable, Mapping
from contextlib import suppress

import msgspec

from toolq_broker.calls.record import Record
from toolq_broker.calls.submit import session_digest
from toolq_broker.partitions import placement
from toolq_broker.redis import large_values
from toolq_broker.redis.link import Link
from toolq_broker.redis.sender import doubting
from toolq_core.calls import State, new_id, step_id
from toolq_core.errors import BrokerUnavailable, Overloaded
from toolq_core.loops import silence
from toolq_core.text import one_line

_STEPS_SECONDS = 2.0


async def cancel(
    link: Link, call_id: str, *, spare_running: bool = False, by: str | None = None, revoked_ms: int | None = None
) -> State | None:
    """Returns the call's state afterwards, or None if it has no record. A Celery message with that id won't run."""
    reply = await _cancel(link, call_id, spare_running=1 if spare_running else None, by=by, revoked_ms=revoked_ms)
    if not reply:
        return None
    state, *about_steps = reply.split()
    if about_steps:
        created, *numbers = map(int, about_steps)
        with suppress(BrokerUnavailable, TimeoutError):  # the outbox does it too, even if a shard is down now
            await asyncio.wait_for(let_go_of_steps(link, call_id, created, numbers), _STEPS_SECONDS)
    return State(state.decode())


async def let_go_of_steps(link: Link, parent: str, created: int, numbers: Iterable[int]) -> None:
    """Cancels those that are open or on their way, and starts the retention of those that have ended."""

    async def let_go(call_id: str) -> None:
        await placement.of_call(link.home, call_id)  # so that only its own partition is asked
        await _cancel(link.home, call_id, lets_go=1)

    await asyncio.gather(*(let_go(step_id(parent, created, number)) for number in numbers))


async def _cancel(link: Link, call_id: str, **fields: object) -> bytes | None:
    # On a Cluster, a call that has no record yet may come to any partition, so none may wait for another to be asked.
    known = placement.known_place(link, call_id)
    links = [known] if known else await placement.in_use(link)
    with doubting(f"call {call_id} was cancelled"):
        asked = {each.run("calls/cancel", id=call_id, **fields): each for each in links}
        found = await placement.first_to_answer(asked)
    return found[1] if found else None


async def wake(link: Link, call_id: str) -> bool:
    """Tells a call that one of its steps has ended. Returns whether the call is open."""
    return bool(await (await placement.of_call(link.home, call_id)).run("calls/wake", id=call_id))


def cancel_soon(link: Link, call_id: str) -> None:
    """Sends the cancellation without waiting for Redis, for code that can't wait."""
    link = placement.known_place(link, call_id) or link
    link.run("calls/cancel", id=call_id).add_done_callback(silence)


async def answer(
    link: Link, call_id: str, answers: Mapping[str, object], agent: str | None, owner: str | None, user: str | None
) -> bool:
    """Each answer has a `result` or an `error`. Returns False if one of the questions isn't open to this caller."""
    link = await placement.of_call(link, call_id)
    sent = (
        large_values.run(
            link,
            "calls/answer",
            {"answer": (msgspec.json.encode(given),)},
            id=call_id,
            name=name,
            agent=agent,
            owner=owner,
            user=user,
        )
        for name, given in answers.items()
    )
    if b"overloaded" in (taken := await asyncio.gather(*sent)):
        raise Overloaded("The answer has no room in retention.maxBytes. Send less, or raise it.", call_id=call_id)
    return all(taken)


async def decide(
    link: Link,
    call_id: str,
    *,
    approve: bool,
    by: str,
    reason: str | None = None,
    digest: str | None = None,
    decision: str | None = None,
) -> bool | None:
    """Approves or denies a held call. Returns None if it has no record.

    It returns False if the call wasn't held, or if `digest` is given and isn't that of the held arguments.
    A request that is sent again with the same id as `decision` gets the same answer.
    """
    reason = reason and one_line(reason, 500)
    refusal = None if approve else _denial_by(by) + (f": {reason.rstrip('.')}." if reason else ".")
    link = await placement.of_call(link, call_id)
    fields = {"id": call_id, "by": by, "reason": reason, "refusal": refusal, "digest": digest}
    with doubting(f"call {call_id} was {'approved' if approve else 'denied'}"):
        reply = await link.run("calls/decide", decision=decision or new_id(), **fields)
    return None if reply is None else bool(reply)


def was_denied(record: Record) -> bool:
    """Whether a person denied it. The policy or a hook may still refuse a call that was approved."""
    return record.decided_by is not None and (record.message or "").startswith(_denial_by(record.decided_by))


def _denial_by(name: str) -> str:
    return f"{name} denied the call"


async def close_session(link: Link, agent: str | None, name: str, servers: Iterable[str], user: str | None) -> bool:
    """Closes a session once its accepted calls have run. Returns False if none of these servers had it."""
    places = {server: await placement.of_server(link, server) for server in servers}
    closing = (
        each.run("calls/close_session", id=session_digest(agent, name, server, user)) for server, each in places.items()
    )
    return any(await asyncio.gather(*closing))
