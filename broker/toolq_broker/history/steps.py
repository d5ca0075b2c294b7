"""Adds a script's steps to its story, in the order in which it made them."""

from toolq_broker.calls import records
from toolq_broker.calls.record import Record
from toolq_broker.history import listing
from toolq_broker.history.sources import Sources
from toolq_broker.history.story import CallStory, info_of, with_later_facts
from toolq_core.calls import CallFilter, CallInfo, step_id

_MOST_SHOWN = 1000
_MOST_STEPS = 10_000  # that any script may make
_CLOCK_MS = 10_000  # on a Cluster, a step may be on a node whose clock is behind


async def add(sources: Sources, story: CallStory, record: Record | None) -> None:
    script = story.info
    if record and record.steps:
        numbers = range(1, record.steps + 1)[-_MOST_SHOWN - 1 :]
        ids = [step_id(script.id, script.created, number) for number in numbers]
        found = await _by_id(sources, ids, script.created - _CLOCK_MS)
        steps = [found[each] for each in ids if each in found]
    elif not record:
        wanted = CallFilter(agent=script.agent, since=(script.created - _CLOCK_MS) / 1000, parent=script.id)
        steps = _in_order(script, await listing.find(sources, wanted, _MOST_SHOWN + 1, None))
    else:
        return
    story.steps = steps[-_MOST_SHOWN:]
    if len(steps) > _MOST_SHOWN:
        story.warnings.append(f"These are its last {_MOST_SHOWN:,} steps. `toolq calls --parent` finds the others.")


async def _by_id(sources: Sources, ids: list[str], since_ms: int) -> dict[str, CallInfo]:
    """A step that was refused, or is past retention, has only its entries in the trail."""
    found = {info.id: info for info in await sources.ask_redis(lambda link: records.read_infos(link, ids)) or []}
    if missing := set(ids) - found.keys():
        entries = await sources.ask_history(lambda history: history.entries_of(missing)) or []
        entries += [entry async for entry in sources.uncopied(missing.__contains__, f"{since_ms}-0")]
        later = [entry for entry in entries if entry["type"] != "call"]
        found |= {each["id"]: with_later_facts(info_of(each), later) for each in entries if each["type"] == "call"}
    return found


def _in_order(script: CallInfo, steps: list[CallInfo]) -> list[CallInfo]:
    """Several steps are made in one millisecond, so only their ids tell their order."""
    left, ordered = {step.id: step for step in steps}, []
    for number in range(1, _MOST_STEPS + 1):
        if not left:
            break
        if step := left.pop(step_id(script.id, script.created, number), None):
            ordered.append(step)
    return [*ordered, *left.values()]
