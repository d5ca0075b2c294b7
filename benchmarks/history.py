"""The history, with five million entries in it: how fast it follows the fleet, and how fast it answers."""

import asyncio
import itertools
import os
import random
import time
from contextlib import closing
from functools import partial
from statistics import median

from sqlalchemy import insert, text

from benchmarks.contenders import IN_FLIGHT, durable_fleet, echo_entry
from benchmarks.measuring import load
from tests.support.histories import sql
from tests.support.postgres import Postgres
from toolq_broker.calls.submit import key_mark
from toolq_broker.history.keeper import HistoryKeeper
from toolq_broker.history.reader import HistoryReader
from toolq_broker.history.settings import HistorySettings, HistoryUrl
from toolq_broker.history.sql import tables
from toolq_broker.history.sql.database import Database
from toolq_broker.history.sql.rows import Labels, series_id
from toolq_broker.history.sql.writing import Writer
from toolq_broker.redis.address import Address
from toolq_broker.redis.link import Link
from toolq_cli import garbage
from toolq_core.calls import CallFilter, State

ROWS = int(os.environ.get("HISTORY_ROWS", 5_000_000))
SERVERS, TOOLS, AGENTS, USERS = 10, 20, 20, 10_000
LOAD_SECONDS, ROUNDS, PAGE = 10, 5, 100
SLOTS, SPAN_MS, ROW_BYTES = 200_003, 29 * 86_400_000, 500
DETAIL = (
    '{"worker":"toolq-1@worker-0","argumentsDigest":"' + "0123456789abcdef" * 4 + '","generation":3,"attempt":1,'
    '"waitMs":2,"runMs":40,"remoteToolName":"tool","transport":"stdio","risk":"read","riskSource":"hint"}'
)
RARE = Labels("call", "retired", "mcp__retired__refund", "intern", "interrupted", "interrupted")
FILTERS = {
    "no filter": CallFilter(),
    "a state": CallFilter(state=State.COMPLETED),
    "a rare state": CallFilter(state=State.INTERRUPTED),
    "a server": CallFilter(server="s3"),
    "an agent": CallFilter(agent="agent7"),
    "a rare agent": CallFilter(agent="intern"),
    "a user": CallFilter(user="user42"),
    "a user and a code": CallFilter(user="user42", code="timeout"),
    "a tool": CallFilter(tool="mcp__s3__tool5"),
    "a pattern": CallFilter(tool="mcp__*__tool1*"),
    "a rare pattern": CallFilter(tool="*refund*"),
    "a key": CallFilter(key="order-17"),
    "a code": CallFilter(code="timeout"),
    "tool errors": CallFilter(tool_errors=True),
    "an agent, a server and a code": CallFilter(agent="agent7", server="s3", code="timeout"),
    "filters that never meet": CallFilter(server="s3", tool="mcp__s4__*"),
    "a time": CallFilter(since=time.time() - 86_400),
}


def mix():
    """Labels in the proportions in which they occur: one call in 50 has a tool error, and one in 100 times out."""
    chance, ends = random.Random(1), [("completed", "", False), ("completed", "", True), ("failed", "timeout", False)]
    for _ in range(SLOTS):
        server, tool, agent = f"s{chance.randrange(SERVERS)}", chance.randrange(TOOLS), chance.randrange(AGENTS)
        yield Labels(
            "call", server, f"mcp__{server}__tool{tool}", f"agent{agent}", *chance.choices(ends, [97, 2, 1])[0]
        )


def fill(fleet, connection):
    """Half the calls have a user, and a third a key. The rare ones, and the wanted key, lie far back."""
    is_sqlite, slots = connection.dialect.name == "sqlite", [RARE, *mix()]
    if not is_sqlite:
        connection.execute(text("SET LOCAL statement_timeout = 0; SET LOCAL maintenance_work_mem = '512MB'"))
    ids = {labels: series_id(fleet, labels) for labels in slots}
    connection.execute(insert(tables.series), [{"id": ids[each], "fleet": fleet, **each._asdict()} for each in ids])
    connection.execute(text("CREATE TEMPORARY TABLE mix (slot INTEGER PRIMARY KEY, series BIGINT)"))
    for start in range(0, len(slots), 20_000):
        values = ",".join(f"({slot},{ids[each]})" for slot, each in enumerate(slots[start : start + 20_000], start))
        connection.exec_driver_sql(f"INSERT INTO mix VALUES {values}")
    for index in tables.entries.indexes:
        index.drop(connection)
    first, step, old = int(time.time() * 1000) - SPAN_MS, SPAN_MS // ROWS, ROWS // 2 - ROWS // 10
    uuid = "gen_random_uuid()::text"
    numbers = f"numbers (n) AS (SELECT generate_series(1::bigint, {ROWS}))"
    if is_sqlite:
        uuid = "lower(" + " || '-' || ".join(f"hex(randomblob({size}))" for size in (4, 2, 2, 2, 6)) + ")"
        numbers = f"RECURSIVE numbers (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < {ROWS})"
    statement = f"""
        INSERT INTO toolq_entries
            (fleet, partition, time, number, series, created, size, call_id, user_name, key_mark, detail)
        WITH {numbers} SELECT {fleet}, -1, {first} + n * {step} + 42, n,
            (SELECT series FROM mix WHERE slot = CASE WHEN n - {old} BETWEEN 1 AND 150 THEN 0 ELSE n % {SLOTS} + 1 END),
            {first} + n * {step}, {ROW_BYTES}, {uuid},
            CASE WHEN n % 2 = 0 THEN 'user' || (n / 2 * 7919 % {USERS}) END,
            CASE WHEN n = {old} THEN '{key_mark("order-17")}' WHEN n % 3 = 0 THEN substr({uuid}, 1, 8) END, :detail
        FROM numbers
    """
    connection.execute(text(statement), {"detail": DETAIL})
    for index in tables.entries.indexes:
        index.create(connection)
    connection.execute(text(f"UPDATE toolq_fleets SET bytes = {ROWS * ROW_BYTES}"))


