"""Reads a fleet's history. Each query is written for one of the indexes in tables.py."""

import fnmatch
import re
from collections.abc import Collection, Mapping
from typing import Any

from sqlalchemy import ColumnElement, Connection, Select, and_, false, func, or_, select, true, tuple_, union_all

from toolq_broker.calls.submit import key_mark
from toolq_broker.history.settings import HistoryUnavailable
from toolq_broker.history.sql import schema
from toolq_broker.history.sql.rows import HOME, WHOLE_ENTRIES, Labels, as_entry, series_id
from toolq_broker.history.sql.tables import entries, fleets, series
from toolq_broker.operate.audit import AuditFilter, TrailEntry, TrailPlace
from toolq_core.calls import CallFilter

_LOOKED_AT_PER_CALL = 5
_NEVER = 2**62
_LIKE = {"*": "%", "?": "_", "%": "\\%", "_": "\\_", "\\": "\\\\"}

Condition = ColumnElement[bool]


def find_fleet(connection: Connection, namespace: str) -> tuple[int, str, int]:
    """Its id, its cursor, and until when it has been pruned."""
    schema.require_current(connection)
    query = select(fleets.c.id, fleets.c.cursor, fleets.c.pruned_until).where(fleets.c.namespace == namespace)
    if not (row := connection.execute(query).first()):
        raise HistoryUnavailable(f"It has no fleet with the namespace {namespace!r}")
    return row.id, row.cursor, row.pruned_until


def ids_starting(connection: Connection, fleet: int, prefix: str, count: int) -> list[str]:
    starts_so = entries.c.fleet == fleet, entries.c.call_id >= prefix, entries.c.call_id < prefix + "\U0010ffff"
    query = select(entries.c.call_id).where(*starts_so).distinct().order_by(entries.c.call_id)
    return list(connection.scalars(query.limit(count)))


def entries_of_calls(connection: Connection, fleet: int, ids: Collection[str]) -> list[TrailEntry]:
    """The oldest first."""
    rows = connection.execute(WHOLE_ENTRIES.where(entries.c.fleet == fleet, entries.c.call_id.in_(ids)))
    return [as_entry(row) for row in sorted(rows, key=lambda row: (row.time, row.id))]


def ended_calls(
    connection: Connection, fleet: int, wanted: CallFilter, before: tuple[int, str] | None, count: int
) -> list[TrailEntry]:
    """The entries of the matching calls, by when they were made and then by id, from the newest below `before`.

    It first finds when those calls were made, from an index alone, and then reads only their rows.
    """
    labels = _of_series(connection, fleet, wanted.tool, wanted.tool_errors, wanted._asdict())
    matching = select(series.c.id).where(series.c.fleet == fleet, series.c.type == "call", *labels)
    own, since = [entries.c.fleet == fleet], min(_NEVER, int((wanted.since or 0) * 1000))
    span = entries.c.created >= since, entries.c.created < (before[0] if before else _NEVER)
    if wanted.key is not None:
        own.append(entries.c.key_mark == key_mark(wanted.key))
    if wanted.parent is not None:
        own.append(entries.c.parent == wanted.parent)
    if wanted.user is not None:
        is_users = entries.c.user_name == (wanted.user or None)
        own.append(is_users if wanted.user and len(own) == 1 else _unindexed(is_users))
    newest = select(entries.c.created, entries.c.series).where(*own, *span).order_by(entries.c.created.desc())
    if labels and len(own) == 1:
        # What is common is among the last few calls. What is rare is found through its series.
        last = newest.limit(_LOOKED_AT_PER_CALL * count).subquery()
        # Each call's own series is looked up, since a pattern may match thousands.
        is_matching = matching.where(series.c.id == last.c.series).limit(1).scalar_subquery().is_not(None)
        common = select(last.c.created).where(is_matching).order_by(last.c.created.desc())
        if len(times := list(connection.scalars(common.limit(count)))) < count:
            times = _newest_in_series(connection, matching, span, count)
    else:
        newest = newest.where(_unindexed(entries.c.series.in_(matching))) if labels else newest
        times = list(connection.scalars(newest.limit(count)))
    query = WHOLE_ENTRIES.where(*own, *map(_unindexed, labels))
    if before:
        query = query.where(_unindexed(tuple_(entries.c.created, entries.c.call_id) < before))
        times += [before[0]] if before[0] >= since else []
    query = query.where(entries.c.created.in_(set(times)))
    in_order = query.order_by((entries.c.created + 0).desc(), entries.c.call_id.desc(), entries.c.id.desc())
    return list(map(as_entry, connection.execute(in_order.limit(count))))


