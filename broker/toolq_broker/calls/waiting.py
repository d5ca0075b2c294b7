"""Says in a sentence what an open call waits for."""

from toolq_broker.calls.record import Record, read_record
from toolq_broker.redis.link import Link
from toolq_core.calls import State
from toolq_core.fleet import Manifest


async def describe(link: Link, call_id: str, manifest: Manifest) -> str | None:
    """Returns None if the call has ended, or is unknown."""
    record = await read_record(link, call_id)
    if record is None or record.state is None or record.state.final:
        return None
    if record.state is State.HELD:
        return f"Call {call_id} waits for a person's approval."
    if record.state is State.WAITING:
        return f"Call {call_id} waits for its steps. It has begun {record.steps}."
    if record.questions:
        return f"Server {record.server!r} waits for the answer to its question."
    if record.state is State.RUNNING:
        return f"Server {record.server!r} is working on the call."
    return f"The call is queued, and waits for {await _obstacle(link, record, manifest)}."


async def _obstacle(link: Link, record: Record, manifest: Manifest) -> str:
    if record.state is State.SCHEDULED:
        return "the time that it was scheduled for"
    for kind, name in (("server", record.server), ("agent", record.agent)):
        if name and await link.command("ZSCORE", link.keys.pauses, f"{kind} {name}") == b"inf":
            return f"an operator to resume {kind} {name!r}"
    if record.delayed_until:
        return f"another try on server {record.server!r}, which couldn't take it yet"
    listing = manifest.listed.get(record.server)
    if listing.unserved_since if listing else record.server not in manifest.unlisted:
        return f"a worker to connect to server {record.server!r}"
    if record.session:
        return f"its session on server {record.server!r} to be opened, or to finish earlier calls"
    return f"its turn on server {record.server!r}"
