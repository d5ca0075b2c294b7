"""Reads a log that every partition keeps for itself, such as the audit trail, as one log in the order of time.

A cursor is the id of the home's last entry that was read, and then `_PARTITION-ID` for each partition. A bare id, as a
plain Redis gives, stands for that moment in all of them.
"""

import asyncio
import re
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from contextlib import aclosing
from typing import NamedTuple

from toolq_broker.partitions import placement
from toolq_broker.redis import streams
from toolq_broker.redis.keys import Key
from toolq_broker.redis.link import Link

_POLL_SECONDS = 0.05
# After this many, the partitions that had run out are asked again, or a busy one would keep them waiting.
_ENTRIES_IN_A_ROUND = 5000

_Positions = dict[int | None, str]  # by partition; None is the home


class Read(NamedTuple):
    entry: streams.Entry
    cursor: str  # where to go on after it
    previous: str | None  # the id of the entry that was read before it from the same partition, if that is known


def is_cursor(text: str) -> bool:
    return bool(re.fullmatch(r"(0|[0-9]{1,15}-[0-9]{1,15})(_[0-9]{1,3}-(0|[0-9]{1,15}-[0-9]{1,15})){0,256}", text))


async def time_before_restore(link: Link, cursor: str) -> int | None:
    """For a cursor of the Cluster that this fleet was restored from, the time that it had got to, in milliseconds.

    A restore joins the partitions' logs into the home's, so such a cursor's places are no longer there.
    """
    home, *others = cursor.split("_")
    places = [streams.position(each.partition("-")[2]) for each in others]
    restored = int(await link.home.command("GET", link.keys.restored) or 0) if places else 0
    is_older = any(number and ms < restored for ms, number in places)
    return max(*places, streams.position(home))[0] if is_older else None


async def end_of(link: Link, stream: Key) -> str:
    """The cursor after all that the log has now."""
    links = await placement.in_use(link)
    ends = await asyncio.gather(*(streams.latest(each, stream, 1) for each in links))
    return as_cursor({each.partition: last[0].id if last else "0" for each, last in zip(links, ends, strict=True)})


async def cursors_for(link: Link, since_ms: int) -> Callable[[str], str]:
    """Returns what makes a cursor of an entry's id in this partition. The other partitions go on from `since_ms`."""
    positions = {each.partition: f"{since_ms}-0" for each in await placement.in_use(link)}
    return lambda entry_id: as_cursor(positions | {link.partition: entry_id})


async def latest(links: Sequence[Link], stream: Key, count: int) -> list[streams.Entry]:
    """The last `count` entries, the oldest first."""
    found = await asyncio.gather(*(streams.latest(each, stream, count) for each in links))
    return sorted((entry for own in found for entry in own), key=lambda entry: streams.position(entry.id))[-count:]


async def read(link: Link, names: Sequence[Key], after: str, *, follow: bool) -> AsyncGenerator[Read, None]:
    positions = positions_in(after)
    if not await placement.is_cluster(link):
        async with aclosing(streams.read(link, names, start := positions[None], follow=follow)) as entries:
            async for entry in entries:
                yield Read(entry, entry.id, None if start.endswith("-0") else start)
                start = entry.id
        return
    while True:
        links, count = await placement.in_use(link), 0
        positions = positions_in(after, (each.partition for each in links)) | positions
        readers = [streams.read(each, names, positions[each.partition], follow=False) for each in links]
        async with aclosing(streams.merged(readers, lambda entry: entry.id)) as merged:
            async for index, entry in merged:
                partition = links[index].partition
                previous, positions[partition] = positions[partition], entry.id
                yield Read(entry, as_cursor(positions), None if previous.endswith("-0") else previous)
                if (count := count + 1) == _ENTRIES_IN_A_ROUND:
                    break
        if count < _ENTRIES_IN_A_ROUND:
            if not follow:
                return
            await asyncio.sleep(_POLL_SECONDS)


def positions_in(cursor: str, partitions: Iterable[int | None] = ()) -> _Positions:
    """Each of `partitions` gets a position, even if the cursor doesn't name it."""
    home, *others = cursor.split("_")
    unnamed = "0" if others else f"{streams.position(home)[0]}-0".removeprefix("0-")
    named = {int(each.partition("-")[0]): each.partition("-")[2] for each in others}
    return dict.fromkeys((None, *partitions), unnamed) | {None: home} | named


def as_cursor(positions: _Positions) -> str:
    return "".join(place if partition is None else f"_{partition}-{place}" for partition, place in positions.items())
