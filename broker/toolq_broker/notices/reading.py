"""Reading the notices, from where a reader left off."""

import asyncio
import hashlib
from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import NamedTuple

from toolq_broker.partitions import logs, placement
from toolq_broker.redis import streams
from toolq_broker.redis.link import Link
from toolq_core.backend import Json
from toolq_core.errors import BrokerUnavailable

_POLL_SECONDS = 0.1
_NOTICES_AT_ONCE = 200


class Notice(NamedTuple):
    id: str  # the same each time that it is read
    type: str
    time: float
    fields: Json
    cursor: str  # where to go on after it
    missed: int  # how many before it were trimmed unread


async def end_of_log(link: Link) -> str:
    return await logs.end_of(link, link.keys.notices)


async def follow(link: Link, after: str) -> AsyncGenerator[Notice, None]:
    """Each partition is read by itself, so a shard that is down holds up only its own notices."""
    positions, asked = logs.positions_in(after), dict[Link, asyncio.Future[list[streams.Entry]]]()
    try:
        while True:
            links = await placement.in_use(link)
            positions = logs.positions_in(after, (each.partition for each in links)) | positions
            for each in set(links) - asked.keys():
                asked[each] = asyncio.ensure_future(_read_page(each, positions[each.partition]))
            await asyncio.sleep(_POLL_SECONDS)
            for each in [each for each, page in asked.items() if page.done()]:
                for entry in asked.pop(each).result():
                    previous, positions[each.partition] = positions[each.partition], entry.id
                    yield _as_notice(entry, previous, logs.as_cursor(positions))
    finally:
        for page in asked.values():
            page.cancel()


async def _read_page(link: Link, after: str) -> list[streams.Entry]:
    with suppress(BrokerUnavailable):
        return await streams.read_page(link, [link.keys.notices], after, _NOTICES_AT_ONCE)
    return []


def _as_notice(entry: streams.Entry, previous: str, cursor: str) -> Notice:
    is_counted = not previous.endswith("-0")  # or it is only a moment
    missed = streams.position(entry.id)[1] - streams.position(previous)[1] - 1 if is_counted else 0
    # Two partitions may give their entries one id, but never for the same subject.
    name = hashlib.sha256(f"{entry.id} {sorted(entry.fields.items())}".encode()).hexdigest()[:32]
    fields = {field: value for field, value in entry.fields.items() if field != "type"}
    return Notice(name, entry.fields["type"], entry.time, fields, cursor, max(0, missed))
