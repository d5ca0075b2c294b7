"""Reads the audit trail from the history, and then goes on in Redis from where the history ends."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import TYPE_CHECKING

from toolq_broker.operate import audit
from toolq_broker.operate.audit import START, AuditFilter, TrailPlace
from toolq_core.backend import Json

if TYPE_CHECKING:
    from toolq_broker.history.sql.stored import StoredHistory


class Bookmark:
    """Where a reader of the trail has got to. A cursor means the same in the history as in Redis."""

    def __init__(self, after: str | None) -> None:
        self.after = after

    async def read(self, history: "StoredHistory", wanted: AuditFilter) -> AsyncGenerator[Json, None]:
        """Yields entries as `audit.read` does. It may leave out those that don't match."""
        ends = audit.places_in(history.cursor)
        places = audit.places_in(self.after or audit.cursor_at(wanted.since), ends)
        if self.after and max(places.values()) > START and max(places.values()).ms < history.pruned_until:
            yield {"type": "gap", "time": history.pruned_until / 1000, "after": self.after, "missing": None}
        async with aclosing(history.trail(wanted, dict(places))) as entries:
            async for partition, place, fields in entries:
                previous, before = places.get(partition, START), audit.cursor_of(places)
                places[partition] = place
                self.after = audit.cursor_of(places)
                if fields["type"] != "gap":
                    yield audit.with_documents(fields) | {"cursor": self.after}
                elif (missing := _missed(fields["missing"], previous, place)) != 0:
                    yield {"type": "gap", "time": fields["time"], "after": before, "missing": missing}
        self.after = audit.cursor_of({each: max(place, ends.get(each, START)) for each, place in places.items()})


def _missed(missing: int | None, previous: TrailPlace, gap: TrailPlace) -> int | None:
    """A reader may have had some of the entries from Redis that the history missed."""
    return missing if missing is None or previous.number > gap.number else min(missing, gap.number - previous.number)
