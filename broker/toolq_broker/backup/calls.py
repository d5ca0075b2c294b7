"""Calls, with their payloads and outcomes; and Celery's messages, which become calls when they are restored."""

import re
import time
from collections.abc import AsyncIterator, Awaitable
from itertools import count, groupby
from typing import Any

import msgspec

from toolq_broker.backup import paging
from toolq_broker.backup.fleets import NewFleet, OldFleet, gather, send_by_time
from toolq_broker.calls.record import Record, outcome_bytes_of, unpack_fields, with_common
from toolq_broker.calls.submit import fingerprint
from toolq_broker.celery.messages import read_message
from toolq_broker.redis import large_values
from toolq_broker.redis.keys import PRIORITY_SEPARATOR
from toolq_broker.redis.link import Link
from toolq_broker.storage.retained import decode_entries
from toolq_core.calls import TOOLS_CALL, State
from toolq_core.limits import QueueLimits

_AT_ONCE = 250
_SMALL_BYTES = 8192
_NUMBERS = ("deadline", "attempt", "started", "created", "finished", "generation")
# These tie a call to the old fleet's queues, workers, clients or layout.
_LEFT_BEHIND = (
    *("lane", "lease", "deliveries", "standby", "waiters", "rate_ms", "repeatable", "epoch", "common", "apart"),
    *("outcome_bytes", "is_unpublished", "is_bridged", "delayed_until", "is_kept", "is_woken", "has_news"),
)
_IN_RECORD = ("arguments", "context", "continuation", "approved")
_HALTED = "The fleet was restored from a backup, and the workflow may have gone on since, so it ends here."


class SavedCall(msgspec.Struct, omit_defaults=True):
    id: str
    fields: dict[str, Any]  # as in calls/record.py
    values: dict[str, bytes] = {}  # its payloads, and its `outcome`
    ended: int | None = None  # when its retention began
    is_repeatable: bool = False
    fingerprint: str | None = None  # of an open call that has a key
    closes_session: bool = False
    error: tuple[str, str] | None = None  # the code and the reason, if it is a message that must be refused


async def save_messages(old: OldFleet) -> AsyncIterator[SavedCall]:
    if not (celery := old.link.celery):
        return
    manifest = old.catalog.manifest
    for name in {name async for names in paging.names_under(celery, celery.keys.inlet) for name in names}:
        server, _, priority = name.partition(PRIORITY_SEPARATOR)
        # The keys of a fleet in the namespace `toolq.next` look like the inlets of a fleet with none.
        if re.search(r"toolq[.:]|celery-task|_kombu", server) or not server.isprintable():
            continue
        if await celery.command("TYPE", celery.keys.inlet + name) != b"list":
            continue
        queue_limits = manifest.queue_limits_of(server) or QueueLimits()
        async for page in paging.entries_in(celery, celery.keys.inlet + name, from_the_right=True):
            for read in (read_message(each, server, queue_limits, manifest.limits) for each in page):
                if read.id:
                    old.servers.add(server)
                    read.call.priority = int(priority) if priority.isdecimal() else 0
                    yield SavedCall(
                        read.id,
                        msgspec.to_builtins(read.call),
                        {name: b"".join(parts) for name, parts in read.payloads.items()},
                        is_repeatable=old.is_repeatable(read.call.tool) and not read.call.session,
                        fingerprint=read.fingerprint,
                        error=(read.error.code, read.error.message) if read.error else None,
                    )


