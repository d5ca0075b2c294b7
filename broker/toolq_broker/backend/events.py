"""Following the fleet's stream of events."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

import msgspec

from toolq_broker.calls import records
from toolq_broker.calls.record import unpack_record
from toolq_broker.partitions import logs, placement
from toolq_broker.redis import streams
from toolq_broker.redis.link import Link
from toolq_core.errors import UsageError
from toolq_core.events import Event


async def cursor(link: Link, after: str | None) -> str:
    """Where to follow from: the given event's id, once it is checked, or else the stream's present end."""
    if after and not logs.is_cursor(after):
        raise UsageError(f"{after[:80]!r} isn't an event's id. Give an event's `id`, or 0 for the oldest.")
    return after or await logs.end_of(link, link.keys.events)


async def of_fleet(link: Link, after: str | None, user: str | None = None) -> AsyncGenerator[Event, None]:
    """With a `user`, it leaves out the events about any other calls and logins."""
    async with aclosing(logs.read(link, [link.keys.events], await cursor(link, after), follow=True)) as entries:
        async for entry, place, _ in entries:
            event = _as_event(entry, place)
            if user in (None, event.user) or not (event.call_id or event.user):
                yield event


async def of_call(link: Link, call_id: str) -> AsyncGenerator[Event, None]:
    async def has_ended() -> bool:
        return (await records.require_info(link, call_id)).state.final

    link = await placement.of_call(link, call_id)
    info = await records.require_info(link, call_id)
    after = f"{info.created - 1}-{2**64 - 1}"
    cursor_after = await logs.cursors_for(link, info.created)
    entries = streams.read(link, [link.keys.events], after, follow=not info.state.final, until=has_ended)
    async with aclosing(entries):
        async for entry in entries:
            if entry.fields.get("callId") == call_id:
                yield (event := _as_event(entry, cursor_after(entry.id)))
                if event.type == "tool_result":
                    return


def _as_event(entry: streams.Entry, place: str) -> Event:
    fields = entry.fields | {"id": place, "time": entry.time}
    if entry.record:
        try:
            call = unpack_record(entry.record)
        except ValueError:
            return msgspec.convert(fields | {"type": "damaged"}, Event)
        fields |= {"type": "tool_result", "tool": call.tool, "server": call.server, "agent": call.agent}
        fields |= {"state": call.state, "code": call.code, "runMs": call.durations[1], "isError": call.is_error or None}
        fields |= {"user": call.user}
        fields = {name: value for name, value in fields.items() if value not in (None, "")}
    return msgspec.convert(fields, Event, strict=False)
