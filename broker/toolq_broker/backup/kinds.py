"""What a backup holds. Each key in redis/keys.py belongs to a kind here, or is listed as left out.

A new kind needs a type for its items, a function that yields them and one that stores some. A key that is copied as
it is needs only a line in values.py. Later releases must read the items, so give any new field a default.
"""

from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, NamedTuple

from toolq_broker.backup import calls, catalog, idempotency, sessions, trail, values
from toolq_broker.backup.fleets import NewFleet, OldFleet


class DataKind(NamedTuple):
    item_type: Any
    save: Callable[[OldFleet], AsyncIterator[Any]]
    load: Callable[[NewFleet, list[Any]], Awaitable[None]]
    covers: str  # the keys that it is read from


SUMMARY = "summary"

# In the order in which they are restored.
KINDS = {
    "audit": DataKind(trail.SavedEntry, trail.save_trail, trail.load_trail, "audit refusals"),
    "values": DataKind(values.SavedValue, values.save_values, values.load_values, " ".join(values.COPIED)),
    "counters": DataKind(values.SavedValue, values.save_counters, values.load_values, "counters"),
    "credentials": DataKind(values.SavedValue, values.save_credentials, values.load_values, "credentials"),
    "sessions": DataKind(sessions.SavedSession, sessions.save_sessions, sessions.load_sessions, "session"),
    "calls": DataKind(calls.SavedCall, calls.save_calls, calls.load_calls, "record payload outcome session_calls"),
    "keys": DataKind(idempotency.SavedKey, idempotency.save_keys, idempotency.load_keys, "keys"),
    "messages": DataKind(calls.SavedCall, calls.save_messages, calls.load_calls, "inlet"),
    "catalog": DataKind(
        catalog.Item, catalog.save_catalog, catalog.load_catalog, "content catalog policy pins skills pushed push_pages"
    ),
}
# A message becomes a call, and a call leaves a key and an audit entry. So in this order, none slips between two kinds.
SAVED_FIRST = ("messages", "calls")

IN_THE_SUMMARY = "retention partitions servers"
# A restore, or the fleet once it runs, makes these anew.
DERIVED = """
    format upgrade old_sweep_stop restoring restored placements absent inlet_marks lane queue parked littered staged
    open open_counts held interrupted outbox damaged_calls usage retained holdings oldest segments sizes unmeasured
    disposable unused_content content_users reading_pushed pushes offsets backing_up pending_copy bundle history
"""
# These are about processes that are gone after a restore, or are only there to be watched.
LEFT_OUT = """
    leases taken hosted capacity standby reports digests last_sweep registry agent_sessions watched
    notices webhooks conditions
    events logs malformed damaged refused_configs login_step login_steps token_marks
"""
