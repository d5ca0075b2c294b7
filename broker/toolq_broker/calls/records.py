"""Reading what is stored of calls: their states, arguments, questions and results."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import msgspec

from toolq_broker.calls.record import Record, decode_record, decode_summary, read_payload, read_record
from toolq_broker.partitions import placement
from toolq_broker.redis import large_values
from toolq_broker.redis.link import Link
from toolq_broker.redis.replication import Needs
from toolq_core.arguments import code_in
from toolq_core.calls import CallInfo, State, ToolSummary, unknown_call
from toolq_core.errors import Interrupted, ServerError
from toolq_core.limits import Retention
from toolq_core.results import Result

_RECORDS_AT_ONCE = 500


async def read_info(link: Link, call_id: str) -> CallInfo | None:
    record = await read_confirmed(link, call_id)
    return record.info(call_id) if record else None


async def require_record(link: Link, call_id: str) -> Record:
    if record := await read_confirmed(link, call_id):
        return record
    raise unknown_call(call_id)


async def read_confirmed(link: Link, call_id: str) -> Record | None:
    """Shows no end that a failover could undo, since the caller may act on it."""
    link = await placement.of_call(link, call_id)
    record = await read_record(link, call_id)
    if record and record.state and record.state.final and link.may_have_replicas:
        return await read_record(link, call_id, Needs.HEALTHY)
    return record


async def require_info(link: Link, call_id: str) -> CallInfo:
    return (await require_record(link, call_id)).info(call_id)


async def read_infos(link: Link, ids: Iterable[str]) -> list[CallInfo]:
    """Calls that are no longer kept, or whose records are damaged, are left out."""
    return [record.info(call_id) for call_id, record in (await read_records(link, ids)).items()]


async def read_records(link: Link, ids: Iterable[str]) -> dict[str, Record]:
    ids, records = list(ids), dict[str, Record]()
    if link.partition is None and ids and await placement.is_cluster(link):
        found = await asyncio.gather(*(read_records(each, ids) for each in (await placement.that_are_up(link))[1:]))
        by_id = {call_id: record for own in found for call_id, record in own.items()}
        return {call_id: by_id[call_id] for call_id in ids if call_id in by_id}
    for start in range(0, len(ids), _RECORDS_AT_ONCE):
        page = ids[start : start + _RECORDS_AT_ONCE]
        stored = await link.command("MGET", *(link.keys.record + call_id for call_id in page))
        for call_id, packed in zip(page, stored, strict=True):
            with suppress(Interrupted):
                records |= {call_id: decode_record(call_id, packed)} if packed else {}
    return records


async def read_questions(link: Link, call_id: str) -> dict[str, Any]:
    if not (record := await read_record(link, call_id)):
        return {}
    stored = {name: await read_payload(link, call_id, record, f"question {name}") for name in record.questions}
    return {name: msgspec.json.decode(question) for name, question in stored.items() if question}


async def read_arguments(link: Link, call_id: str, *, as_given: bool = False) -> bytes | None:
    """Returns the arguments that the server would get, unless `as_given`. Hooks may have changed a held call's."""
    if not (record := await read_record(link, call_id)):
        return None
    name = "arguments" if as_given else record.arguments_to_send
    return await read_payload(link, call_id, record, name)


async def read_script(link: Link, parent: str | None) -> str | None:
    """The code that a step's parent runs, while that is kept."""
    return code_in(await read_arguments(link, parent)) if parent else None


class _Outcome(msgspec.Struct):
    result: dict[str, Any]
    tool_result: dict[str, Any] | None = None  # with `raise_on_error`, where `result` is Celery's exception


_decode_outcome = msgspec.json.Decoder(_Outcome).decode


async def read_result(
    link: Link, call_id: str, *, outcome: bytes = b"", summary: ToolSummary | None = None
) -> Result | None:
    """A completed call's result. `outcome` came with the news of its end: the outcome, its size, or nothing."""
    if not outcome.startswith(b"{"):
        link = await placement.of_call(link, call_id)
        outcome = await large_values.read(link.for_size(int(outcome or 0)), link.keys.outcome + call_id)
    if not outcome:
        return None
    if summary is None:
        record = await read_record(link, call_id)
        summary = decode_summary(record.summary if record else None)
    return _result(call_id, outcome, summary)


async def read_late_result(link: Link, call_id: str) -> Result | None:
    """What the server really answered to an interrupted call, if its worker came back with it."""
    record = await read_record(link, call_id)
    outcome = await read_payload(link, call_id, record, "late_result") if record else None
    return _result(call_id, outcome, decode_summary(record.summary)) if record and outcome else None


def _result(call_id: str, outcome: bytes, summary: ToolSummary) -> Result:
    try:
        stored = _decode_outcome(outcome)
        return Result(stored.tool_result or stored.result, summary, call_id)
    except ValueError as error:
        raise ServerError(f"The result can't be read: {error}.", call_id=call_id, may_have_run=True) from None


async def read_outcome(link: Link, call_id: str) -> bytes | None:
    """A final call's outcome, as the JSON that Celery producers read."""
    return await large_values.read(await placement.of_call(link, call_id), link.keys.outcome + call_id) or None


async def read_life_ms(link: Link, info: CallInfo) -> int:
    """For how long after its end a call is kept at least, unless it is evicted."""
    stored = msgspec.json.decode(await link.command("GET", link.keys.retention) or b"{}")
    name = "interrupted_ms" if info.state is State.INTERRUPTED else "results_ms"
    return int(stored.get(name, getattr(Retention(), name)))


async def count_waiting(link: Link, state: State) -> int:
    """How many held or interrupted calls wait for a person."""
    index = link.keys.held if state is State.HELD else link.keys.interrupted
    return int(sum([await each.command("ZCARD", index) for each in await placement.that_are_up(link)]))


async def read_waiting(link: Link, state: State, count: int, start: int = 0) -> list[CallInfo]:
    """A page of those: the held calls with the oldest first, or the interrupted ones with the newest first."""
    index, order = (link.keys.held, ()) if state is State.HELD else (link.keys.interrupted, ("REV",))
    links, found = await placement.that_are_up(link), list[tuple[float, str]]()
    skipped = start if len(links) == 1 else 0  # on a Cluster, any partition may have the calls before the page
    for each in links:
        words = await each.command("ZRANGE", index, skipped, start + count - 1, *order, "WITHSCORES")
        found += zip(map(float, words[1::2]), map(bytes.decode, words[::2]), strict=True)
    page = sorted(found, reverse=bool(order))[start - skipped :][:count]
    return await read_infos(link, [call_id for _, call_id in page])


async def read_failed_ids(link: Link, server: str) -> list[str]:
    """The ids of a server's latest failed or interrupted calls, the newest first."""
    if not placement.is_up(link := await placement.of_server(link, server)):
        return []
    return list(map(bytes.decode, await link.command("LRANGE", link.keys.failures + server, 0, -1)))
