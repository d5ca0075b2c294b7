"""How much of its budget the fleet uses, keeping within it, and what damage its scripts have found."""

import asyncio
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec

from toolq_broker.partitions import logs, placement
from toolq_broker.redis.link import Link

# An agent that is alone is refused at 80% of a share or more, so this leaves time to act. The alerts use it too.
_WARNING_LEVEL = 0.7
_RAISE = "Raise retention.maxBytes, and keep Redis's maxmemory at twice that"
_AT_THE_LIMIT = {
    "keys": ("Idempotency keys", "new keyed calls are refused", f"{_RAISE}. Or lower retention.keysMs."),
    "open": ("Open calls", "new calls are refused", f"{_RAISE}. Or add workers."),
    "interrupted": ("Interrupted calls", "the oldest may be forgotten early", f"{_RAISE}."),
}


class Shortage(NamedTuple):
    problem: str
    remedy: str


class Usage(msgspec.Struct, rename="camel"):
    """All in bytes, and by kind. A share is the most that one kind may take."""

    budget: int
    bytes: dict[str, int]
    shares: dict[str, int]

    def __str__(self) -> str:
        return f"toolq stores {megabytes(sum(self.bytes.values()))} of its budget of {megabytes(self.budget)}"

    def shortages(self) -> Iterator[Shortage]:
        for kind, (subject, effect, remedy) in _AT_THE_LIMIT.items():
            if (level := self.bytes[kind] / self.shares[kind]) >= _WARNING_LEVEL:
                share = megabytes(self.shares[kind])
                yield Shortage(f"{subject} take {level:.0%} of their share of {share}. Near its end, {effect}.", remedy)


class Damage(msgspec.Struct):
    time: float
    subject: str  # `call ID`, a key or a script
    reason: str


def megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"


async def read_usage(link: Link, partitions: Sequence[Link] = ()) -> Usage:
    """On a Cluster, each share is scaled so that it is as full as in the fullest partition, which refuses first.

    A caller that has just found the `partitions` that are up gives them here, and to `read_damage`.
    """
    links = partitions or await placement.that_are_up(link)
    replies = await asyncio.gather(*(each.run("storage/read_usage") for each in links))
    parts = [msgspec.msgpack.decode(reply, type=Usage) for reply in replies]
    stored = {kind: sum(part.bytes[kind] for part in parts) for kind in sorted(parts[0].bytes)}

    def share_of(kind: str) -> int:
        fullest = max(parts, key=lambda part: part.bytes[kind] / part.shares[kind])
        if not stored[kind]:
            return sum(part.shares[kind] for part in parts)
        return stored[kind] * fullest.shares[kind] // fullest.bytes[kind]

    return Usage(sum(part.budget for part in parts), stored, {kind: share_of(kind) for kind in sorted(parts[0].shares)})


async def tidy(link: Link, *, is_full: bool = False) -> bool:
    """Does a share of the upkeep of storage. Returns whether there may be more to do at once."""
    return bool(await link.run("storage/tidy", is_full=is_full or None))


async def read_damage(link: Link, partitions: Sequence[Link] = ()) -> list[Damage]:
    """The last hundred of the last week, the oldest first."""
    entries = await logs.latest(partitions or await placement.that_are_up(link), link.keys.damaged, 100)
    return [Damage(each.time, each.fields.get("subject", ""), each.fields.get("reason", "")) for each in entries]
