"""Each entry of the audit trail reaches the history once, whatever befalls the registry, Redis or the database."""

import asyncio
import re
import secrets
import signal
import threading
from collections import Counter
from contextlib import ExitStack, closing
from urllib.parse import unquote

import httpx2
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from tests.support.cluster import Cluster
from tests.support.harness import DURABLE, Fleet, RedisServer, puppet
from tests.support.histories import ask, catch_up, caught_up, keeper_of, sql, trail
from tests.support.matrix import exhaustive
from tests.support.postgres import FAST, Postgres
from tests.support.stored import delete_keys, redis_of, tag_of
from tests.support.waiting import PATIENCE, until
from toolq_broker.history.reader import HistoryReader
from toolq_broker.history.settings import HistoryUnavailable, HistoryUrl
from toolq_broker.history.sql.database import Database
from toolq_broker.history.sql.tables import VERSION_TABLE, metadata
from toolq_broker.operate.actions import note_shutdown
from toolq_broker.operate.audit import AuditFilter
from toolq_broker.redis.nodes import HOME_TAG
from toolq_core.calls import CallFilter


def write(fleet, count):
    """Adds entries to the audit trail, without a worker. Returns the name that is in each."""

    async def send(link):
        await asyncio.gather(*(note_shutdown(link, name, by="a test") for name in names))

    names = [secrets.token_hex(6) for _ in range(count)]
    fleet.on_link(send)
    return names


def names_in(entries):
    """A gap stands as the number of entries that it lacks."""
    return [
        entry.get("worker", entry.get("missing")) for entry in entries if entry["type"] in ("worker_shut_down", "gap")
    ]


def stored(fleet, url):
    async def read(_):
        with closing(HistoryReader(None, HistoryUrl.parse(url), fleet.namespace)) as reader:
            return [entry async for entry in reader.audit(AuditFilter(), lambda warning: None)]

    return fleet.on_link(read)


@pytest.mark.parametrize("new_database", [*exhaustive("sqlite"), "postgresql"], indirect=True)
def test_each_call_arrives_once_while_registries_are_killed(fleet, url):
    fleet.start({"p": puppet(), "q": puppet()}, history={"url": url})
    leader, calls = fleet.registry, []
    for _ in range(2):
        standby = fleet.start_registry()
        calls += [fleet.client.submit(f"mcp__{server}__echo") for server in "pq" * 100]
        leader.stop(signal.SIGKILL)
        calls += [fleet.client.submit(f"mcp__{server}__echo") for server in "pq" * 50]
        until(lambda standby=standby: "now publishes" in standby.log)
        leader = standby
    until(lambda: all(call.state().final for call in calls))
    caught_up(fleet)
    found = Counter(entry.get("id") for entry in stored(fleet, url) if entry["type"] in ("call", "gap"))
    assert found == Counter(call.id for call in calls)


def test_two_that_both_believe_that_they_lead_store_each_entry_once(fleet, url):
    names = []
    with keeper_of(fleet, url) as one, keeper_of(fleet, url) as other:
        for _ in range(8):
            names += write(fleet, 300)
            catch_up(fleet, one, other)
    assert names_in(stored(fleet, url)) == names


def test_entries_that_were_trimmed_unread_leave_a_gap(fleet, url):
    with keeper_of(fleet, url) as keeper:
        before = write(fleet, 2)
        catch_up(fleet, keeper)
        missed = [name for _ in range(5) for name in write(fleet, 1)]
        cursor = fleet.audit()[-4]["cursor"]
        redis_of(fleet).xtrim(f"{fleet.namespace}toolq:audit", maxlen=1, approximate=False)
        catch_up(fleet, keeper)
    assert names_in(stored(fleet, url)) == [*before, 4, missed[-1]]
    assert names_in(trail(fleet, url, after=cursor)) == [2, missed[-1]], "a shipper had read two of them"
    assert names_in(trail(fleet, url, call="any")) == [4]


@pytest.mark.parametrize("count", [1, 9])
def test_an_emptied_redis_is_a_gap_and_then_it_goes_on(fleet, url, count):
    with keeper_of(fleet, url) as keeper:
        before = write(fleet, 3)
        catch_up(fleet, keeper)
        delete_keys(fleet.redis, f"{fleet.namespace}*")
        until(lambda: redis_ms(fleet) > stored(fleet, url)[-1]["time"] * 1000 + 1)
        after = write(fleet, count)
        catch_up(fleet, keeper)
    assert names_in(stored(fleet, url)) == names_in(trail(fleet, url)) == [*before, None, *after]


def redis_ms(fleet):
    seconds, microseconds = redis_of(fleet).time()
    return seconds * 1000 + microseconds // 1000


