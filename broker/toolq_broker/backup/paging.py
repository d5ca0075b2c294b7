"""Reads keys and lists a page at a time, while the fleet changes them."""

from collections.abc import AsyncIterator

from toolq_broker.redis.keys import Key
from toolq_broker.redis.link import BULK_BYTES, Link

_MOST_ENTRIES = 64


async def names_under(link: Link, prefix: Key) -> AsyncIterator[list[str]]:
    """Yields what follows the prefix in each key that has it."""
    cursor, skip = None, len(link.name_of(prefix))
    while cursor != b"0":
        cursor, names = await link.command("SCAN", cursor or 0, "MATCH", prefix + "*", "COUNT", 2000)
        if names:
            yield [name.decode(errors="replace")[skip:] for name in names]


async def entries_in(link: Link, name: Key, *, from_the_right: bool = False) -> AsyncIterator[list[bytes]]:
    """Yields a queue's entries, from the end at which they leave. It misses none that stays there meanwhile.

    Whenever an entry leaves, the others move up. So each page starts at the last entry that was read, and if that
    isn't in the page, it is looked for further ahead.
    """
    left, start, count, last = await link.command("LLEN", name), 0, 2, None
    while left > 0:
        span = (-start - count, -start - 1) if from_the_right else (start, start + count - 1)
        page = (await link.command("LRANGE", name, *span))[:: -1 if from_the_right else 1]
        if start and last not in page:
            start = max(0, start - count)
            continue
        if not (new := page[page.index(last) + 1 :] if last in page else page):
            if len(page) < count:
                return
        else:
            yield new[:left]
        left, start, last = left - len(new), start + len(page) - 1, page[-1]
        count = min(4 * count, _MOST_ENTRIES) if sum(map(len, page)) < BULK_BYTES else 2
