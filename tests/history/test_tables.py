"""The queries against a plain search of the same entries, and the size of the tables against what they count."""

import random
import time
import uuid
from contextlib import closing

import pytest

from tests.support.histories import sql
from toolq_broker.calls.submit import key_mark
from toolq_broker.history.reader import HistoryReader
from toolq_broker.history.settings import HistoryUrl
from toolq_broker.history.sql import schema
from toolq_broker.history.sql.database import Database
from toolq_broker.history.sql.writing import Writer
from toolq_broker.history.story import info_of
from toolq_broker.operate.audit import TrailEntry, TrailPlace
from toolq_core.calls import CallFilter
from toolq_core.errors import UsageError

pytestmark = pytest.mark.anyio

START_MS = int(time.time() * 1000) - 3_600_000
TOOLS = ["mcp__a__x_y", "mcp__a__x-y", "mcp__a__X_Y", "mcp__b__100%", "mcp__b__a\\b", "mcp__b__返金"]
ENDS = [{"state": "completed"}] * 12 + [{"state": "completed", "isError": True}, {"state": "failed", "code": "timeout"}]


def made_up(chance, count, agents, first=1):
    """Entries of calls, many of which were made in one millisecond. Only some of the oldest have expired."""
    for number in range(first, first + count):
        ended, tool, run_ms = START_MS + number // 4, chance.choice(TOOLS), chance.choice([0, 0, 3, 500])
        fields = {"type": "call", "id": str(uuid.UUID(int=chance.getrandbits(128))), "time": ended / 1000}
        fields |= {"tool": tool, "mcpServer": tool[5], "created": ended - run_ms, "waitMs": 0, "runMs": run_ms}
        fields |= {"attempt": 1, "worker": "toolq-1@host", "argumentsDigest": chance.randbytes(32).hex()}
        fields |= {"agent": f"agent{chance.randrange(agents)}"} if chance.random() < 0.9 else {}
        fields |= {"user": chance.choice(["ann", "bob"])} if chance.random() < 0.3 else {}
        fields |= {"keyMark": key_mark(chance.choice("kl"))} if chance.random() < 0.3 else {}
        end = {"state": "failed", "code": "expired"} if number < 200 and number % 2 else chance.choice(ENDS)
        yield TrailEntry(None, TrailPlace(ended, number), fields | end)


def any_filter(chance):
    choices = {
        "state": ["completed", "failed", "running"],
        "server": ["a", "b"],
        "agent": ["", "agent0", "agent1"],
        "user": ["", "ann", "nobody"],
        "tool": [*TOOLS, "*", "*x_y", "*x?y", "*[!y]", "*%", "*\\*", "mcp__a"],
        "key": ["k", "unused"],
        "code": ["timeout", "expired"],
        "tool_errors": [True],
        "since": [START_MS / 1000 + 0.1],
    }
    return CallFilter(
        **{name: chance.choice(choices[name]) for name in chance.sample(list(choices), chance.randrange(4))}
    )


@pytest.mark.parametrize("agents", [1, 30])
async def test_any_filter_gives_what_a_plain_search_would(url, agents):
    chance, place = random.Random(7), HistoryUrl.parse(url)
    entries = list(made_up(chance, 2500, agents))
    for namespace, own in {"ours:": entries + entries[-9::2], "theirs:": list(made_up(chance, 200, agents))}.items():
        with closing(await Writer.open(place, namespace)) as writer:
            await writer.append(own, "0", 0)  # some calls have ended twice
    calls = sorted(((info_of(each.fields), each.fields) for each in entries), key=lambda c: (c[0].created, c[0].id))[
        ::-1
    ]
    with closing(HistoryReader(None, place, "ours:")) as reader:
        searches = [(any_filter(chance), chance.choice([1, 7, 60])) for _ in range(50)]
        for wanted, limit in [*searches, *((CallFilter(code="expired"), limit) for limit in (1, 4, 9))]:
            mark, found, before = wanted.key and key_mark(wanted.key), [], None
            expected = [
                info for info, fields in calls if wanted.matches(info) and mark in (None, fields.get("keyMark"))
            ]
            for _ in range(3):
                page, before, _ = await reader.find(wanted, limit, before)
                found += page
                if not before:
                    break
            assert (found, bool(before)) == (expected[: 3 * limit], len(expected) > 3 * limit), wanted