def test_a_new_redis_whose_clock_is_behind_loses_nothing(fleet, url):
    redis, name = redis_of(fleet), f"{fleet.namespace}toolq:audit"
    redis.xadd(name, {"type": "worker_shut_down", "worker": "ahead"}, id=f"{redis_ms(fleet) + 3_600_000}-1")
    with keeper_of(fleet, url) as keeper:
        catch_up(fleet, keeper)
        delete_keys(fleet.redis, f"{fleet.namespace}*")
        names = write(fleet, 3)
        catch_up(fleet, keeper)
    assert names_in(stored(fleet, url)) == [*names, "ahead", None]


@pytest.mark.exhaustive
@pytest.mark.cluster_too
@pytest.mark.parametrize("new_database", ["sqlite", *exhaustive("postgresql")], indirect=True)
def test_a_restored_fleet_repeats_no_entry(fleet, url, tmp_path):
    ids = [fleet.start({"p": puppet()}).client.call("mcp__p__echo").call_id]
    with keeper_of(fleet, url) as keeper:
        assert fleet.run("backup", tmp_path / "backup").returncode == 0
        ids.append(fleet.client.call("mcp__p__echo").call_id)
        catch_up(fleet, keeper)
    with RedisServer(tmp_path) as redis, Fleet(tmp_path, redis, fleet.namespace) as new, keeper_of(new, url) as keeper:
        assert new.run("restore", tmp_path / "backup").returncode == 0
        names = write(new, 2)
        catch_up(new, keeper)
        entries = trail(new, url)
        assert [entry["id"] for entry in entries if entry["type"] == "call"] == ids
        assert names_in(entries) == [None, *names]
        assert ask(new, url, HistoryReader.show, ids[1]).info.state == "completed"


@pytest.mark.parametrize("new_database", ["postgresql"], indirect=True)
def test_a_damaged_entry_holds_up_no_other(fleet, url):
    name = f"{fleet.namespace}toolq:audit"
    redis_of(fleet).execute_command("XADD", name, "1-2", "batch", "", "a\0b", "\0broken", "c" * 9000, b"\xc1")
    with keeper_of(fleet, url, keep_ms=2**50) as keeper:
        write(fleet, 1)
        catch_up(fleet, keeper)
    assert [entry["type"] for entry in stored(fleet, url)] == ["damaged", "damaged", "worker_shut_down"]


@pytest.mark.exhaustive
def test_fleets_that_start_at_once_share_a_database(tmp_path, redis_server, url):
    with ExitStack() as stack:
        fleets = [stack.enter_context(Fleet(tmp_path / name, redis_server)) for name in "ab"]
        names = [write(fleet, 3) for fleet in fleets]
        for fleet in fleets:
            fleet.folder.mkdir()
            fleet.registry = fleet.start_registry(fleet.configure({}, history={"url": url}))
        for fleet, own in zip(fleets, names, strict=True):
            caught_up(fleet)
            assert (names_in(stored(fleet, url)), "ERROR" in fleet.registry.log) == (own, False)


def test_a_newer_schema_is_refused_by_name(fleet, url, caplog):
    with keeper_of(fleet, url) as keeper:
        names = write(fleet, 1)
        catch_up(fleet, keeper)
        sql(url, "UPDATE toolq_schema SET version_num = '7'")
        write(fleet, 1)
        catch_up(fleet, keeper)
    refusal = "It has schema 7, and this toolq knows only schema 2. Upgrade toolq"
    assert (refusal in caplog.text, sql(url, "SELECT count(*) FROM toolq_entries")) == (True, [(len(names),)])
    assert refusal in ask(fleet, url, HistoryReader.find, CallFilter()).warnings[0]


def test_the_migrations_make_the_tables_that_the_queries_use(fleet, url):
    def differences(connection):
        return compare_metadata(MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE}), metadata)

    with keeper_of(fleet, url) as keeper, closing(Database(HistoryUrl.parse(url), writes=False)) as database:
        catch_up(fleet, keeper)
        assert fleet.on_link(lambda _: database.run(differences, PATIENCE)) == []


@pytest.mark.parametrize("new_database", ["sqlite"], indirect=True)
def test_a_deleted_file_is_made_again_from_what_redis_has(fleet, url):
    with keeper_of(fleet, url) as keeper:
        names = write(fleet, 2)
        catch_up(fleet, keeper)
        (file := HistoryUrl.parse(url).file).unlink()
        names += write(fleet, 2)
        until(lambda: catch_up(fleet, keeper) or (file.exists() and sql(url, "SELECT name FROM sqlite_master")))
    assert (names_in(stored(fleet, url)), file.stat().st_mode & 0o077) == (names, 0)


def test_old_entries_are_pruned_and_a_shipper_is_told(fleet, url):
    name = f"{fleet.namespace}toolq:audit"
    for number in (1, 2):
        entry = {"type": "worker_shut_down", "worker": "old", "agent": "gone"}
        redis_of(fleet).xadd(name, entry, id=f"{redis_ms(fleet) - 86_400_000 * (40 - number)}-{number}")
    names, cursor = write(fleet, 2), fleet.audit()[0]["cursor"]
    with keeper_of(fleet, url) as keeper:
        catch_up(fleet, keeper)
    assert names_in(trail(fleet, url, after=cursor)) == [None, *names]
    assert sql(url, "SELECT agent FROM toolq_series") == [("",)]


