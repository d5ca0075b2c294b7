"""One list of calls, made of the open ones in Redis, the ended ones in the history, and those that have just ended."""

from typing import TYPE_CHECKING

from toolq_broker.calls import finding, records
from toolq_broker.calls.submit import key_mark
from toolq_broker.history.sources import Sources
from toolq_broker.history.story import info_of, with_later_facts
from toolq_core.backend import Json
from toolq_core.calls import CallFilter, CallInfo

if TYPE_CHECKING:
    from toolq_broker.history.sql.stored import StoredHistory

_CALLS_AT_ONCE = 500

Rank = tuple[int, str]  # when a call was made, and its id


async def find(sources: Sources, wanted: CallFilter, count: int, before: Rank | None) -> list[CallInfo]:
    """The newest first. The sources are read in such an order that a call which ends meanwhile is in one of them."""

    def is_on_page(info: CallInfo) -> bool:
        return not before or _rank(info) < before

    found = await sources.ask_history(lambda history: _in_history(history, wanted, count, before)) or {}
    is_whole = not sources.history
    in_redis = await sources.ask_redis(lambda link: finding.find(link, wanted, count, is_on_page, is_whole=is_whole))
    if is_whole:
        return in_redis or []
    found |= {_rank(info): info for info in in_redis or []}
    later, mark = list[Json](), None if wanted.key is None else key_mark(wanted.key)
    async for entry in sources.uncopied(bool):
        if entry["type"] != "call":
            later.append(entry)
        elif mark in (None, entry.get("keyMark")) and wanted.matches(info := info_of(entry)) and is_on_page(info):
            found[_rank(info)] = info
        if len(found) > 2 * count + _CALLS_AT_ONCE:
            found = _newest(found, count)
    page = _newest(found, count)
    # A record says more than an entry does.
    kept = await sources.ask_redis(lambda link: records.read_infos(link, [call_id for _, call_id in page])) or []
    fresh = {_rank(info): info for info in kept if wanted.matches(info)}
    return [fresh.get(rank) or with_later_facts(info, later) for rank, info in page.items()]


async def _in_history(
    history: "StoredHistory", wanted: CallFilter, count: int, before: Rank | None
) -> dict[Rank, CallInfo]:
    found, asked = dict[Rank, CallInfo](), min(count, _CALLS_AT_ONCE)
    while len(found) < count:
        page = list(map(info_of, await history.ended_calls(wanted, before, asked)))
        without_result = [info.id for info in page if info.code]
        later = await history.entries_of(without_result) if without_result else []
        for info in page:  # of a call that has ended twice, the later end comes first
            found.setdefault(before := _rank(info), with_later_facts(info, later) if info.code else info)
        if len(page) < asked:
            break
    return found


def _rank(info: CallInfo) -> Rank:
    return info.created, info.id


def _newest(found: dict[Rank, CallInfo], count: int) -> dict[Rank, CallInfo]:
    return {rank: found[rank] for rank in sorted(found, reverse=True)[:count]}
