"""Checks the schema's revision, and brings it up to date."""

import threading
from pathlib import Path

from sqlalchemy import Connection, func, inspect, select, text

from toolq_broker.history.settings import HistoryUnavailable
from toolq_broker.history.sql.tables import REVISION, VERSION_TABLE
from toolq_core.text import one_line

_LOCK = int.from_bytes(b"toolq")
_ALEMBIC = threading.Lock()  # its scripts find their connection in a global


def migrate(connection: Connection) -> None:
    """Several registries may do this at once. On SQLite, a writer's transaction is the lock."""
    from alembic import command
    from alembic.config import Config

    if connection.dialect.name == "postgresql":
        connection.execute(text("SET LOCAL statement_timeout = 0"))
        connection.execute(select(func.pg_advisory_xact_lock(_LOCK)))
    stored_revision(connection)  # a newer registry may have had the lock first
    config = Config(attributes={"connection": connection, "version_table": VERSION_TABLE})
    config.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
    with _ALEMBIC:
        command.upgrade(config, REVISION)


def require_current(connection: Connection) -> None:
    if (stored := stored_revision(connection)) is None:
        raise HistoryUnavailable("No registry has set it up")
    if stored != REVISION:
        raise HistoryUnavailable(
            f"It has schema {stored}, and this toolq reads schema {REVISION}. Upgrade the registry"
        )


def stored_revision(connection: Connection) -> str | None:
    """Raises if it is a newer release's."""
    if not inspect(connection).has_table(VERSION_TABLE):
        return None
    stored: str | None = connection.scalar(text(f"SELECT version_num FROM {VERSION_TABLE}"))
    if stored is not None and not (stored.isdecimal() and int(stored) <= int(REVISION)):
        raise HistoryUnavailable(
            f"It has schema {one_line(stored, 40)}, and this toolq knows only schema {REVISION}. Upgrade toolq"
        )
    return stored
