"""Idempotency keys, with their ages. A key outlives its call, so it finds its partition by the mark of its server."""

import hashlib
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable
from typing import Any

import msgspec

from toolq_broker.backup.calls import read_retained
from toolq_broker.backup.fleets import NewFleet, OldFleet, send_by_time
from toolq_broker.redis import server
from toolq_broker.redis.link import Link

_NOBODY = "\t"  # which is no agent's name


class SavedKey(msgspec.Struct, array_like=True):
    digest: str
    value: str  # as in calls/lib/idempotency.lua
    agent: str
    time: int


async def save_keys(old: OldFleet) -> AsyncIterator[SavedKey]:
    """It comes after the calls, so it has the key of each that had ended by then. An open call brings its own."""
    old.scratch.execute("CREATE TABLE keys (digest, link, value, agent, time, PRIMARY KEY (digest, link))")
    now = await server.read_time(old.link) * 1000 + 1000
    for number, link in enumerate(old.links):
        async for pairs in link.pages("HSCAN", link.keys.keys):
            rows = [(digest.decode(), number, value.decode(errors="replace"), _NOBODY, now) for digest, value in pairs]
            old.scratch.executemany("INSERT OR REPLACE INTO keys VALUES (?, ?, ?, ?, ?)", rows)
        async for agent, time, digests in read_retained(link, "keys"):
            changes = [(agent, time, digest, number) for digest in digests]
            old.scratch.executemany("UPDATE keys SET agent = ?, time = ? WHERE digest = ? AND link = ?", changes)
    for row in old.scratch.execute("SELECT digest, value, agent, time FROM keys ORDER BY time"):
        yield SavedKey(*row)


async def load_keys(new: NewFleet, keys: list[SavedKey]) -> None:
    by_mark: dict[str, set[Link]] = defaultdict(set, {"": set(new.places_of(None))})
    for name, link in new.places.items():
        by_mark[hashlib.sha1(name.encode(), usedforsecurity=False).hexdigest()[:4]].add(link)

    def send(key: SavedKey) -> list[Awaitable[Any]]:
        # A server that the fleet no longer has may come back, in any partition.
        links = by_mark.get(key.value.partition("\t")[2]) or new.partitions
        return [new.run(link, "backup/load_key", **msgspec.structs.asdict(key)) for link in links]

    await send_by_time(keys, lambda key: key.time, send)
