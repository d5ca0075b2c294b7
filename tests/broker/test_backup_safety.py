"""A backup while the fleet changes, the file itself, and restores that are refused or cut short."""

import asyncio
import json
import signal
import stat
from contextlib import contextmanager

import pytest
from celery import chain, chord

import toolq
from tests.formats.backed_up import QUEUED, REPEATABLE, SERVERS, SETTINGS, SKILL, task
from tests.support.cluster import Cluster
from tests.support.harness import ROOT, Fleet, RedisServer, puppet
from tests.support.processes import clean_environment, toolq_command
from tests.support.producers import USES_CELERY, producer
from tests.support.relay import relay
from tests.support.stored import kinds_of_key, record_key
from tests.support.waiting import PATIENCE, until
from toolq_broker.backup import file, kinds, paging
from toolq_broker.backup.idempotency import SavedKey
from toolq_broker.backup.saving import back_up
from toolq_broker.operate.actions import set_paused
from toolq_broker.redis.keys import Key, Keys
from toolq_broker.storage.usage import tidy

pytestmark = [*USES_CELERY, pytest.mark.plain_only("test_backup.py has the ways to and from a Cluster")]

FORMATS = ROOT / "tests/formats"
SAVED = FORMATS / f"{file.VERSION}.backup"
SAVED_CALLS = QUEUED + 22


@contextmanager
def restored_from(old, *flags):
    """Backs a fleet up, and restores it to another namespace."""
    old.run("backup", path := old.folder / "fleet.backup")
    with Fleet(old.folder, old.url) as new:
        done = new.run("restore", path, *flags)
        assert done.returncode == 0, done.stderr
        yield new


def test_every_key_is_backed_up_or_listed():
    names = {name for name, key in vars(Keys()).items() if isinstance(key, Key) and not name.endswith("_channel")}
    covered = {name for kind in kinds.KINDS.values() for name in kind.covers.split()}
    listed = [*covered, *kinds.IN_THE_SUMMARY.split(), *kinds.DERIVED.split(), *kinds.LEFT_OUT.split()]
    assert sorted(listed) == sorted(names)


@pytest.mark.parametrize("version", range(1, file.VERSION + 1))
def test_each_versions_file_still_opens(fleet, version):
    assert fleet.run("restore", FORMATS / f"{version}.backup", "--stopped").returncode == 0
    call = {info.agent: fleet.client.get(info.id) for info in fleet.client.calls(limit=None)}
    assert call["completed"].result().structured["arguments"] == {"big": 2**70}
    assert fleet.client_of("completed").submit("mcp__p__echo", {"big": 2**70}, key="once").id == call["completed"].id
    assert fleet.audit(call["failed"].id)[0]["state"] == "failed"
    assert fleet.client.skills.get("kept", files=True).files == SKILL.files
    assert call["held"].approve()
    for tag in REPEATABLE:
        fleet.release(tag)
    fleet.start(SERVERS, **SETTINGS).set_paused("server", "q", False)
    assert call["queued"].result().structured["arguments"]["tag"] in range(QUEUED)


@pytest.mark.exhaustive
def test_a_backup_has_every_earlier_call_and_its_key_though_they_move_meanwhile(fleet):
    fleet.start({"p": puppet()}).set_paused("server", "p", True)
    ids = {str(number): fleet.client.submit("mcp__p__echo", key=str(number)).id for number in range(600)}
    with producer(fleet) as app:
        messages = {task(app, f"m{number}", "mcp__p__echo", agent=None).delay().id for number in range(100)}

    async def resume_and_back_up(link):
        await set_paused(link, "server", "p", paused=False, by="an operator")
        await back_up(link, fleet.folder / "fleet.backup")

    fleet.on_link(resume_and_back_up)
    with Fleet(fleet.folder, fleet.url) as new:
        new.run("restore", fleet.folder / "fleet.backup")
        assert {info.id for info in new.client.calls(limit=None) if info.state.final} == {*ids.values(), *messages}
        assert {key: new.client.submit("mcp__p__echo", key=key).id for key in ids} == ids


