"""Each `rate` and `maxPending` of an agent and its users spans the partitions. Only calls under one pay for this."""

import asyncio
import heapq
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Protocol

from toolq_broker.redis.keys import Key
from toolq_broker.redis.link import Link
from toolq_core.errors import BrokerUnavailable
from toolq_core.loops import silence
from toolq_core.policy import AgentPolicy, Policy, UserLimits

# A partition that takes longer is probably down. The home's copy of its counts then stands in for it.
_COUNTING_SECONDS = 1.0
_MOST_COPIED = 1000  # of agents, and of users
_CALLS = "calls\t"  # + agent (+ tab + user): a field of `open_counts`
_NO_LIMITS = UserLimits()
_NOTHING: Mapping[str, Any] = {}
_PREPAID: Mapping[str, Any] = {"is_prepaid": True}


class Charged(Protocol):
    """Whose call it is."""

    agent: str | None
    user: str | None


async def charge(
    link: Link, call_id: str, call: Charged, limits: AgentPolicy | None, *, is_prepaid: bool = False
) -> Mapping[str, Any]:
    """Returns what the script that admits the call to this partition must know of the other partitions."""
    if link.partition is None or not limits:
        return _PREPAID if is_prepaid else _NOTHING
    fields = dict(_PREPAID if is_prepaid else _NOTHING)
    field, users = _CALLS + (call.agent or ""), limits.per_user if call.user and limits.per_user else _NO_LIMITS
    if limits.max_pending:
        fields["pending_elsewhere"] = await _count_elsewhere(link, field)
    if users.max_pending:
        fields["user_pending_elsewhere"] = await _count_elsewhere(link, f"{field}\t{call.user}")
    if (limits.rate or users.rate) and not is_prepaid:
        match await link.home.run("partitions/charge", id=call_id, agent=call.agent, user=call.user):
            case [wait_ms, message]:
                fields["user_rate_refusal"] = (message.decode(), wait_ms)
            case [wait_ms]:
                fields["rate_wait_ms"] = wait_ms
            case _:
                fields |= {"is_prepaid": True, "is_charged": True}
    return fields


async def refund(link: Link, call_id: str, call: Charged, charged: Mapping[str, Any]) -> None:
    """For a call that was refused, or turned out to repeat another."""
    if "is_charged" in charged:
        with suppress(BrokerUnavailable):
            await link.home.run("partitions/charge", id=call_id, agent=call.agent, user=call.user, refund=True)


async def copy_pending(link: Link, policy: Policy) -> None:
    """Copies a partition's counts of the limited callers' open calls to the home, for when the partition is down."""
    if not any(own.max_pending or (own.per_user or _NO_LIMITS).max_pending for own in (policy.agents or {}).values()):
        return
    agents, users = list[tuple[int, str]](), list[tuple[int, str]]()
    for field, count in (await link.read_hash(link.keys.open_counts)).items():
        if field.startswith(_CALLS):
            agent, tab, user = field.removeprefix(_CALLS).partition("\t")
            limits = policy.of(agent or None)
            if not tab and limits.max_pending:
                agents.append((int(count), field))
            elif user and (limits.per_user or _NO_LIMITS).max_pending:
                users.append((int(count), field))
    counts = heapq.nlargest(_MOST_COPIED, agents) + heapq.nlargest(_MOST_COPIED, users)
    words = [word for count, field in counts for word in (field, str(count))]
    await link.home.run("partitions/copy_pending", partition=link.partition, counts=words)


async def _count_elsewhere(own: Link, field: str) -> int:
    home, links = own.home, list(map(own.to_partition, set(own.directory.servers.values()) - {own.partition}))
    if not links:
        return 0
    total, silent = await _add_up([(link, link.keys.open_counts) for link in links], field)
    if silent:
        total += (await _add_up([(home, home.keys.pending_copy + str(link.partition)) for link in silent], field))[0]
    return total


async def _add_up(hashes: list[tuple[Link, Key]], field: str) -> tuple[int, list[Link]]:
    """Also returns the links that gave no answer. One that is overdue isn't waited for again until it has answered."""
    overdue = hashes[0][0].directory.overdue
    asked, silent = dict[asyncio.Future[Any], Link](), list[Link]()
    for link, name in hashes:
        if (earlier := overdue.get(link.partition)) is None or _has_answer(earlier):
            overdue.pop(link.partition, None)
            asked[_ask(link, name, field)] = link
            continue
        silent.append(link)
        if earlier.done():
            overdue[link.partition] = _ask(link, name, field)
    if asked:
        await asyncio.wait(asked, timeout=_COUNTING_SECONDS)
    for reply, link in asked.items():
        if not _has_answer(reply):
            overdue[link.partition] = reply
            silent.append(link)
    return sum(int(reply.result() or 0) for reply in filter(_has_answer, asked)), silent


def _ask(link: Link, name: Key, field: str) -> asyncio.Future[Any]:
    (reply := link.command("HGET", name, field)).add_done_callback(silence)
    return reply


def _has_answer(reply: asyncio.Future[Any]) -> bool:
    return reply.done() and not reply.exception()
