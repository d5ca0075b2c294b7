"""Lets a script's steps be found by their parent."""

from alembic import op
from sqlalchemy import Column, Text, text

revision = "2"
down_revision = "1"


def upgrade() -> None:
    op.add_column("toolq_entries", Column("parent", Text))
    columns, is_set = ["fleet", "parent", "created", "series"], text("parent IS NOT NULL")
    op.create_index("toolq_by_parent", "toolq_entries", columns, sqlite_where=is_set, postgresql_where=is_set)