async def save_calls(old: OldFleet) -> AsyncIterator[SavedCall]:
    """Yields the ended calls in the order of their ends, and then the open ones in the order of their queues."""
    old.scratch.execute(
        "CREATE TABLE calls (id, link, ended, turn DEFAULT 0, due, closes DEFAULT 0, PRIMARY KEY (id, link))"
    )
    for number, link in enumerate(old.links):
        # A call only ever moves from the open ones to the ended ones, so in this order none is missed.
        await _list_open(old, link, number)
        for kind in ("results", "keyed", "interrupted", "oversize"):
            async for _, ended, ids in read_retained(link, kind):
                old.scratch.executemany(
                    "INSERT INTO calls (id, link, ended) VALUES (?, ?, ?) "
                    "ON CONFLICT DO UPDATE SET ended = coalesce(ended, excluded.ended)",
                    [(call_id, number, ended) for call_id in ids],
                )
    listed = old.scratch.execute("SELECT link, id, ended, closes FROM calls ORDER BY ended IS NULL, ended, turn, due")
    latest = 0
    while rows := listed.fetchmany(_AT_ONCE):
        by_link = {number: [row[1] for row in own] for number, own in groupby(sorted(rows), lambda row: row[0])}
        pages = await gather(_read_small(old.links[number], ids) for number, ids in by_link.items())
        stored = dict(zip(by_link, pages, strict=True))
        for number, call_id, ended, closes in rows:
            if call := await _read_call(old, old.links[number], call_id, *stored[number][call_id]):
                if "finished" in call.fields:
                    call.ended = latest = max(latest, ended or call.fields["finished"])
                    _note_continuation(call, was_sent_earlier=(ended or old.began_at) < old.began_at)
                call.closes_session = bool(closes)
                old.servers.add(call.fields["server"])
                yield call


def _note_continuation(call: SavedCall, *, was_sent_earlier: bool) -> None:
    """One that was sent during the backup counts as unsent, since the backup may lack the message that it became."""
    if was_sent_earlier:
        call.values.pop("continuation", None)
    elif "continuation" in call.values:
        call.fields["is_unsent"] = True


async def read_retained(link: Link, kind: str) -> AsyncIterator[tuple[str, int, list[str]]]:
    """Yields each entry of storage/lib/retention.lua's lists, as its agent, its time and its ids."""
    async for agents in link.pages("ZSCAN", link.keys.holdings + kind):
        for agent in (name.decode(errors="replace") for name, _ in agents):
            async for entries in paging.entries_in(link, link.keys.retained + f"{kind}:{agent}"):
                for ended, ids in decode_entries(entries):
                    yield agent, ended, ids


async def _list_open(old: OldFleet, link: Link, number: int) -> None:
    """A call that is in no list, such as one that a worker has taken, gets the first turn."""
    async for pairs in link.pages("ZSCAN", link.keys.open):
        rows = [(call_id.decode(errors="replace"), number, float(due)) for call_id, due in pairs]
        old.scratch.executemany("INSERT OR IGNORE INTO calls (id, link, due) VALUES (?, ?, ?)", rows)
    turns, last = count(1), ""
    for prefix in (link.keys.lane, link.keys.session_calls):
        async for names in paging.names_under(link, prefix):
            for name in names:
                async for ids in paging.entries_in(link, prefix + name):
                    for call_id in (each.decode(errors="replace") for each in ids):
                        # In a session's list, an empty entry closes the session.
                        change, value, last = ("turn", next(turns), call_id) if call_id else ("closes", 1, last)
                        update = f"UPDATE calls SET {change} = ? WHERE id = ? AND link = ?"
                        old.scratch.execute(update, (value, last, number))


async def _read_small(link: Link, ids: list[str]) -> dict[str, tuple[bytes | None, bytes | None]]:
    """Returns each call's record, and its outcome if that is small. An outcome never changes once it is stored."""
    records = await link.command("MGET", *(link.keys.record + call_id for call_id in ids))
    sizes = (outcome_bytes_of(packed or b"") for packed in records)
    small = [call_id for call_id, size in zip(ids, sizes, strict=True) if 0 < size <= _SMALL_BYTES]
    found = await link.command("MGET", *(link.keys.outcome + call_id for call_id in small)) if small else []
    outcomes = dict(zip(small, found, strict=True))
    return {call_id: (packed, outcomes.get(call_id)) for call_id, packed in zip(ids, records, strict=True)}


