"""Runs transactions on SQLite or PostgreSQL. Each has a thread and a time limit, so none can hold up an event loop."""

import os
import socket
import sqlite3
import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar

import anyio
from sqlalchemy import Connection, Engine, QueuePool, create_engine, event, make_url
from sqlalchemy.exc import DBAPIError, SQLAlchemyError

from toolq_broker.history.settings import HistoryUnavailable, HistoryUrl
from toolq_core.errors import describe
from toolq_core.text import Masker, one_line

T = TypeVar("T")

_CONNECT_SECONDS = 5
# These hold for one transaction, so they pass through a pooler. The first frees the locks of a writer that has frozen.
# The planner can't see from its statistics which series are rare, so it is kept to the indexes. Every query needs one:
# beside the penalty of a forbidden scan, it takes all plans for equally good.
_POSTGRESQL_SETTINGS = """
    SET LOCAL idle_in_transaction_session_timeout = '10s'; SET LOCAL statement_timeout = '60s';
    SET LOCAL enable_seqscan = off; SET LOCAL jit = off; SET LOCAL max_parallel_workers_per_gather = 0
"""


class _Watch:
    """Knows the connection that a transaction's thread waits on, so that the thread can be freed."""

    def __init__(self) -> None:
        self.is_given_up = False
        self._connection: Any = None

    def follow(self, connection: Any) -> None:
        self._connection = connection
        if connection and self.is_given_up:
            self.give_up()

    def give_up(self) -> None:
        self.is_given_up, connection = True, self._connection
        with suppress(Exception):  # it may have closed just now
            if isinstance(connection, sqlite3.Connection):
                connection.interrupt()
            elif connection:
                with socket.socket(fileno=os.dup(connection.fileno())) as copy:
                    copy.shutdown(socket.SHUT_RDWR)


_current_watch: ContextVar[_Watch] = ContextVar("watch")


class Database:
    def __init__(self, url: HistoryUrl, *, writes: bool) -> None:
        self.url = url
        self._writes = writes
        self._engine: Engine | None = None

    async def run(self, work: Callable[[Connection], T], seconds: float | None) -> T:
        """Runs `work` in one transaction. If it raises `HistoryUnavailable`, that may still have been committed."""
        watch = _Watch()
        try:
            with anyio.fail_after(seconds):
                return await anyio.to_thread.run_sync(self._transact, work, watch, abandon_on_cancel=True)
        except TimeoutError:
            raise HistoryUnavailable(f"It didn't answer within {seconds:g} s") from None
        finally:
            watch.give_up()

    def close(self) -> None:
        engine, self._engine = self._engine, None
        if engine:
            engine.dispose()

    def _transact(self, work: Callable[[Connection], T], watch: _Watch) -> T:
        if (file := self.url.file) and not os.path.exists(file):  # noqa: PTH110 - pathlib's raises without permission
            self.close()  # its connections would go on with a file that has been deleted
            if not self._writes:
                raise HistoryUnavailable("This machine has no such file, or this user may not see it")
        _current_watch.set(watch)
        try:
            was_open = self._engine is not None
            try:
                return self._try(work, watch)
            except DBAPIError as error:
                # A reader may have been idle while the database restarted.
                if self._writes or not (was_open and error.connection_invalidated) or watch.is_given_up:
                    raise
                return self._try(work, watch)
        except (SQLAlchemyError, OSError, sqlite3.Error) as error:
            self.close()
            # SQLAlchemy's own text would quote the rows.
            cause = describe(getattr(error, "orig", None) or error).partition("\n")[0]
            raise HistoryUnavailable(one_line(Masker(self.url.secrets)(cause), 300).rstrip(".")) from None

    def _try(self, work: Callable[[Connection], T], watch: _Watch) -> T:
        file = self.url.file
        engine = self._engine = self._engine or (_sqlite(file, self._writes) if file else _postgresql(self.url))
        with engine.connect() as connection:
            watch.follow(connection.connection.driver_connection)
            try:
                with connection.begin():
                    return work(connection)
            finally:
                watch.follow(None)


def _postgresql(url: HistoryUrl) -> Engine:
    defaults = {"connect_timeout": str(_CONNECT_SECONDS), "application_name": "toolq", "client_encoding": "utf8"}
    given = make_url(url.whole)
    engine = create_engine(
        given.set(query=defaults | dict(given.query)),
        connect_args={"prepare_threshold": None},  # a prepared statement would keep one plan for rare and common values
        pool_size=2,
        use_native_hstore=False,
    )
    # SQLAlchemy asks a new connection some questions before it hands it out, and those can hang too.
    event.listen(engine, "connect", lambda connection, _: _current_watch.get().follow(connection), insert=True)
    event.listen(engine, "begin", lambda connection: connection.exec_driver_sql(_POSTGRESQL_SETTINGS))
    return engine


def _sqlite(file: Path, writes: bool) -> Engine:
    def connect() -> sqlite3.Connection:
        if writes:
            file.parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileExistsError):  # closing a file that SQLite has open would drop its locks
                file.touch(0o600, exist_ok=False)
        uri = f"{file.as_uri()}?mode={'rw' if writes else 'ro'}"
        connection = sqlite3.connect(uri, _CONNECT_SECONDS, isolation_level=None, check_same_thread=False, uri=True)
        try:
            connection.execute("PRAGMA case_sensitive_like = ON")
            if writes:
                _prepare_to_write(connection)
        except sqlite3.Error:
            connection.close()
            raise
        return connection

    engine = create_engine("sqlite://", creator=connect, poolclass=QueuePool, pool_size=2)
    begin = "BEGIN IMMEDIATE" if writes else "BEGIN"
    event.listen(engine, "begin", lambda connection: connection.exec_driver_sql(begin))
    return engine


def _prepare_to_write(connection: sqlite3.Connection) -> None:
    deadline = time.monotonic() + _CONNECT_SECONDS
    while True:
        try:
            connection.execute("PRAGMA journal_mode = WAL")
            break
        except sqlite3.OperationalError as error:  # it doesn't wait for another that does the same
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.05)
    # A power cut may undo the last transactions. Their cursor goes with them, so their entries are copied again.
    connection.execute("PRAGMA synchronous = NORMAL")
    connection.execute("PRAGMA cache_size = -32768")
    # Ids are random, so each step changes pages all over their index. Fewer checkpoints write each of them less often.
    connection.execute("PRAGMA wal_autocheckpoint = 16000")
    connection.execute("PRAGMA journal_size_limit = 134217728")