def _newest_in_series(
    connection: Connection, matching: Select[Any], span: tuple[Condition, ...], count: int
) -> list[int]:
    """When the newest calls of these series were made. It reads at most `count` entries of at most `count` series."""
    newest = select(entries.c.created).where(entries.c.series == series.c.id, *span).order_by(entries.c.created.desc())
    found = connection.execute(matching.add_columns(newest.limit(1).scalar_subquery()))
    heads = sorted(((time, number) for number, time in found if time is not None), reverse=True)[:count]
    chosen = [number for _, number in heads]
    # There are enough calls from the last of these heads on, and from any one series' call number `count` on.
    deepest = select(func.max(newest.limit(1).offset(count - 1).scalar_subquery())).where(series.c.id.in_(chosen))
    floor = max(connection.scalar(deepest) or 0, heads[-1][0] if len(heads) == count else 0)
    # One lower bound, since SQLite would use only the first of two.
    bounds = (entries.c.created >= floor, span[1]) if floor else span
    query = select(entries.c.created).where(entries.c.series.in_(chosen), *bounds)
    return list(connection.scalars(query.order_by((entries.c.created + 0).desc()).limit(count)))


def trail(
    connection: Connection,
    fleet: int,
    wanted: AuditFilter,
    places: Mapping[int | None, TrailPlace],
    start: tuple[int, int],
    count: int,
) -> list[tuple[int, TrailEntry]]:
    """The matching entries and the gaps after `places`, with their rows' ids. They follow `start`: a time and an id."""
    gaps = entries.c.series == series_id(fleet, Labels("gap"))
    query = WHOLE_ENTRIES.where(tuple_(entries.c.time, entries.c.id) > start)
    if wanted.call:
        of_call = select(entries.c.id).where(entries.c.fleet == fleet, entries.c.call_id == wanted.call)
        query = query.where(entries.c.id.in_(union_all(of_call, select(entries.c.id).where(gaps))))
    else:
        given = {name: value for name, value in wanted._asdict().items() if value}
        labels = _of_series(connection, fleet, wanted.tool, wanted.tool_errors, given)
        tests: list[Condition] = (
            [entries.c.series.in_(select(series.c.id).where(series.c.fleet == fleet, *labels))] if labels else []
        )
        tests += [entries.c.user_name == wanted.user] if wanted.user else []
        query = query.where(entries.c.fleet == fleet, _unindexed(or_(gaps, and_(true(), *tests))))
    is_read = (
        and_(
            entries.c.partition == (HOME if number is None else number),
            tuple_(entries.c.time, entries.c.number) <= place,
        )
        for number, place in places.items()
    )
    query = query.where(~or_(false(), *is_read)).order_by(entries.c.time, entries.c.id).limit(count)
    return [(row.id, as_entry(row)) for row in connection.execute(query)]


def _of_series(
    connection: Connection, fleet: int, pattern: str | None, is_error: bool, given: Mapping[str, Any]
) -> list[Condition]:
    names = ("type", "server", "agent", "state", "code")
    tests = [series.c[name] == str(given[name]) for name in names if given.get(name) is not None]
    if is_error:
        tests.append(series.c.is_error)
    if pattern is not None and "[" in pattern:  # LIKE has nothing for a set of characters
        tools = connection.scalars(select(series.c.tool).where(series.c.fleet == fleet).distinct())
        tests.append(series.c.tool.in_([tool for tool in tools if fnmatch.fnmatchcase(tool, pattern)]))
    elif pattern is not None:
        tests.append(series.c.tool.like(re.sub(r"[*?%_\\]", lambda found: _LIKE[found[0]], pattern), escape="\\"))
    return tests


def _unindexed(condition: Condition) -> Condition:
    """The same condition, in a form that a planner can only check row by row. So it uses the index that is meant."""
    return func.coalesce(condition, false())