async def _read_call(
    old: OldFleet, link: Link, call_id: str, packed: bytes | None, outcome: bytes | None
) -> SavedCall | None:
    """Returns None if the call has been forgotten since it was listed."""
    while packed:
        try:
            fields = unpack_fields(packed)
            record = msgspec.convert(fields, Record, strict=False)
            fields |= {name: int(fields[name]) for name in _NUMBERS if name in fields}
        except ValueError:
            record = Record(server="", tool="")
        if not record.state or ("finished" if record.state.final else "deadline") not in fields:
            # Nobody knows whether it ran, so it waits for a person.
            unknown = {"state": State.RUNNING, "attempt": 1, "is_task": True}
            names = {"server": record.server, "tool": record.tool, "agent": record.agent, "user": record.user}
            return SavedCall(call_id, names | unknown)
        values = {name: fields.pop(name).encode() for name in _IN_RECORD if name in fields}
        for name in record.apart:
            # Its questions are asked again if it runs again, and it never goes on from a checkpoint.
            if " " not in name and name != "checkpoint":
                values[name] = await large_values.read(link, link.keys.payload_key(call_id, name))
        if record.state.final:
            values["outcome"] = outcome or await large_values.read(link, link.keys.outcome + call_id)
        if all(values.values()) or (again := await link.command("GET", link.keys.record + call_id)) == packed:
            return _as_saved(old, call_id, record, fields, {name: value for name, value in values.items() if value})
        packed = again  # it has ended meanwhile, and dropped its payloads
    return None


def _as_saved(
    old: OldFleet, call_id: str, record: Record, fields: dict[str, Any], values: dict[str, bytes]
) -> SavedCall:
    call = SavedCall(call_id, fields, values)
    if not record.finished:
        call.fingerprint = fingerprint(record) if record.key else None
        if record.checkpoints:  # the old fleet may have made later steps, which the backup lacks
            fields["state"] = State.RUNNING
        elif not record.session and (record.state is not State.RUNNING or "repeatable" in fields):
            # A claim's word isn't enough. It also marks a call that can only go on from a checkpoint.
            call.is_repeatable = record.method != TOOLS_CALL or old.is_repeatable(record.tool)
    for name in _LEFT_BEHIND:
        fields.pop(name, None)
    return call


async def load_calls(new: NewFleet, calls: list[SavedCall]) -> None:
    celery = new.link.celery if new.link.address.celery else None

    def send(call: SavedCall) -> list[Awaitable[Any]]:
        link, fields, values = new.places[call.fields["server"]], call.fields, call.values
        if "continuation" in values and not new.was_stopped:
            values["continuation"] = _halted(values["continuation"])
        if celery and fields.get("is_task"):
            fields["is_bridged"] = True
        copying = [_copy_outcome(new, celery, call)] if celery and fields.get("is_task") and call.ended else []
        loading = new.run(
            link,
            "backup/load_call",
            {name: (value,) for name, value in values.items()},
            id=call.id,
            call=with_common({name: value for name, value in fields.items() if value is not None}),
            ended=call.ended,
            is_repeatable=call.is_repeatable or None,
            fingerprint=call.fingerprint,
            closes_session=call.closes_session or None,
            refusal=call.error,
            taken_at=new.summary.taken_at,
            was_stopped=new.was_stopped or None,
        )
        return [loading, *copying]

    replies = await send_by_time(calls, lambda call: call.ended, send)
    new.verdicts.update(reply.decode() for reply in replies if reply)


async def _copy_outcome(new: NewFleet, celery: Link, call: SavedCall) -> None:
    """Celery's producers look for it on Celery's own Redis."""
    retention = new.summary.retention
    life_ms = retention.interrupted_ms if call.fields["state"] == State.INTERRUPTED else retention.results_ms
    if (left_ms := (call.ended or 0) + life_ms - int(time.time() * 1000)) > 0 and "outcome" in call.values:
        await celery.command("PSETEX", celery.keys.outcome + call.id, left_ms, pieces=[call.values["outcome"]])


def _halted(continuation: bytes) -> bytes:
    """The old fleet may have run any later step or errback. So none is sent, and those that are awaited fail."""
    try:
        return msgspec.json.encode(msgspec.json.decode(continuation) | {"halted": _HALTED})
    except (ValueError, RecursionError):
        return msgspec.json.encode({"halted": _HALTED})
