"""An entry of the audit trail as a row, and back."""

import hashlib
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec
from sqlalchemy import select

from toolq_broker.history.sql.tables import entries, series
from toolq_broker.operate.audit import TrailEntry, TrailPlace, created_of

HOME = -1
_LONGEST_TEXT = 400


class Labels(NamedTuple):
    """What the entries of a series have alike. Text that an entry lacks is empty."""

    type: str
    server: str = ""
    tool: str = ""
    agent: str = ""
    state: str = ""
    code: str = ""
    is_error: bool = False


class EntryRow(NamedTuple):
    fleet: int
    partition: int
    time: int
    number: int
    series: int
    created: int | None
    size: int
    call_id: str | None
    user_name: str | None
    key_mark: str | None
    parent: str | None
    detail: str


@lru_cache(maxsize=16_384)
def series_id(fleet: int, labels: Labels) -> int:
    """A hash, so that a writer needn't ask for it."""
    return int.from_bytes(hashlib.sha256(msgspec.json.encode([fleet, *labels])).digest()[:8], signed=True)


def as_row(fleet: int, entry: TrailEntry, overhead: int) -> tuple[EntryRow, Labels]:
    """Each field is stored once: as a label, in a column, or in the detail. `overhead` is what any row takes."""
    partition, (time, number), fields = entry.partition, entry.place, dict(entry.fields)
    take, kind = fields.pop, fields.pop("type")
    is_call, entry_id, _ = kind == "call", take("id", None), take("time")
    texts = take("mcpServer" if is_call else "server", ""), take("tool", ""), take("agent", "")
    labels = _as_labels(kind, *texts, take("state", ""), take("code", ""), bool(take("isError", False)))
    call_id = _storable(entry_id if is_call else take("callId", None))
    user, key_mark = _storable(take("user", None)), _storable(take("keyMark", None))
    parent = _storable(take("parent", None))
    created = take("created", None) or (created_of(entry.fields) if is_call else None)
    detail = msgspec.json.encode(fields)
    # An indexed text is stored twice.
    size = overhead + len(detail) + 2 * len(call_id or "") + 66 * bool(key_mark)
    size += (2 * len(user) + 50 if user else 0) + (2 * len(parent) + 50 if parent else 0)
    place = fleet, HOME if partition is None else partition, time, number
    indexed = call_id, user, key_mark, parent
    return EntryRow(*place, series_id(fleet, labels), created, size, *indexed, detail.decode()), labels


WHOLE_ENTRIES = select(
    *(entries.c[name] for name in ("id", "partition", "time", "number", "created", "call_id", "user_name", "key_mark")),
    entries.c.parent,
    entries.c.detail,
    *(series.c[name] for name in Labels._fields),
).outerjoin_from(
    entries, series, series.c.id == entries.c.series
)  # an outer join, so that no plan starts at the series


def as_entry(row: Sequence[Any]) -> TrailEntry:
    """For a row of `WHOLE_ENTRIES`."""
    _, partition, time, number, created, call_id, user, key_mark, parent, detail, kind, server, *labels = row
    fields = {"type": kind, "id": call_id if kind == "call" else f"{time}-{number}", "time": time / 1000}
    fields |= {"mcpServer": server} if kind == "call" else {"callId": call_id, "server": server}
    fields |= dict(zip(("tool", "agent", "state", "code", "isError"), labels, strict=True))
    fields |= {"user": user, "keyMark": key_mark, "parent": parent, "created": created}
    fields = {name: value for name, value in fields.items() if value} | msgspec.json.decode(detail)
    return TrailEntry(None if partition == HOME else partition, TrailPlace(time, number), fields)


@lru_cache(maxsize=16_384)
def _as_labels(kind: str, server: str, tool: str, agent: str, state: str, code: str, is_error: bool) -> Labels:
    return Labels._make([*(_storable(text) or "" for text in (kind, server, tool, agent, state, code)), is_error])


def _storable(text: object) -> str | None:
    """Names are checked, but a damaged entry mustn't be one that PostgreSQL refuses, or all would wait behind it."""
    return None if text is None else str(text)[:_LONGEST_TEXT].replace("\0", "\ufffd")
