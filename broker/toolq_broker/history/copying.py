"""Decides what the history gets next from the audit trail, and notices what it has missed.

A partition numbers its entries without a break. If the numbers jump, Redis has trimmed entries that were never copied.
If they go back, Redis has been emptied or restored, or a failover has lost its last writes. The trail is then read
again from its start, and the writer skips the entries that it has already.
"""

import asyncio
from typing import NamedTuple

import anyio

from toolq_broker.operate import audit
from toolq_broker.operate.audit import START, TrailEntry, TrailPlace
from toolq_broker.operate.history import read_trail_end
from toolq_broker.partitions import logs, placement
from toolq_broker.redis import streams
from toolq_broker.redis.link import Link
from toolq_core.loops import silence

MOST_ENTRIES = 5000  # in one step

_SHARD_SECONDS = 1.0


class Portion(NamedTuple):
    entries: list[TrailEntry]
    cursor: str
    recheck_until: int  # the history may have entries up to this time already
    has_more: bool


class TrailCopier:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._asked: dict[Link, asyncio.Future[TrailPlace]] = {}

    def close(self) -> None:
        for asked in self._asked.values():
            asked.cancel()

    async def read(self, cursor: str, recheck_until: int, pruned_until: int) -> Portion:
        places, ends = audit.places_in(cursor), await self._read_ends()
        anew = TrailPlace(pruned_until + 1, 0)
        if moved_ms := await logs.time_before_restore(self._link, cursor):
            # The partitions' trails have been joined into the home's, and numbered anew.
            places = dict.fromkeys(places, TrailPlace(moved_ms + 1, 0)) | {None: anew}
            recheck_until = max(recheck_until, moved_ms, (await read_trail_end(self._link)).ms)
            return Portion(
                [_gap(None, TrailPlace(moved_ms + 1, 0), None)], audit.cursor_of(places), recheck_until, True
            )
        behind = [each for each, end in ends.items() if end != places.get(each.partition, START)]
        share = MOST_ENTRIES // max(1, len(behind))
        pages = await asyncio.gather(*(_read(each, places.get(each.partition, START), share) for each in behind))
        entries, has_more = [], False
        for each, page in zip(behind, pages, strict=True):
            place, end = places.get(each.partition, START), ends[each]
            if place.number and (end < place or (page and _goes_back(place, page[0], recheck_until))):
                entries.append(_gap(each.partition, TrailPlace(place.ms + 1, 0), None))
                places[each.partition], recheck_until, has_more = anew, max(recheck_until, place.ms, end.ms), True
            elif page:
                entries += await anyio.to_thread.run_sync(_decode, each.partition, place, page, recheck_until)
                places[each.partition], has_more = entries[-1].place, has_more or len(page) == share
        return Portion(entries, audit.cursor_of(places), recheck_until, has_more)

    async def _read_ends(self) -> dict[Link, TrailPlace]:
        """A shard that doesn't answer is left out, and isn't asked again until it has."""
        links = await placement.in_use(self._link)
        fresh = {each: asyncio.ensure_future(read_trail_end(each)) for each in links if each not in self._asked}
        self._asked |= fresh
        for asked in fresh.values():
            asked.add_done_callback(silence)
        if fresh:
            await asyncio.wait(fresh.values(), timeout=_SHARD_SECONDS)
        return {each: self._asked.pop(each).result() for each in links if self._asked[each].done()}


async def _read(link: Link, after: TrailPlace, count: int) -> list[streams.Entry]:
    return await streams.read_page(link, audit.streams_of(link), str(after), count)


def _goes_back(previous: TrailPlace, entry: streams.Entry, recheck_until: int) -> bool:
    ms, number = streams.position(entry.id)
    return number <= previous.number and ms > recheck_until


def _decode(
    partition: int | None, previous: TrailPlace, page: list[streams.Entry], recheck_until: int
) -> list[TrailEntry]:
    """Adds an entry for each gap. It stops where the numbers go back, which the next step then sees at its start."""
    entries: list[TrailEntry] = []
    for stored in page:
        entry = audit.decode(partition, stored)
        ms, number = place = entry.place
        if ms > recheck_until and (previous.number or previous == START) and number != previous.number + 1:
            if number > previous.number:
                entries.append(_gap(partition, TrailPlace(ms, number - 1), number - previous.number - 1))
            elif entries:
                break
        entries.append(entry)
        previous = place
    return entries


def _gap(partition: int | None, place: TrailPlace, missing: int | None) -> TrailEntry:
    return TrailEntry(partition, place, {"type": "gap", "time": place.ms / 1000, "missing": missing})