@pytest.mark.parametrize("arguments", [(CallFilter(agent="a\0b"),), (CallFilter(), 10, "yesterday")])
async def test_a_malformed_search_is_refused(tmp_path, arguments):
    with pytest.raises(UsageError):
        await HistoryReader(None, HistoryUrl.of_file(tmp_path / "unused.db")).find(*arguments)


@pytest.mark.exhaustive
async def test_the_oldest_go_and_the_database_stays_near_its_size(url):
    chance, most, place = random.Random(7), 4_000_000, HistoryUrl.parse(url)
    with closing(await Writer.open(place, "")) as writer:
        for first in range(1, 20_000, 500):
            await writer.append(list(made_up(chance, 500, 3, first)), "0", 0)
            await writer.prune(0, most)
            if not place.file and first % 1000 == 1:
                sql(url, "VACUUM toolq_entries")  # autovacuum would, within a minute
    [(oldest, newest, count, counted)] = sql(
        url, "SELECT min(number), max(number), count(*), sum(size) FROM toolq_entries"
    )
    assert (newest, count, counted) == (20_000, newest - oldest + 1, writer.fleet.bytes)
    assert 0.98 * most <= counted <= most
    size = place.file.stat().st_size if place.file else sql(url, "SELECT pg_total_relation_size('toolq_entries')")[0][0]
    assert 0.8 * most <= size <= 1.25 * most


async def test_a_second_reading_tells_apart_the_entries_of_one_millisecond(url):
    def logout(number, user):
        fields = {"type": "logged_out", "time": START_MS / 1000, "server": "crm", "user": user}
        return TrailEntry(None, TrailPlace(START_MS, number), fields)

    with closing(await Writer.open(HistoryUrl.parse(url), "")) as writer:
        await writer.append([logout(7, "ann")], f"{START_MS}-7", 0)
        await writer.append([logout(1, "ann"), logout(2, "bob")], f"{START_MS}-2", START_MS)
    assert sql(url, "SELECT user_name FROM toolq_entries ORDER BY id") == [("ann",), ("bob",)]


async def test_a_database_of_the_first_schema_keeps_its_calls_and_gains_steps(url, monkeypatch):
    place, chance = HistoryUrl.parse(url), random.Random(7)
    with monkeypatch.context() as earlier, closing(Database(place, writes=True)) as database:
        earlier.setattr(schema, "REVISION", "1")
        await database.run(schema.migrate, None)
    detail = '{"waitMs":0,"runMs":0,"attempt":1}'
    sql(url, "INSERT INTO toolq_fleets VALUES (1, 'ours:', 1, '0', 0, 0, 0, 0)")
    sql(url, "INSERT INTO toolq_series VALUES (1, 1, 'call', 'a', 'mcp__a__x', '', 'completed', '', false)")
    sql(url, f"INSERT INTO toolq_entries VALUES (1000, 1, -1, 5, 1, 1, 5, 0, 'old', NULL, NULL, '{detail}')")
    step, other = made_up(chance, 2, 1)
    with closing(await Writer.open(place, "ours:")) as writer:
        await writer.append([step._replace(fields=step.fields | {"parent": "old"}), other], "0", 0)
    with closing(HistoryReader(None, place, "ours:")) as reader:
        assert (await reader.show("old")).info.tool == "mcp__a__x"
        assert [info.id for info in (await reader.find(CallFilter(parent="old"))).calls] == [step.fields["id"]]
