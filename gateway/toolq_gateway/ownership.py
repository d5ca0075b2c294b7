"""Keeps each agent and each user to their own calls. Another's call looks just like one that doesn't exist."""

from toolq_broker.calls import control, records
from toolq_broker.calls.record import Record
from toolq_core.calls import CallInfo, State, unknown_call
from toolq_gateway.fleet import Fleet
from toolq_gateway.identity import Identity

# Redis remembers only so many unknown ids, and drops those first that expire first. So an agent that cancels any number
# can't push out an operator's cancellation of a Celery message, which lasts a day.
_REVOKED_MS = 600_000


async def find_own(fleet: Fleet, identity: Identity, call_id: str) -> Record | None:
    record = await records.read_confirmed(fleet.link, call_id)
    return record if record and is_own(fleet, identity, record) else None


async def own_call(fleet: Fleet, identity: Identity, call_id: str) -> CallInfo:
    if record := await find_own(fleet, identity, call_id):
        return record.info(call_id)
    raise unknown_call(call_id)


async def cancel_own(fleet: Fleet, identity: Identity, call_id: str, by: str | None = None) -> State | None:
    """As `Backend.cancel`. An id with no record is passed on too, since the cancel may have overtaken its call."""
    record = await records.read_confirmed(fleet.link, call_id)
    if record and not is_own(fleet, identity, record):
        return None
    return await control.cancel(fleet.link, call_id, by=by, revoked_ms=_REVOKED_MS)


def is_own(fleet: Fleet, identity: Identity, call: Record | CallInfo) -> bool:
    return identity.owns(call.agent, call.user, fleet.manifest.policy) and identity.server in (None, call.server)
