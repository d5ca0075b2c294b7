"""Finding stored calls by the fields of a `CallFilter`."""

import heapq
import re
from collections.abc import AsyncIterator, Callable, Iterable

from toolq_broker.calls.record import Record
from toolq_broker.calls.records import read_records
from toolq_broker.calls.submit import key_digest, key_mark
from toolq_broker.partitions import placement
from toolq_broker.redis.link import Link
from toolq_broker.storage.retained import decode_entries
from toolq_core.calls import CallFilter, CallInfo, State

_ENTRIES_AT_ONCE = 100


class _Newest:
    """Collects the calls that match, and keeps the newest."""

    def __init__(self, wanted: CallFilter, limit: int | None, may_show: Callable[[CallInfo], bool]) -> None:
        self.since_ms = (wanted.since or 0) * 1000  # rises once there are enough
        self._wanted = wanted
        self._limit = limit
        self._may_show = may_show
        self._found: dict[str, CallInfo] = {}

    async def consider(self, link: Link, ids: Iterable[str]) -> None:
        for call_id, record in (await read_records(link, ids)).items():
            info = _matching(self._wanted, call_id, record) if record.created >= self.since_ms else None
            if info and self._may_show(info):
                self._found[call_id] = info
        if self._limit and len(self._found) >= self._limit:
            newest = self.sorted()
            self._found, self.since_ms = {info.id: info for info in newest}, newest[-1].created

    def sorted(self) -> list[CallInfo]:
        count = len(self._found) if self._limit is None else self._limit
        return heapq.nlargest(count, self._found.values(), key=lambda info: (info.created, info.id))


def _matching(wanted: CallFilter, call_id: str, record: Record) -> CallInfo | None:
    if wanted.key is not None and not _has_key(record, wanted.key):
        return None
    return info if wanted.matches(info := record.info(call_id)) else None


def _has_key(record: Record, key: str) -> bool:
    if record.key and key and not record.key_mark:  # it is from format 1
        return record.key == key_digest(record.agent, key)
    return record.key_mark == key_mark(key)


async def find(
    link: Link,
    wanted: CallFilter,
    limit: int | None,
    may_show: Callable[[CallInfo], bool] = lambda _: True,
    *,
    is_whole: bool = True,
) -> list[CallInfo]:
    """The matching calls, the newest first. Unless the search `is_whole`, the only ended ones are the interrupted."""
    newest = _Newest(wanted, limit, may_show)
    for each in [await placement.of_server(link, wanted.server)] if wanted.server else await placement.in_use(link):
        await _search(each, wanted, newest, is_whole)
    return newest.sorted()


async def ids_starting(link: Link, prefix: str, *, only_open: bool) -> set[str]:
    """The ids with this prefix, or some if there are many. Unless `only_open`, it goes through all of Redis's keys."""
    ids, pattern = set[str](), re.sub(r"[*?\[\\]", r"\\\g<0>", prefix) + "*"
    for each in await placement.in_use(link):
        records = each.keys.record
        scan = ("ZSCAN", each.keys.open) if only_open else ("SCAN",)
        cursor, skip = None, 0 if only_open else len(each.name_of(records))
        while cursor != b"0" and len(ids) < _ENTRIES_AT_ONCE:
            match = pattern if only_open else records + pattern
            cursor, found = await each.command(*scan, cursor or 0, "MATCH", match, "COUNT", 1000)
            ids.update(name.decode(errors="replace")[skip:] for name in found[:: 2 if only_open else 1])
    return ids


async def _search(link: Link, wanted: CallFilter, newest: _Newest, is_whole: bool) -> None:
    """Open calls are read first, so one that ends meanwhile is still found."""
    keys, state = link.keys, wanted.state
    async for ids in _members(
        link, keys.held if state is State.HELD else keys.outbox if state and state.final else keys.open
    ):
        await newest.consider(link, ids)
    kinds = {"interrupted": state in (None, State.INTERRUPTED)}
    may_be_other = not state or (state.final and not kinds["interrupted"])
    kinds |= dict.fromkeys(("results", "keyed", "oversize"), is_whole and may_be_other)
    for kind in filter(kinds.get, kinds):
        if wanted.agent and kind != "oversize":
            await _search_retained(link, keys.retained + f"{kind}:{wanted.agent}", newest)
            continue
        async for agents in _members(link, keys.holdings + kind):
            for agent in agents:
                await _search_retained(link, keys.retained + f"{kind}:{agent}", newest)


async def held_records(link: Link) -> AsyncIterator[tuple[str, Record]]:
    """Yields each held call, in no order, and perhaps twice."""
    for each in await placement.in_use(link):
        async for ids in _members(each, each.keys.held):
            for call_id, record in (await read_records(each, ids)).items():
                if record.state is State.HELD:
                    yield call_id, record


async def _members(link: Link, index: str) -> AsyncIterator[list[str]]:
    async for pairs in link.pages("ZSCAN", index):
        yield [member.decode(errors="replace") for member, _ in pairs]


async def _search_retained(link: Link, name: str, newest: _Newest) -> None:
    """Goes back through a list of ended calls, until they ended before the oldest that could still matter was made."""
    skip = 0
    while packed := await link.command("LRANGE", name, -skip - _ENTRIES_AT_ONCE, -skip - 1):
        skip += _ENTRIES_AT_ONCE
        ids: list[str] = []
        for ended_ms, own in decode_entries(packed):
            if ended_ms < newest.since_ms:
                skip = 2**40
            else:
                ids += own
        await newest.consider(link, ids)
