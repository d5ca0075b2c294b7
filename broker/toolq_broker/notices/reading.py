"""Reading the notices, from where a reader left off."""

import hashlib
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import NamedTuple

from toolq_broker.partitions import logs
from toolq_broker.redis import streams
from toolq_broker.redis.link import Link
from toolq_core.backend import Json


class Notification(NamedTuple):
    id: str  # the same each time that it is read
    type: str
    time: float
    fields: Json
    cursor: str  # where to go on after it
    missed: int  # how many before it were trimmed unread


async def end_of_log(link: Link) -> str:
    return await logs.end_of(link, link.keys.notices)


async def follow(link: Link, after: str) -> AsyncGenerator[Notification, None]:
    async with aclosing(logs.read(link, [link.keys.notices], after, follow=True)) as entries:
        async for entry, cursor, previous in entries:
            missed = streams.position(entry.id)[1] - streams.position(previous)[1] - 1 if previous else 0
            # Two partitions may give their entries one id, but never for the same subject.
            name = hashlib.sha256(f"{entry.id} {sorted(entry.fields.items())}".encode()).hexdigest()[:32]
            fields = {field: value for field, value in entry.fields.items() if field != "type"}
            yield Notification(name, entry.fields["type"], entry.time, fields, cursor, max(0, missed))
