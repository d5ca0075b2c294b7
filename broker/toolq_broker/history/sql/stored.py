"""One fleet's history, for a reader: its queries, each run in a thread and within a time limit."""

from collections.abc import AsyncGenerator, Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Self, TypeVar

from sqlalchemy import Connection

from toolq_broker.history.sql import queries
from toolq_broker.history.sql.database import Database
from toolq_broker.operate import audit
from toolq_broker.operate.audit import START, AuditFilter, TrailEntry, TrailPlace
from toolq_core.backend import Json
from toolq_core.calls import CallFilter

T = TypeVar("T")

_SECONDS = 10.0
_TRAIL_SECONDS = 60.0
_ENTRIES_AT_ONCE = 1000


@dataclass
class StoredHistory:
    """It has all the entries up to `cursor`, and may have gained more since. Its methods raise `HistoryUnavailable`."""

    database: Database
    fleet: int
    cursor: str
    pruned_until: int

    @classmethod
    async def open(cls, database: Database, namespace: str) -> Self:
        return cls(database, *await database.run(partial(queries.find_fleet, namespace=namespace), _SECONDS))

    async def ids_starting(self, prefix: str, count: int) -> list[str]:
        return await self._run(queries.ids_starting, prefix, count)

    async def entries_of(self, ids: Collection[str]) -> list[Json]:
        return [entry.fields for entry in await self._run(queries.entries_of_calls, ids)]

    async def ended_calls(self, wanted: CallFilter, before: tuple[int, str] | None, count: int) -> list[Json]:
        return [entry.fields for entry in await self._run(queries.ended_calls, wanted, before, count)]

    async def trail(
        self, wanted: AuditFilter, places: dict[int | None, TrailPlace]
    ) -> AsyncGenerator[TrailEntry, None]:
        """Yields the gaps and what may match, after each partition's place, in the order of time."""
        ends = audit.places_in(self.cursor)
        # A partition with nothing new may have an old place, from which the search would be long.
        firsts = [place.ms for number, place in places.items() if place < ends.get(number, START)]
        start = max(min(firsts, default=max(places.values()).ms), int((wanted.since or 0) * 1000) - 1), 0
        while True:
            page = await self._run(queries.trail, wanted, places, start, _ENTRIES_AT_ONCE, seconds=_TRAIL_SECONDS)
            for row_id, entry in page:
                start = entry.place.ms, row_id
                yield entry
            if len(page) < _ENTRIES_AT_ONCE:
                return

    async def _run(self, query: Callable[..., T], *arguments: object, seconds: float = _SECONDS) -> T:
        def work(connection: Connection) -> T:
            return query(connection, self.fleet, *arguments)

        return await self.database.run(work, seconds)