async def prepare(url, namespace):
    with closing(await Writer.open(place := HistoryUrl.parse(url), namespace)) as writer:
        fleet = writer.fleet.id
    with closing(Database(place, writes=True)) as database:
        await database.run(partial(fill, fleet), None)
    if not place.file:  # as autovacuum would have
        await asyncio.to_thread(sql, url, "VACUUM ANALYZE")
        await asyncio.to_thread(sql, url, "CHECKPOINT")


async def follow(link, url):
    """Copies the trail into the full history, which prunes as much. Gives the seconds, and the longest stall."""

    async def tick():
        while True:
            ticks.append(time.perf_counter())
            await asyncio.sleep(0.001)

    with closing(HistoryKeeper(link, "", HistorySettings(HistoryUrl.parse(url), max_bytes=ROWS * ROW_BYTES))) as keeper:
        garbage.collect_rarely()  # as a registry does
        ticks, ticking = [], asyncio.create_task(tick())
        while await keeper.step():
            pass
        ticking.cancel()
        garbage.collect_promptly()
    return ticks[-1] - ticks[0], max(later - earlier for earlier, later in itertools.pairwise(ticks)) * 1000


async def median_ms(ask):
    times = []
    for number in range(ROUNDS):
        started = time.perf_counter()
        await ask(number)
        times.append((time.perf_counter() - started) * 1000)
    return median(times)


async def answers(link, url):
    """The milliseconds of each kind of question. A page is asked for at the newest call, and ten days back."""
    ids = [
        each
        for (each,) in sql(url, f"SELECT call_id FROM toolq_entries WHERE id BETWEEN {ROWS // 2} AND {ROWS // 2 + 9}")
    ]
    earlier = f"{int(time.time() * 1000) - 10 * 86_400_000}:0"

    async def show(length, offset, number):
        if (found := (await reader.show(ids[offset + number][:length])).info.id) != ids[offset + number]:
            raise AssertionError(found)

    async def page(name, before, _):
        calls, _, warnings = await reader.find(wanted := FILTERS[name], PAGE, before)
        may_be_empty = before or name in ("filters that never meet", "a user and a code")
        if warnings or not all(map(wanted.matches, calls)) or not (calls or may_be_empty):
            raise AssertionError((name, warnings, calls))

    with closing(HistoryReader(link, HistoryUrl.parse(url))) as reader:
        figures = {"an id": await median_ms(partial(show, 36, 0)), "a prefix": await median_ms(partial(show, 13, 5))}
        for name in FILTERS:
            figures[name] = max([await median_ms(partial(page, name, before)) for before in (None, earlier)])
    return figures


async def run(folder):
    with Postgres() as postgres, durable_fleet(folder) as fleet:
        urls = {"SQLite": f"sqlite:///{folder}/history.db", "PostgreSQL": postgres.new_database()}
        fleet.start({"echo": echo_entry(concurrency=IN_FLIGHT)})
        async with fleet.async_client(agent="bench") as client:

            async def call(words):
                return (await client.call("mcp__echo__echo", {"text": words})).text

            latencies, seconds = await load(call, LOAD_SECONDS, IN_FLIGHT)
        rate = len(latencies) / seconds
        results, figures = [("calls/s of the fleet", rate, None, None)], {}
        await asyncio.gather(*(prepare(url, fleet.namespace) for url in urls.values()))
        link = Link(Address.parse(fleet.url, fleet.namespace))
        for name, url in urls.items():
            seconds, stall_ms = await follow(link, url)
            if sql(url, "SELECT count(*) FROM toolq_entries WHERE id > " + str(ROWS))[0][0] < len(latencies):
                raise AssertionError(f"{name} lacks some calls")
            figures[name] = await answers(link, url)
            results += [
                (f"entries/s that {name} follows, over the fleet's calls/s", len(latencies) / seconds / rate, ">=", 1),
                (f"ms of the event loop's longest stall meanwhile, with {name}", stall_ms, "<=", 100),
                (f"ms of the slowest kind of question, with {name}", max(figures[name].values()), "<=", 100),
            ]
        await link.aclose()
    print(f"{f'ms, among {ROWS:,} entries':34}" + "".join(f"{name:>12}" for name in figures))
    for question in figures["SQLite"]:
        print(f"{question:34}" + "".join(f"{own[question]:12.1f}" for own in figures.values()))
    return results
