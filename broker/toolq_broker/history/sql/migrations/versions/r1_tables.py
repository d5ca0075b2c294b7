"""Creates the tables."""

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, Integer, Text, text

revision = "1"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "toolq_fleets",
        Column("id", Integer, primary_key=True),
        Column("namespace", Text, nullable=False, unique=True),
        Column("version", BigInteger, nullable=False),
        Column("cursor", Text, nullable=False),
        *(Column(name, BigInteger, nullable=False) for name in ("recheck_until", "pruned_until", "bytes", "last_gap")),
    )
    op.create_table(
        "toolq_series",
        Column("id", BigInteger().with_variant(Integer, "sqlite"), primary_key=True, autoincrement=False),
        Column("fleet", Integer, nullable=False),
        *(Column(name, Text, nullable=False) for name in ("type", "server", "tool", "agent", "state", "code")),
        Column("is_error", Boolean, nullable=False),
    )
    op.create_table(
        "toolq_entries",
        Column("id", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
        *(Column(name, Integer, nullable=False) for name in ("fleet", "partition")),
        *(Column(name, BigInteger, nullable=False) for name in ("time", "number", "series")),
        Column("created", BigInteger),
        Column("size", Integer, nullable=False),
        Column("call_id", Text().with_variant(Text(collation="C"), "postgresql")),
        Column("user_name", Text),
        Column("key_mark", Text),
        Column("detail", Text, nullable=False),
    )
    op.create_index("toolq_series_by_fleet", "toolq_series", ["fleet"])
    op.create_index("toolq_by_time", "toolq_entries", ["fleet", "time", "id"])
    op.create_index("toolq_by_call", "toolq_entries", ["fleet", "call_id"])
    op.create_index("toolq_by_series", "toolq_entries", ["series", "created"])
    op.create_index("toolq_by_created", "toolq_entries", ["fleet", "created", "series"])
    for name, column in (("toolq_by_user", "user_name"), ("toolq_by_key", "key_mark")):
        columns, is_set = ["fleet", column, "created", "series"], text(f"{column} IS NOT NULL")
        op.create_index(name, "toolq_entries", columns, sqlite_where=is_set, postgresql_where=is_set)
    if op.get_bind().dialect.name == "postgresql":
        # By default a fifth of the table may be pruned rows, or new ones that an index alone can't answer for.
        factors = "autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_insert_scale_factor = 0.02"
        op.execute(f"ALTER TABLE toolq_entries SET ({factors})")
