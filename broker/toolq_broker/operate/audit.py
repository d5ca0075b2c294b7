"""Reading the audit trail, from where a reader left off."""

import fnmatch
from collections.abc import AsyncGenerator, Iterable, Mapping
from contextlib import aclosing, suppress
from operator import attrgetter
from typing import NamedTuple

import msgspec

from toolq_broker.calls.record import decode_summary, unpack_record
from toolq_broker.partitions import logs
from toolq_broker.redis import streams
from toolq_broker.redis.keys import Key
from toolq_broker.redis.link import Link
from toolq_core.backend import Json
from toolq_core.calls import State
from toolq_core.errors import UsageError

_NUMBERS = ("generation", "attempt", "waitMs", "runMs")
# The names that the trail gives to a final record's fields.
_NAMES = {
    **{name: name for name in ("agent", "user", "tool", "worker", "code", "message", "arguments", "result")},
    "parent": "parent",
    "server": "mcpServer",
    "digest": "argumentsDigest",
    "key_mark": "keyMark",
    "is_error": "isError",
    "was_refused": "wasRefused",
    "retry_of": "retryOf",
    "same_as": "sameAs",
    "held_at": "heldAt",
    "decided_by": "decidedBy",
    "held_digest": "heldDigest",
    "held_reason": "heldReason",
    "cut_short": "cutShort",
}
_DOCUMENTS = {"arguments", "result", "changes"}
_COMPARED = ("agent", "user", "state", "code", "type")

_values_of = attrgetter(*_NAMES)


class TrailPlace(NamedTuple):
    """Where an entry lies in its partition's trail. With the number 0, it is only a moment."""

    ms: int
    number: int

    def __str__(self) -> str:
        return "0" if self == (0, 0) else f"{self.ms}-{self.number}"


START = TrailPlace(0, 0)


class TrailEntry(NamedTuple):
    partition: int | None
    place: TrailPlace
    fields: Json  # its arguments, result and changes are still text


class AuditFilter(NamedTuple):
    """Which entries to read. `tool` is a pattern, `call` an id, and `since` in seconds since the epoch."""

    agent: str | None = None
    user: str | None = None
    server: str | None = None
    tool: str | None = None
    state: str | None = None
    code: str | None = None
    tool_errors: bool = False
    call: str | None = None
    type: str | None = None
    since: float | None = None

    def matches(self, entry: Json) -> bool:
        """A gap matches any filter."""
        return entry["type"] == "gap" or (
            all(entry.get(name) == value for name in _COMPARED if (value := getattr(self, name)))
            and self.server in (None, entry.get("mcpServer") or entry.get("server"))
            and self.call in (None, entry.get("callId") or entry["id"])
            and (entry.get("isError", False) or not self.tool_errors)
            and (self.tool is None or fnmatch.fnmatchcase(entry.get("tool", ""), self.tool))
            and entry["time"] >= (self.since or 0) - 0.001
        )


async def read(
    link: Link, *, after: str | None = None, since: float | None = None, follow: bool = False
) -> AsyncGenerator[Json, None]:
    """Yields the entries after a cursor, or else since a time. An entry of type `gap` marks where some are missing."""
    check_cursor(after)
    start = after or cursor_at(since)
    if after and (ms := await logs.time_before_restore(link, after)):
        yield {"type": "gap", "time": ms / 1000, "after": after, "missing": None}
        start, after = f"{ms}-0", None
    async with aclosing(logs.read(link, streams_of(link), start, follow=follow)) as entries:
        async for entry, cursor, previous in entries:
            if after is not None and previous and (missing := _number(entry.id) - _number(previous) - 1):
                # If the numbers went back, Redis lost the trail and began a new one, so we can't count the loss.
                yield {"type": "gap", "time": entry.time, "after": after, "missing": missing if missing > 0 else None}
            after = cursor
            yield with_documents(decode(None, entry).fields) | {"cursor": cursor}


def streams_of(link: Link) -> list[Key]:
    return [link.keys.audit, link.keys.refusals]


def check_cursor(text: str | None) -> None:
    if text is not None and not logs.is_cursor(text):
        raise UsageError(f"{text[:80]!r} isn't a cursor. Give an entry's `cursor`, or 0 for the very start.")


def cursor_at(seconds: float | None) -> str:
    return f"{max(0, int(seconds * 1000))}-0" if seconds else "0"


def places_in(cursor: str, partitions: Iterable[int | None] = ()) -> dict[int | None, TrailPlace]:
    """By partition, with the home first. Each of `partitions` gets a place, even if the cursor doesn't name it."""
    return {each: TrailPlace(*streams.position(place)) for each, place in logs.positions_in(cursor, partitions).items()}


def cursor_of(places: Mapping[int | None, TrailPlace]) -> str:
    return logs.as_cursor({each: str(place) for each, place in places.items()})


def decode(partition: int | None, entry: streams.Entry) -> TrailEntry:
    place, fields = TrailPlace(*streams.position(entry.id)), entry.fields
    try:
        if "type" not in fields:
            fields = _of_record(entry.record) if entry.record else _of_format_1(fields)
            fields.pop("maxOutputBytes", None)
            head = {"type": "call", "id": entry.fields["callId"], "time": place.ms / 1000}
            return TrailEntry(partition, place, head | fields)
    except (ValueError, KeyError, TypeError):
        fields = entry.fields | {"type": "damaged"}
    return TrailEntry(partition, place, {"type": fields["type"], "id": entry.id, "time": place.ms / 1000, **fields})


def with_documents(fields: Json) -> Json:
    """Decodes the fields that hold JSON. One that was cut short stays as text."""
    for name in fields.keys() & _DOCUMENTS:
        with suppress(ValueError, TypeError, RecursionError):
            fields[name] = msgspec.json.decode(fields[name])
    return fields


def created_of(call: Json) -> int:
    """When the call of an entry was made. An entry of format 1 doesn't say."""
    return int(call.get("created") or round(call["time"] * 1000) - call["waitMs"] - call["runMs"])


def _number(cursor: str) -> int:
    return int(cursor.rpartition("-")[2])


def _of_record(packed: bytes) -> Json:
    record = unpack_record(packed)
    wait_ms, run_ms = record.durations
    fields = {shown: value for shown, value in zip(_NAMES.values(), _values_of(record), strict=True) if value}
    fields |= {"state": State(record.state or "").value, "generation": record.generation, "attempt": record.attempt}
    fields |= {"created": record.created, "waitMs": wait_ms, "runMs": run_ms}
    fields |= msgspec.to_builtins(decode_summary(record.summary))
    return fields


def _of_format_1(stored: Json) -> Json:
    fields: Json = stored | {name: int(stored[name]) for name in _NUMBERS} | {"state": State(stored["state"]).value}
    fields |= msgspec.json.decode(fields.pop("facts", "{}"))  # the tool's summary
    del fields["callId"]
    return fields
