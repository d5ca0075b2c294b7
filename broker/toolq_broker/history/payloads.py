"""Adds to a call's story the arguments and the results that Redis still has."""

from contextlib import suppress

import msgspec

from toolq_broker.calls import records
from toolq_broker.calls.record import Record
from toolq_broker.history.story import CallStory
from toolq_broker.redis.link import Link
from toolq_core.calls import State
from toolq_core.errors import ServerError

_LARGEST_SHOWN = 1024 * 1024


async def add(link: Link, story: CallStory, record: Record) -> None:
    call_id, sizes = story.info.id, record.apart

    def fits(what: str, size: int) -> bool:
        if size > _LARGEST_SHOWN:
            story.warnings.append(f"Redis has its {what}, but about {size:,} bytes are too many to show here.")
        return size <= _LARGEST_SHOWN

    name = record.arguments_to_send
    if fits("arguments", sizes.get(name, 0)) and (arguments := await records.read_arguments(link, call_id)):
        with suppress(ValueError, RecursionError):
            story.arguments = msgspec.json.decode(arguments)
    try:
        if record.state is State.COMPLETED and fits("result", record.outcome_bytes):
            story.result = result.raw if (result := await records.read_result(link, call_id)) else story.result
        if "late_result" in sizes and fits("late result", sizes["late_result"]):
            story.late_result = late.raw if (late := await records.read_late_result(link, call_id)) else None
    except ServerError as error:
        story.warnings.append(error.message)
