"""Adds entries to a fleet's history, and prunes it.

Each transaction ends by raising the fleet's version from the one that its writer last saw. So of two registries that
both believe that they lead, only one's rows stay. Until that last statement, a writer that adds rows holds no lock that
another would wait for.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, Self

from anyio import to_thread
from sqlalchemy import Connection, Row, Table, delete, exists, select, tuple_, update
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.exc import DBAPIError

from toolq_broker.history.settings import HistoryUrl, Overtaken
from toolq_broker.history.sql import schema
from toolq_broker.history.sql.database import Database
from toolq_broker.history.sql.rows import EntryRow, Labels, as_row
from toolq_broker.history.sql.tables import REVISION, entries, fleets, series
from toolq_broker.operate.audit import TrailEntry

MOST_PRUNED = 10_000  # in one step

_STEP_SECONDS = 20.0
_MOST_KNOWN_SERIES = 100_000
_SERIES_BYTES = 150  # but for its labels
# What a row takes with its indexes, but for its texts. tests/history/test_tables.py checks these.
_ROW_BYTES = {"sqlite": 190, "postgresql": 440}


class FleetRow(NamedTuple):
    id: int
    version: int
    cursor: str
    recheck_until: int
    pruned_until: int
    bytes: int
    last_gap: int


class Writer:
    """After an error, it isn't known what was committed, so open another."""

    def __init__(self, database: Database, fleet: FleetRow) -> None:
        self.fleet = fleet
        self._database = database
        self._known_series: set[int] = set()

    @classmethod
    async def open(cls, url: HistoryUrl, namespace: str) -> Self:
        database = Database(url, writes=True)
        try:
            if (revision := await database.run(schema.stored_revision, _STEP_SECONDS)) != REVISION:
                await database.run(schema.migrate, None if revision else _STEP_SECONDS)  # full tables take long
            return cls(database, await database.run(partial(_enrol, namespace), _STEP_SECONDS))
        except BaseException:
            database.close()
            raise

    @property
    def url(self) -> HistoryUrl:
        return self._database.url

    def close(self) -> None:
        self._database.close()

    async def append(self, added: Sequence[TrailEntry], cursor: str, recheck_until: int) -> None:
        """Stores the entries and the cursor together. It skips any up to `recheck_until` that it has already."""
        rows, new_series = await to_thread.run_sync(self._as_rows, added)
        if new_series:
            await self._database.run(partial(_add_series, self.fleet.id, new_series), _STEP_SECONDS)
        fleet = self.fleet._replace(cursor=cursor, recheck_until=recheck_until)
        gaps = (entry.place.ms for entry in added if entry.fields["type"] == "gap")
        fleet = fleet._replace(last_gap=max([fleet.last_gap, *gaps]))
        self.fleet = await self._database.run(partial(_append, fleet, rows), _STEP_SECONDS)
        if len(self._known_series) > _MOST_KNOWN_SERIES:
            self._known_series.clear()
        self._known_series |= new_series.keys()

    async def prune(self, before_ms: int, max_bytes: int) -> bool:
        """Deletes some entries that are too old, or the oldest if there are too many. Returns whether more remain."""
        self.fleet, count, emptied = await self._database.run(
            partial(_prune, self.fleet, before_ms, max_bytes), _STEP_SECONDS
        )
        self._known_series -= emptied
        return count == MOST_PRUNED

    def _as_rows(self, added: Sequence[TrailEntry]) -> tuple[list[EntryRow], dict[int, Labels]]:
        rows, new_series = [], dict[int, Labels]()
        overhead = _ROW_BYTES["sqlite" if self.url.file else "postgresql"]
        for entry in added:
            row, labels = as_row(self.fleet.id, entry, overhead)
            if row.series not in self._known_series and row.series not in new_series:
                new_series[row.series] = labels
                row = row._replace(size=row.size + _SERIES_BYTES + len("".join(labels[:-1]).encode()))
            rows.append(row)
        return rows, new_series


def _enrol(namespace: str, connection: Connection) -> FleetRow:
    find = select(*(fleets.c[name] for name in FleetRow._fields)).where(fleets.c.namespace == namespace)
    if not connection.execute(find).first():
        empty = dict.fromkeys(FleetRow._fields[1:], 0) | {"namespace": namespace, "cursor": "0"}
        _insert_unless_there(connection, fleets, [empty])
    return FleetRow._make(connection.execute(find).one())


