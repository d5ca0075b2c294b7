"""An agent's `rate` and `maxPending`, which span the partitions. Only an agent that has one pays for these requests."""

import asyncio
import heapq
from contextlib import suppress
from typing import Any

from toolq_broker.redis.keys import Key
from toolq_broker.redis.link import Link
from toolq_core.errors import BrokerUnavailable
from toolq_core.loops import silence
from toolq_core.policy import AgentPolicy, Policy

# A partition that takes longer is probably down. The home's copy of its counts then stands in for it.
_COUNTING_SECONDS = 1.0
_COPIED_AGENTS = 1000
_CALLS = "calls\t"  # + agent: a field of `open_counts`


async def charge(
    link: Link, call_id: str, agent: str | None, limits: AgentPolicy | None, *, is_prepaid: bool = False
) -> dict[str, Any]:
    """Returns what the script that admits the call to this partition must know of the other partitions."""
    fields: dict[str, Any] = {"is_prepaid": True} if is_prepaid else {}
    if link.partition is None or not limits:
        return fields
    if limits.max_pending and (others := set(link.directory.servers.values()) - {link.partition}):
        fields["pending_elsewhere"] = await _count_pending(list(map(link.to_partition, others)), agent)
    if limits.rate and not is_prepaid:
        wait_ms = await link.home.run("partitions/charge", id=call_id, agent=agent)
        fields |= {"rate_wait_ms": wait_ms} if wait_ms else {"is_prepaid": True, "is_charged": True}
    return fields


async def refund(link: Link, call_id: str, agent: str | None, charged: dict[str, Any]) -> None:
    """For a call that was refused, or turned out to repeat another."""
    if "is_charged" in charged:
        with suppress(BrokerUnavailable):
            await link.home.run("partitions/charge", id=call_id, agent=agent, refund=True)


async def copy_pending(link: Link, policy: Policy) -> None:
    """Copies a partition's counts of the limited agents' open calls to the home, for when the partition is down."""
    if not any(agent.max_pending for agent in (policy.agents or {}).values()):
        return
    counts = [
        (int(count), field)
        for field, count in (await link.read_hash(link.keys.open_counts)).items()
        if field.startswith(_CALLS) and (limits := policy.of(field.removeprefix(_CALLS) or None)) and limits.max_pending
    ]
    words = [word for count, field in heapq.nlargest(_COPIED_AGENTS, counts) for word in (field, str(count))]
    await link.home.run("partitions/copy_pending", partition=link.partition, counts=words)


async def _count_pending(links: list[Link], agent: str | None) -> int:
    home, field = links[0].home, _CALLS + (agent or "")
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
