"""Keeps each agent to its own calls. Another agent's call looks just like one that doesn't exist."""

from toolq_broker.calls import control, records
from toolq_core.calls import CallInfo, State, unknown_call
from toolq_gateway.fleet import Fleet

# Redis remembers only so many unknown ids, and drops those first that expire first. So an agent that cancels any number
# can't push out an operator's cancellation of a Celery message, which lasts a day.
_REVOKED_MS = 600_000


async def own_call(fleet: Fleet, agent: str | None, call_id: str) -> CallInfo:
    info = await records.read_info(fleet.link, call_id)
    if info is None or info.agent != agent:
        raise unknown_call(call_id)
    return info


async def cancel_own(fleet: Fleet, agent: str | None, call_id: str, by: str | None = None) -> State | None:
    """As `Backend.cancel`. An id with no record is passed on too, since the cancel may have overtaken its call."""
    info = await records.read_info(fleet.link, call_id)
    if info and info.agent != agent:
        return None
    return await control.cancel(fleet.link, call_id, by=by, revoked_ms=_REVOKED_MS)
