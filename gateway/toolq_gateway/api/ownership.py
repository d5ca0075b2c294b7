"""Keeps each agent to its own calls. Another agent's call looks just like one that doesn't exist."""

from toolq_broker.calls import records
from toolq_core.calls import CallInfo, State, unknown_call
from toolq_gateway.fleet import Fleet


async def own_call(fleet: Fleet, agent: str | None, call_id: str) -> CallInfo:
    info = await records.read_info(fleet.link, call_id)
    if info is None or info.agent != agent:
        raise unknown_call(call_id)
    return info


async def cancel_own(fleet: Fleet, agent: str | None, call_id: str, by: str | None = None) -> State | None:
    """As `Backend.cancel`. An id with no record is passed on too, since the cancel may have overtaken its call."""
    info = await records.read_info(fleet.link, call_id)
    return await fleet.cancel(call_id, by) if info is None or info.agent == agent else None
