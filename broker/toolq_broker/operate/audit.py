"""Reading the audit trail, from where a reader left off."""

from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any

import msgspec

from toolq_broker.calls.record import decode_summary, unpack_record
from toolq_broker.partitions import logs
from toolq_broker.redis import streams
from toolq_broker.redis.link import Link
from toolq_core.errors import UsageError

_NUMBERS = ("generation", "attempt", "waitMs", "runMs")
# The names that the trail gives to a final record's fields.
_NAMES = {
    **{name: name for name in ("agent", "user", "tool", "generation", "worker", "attempt", "state", "code")},
    "server": "mcpServer",
    "digest": "argumentsDigest",
    "same_as": "sameAs",
    "decided_by": "decidedBy",
    "held_digest": "heldDigest",
    "arguments": "arguments",
    "result": "result",
}
_DOCUMENTS = ("arguments", "result", "changes")


async def read(
    link: Link, *, after: str | None = None, since: float | None = None, follow: bool = False
) -> AsyncGenerator[dict[str, Any], None]:
    """Yields the entries after a cursor, or else since a time. An entry of type `gap` marks where some are missing."""
    if after is not None and not logs.is_cursor(after):
        raise UsageError(f"{after[:80]!r} isn't a cursor. Give an entry's `cursor`, or 0 for the very start.")
    start = after or (f"{max(0, int(since * 1000))}-0" if since else "0")
    if after and (ms := await logs.time_before_restore(link, after)):
        yield {"type": "gap", "time": ms / 1000, "after": after, "missing": None}
        start, after = f"{ms}-0", None
    async with aclosing(logs.read(link, [link.keys.audit, link.keys.refusals], start, follow=follow)) as entries:
        async for entry, cursor, previous in entries:
            if after is not None and previous and (missing := _number(entry.id) - _number(previous) - 1):
                # If the numbers went back, Redis lost the trail and began a new one, so we can't count the loss.
                yield {"type": "gap", "time": entry.time, "after": after, "missing": missing if missing > 0 else None}
            after = cursor
            yield _as_entry(entry) | {"cursor": cursor}


def _number(cursor: str) -> int:
    return int(cursor.rpartition("-")[2])


def _from_record(packed: bytes) -> dict[str, Any]:
    try:
        record = unpack_record(packed)
    except ValueError:
        return {"type": "damaged"}
    wait_ms, run_ms = record.durations
    fields = {shown: value for name, shown in _NAMES.items() if (value := getattr(record, name)) not in (None, "")}
    fields |= {"isError": True} if record.is_error else {}
    summary = decode_summary(record.summary)
    return dict(msgspec.to_builtins(fields | {"waitMs": wait_ms, "runMs": run_ms}) | msgspec.to_builtins(summary))


def _as_entry(entry: streams.Entry) -> dict[str, Any]:
    fields = entry.fields | (_from_record(entry.record) if entry.record else {})
    for name in _DOCUMENTS:
        with suppress(KeyError, ValueError, RecursionError):  # truncated JSON stays as text
            fields[name] = msgspec.json.decode(fields[name])
    if "type" in fields:
        return {"type": fields["type"], "id": entry.id, "time": entry.time, **fields}
    fields |= msgspec.json.decode(fields.pop("facts", "{}"))  # format 1 had the tool's summary there
    fields.pop("maxOutputBytes", None)
    numbers = {name: int(fields[name]) for name in _NUMBERS}
    head = {"type": "call", "id": fields.pop("callId"), "time": entry.time}
    return {**head, **fields, **numbers}
