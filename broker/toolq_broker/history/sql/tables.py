"""The tables, as the migrations leave them. Times are in milliseconds.

The labels by which calls are filtered lie apart, in a small table of *series*: one row for each combination that has
occurred. So one index serves any combination of filters, and an entry costs few index writes.
"""

from sqlalchemy import BigInteger, Boolean, Column, Index, Integer, MetaData, Table, Text

REVISION = "2"
VERSION_TABLE = "toolq_schema"

metadata = MetaData()

fleets = Table(
    "toolq_fleets",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("namespace", Text, nullable=False, unique=True),
    Column("version", BigInteger, nullable=False),  # rises with each write, and so fences a writer that is out of date
    Column("cursor", Text, nullable=False),  # how far the audit trail has been copied
    Column("recheck_until", BigInteger, nullable=False),  # entries up to this time may have been copied before
    Column("pruned_until", BigInteger, nullable=False),
    Column("bytes", BigInteger, nullable=False),  # the sum of its entries' sizes
    Column("last_gap", BigInteger, nullable=False),
)

series = Table(
    "toolq_series",
    metadata,
    Column("id", BigInteger().with_variant(Integer, "sqlite"), primary_key=True, autoincrement=False),  # a hash
    Column("fleet", Integer, nullable=False),
    *(Column(name, Text, nullable=False) for name in ("type", "server", "tool", "agent", "state", "code")),
    Column("is_error", Boolean, nullable=False),
)

entries = Table(
    "toolq_entries",
    metadata,
    Column("id", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    Column("fleet", Integer, nullable=False),
    Column("partition", Integer, nullable=False),  # with the next two, its place in the trail; -1 is the home
    Column("time", BigInteger, nullable=False),
    Column("number", BigInteger, nullable=False),
    Column("series", BigInteger, nullable=False),
    Column("created", BigInteger),  # only a call's own entry has this
    Column("size", Integer, nullable=False),  # about the bytes that it takes, with its indexes
    Column("call_id", Text().with_variant(Text(collation="C"), "postgresql")),  # so that a prefix is a range
    Column("user_name", Text),
    Column("key_mark", Text),
    Column("detail", Text, nullable=False),  # its other fields, as JSON
    Column("parent", Text),  # the script that it is a step of
)

Index("toolq_series_by_fleet", series.c.fleet)
Index("toolq_by_time", entries.c.fleet, entries.c.time, entries.c.id)
Index("toolq_by_call", entries.c.fleet, entries.c.call_id)
Index("toolq_by_series", entries.c.series, entries.c.created)
Index("toolq_by_created", entries.c.fleet, entries.c.created, entries.c.series)
for name, column in (
    ("toolq_by_user", entries.c.user_name),
    ("toolq_by_key", entries.c.key_mark),
    ("toolq_by_parent", entries.c.parent),
):
    is_set = column.is_not(None)
    Index(
        name, entries.c.fleet, column, entries.c.created, entries.c.series, sqlite_where=is_set, postgresql_where=is_set
    )