@pytest.fixture(scope="module")
def own_postgres():
    with Postgres(*FAST) as server:
        yield server


@pytest.mark.exhaustive
@pytest.mark.plain_only("it is about the database")
def test_while_the_database_is_down_calls_go_on_and_it_shows(fleet, own_postgres):
    fleet.env["TOOLQ_HISTORY_URL"] = url = own_postgres.new_database()
    gateway = fleet.start({"p": puppet()}).start_gateway()
    ids = [fleet.client.call("mcp__p__echo").call_id]
    caught_up(fleet)
    own_postgres.stop()
    ids += [fleet.client.call("mcp__p__echo").call_id for _ in range(3)]
    until(lambda: fleet.status()["history"]["error"])
    metrics, doctor, listed = httpx2.get(f"{gateway.url}/metrics").text, fleet.run("doctor"), fleet.run("calls")
    assert all(f"\ntoolq_history_{line}\n" in metrics for line in ("up 0.0", "lag_entries 3.0"))
    assert (doctor.returncode, "Entries that wait: 3" in doctor.stdout) == (1, True)
    assert (all(each in listed.stdout for each in ids), "only what Redis holds" in listed.stderr) == (True, True)
    own_postgres.start()
    caught_up(fleet)
    assert [entry["id"] for entry in stored(fleet, url) if entry["type"] == "call"] == ids
    shown = [metrics, doctor.stdout, listed.stderr, fleet.registry.log, str(fleet.status())]
    assert "ssword/of" not in unquote("".join(shown))


@pytest.mark.exhaustive
@pytest.mark.plain_only("it is about the database")
def test_while_the_database_hangs_the_registry_does_its_other_work(fleet, own_postgres):
    history = {"url": own_postgres.new_database()}
    fleet.start({"p": puppet()}, history=history).client.call("mcp__p__echo")
    caught_up(fleet)
    with own_postgres.frozen():
        call_id = fleet.client.call("mcp__p__echo").call_id
        fleet.configure({"p": puppet(), "added": puppet()}, history=history)
        fleet.wait_for("added")
        until(lambda: fleet.status()["history"]["lagSeconds"] >= 10)
        assert re.search("The history (is behind|at .* is down)", fleet.run("status").stdout)
        assert fleet.registry.stop() == 0
    fleet.start_registry()
    caught_up(fleet)
    assert [entry["type"] for entry in stored(fleet, history["url"]) if entry["id"] == call_id] == ["call"]


@pytest.mark.anyio
async def test_a_transaction_that_hangs_is_given_up_and_its_thread_freed(own_postgres):
    def hang(connection):
        try:
            connection.exec_driver_sql("SELECT pg_sleep(600)")
        finally:
            is_free.set()

    is_free = threading.Event()
    with closing(Database(HistoryUrl.parse(own_postgres.url_of("postgres")), writes=True)) as database:
        await database.run(lambda connection: None, PATIENCE)
        with pytest.raises(HistoryUnavailable, match="didn't answer within 1 s"):
            await database.run(hang, 1)
        assert is_free.wait(PATIENCE / 2)


@pytest.mark.anyio
async def test_a_reader_outlasts_a_restart_of_the_database(own_postgres):
    with closing(Database(HistoryUrl.parse(own_postgres.url_of("postgres")), writes=False)) as database:
        await database.run(lambda connection: None, PATIENCE)
        own_postgres.stop()
        own_postgres.start()
        assert await database.run(lambda connection: connection.exec_driver_sql("SELECT 7").scalar(), PATIENCE) == 7


@pytest.mark.on_cluster
@pytest.mark.exhaustive
@pytest.mark.parametrize("new_database", ["sqlite"], indirect=True)
def test_a_shard_that_is_down_holds_up_only_its_own_entries(tmp_path, url):
    with (
        Cluster(tmp_path, "--cluster-require-full-coverage", "no", *DURABLE) as cluster,
        Fleet(tmp_path, cluster) as fleet,
    ):
        fleet.start({"p": puppet(), "q": puppet()})
        nodes = {server: cluster.master_of(tag_of(fleet, server)) for server in "pq"}
        lost = next(server for server in "pq" if nodes[server] is not cluster.master_of(HOME_TAG))
        waiting = fleet.client.call(f"mcp__{lost}__echo").call_id
        with keeper_of(fleet, url) as keeper:
            nodes[lost].kill()
            names = write(fleet, 2)
            catch_up(fleet, keeper)
            assert (names_in(stored(fleet, url)), waiting in str(stored(fleet, url))) == (names, False)
            nodes[lost].start()
            until(lambda: catch_up(fleet, keeper) or waiting in str(stored(fleet, url)))
