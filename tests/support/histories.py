"""Looking into a fleet's history."""

import asyncio
import sqlite3
from contextlib import closing, contextmanager

import psycopg

from tests.support.waiting import until
from toolq_broker.history.keeper import HistoryKeeper
from toolq_broker.history.reader import HistoryReader
from toolq_broker.history.settings import HistorySettings, HistoryUrl
from toolq_broker.operate.audit import AuditFilter


def sql(url, statement):
    """Runs a statement as the database's administrator would, and returns its rows."""
    file = HistoryUrl.parse(url).file
    connection = sqlite3.connect(file, 30, isolation_level=None) if file else psycopg.connect(url, autocommit=True)
    with closing(connection):
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else None


def ask(fleet, url, method, *arguments, **options):
    """Runs a method of `HistoryReader`, without starting a process."""

    async def run(link):
        with closing(HistoryReader(link, url and HistoryUrl.parse(url))) as reader:
            return await method(reader, *arguments, **options)

    return fleet.on_link(run)


def trail(fleet, url, after=None, **wanted):
    """What `toolq audit --json` would print."""

    async def read(reader):
        warnings = []
        entries = [entry async for entry in reader.audit(AuditFilter(**wanted), warnings.append, after=after)]
        assert not warnings, warnings
        return entries

    return ask(fleet, url, read)


def caught_up(fleet):
    """Waits until the history has all that Redis has now, and returns its part of the status."""

    def is_level():
        history = fleet.status()["history"]
        return history and not history["error"] and history["cursor"] != "0" and not history["lagEntries"] and history

    return until(is_level)


@contextmanager
def keeper_of(fleet, url, **settings):
    """A registry's keeper, which works only when it is told to."""

    async def make(link):
        return HistoryKeeper(link, "a test", HistorySettings(HistoryUrl.parse(url), **settings))

    keeper = fleet.on_link(make)
    try:
        yield keeper
    finally:
        fleet.operator._portal.run(_close(keeper))


async def _close(keeper):
    keeper.close()


def catch_up(fleet, *keepers):
    async def work(keeper):
        while await keeper.step():
            pass

    async def together(_):
        await asyncio.gather(*map(work, keepers))

    fleet.on_link(together)