WORKFLOWS = {
    "chain": lambda app, first, *later: chain(first, *later, app=app),
    "chord": lambda app, first, *later: chord([first], chain(*later, app=app), app=app),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", [pytest.param("chain", marks=pytest.mark.exhaustive), "chord"])
async def test_a_workflow_that_advances_during_the_backup_ends_aloud(fleet, kind):
    def advance():
        fleet.release("first")
        until(lambda: fleet.runs("last") and "sequels" not in kinds_of_key(fleet))

    async def once_the_calls_are_listed(request):
        if b"\nMGET\r" in request and not fleet.runs("last"):
            await asyncio.to_thread(advance)

    with producer(fleet.start({"p": puppet()})) as app:
        later = (task(app, name, "mcp__p__echo") for name in ("second", "last"))
        WORKFLOWS[kind](app, task(app, "first", "mcp__p__wait"), *later).delay()
    until(lambda: fleet.runs("first"))
    async with relay(fleet.redis, on_request=once_the_calls_are_listed) as url:
        await asyncio.to_thread(fleet.run, "backup", path := fleet.folder / "fleet.backup", "--redis", url)
    with Fleet(fleet.folder, fleet.url) as new, producer(new) as app:
        new.run("restore", path)
        assert [(info.id, info.state) for info in new.client.calls()] == [("first", "completed")]
        new.start_registry(fleet.config)
        until(lambda: {app.AsyncResult(step).state for step in ("second", "last")} == {"FAILURE"})


@pytest.mark.exhaustive
def test_a_workflow_that_went_on_before_the_backup_isnt_sent_again(fleet, redis_server):
    fleet.start({"p": puppet()}).run("backup", fleet.folder / "earlier.backup")
    with producer(fleet) as app:
        chain(task(app, "first", "mcp__p__echo"), task(app, "second", "mcp__p__echo"), app=app)().get(PATIENCE)
    until(lambda: "sequels" not in kinds_of_key(fleet))
    assert b"continuation" in redis_server.client.get(record_key(fleet, "first"))
    fleet.set_paused("server", "p", True)
    with restored_from(fleet, "--stopped") as new:
        assert not redis_server.client.exists(Keys(new.namespace).outbox)


@pytest.mark.parametrize("from_the_right", [False, True])
@pytest.mark.parametrize("leaving", [1, 7, 70])
def test_reading_a_queue_misses_nothing_that_stays_in_it(fleet, redis_server, leaving, from_the_right):
    redis, name = redis_server.client, Key(f"{fleet.namespace}queue")
    push, pop = (redis.lpush, redis.rpop) if from_the_right else (redis.rpush, redis.lpop)
    push(name, *range(1000))

    async def read(link):
        found, left = [], []
        async for page in paging.entries_in(link, name, from_the_right=from_the_right):
            found += map(int, page)
            left += map(int, pop(name, leaving) or ())
            push(name, f"{len(found) + 1000}")
        return found, left

    found, left = fleet.on_link(read)
    assert found == sorted(set(found))
    assert set(range(1000)) <= {*found, *left}


@pytest.mark.exhaustive
def test_keys_keep_their_ages(running, fleet, redis_server):
    running.client.call("mcp__p__echo", key="aged")
    running.run("backup", path := fleet.folder / "fleet.backup")
    with file.reading(path, names := [kinds.SUMMARY, *kinds.KINDS]) as reader, file.writing(path) as writer:
        for name in names:
            for item in (item for items in reader.read(name, SavedKey if name == "keys" else object) for item in items):
                if name == "keys":
                    writer.add(name, SavedKey("a day old", item.value, item.agent, item.time - 86_400_001))
                writer.add(name, item)

    with Fleet(fleet.folder, fleet.url) as new:
        new.run("restore", path)
        held = set(redis_server.client.hkeys(Keys(new.namespace).keys))
        new.on_link(tidy)
        assert held - set(redis_server.client.hkeys(Keys(new.namespace).keys)) == {b"a day old"} != held


def test_a_damaged_record_comes_back_interrupted_and_costs_no_other(running, redis_server):
    damaged, sound = (running.client.call("mcp__p__echo").call_id for _ in range(2))
    redis_server.client.set(record_key(running, damaged), "junk")
    with restored_from(running) as new:
        assert [new.client.get(each).state() for each in (damaged, sound)] == ["interrupted", "completed"]


@pytest.mark.exhaustive
def test_a_message_that_repeats_a_key_takes_its_calls_outcome(fleet):
    fleet.start({"p": puppet()}).client.call("mcp__p__echo", {"tag": "again"}, key="once")
    for process in fleet.processes:
        process.stop()
    with producer(fleet) as app:
        task(app, "again", "mcp__p__echo", agent=None, key="once").delay()
    with restored_from(fleet) as new:
        new.start({"p": puppet()})
        assert (new.client.get("again").result().is_error, new.runs("again")) == (False, 1)


@pytest.mark.exhaustive
def test_a_call_that_waited_in_a_lost_session_fails_and_gives_up_its_key(fleet):
    session = fleet.start({"s": puppet(sessions=True)}).client.session("used")
    session.call("mcp__s__echo")
    fleet.set_paused("server", "s", True)
    waiting = session.submit("mcp__s__echo", key="unsent")
    with restored_from(fleet, "--stopped") as new:
        assert new.client.get(waiting.id).info().code == "session_lost"
        assert new.client.session("another").submit("mcp__s__echo", key="unsent").id != waiting.id


@pytest.mark.exhaustive
@pytest.mark.parametrize("open_calls", [0, pytest.param(1, marks=pytest.mark.exhaustive), 2])
def test_a_key_that_two_partitions_had_leads_to_both_calls_once_they_are_one(fleet, tmp_path, open_calls):
    def submit_both(to):
        return [to.client.submit(f"mcp__{name}__echo", key="order 17").id for name in servers]

    servers, path = {"p": puppet(), "q": puppet()}, tmp_path / "fleet.backup"
    (elsewhere := tmp_path / "old").mkdir()
    with Cluster(elsewhere, shards=1) as cluster, Fleet(elsewhere, cluster) as old:
        old.start(servers)
        for name in list(servers)[:open_calls]:
            old.set_paused("server", name, True)
        ids = submit_both(old)
        for call_id in ids[open_calls:]:
            old.client.get(call_id).result()
        assert old.run("backup", path).returncode == 0
    assert fleet.run("restore", path).returncode == 0
    assert (submit_both(fleet), len(set(ids))) == (ids, 2)
    with pytest.raises(toolq.KeyConflict):
        fleet.client.submit("mcp__p__echo", {"other": "arguments"}, key="order 17")


def test_only_its_owner_can_read_the_file(running, tmp_path):
    (path := tmp_path / "fleet.backup").touch(0o666)
    running.run("backup", path, umask=0)
    assert (stat.S_IMODE(path.stat().st_mode), path.read_bytes()[:12]) == (0o600, b"toolq backup")


def test_a_backup_that_fails_leaves_the_last_one(tmp_path):
    (folder := tmp_path / "backups").mkdir()
    (path := folder / "fleet.backup").write_text("the last one")
    with RedisServer(tmp_path) as server, Fleet(tmp_path, server.url) as fleet:
        fleet.run("restore", SAVED)
        server.client.execute_command("ACL", "SETUSER", "default", "-xrange")
        assert fleet.run("backup", path).returncode == 1
    assert (list(folder.iterdir()), path.read_text()) == ([path], "the last one")


@pytest.mark.parametrize("name", ["no/such/folder", "."])
def test_a_place_that_cant_be_written_is_named(running, tmp_path, name):
    done = running.run("backup", tmp_path / name)
    assert (done.returncode, f"Can't write {tmp_path / name}" in done.stderr) == (2, True)


def test_a_namespace_with_no_fleet_is_not_backed_up(fleet, tmp_path):
    assert "no fleet to back up" in fleet.run("backup", tmp_path / "fleet.backup").stderr
    assert not (tmp_path / "fleet.backup").exists()


def with_a_new_kind(data, path):
    with file.writing(path) as writer:
        writer.add("dreams", {})
    return path.read_bytes()


BAD_FILES = {
    "empty": (lambda data, _: b"", "isn't a backup"),
    "another kind of file": (lambda data, _: b"REDIS0011" + data, "isn't a backup"),
    "only its first line": (lambda data, _: data[:15], "damaged or cut"),
    "half": (lambda data, _: data[: len(data) // 2], "damaged or cut"),
    "a byte short": (lambda data, _: data[:-1], "damaged or cut"),
    "a byte long": (lambda data, _: data + b"\n", "damaged or cut"),
    "a changed bit": (lambda data, _: data[:-99] + bytes([data[-99] ^ 1]) + data[-98:], "damaged or cut"),
    "a newer version": (lambda data, _: data.replace(b"backup ", b"backup 9", 1), "newer toolq"),
    "a newer kind of data": (with_a_new_kind, "newer toolq"),
}


@pytest.mark.parametrize("case", BAD_FILES)
def test_a_bad_file_is_refused_before_anything_is_written(fleet, redis_server, tmp_path, case):
    (spoil, words), path = BAD_FILES[case], tmp_path / "bad.backup"
    path.write_bytes(spoil(SAVED.read_bytes(), path))
    done = fleet.run("restore", path)
    assert (done.returncode, words in done.stderr, redis_server.client.keys(f"{fleet.namespace}*")) == (2, True, [])


def test_a_place_that_has_a_fleet_is_refused_and_left_alone(fleet, redis_server):
    fleet.run("restore", SAVED)
    before = {name: redis_server.client.dump(name) for name in redis_server.client.keys(f"{fleet.namespace}*")}
    done = fleet.run("restore", SAVED, "--stopped")
    assert (done.returncode, "needs an empty place" in done.stderr) == (2, True)
    assert {name: redis_server.client.dump(name) for name in redis_server.client.keys(f"{fleet.namespace}*")} == before


def test_partitions_are_refused_on_a_plain_redis(fleet, redis_server):
    done = fleet.run("restore", SAVED, "--partitions", 4)
    assert ("isn't a Cluster" in done.stderr, redis_server.client.keys(f"{fleet.namespace}*")) == (True, [])


def test_stopped_is_refused_if_workers_were_running(running, fleet, tmp_path):
    running.run("backup", path := tmp_path / "fleet.backup")
    done = fleet.run("restore", path, "--stopped")
    assert (done.returncode, "Workers were running" in done.stderr) == (2, True)


def test_celerys_work_is_refused_by_a_cluster_that_has_no_redis_for_celery(tmp_path):
    with Cluster(tmp_path, shards=1) as cluster:
        done = toolq_command("restore", SAVED, "--redis", cluster.url)
        assert (done.returncode, "Set TOOLQ_CELERY_URL" in done.stderr) == (2, True)
        assert cluster.nodes[0].client.dbsize() == 0


async def test_a_client_that_was_connected_before_a_restore_cant_submit_during_it(fleet):
    refusals = []

    def submit():
        with pytest.raises(toolq.BrokerUnavailable, match="only a part of a backup") as refusal:
            fleet.client.submit("mcp__p__echo")
        refusals.append(refusal.value)

    async def just_before_its_end(request):
        if b"fleet_restored" in request:
            await asyncio.to_thread(submit)

    assert fleet.client.calls() == []
    async with relay(fleet.redis, on_request=just_before_its_end) as url:
        await asyncio.to_thread(fleet.run, "restore", SAVED, "--redis", url)
    assert [error.may_have_run for error in refusals] == [False]
    assert len(fleet.client.calls(limit=None)) == SAVED_CALLS


@pytest.fixture
def unfinished(tmp_path):
    """A restore to a Cluster that has got as far as writing to Celery's Redis, which makes it wait."""
    with Cluster(tmp_path, shards=1) as cluster, Fleet(tmp_path, cluster.url, celery_url=cluster.celery.url) as fleet:
        fleet.celery = cluster.celery.client
        fleet.celery.client_pause(PATIENCE * 1000, all=False)
        fleet.restore = fleet.spawn("restore", SAVED, "--partitions", 7)
        until(lambda: fleet.celery.info("clients")["blocked_clients"])
        fleet.node = cluster.nodes[0].client
        yield fleet


def test_no_process_takes_a_killed_restore_for_a_fleet(unfinished):
    unfinished.restore.stop(signal.SIGKILL)
    worker = unfinished.start_worker(config=unfinished.configure(SERVERS))
    assert (worker.wait(PATIENCE), "only a part of a backup" in worker.log) == (1, True)
    with pytest.raises(toolq.BrokerUnavailable, match="only a part of a backup"):
        unfinished.client.calls()


@pytest.mark.exhaustive
def test_a_killed_restore_can_be_run_again_in_another_way(unfinished):
    unfinished.restore.stop(signal.SIGKILL)
    unfinished.celery.client_unpause()
    assert unfinished.run("restore", SAVED, "--partitions", 2).returncode == 0
    assert len(unfinished.client.calls(limit=None)) == SAVED_CALLS
    assert len({name.partition(b"}")[0] for name in unfinished.node.scan_iter()}) == 3


@pytest.mark.exhaustive
def test_a_restore_whose_connection_broke_doesnt_claim_to_be_whole(unfinished):
    unfinished.node.client_kill_filter(_type="normal")
    unfinished.celery.client_unpause()
    assert (unfinished.restore.wait(PATIENCE), "unfinished" in unfinished.restore.log) == (1, True)


def test_a_restore_that_fills_redis_says_so_and_can_be_run_again(tmp_path):
    with RedisServer(tmp_path) as server, Fleet(tmp_path, server.url) as fleet:
        server.client.config_set("maxmemory", server.client.info("memory")["used_memory"] + 3_000_000)
        assert "out of memory" in fleet.run("restore", SAVED).stderr
        server.client.config_set("maxmemory", 0)
        assert fleet.run("restore", SAVED).returncode == 0
        assert len(fleet.client.calls(limit=None)) == SAVED_CALLS


@pytest.mark.exhaustive
def test_a_stopped_stacks_data_folder_is_backed_up_and_restored_to_a_new_one(tmp_path):
    (config := tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": {"p": puppet()}}))

    def run(folder, *arguments):
        done = toolq_command(*arguments, env=clean_environment(TOOLQ_DATA_DIR=str(tmp_path / folder)))
        assert done.returncode == 0, done.stderr
        return done.stdout

    call = ("up", config, "--port", 0, "--flower-port", 0, "--", "toolq", "call", "mcp__p__echo", "--key", "once")
    first = run("old", *call, "--json")
    run("old", "backup", tmp_path / "fleet.backup")
    run("new", "restore", tmp_path / "fleet.backup", "--stopped")
    assert run("new", *call, "--json") == first
    assert (tmp_path / "journal.jsonl").read_text().count("tools/call") == 1
