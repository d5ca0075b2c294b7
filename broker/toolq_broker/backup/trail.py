"""The audit trail. The partitions' trails are joined into one, which a restore puts in the home."""

from collections.abc import AsyncGenerator, AsyncIterator

import msgspec

from toolq_broker.backup.fleets import NewFleet, OldFleet, gather
from toolq_broker.redis import pacing, scripts, streams
from toolq_broker.redis.keys import Key
from toolq_broker.redis.link import BULK_BYTES, Link

_MOST_ENTRIES = 256


class SavedEntry(msgspec.Struct, array_like=True):
    log: str
    id: str
    words: list[bytes]  # as in storage/lib/logs.lua

    @property
    def items(self) -> int:
        return max(1, len(self.words) // 2 - 1) if self.words[0] == b"batch" else 1


async def save_trail(old: OldFleet) -> AsyncIterator[SavedEntry]:
    """The numbers go up by as much as they did in each partition. So gaps stay, and a plain Redis's ids stay too."""
    logs = [(link, log) for link in old.links for log in ("audit", "refusals")]
    readers = [_read(link, log) for link, log in logs]
    last_numbers, number = dict.fromkeys(old.links, 0), 0
    async for index, entry in streams.merged(readers, lambda entry: entry.id):
        (link, _), (ms, own_number) = logs[index], streams.position(entry.id)
        number += max(entry.items, own_number - last_numbers[link])
        entry.id, last_numbers[link] = f"{ms}-{number}", own_number
        yield entry


async def _read(link: Link, log: str) -> AsyncGenerator[SavedEntry, None]:
    """Stops at the entry that was the last when it began."""
    stream: Key = getattr(link.keys, log)
    for end, _ in await link.command("XREVRANGE", stream, "+", "-", "COUNT", 1):
        start, count = b"-", 1
        while page := await link.command("XRANGE", stream, start, end, "COUNT", count):
            for entry_id, words in page:
                yield SavedEntry(log, entry_id.decode(), words)
            is_small = sum(len(word) for _, words in page for word in words) < BULK_BYTES
            start, count = b"(" + page[-1][0], min(2 * count, _MOST_ENTRIES) if is_small else max(1, count // 2)


async def load_trail(new: NewFleet, entries: list[SavedEntry]) -> None:
    def send(entry: SavedEntry) -> dict[str, object]:
        words = list(map(scripts.as_text, entry.words))
        return {"log": entry.log, "place": entry.id, "words": words, "items": entry.items}

    # An entry may hold a whole batch, and the link doesn't measure a list.
    for page in pacing.in_pages(entries, lambda entry: sum(map(len, entry.words)), BULK_BYTES):
        await gather(new.run(new.link, "backup/load_entry", **send(entry)) for entry in page)
