"""Reading the fleet's streams. One entry of a log may hold a batch of items, each of which is read as an entry."""

import asyncio
import heapq
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, aclosing, nullcontext, suppress
from typing import Any, NamedTuple, TypeVar

import msgspec

from toolq_broker.redis.link import Link

T = TypeVar("T")

_SHORT_PAGE = 10  # one entry in Redis may hold a whole batch
_PAGE = 50
_PAGE_SECONDS = 5
_BLOCK_MS = 2000
_CALL = ("callId", "tool", "server", "agent")
# Format 1 packed some entries into one `row` field. These are its columns, by the entry's type (None: a call's audit).
_COLUMNS = {
    "tool_held": _CALL,
    "tool_start": (*_CALL, "worker", "attempt"),
    "tool_result": (*_CALL, "state", "code", "runMs"),
    None: (
        *("callId", "agent", "tool", "mcpServer", "facts", "generation", "worker", "attempt", "state", "code"),
        *("waitMs", "runMs", "argumentsDigest", "sameAs", "decidedBy", "heldDigest"),
    ),
}
_decode_item = msgspec.msgpack.Decoder(dict[str, Any]).decode


class Entry(NamedTuple):
    id: str
    fields: dict[str, Any]  # without the empty ones
    record: bytes = b""  # for a call's end, in place of all its fields but `callId`

    @property
    def time(self) -> float:
        return position(self.id)[0] / 1000


def position(entry_id: str) -> tuple[int, int]:
    """An id's time in milliseconds, and its number."""
    milliseconds, _, number = entry_id.partition("-")
    return int(milliseconds), int(number or 0)


async def latest(link: Link, stream: str, count: int) -> list[Entry]:
    """The last `count` entries, the oldest first."""
    stored = reversed(await link.command("XREVRANGE", stream, "+", "-", "COUNT", count))
    return [entry for each in stored for entry in _entries(*each)][-count:]


async def sample(link: Link, stream: str, first_ms: int, last_ms: int, most: int) -> tuple[list[Entry], float]:
    """About the first `most` entries of a span of time, and how many of the span's entries each of them stands for.

    It is for a log whose entries have running numbers.
    """
    found, start = list[Entry](), str(first_ms)
    while len(found) < most:
        page = await link.command("XRANGE", stream, start, last_ms, "COUNT", _SHORT_PAGE)
        found += [entry for each in page for entry in _entries(*each)]
        if len(page) < _SHORT_PAGE:
            return found, 1
        start = f"({page[-1][0].decode()}"
    newest = await link.command("XREVRANGE", stream, last_ms, first_ms, "COUNT", 1)
    first, last_read = position(found[0].id)[1], position(found[-1].id)[1]
    last = position(newest[0][0].decode())[1] if newest else last_read
    return found, max(1, (last - first + 1) / max(1, last_read - first + 1))


async def read(
    link: Link, streams: Sequence[str], after: str, *, follow: bool, until: Callable[[], Awaitable[bool]] | None = None
) -> AsyncGenerator[Entry, None]:
    """Yields the entries after an id, merging the streams by id, and with `follow` waits for new ones.

    Waiting blocks a connection, so following opens one of its own. It calls `until` after each page or empty wait.
    Once that returns True, it yields the entries that are already there, and stops.
    """
    async with aclosing(link.another()) if follow else nullcontext(link) as own:
        while True:
            wanted = ("STREAMS", *streams, *[after] * len(streams))
            pages = [page for _, page in await own.command("XREAD", "COUNT", _PAGE, *wanted) or ()]
            if not pages and not follow:
                return
            if not pages:  # a read that has waited may tell of only one stream, so this one serves only to wait
                await own.command("XREAD", "COUNT", 1, "BLOCK", _BLOCK_MS, *wanted)
            # Past the end of a full page, entries of its stream may be missing.
            ends = [position(page[-1][0].decode()) for page in pages if len(page) == _PAGE]
            found = {position(entry.id): entry for page in pages for each in page for entry in _entries(*each)}
            start = position(after)
            for place in sorted(found):
                if place > start and (not ends or place <= min(ends)):
                    after = found[place].id
                    yield found[place]
            if follow and until and await until():
                follow = False


async def read_page(link: Link, streams: Sequence[str], after: str, count: int) -> list[Entry]:
    """The first `count` entries after an id. If Redis is slow, it gives those that it has got within a few seconds."""
    page = []
    with suppress(TimeoutError):
        async with asyncio.timeout(_PAGE_SECONDS), aclosing(read(link, streams, after, follow=False)) as entries:
            async for entry in entries:
                page.append(entry)
                if len(page) == count:
                    break
    return page


async def merged(
    readers: Sequence[AsyncGenerator[T, None]], id_of: Callable[[T], str]
) -> AsyncGenerator[tuple[int, T], None]:
    """Yields the entries of several readers in the order of their ids, each with the index of its reader."""
    heads: list[tuple[tuple[int, int], int, T]] = []

    async def advance(index: int) -> None:
        if (entry := await anext(readers[index], None)) is not None:
            heapq.heappush(heads, (position(id_of(entry)), index, entry))

    async with AsyncExitStack() as stack:
        for index, reader in enumerate(readers):
            stack.push_async_callback(reader.aclose)
            await advance(index)
        while heads:
            _, index, entry = heapq.heappop(heads)
            yield index, entry
            await advance(index)


def _entries(entry_id: bytes, values: list[bytes]) -> Iterator[Entry]:
    pairs = list(zip(values[::2], values[1::2], strict=True))
    if values[0] != b"batch" or len(pairs) == 1:
        fields = {name.decode(errors="replace"): value.decode(errors="replace") for name, value in pairs}
        if row := fields.pop("row", None):
            fields.update(zip(_COLUMNS.get(fields.get("type"), ()), row.split("\n"), strict=False))
        yield Entry(entry_id.decode(), {name: value for name, value in fields.items() if value})
        return
    milliseconds, last = position(entry_id.decode())
    for number, (call_id, packed) in enumerate(pairs[1:], last - len(pairs) + 2):
        place, subject = f"{milliseconds}-{number}", {"callId": call_id.decode(errors="replace")}
        if packed.startswith(b"\0"):  # a final call has no lane
            yield Entry(place, subject, packed)
            continue
        try:
            item = _decode_item(packed)
        except ValueError:
            item = {"type": "damaged"}
        yield Entry(place, {name: value for name, value in (item | subject).items() if value != ""})