def _add_series(fleet: int, new: dict[int, Labels], connection: Connection) -> None:
    rows = [{"id": number, "fleet": fleet, **labels._asdict()} for number, labels in sorted(new.items())]
    _insert_unless_there(connection, series, rows)


def _insert_unless_there(connection: Connection, table: Table, rows: list[dict[str, Any]]) -> None:
    dialect = sqlite if connection.dialect.name == "sqlite" else postgresql
    connection.execute(dialect.insert(table).on_conflict_do_nothing(), rows)


def _append(fleet: FleetRow, rows: list[EntryRow], connection: Connection) -> FleetRow:
    schema.require_current(connection)
    if times := {row.time for row in rows if row.time <= fleet.recheck_until}:
        stored = connection.execute(select(entries).where(entries.c.fleet == fleet.id, entries.c.time.in_(times)))
        known = set(map(_identity, stored))
        rows = [row for row in rows if _identity(row) not in known]
    if rows:
        _insert_entries(connection, rows)
    return _commit(connection, fleet._replace(bytes=fleet.bytes + sum(row.size for row in rows)))


def _identity(row: EntryRow | Row[Any]) -> tuple[object, ...]:
    """A restore may number an entry anew, but its time stays. An entry about no call is known by all that it says."""
    return row.time, row.series, row.call_id or (row.user_name, row.detail)


def _insert_entries(connection: Connection, rows: list[EntryRow]) -> None:
    """Goes straight to the driver, which is several times faster."""
    target = f"{entries.name} ({', '.join(EntryRow._fields)})"
    if connection.dialect.name == "sqlite":
        connection.exec_driver_sql(f"INSERT INTO {target} VALUES ({', '.join('?' * len(EntryRow._fields))})", rows)
        return
    driver: Any = connection.connection.driver_connection
    try:
        with driver.cursor() as cursor, cursor.copy(f"COPY {target} FROM STDIN") as copy:
            for row in rows:
                copy.write_row(row)
    except connection.dialect.loaded_dbapi.Error as error:
        connection.invalidate()
        raise DBAPIError(None, None, error) from None


def _prune(fleet: FleetRow, before_ms: int, max_bytes: int, connection: Connection) -> tuple[FleetRow, int, set[int]]:
    """Also returns how many entries it deleted, and the series that may now be gone."""
    schema.require_current(connection)
    # It frees a little more than it must, so that it needn't run after each small write.
    excess = fleet.bytes - max_bytes * 0.99 if fleet.bytes > max_bytes else 0
    own = entries.c.fleet == fleet.id
    oldest = select(entries.c.time, entries.c.id, entries.c.size, entries.c.series).order_by("time", "id")
    oldest = oldest.where(own) if excess else oldest.where(own, entries.c.time < before_ms)
    count, freed, touched, last = 0, 0, set[int](), (0, 0)
    for time, row_id, size, number in connection.execute(oldest.limit(MOST_PRUNED)).all():
        if time >= before_ms and freed >= excess:
            break
        count, freed, last = count + 1, freed + size, (time, row_id)
        touched.add(number)
    if not count:
        return fleet, 0, touched
    connection.execute(delete(entries).where(own, tuple_(entries.c.time, entries.c.id) <= last))
    is_used = exists().where(entries.c.series == series.c.id)
    connection.execute(delete(series).where(series.c.id.in_(touched), ~is_used))
    fleet = fleet._replace(bytes=max(0, fleet.bytes - freed), pruned_until=max(fleet.pruned_until, last[0]))
    return _commit(connection, fleet), count, touched


def _commit(connection: Connection, fleet: FleetRow) -> FleetRow:
    stored = fleet._replace(version=fleet.version + 1)
    values = {name: value for name, value in stored._asdict().items() if name != "id"}
    unchanged = update(fleets).where(fleets.c.id == fleet.id, fleets.c.version == fleet.version)
    if not connection.execute(unchanged.values(values)).rowcount:
        raise Overtaken
    return stored
