"""What only a Cluster has: placement, limits that span partitions, and Celery on a Redis of its own."""

import asyncio
import itertools
import signal
from collections import Counter

import pytest
from celery import chain, chord

import toolq
from tests.support.cluster import Cluster
from tests.support.harness import Fleet, puppet
from tests.support.matrix import exhaustive
from tests.support.processes import toolq_command
from tests.support.producers import USES_CELERY, producer
from tests.support.programs import redis_program
from tests.support.relay import relay
from tests.support.stored import on_each, record_key, redis_of
from tests.support.waiting import PATIENCE, until
from toolq.celery import signature
from toolq_broker.operate.counters import read_counters
from toolq_broker.partitions import placement

pytestmark = [*USES_CELERY, pytest.mark.on_cluster, pytest.mark.cluster_too]

SERVERS = [f"s{number}" for number in range(12)]
ALL = {"allow": ["*"]}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as started:
        yield started


@pytest.fixture(scope="module")
def running(tmp_path_factory, cluster):
    agents = {"default": ALL, "paced": ALL | {"rate": "3/h"}, "capped": ALL | {"maxPending": 2}}
    with Fleet(tmp_path_factory.mktemp("fleet"), cluster) as fleet:
        yield fleet.start(dict.fromkeys(SERVERS, puppet()), agents=agents)
        fleet.check_logs()


def test_servers_are_spread_evenly_over_the_shards(running):
    servers = running.status()["servers"]
    assert list(Counter(server["node"] for server in servers).values()) == [4, 4, 4]
    assert len({server["partition"] for server in servers}) == 12


def test_another_client_finds_a_call_by_its_id_alone(running):
    ids = [running.client.submit(f"mcp__{name}__echo", {"on": name}).id for name in SERVERS]
    results = [running.client_of("other").get(call_id).result() for call_id in ids]
    assert [result.structured["arguments"]["on"] for result in results] == SERVERS


def test_a_shipper_resumes_the_audit_trail_of_all_partitions(running):
    running.client.call("mcp__s0__echo")
    cursor = running.audit()[-1]["cursor"]
    ids = [running.client.call(f"mcp__{name}__echo").call_id for name in SERVERS]
    lines = running.run("audit", "--after", cursor).stdout.splitlines()
    assert sorted(call_id for call_id in ids for line in lines if call_id in line) == sorted(ids)
    assert len(lines) == len(ids)


def test_an_agents_rate_spans_the_partitions(running):
    client = running.client_of("paced")
    first = client.call("mcp__s0__echo", key="first").call_id
    client.call("mcp__s0__echo", key="first")
    for name in ("s1", "s2"):
        client.call(f"mcp__{name}__echo")
    with pytest.raises(toolq.RateLimited):
        client.call("mcp__s3__echo")
    assert client.call("mcp__s0__echo", key="first").call_id == first


def test_max_pending_spans_the_partitions(running):
    client = running.client_of("capped")
    calls = [client.submit(f"mcp__{name}__wait", {"tag": "capped"}) for name in ("s0", "s1")]
    with pytest.raises(toolq.RateLimited, match="maxPending"):
        client.submit("mcp__s2__echo")
    running.release("capped")
    assert all(call.result() for call in calls)


def test_pausing_an_agent_stops_its_calls_in_every_partition(running):
    running.set_paused("agent", "stopped", True)
    calls = [running.client_of("stopped").submit(f"mcp__{name}__echo") for name in SERVERS]
    for name in SERVERS:
        running.client.call(f"mcp__{name}__echo")
    assert {call.state() for call in calls} == {"queued"}
    running.set_paused("agent", "stopped", False)
    assert all(call.result() for call in calls)


def test_a_chain_and_a_chord_cross_partitions(running):
    with producer(running) as app:
        steps = [signature(f"mcp__{name}__echo", {"tag": f"step {name}"}, server=name, app=app) for name in SERVERS]
        last = chain(steps[0], chord(steps[1:-1], steps[-1], app=app), app=app)().get(PATIENCE)
    assert last["structuredContent"]["arguments"] == {"tag": "step s11"}
    assert [running.runs(f"step {name}") for name in SERVERS] == [1] * 12


def test_a_mistyped_queue_takes_no_partition_of_its_own(running):
    def partitions():
        return {link.partition for link in running.on_link(placement.in_use)}

    before = partitions()
    with producer(running) as app:
        task = app.send_task("toolq.call", ["mcp__s0__echo", {}], queue="toolq.so")
    until(lambda: running.client.calls(server="so"))
    assert running.client.get(task.id).state() == "queued"
    assert partitions() == before


@pytest.mark.exhaustive
def test_a_server_that_comes_after_its_messages_runs_them(tmp_path, cluster):
    with Fleet(tmp_path, cluster) as fleet, producer(fleet.start({"p": puppet()})) as app:
        task = app.send_task("toolq.call", ["mcp__late__echo", {}], queue="toolq.late")
        until(lambda: fleet.client.calls(server="late"))
        fleet.start_worker(config=fleet.configure({"late": puppet()}, tmp_path / "late.json"))
        assert task.get(PATIENCE)["content"]


@pytest.mark.exhaustive
def test_mistyped_queues_leave_room_for_servers(tmp_path, cluster):
    with Fleet(tmp_path, cluster) as fleet, producer(fleet) as app:
        redis_of(fleet).hset(f"{fleet.namespace}toolq:placements", mapping=dict.fromkeys(range(5000), "0 stray"))
        app.send_task("toolq.call", ["mcp__p__echo", {}], queue="toolq.typo")
        fleet.start({"p": puppet()}).workers[0].stop()
        task = app.send_task("toolq.call", ["mcp__p__echo", {}], queue="toolq.p")
        assert until(lambda: [info.id for info in fleet.client.calls()]) == [task.id]


def test_the_time_of_the_last_fault_isnt_added_up_over_the_partitions(running):
    for place, time in ((None, 1000), ("s11", 2000)):
        redis_of(running, place).hset(f"{running.namespace}toolq:counters:s11", "faulted_at", time)
    assert running.on_link(read_counters, "s11").faulted_at == 2000


def test_calls_go_on_while_celerys_redis_is_down(running, cluster):
    cluster.celery.kill()
    try:
        for name in SERVERS:
            assert not running.client.call(f"mcp__{name}__echo").is_error
    finally:
        cluster.celery.start()
    with producer(running) as app:
        task = app.send_task("toolq.call", ["mcp__s0__echo", {}], queue="toolq.s0")
        assert task.get(PATIENCE)["content"]


async def test_a_client_whose_first_connections_overlap_knows_that_it_is_on_a_cluster(running):
    logins, knows = itertools.count(1), asyncio.Event()

    async def hold_the_second_login(request):
        if b"SLOTS" in request:
            knows.set()
        elif b"AUTH" in request and next(logins) == 2:
            await knows.wait()

    async with relay(running.redis, on_request=hold_the_second_login) as url:
        with_login = url.replace("//", "//:any@")
        async with toolq.AsyncClient(with_login, namespace=running.namespace) as client:
            assert not (await client.call("mcp__s0__echo")).is_error


def test_a_cluster_needs_no_celery(tmp_path, cluster):
    with Fleet(tmp_path, cluster.url) as fleet:
        worker = fleet.start({"p": puppet()}, partitions=4).workers[0]
        assert not fleet.client.call("mcp__p__echo").is_error
        assert fleet.server("p")["partition"] < 4
        until(lambda: "TOOLQ_CELERY_URL" in worker.log)
        assert worker.stop() == 0


async def leave_an_adopted_message(fleet, app):
    """A worker runs a task, and is killed before its request to remove the message has reached Celery's Redis."""
    is_killed = asyncio.Event()

    async def withhold_removal(request):
        if b"LREM" in request:
            await is_killed.wait()
            raise ConnectionResetError

    async with relay(fleet.redis.celery, on_request=withhold_removal) as url:
        fleet.env["TOOLQ_CELERY_URL"] = url
        await asyncio.to_thread(fleet.start, {"p": puppet()})
        fleet.registry.stop(signal.SIGKILL)
        task = app.send_task("toolq.call", ["mcp__p__act", {"tag": "once"}], queue="toolq.p")
        await asyncio.to_thread(until, lambda: fleet.audit(task.id, state="completed"))
        fleet.workers[0].kill()
        is_killed.set()
    fleet.env["TOOLQ_CELERY_URL"] = fleet.celery_url
    assert messages_left(fleet) == 1
    return task


def messages_left(fleet):
    return fleet.redis.celery.client.llen(f"{fleet.namespace}toolq.p")


@pytest.mark.exhaustive
async def test_a_worker_dies_between_adopting_a_message_and_removing_it(tmp_path, cluster):
    with Fleet(tmp_path, cluster) as fleet, producer(fleet) as app:
        task = await leave_an_adopted_message(fleet, app)
        fleet.start_worker()
        assert task.get(PATIENCE)["content"]
        until(lambda: not messages_left(fleet))
        assert fleet.runs("once") == 1


@pytest.mark.exhaustive
async def test_a_message_that_was_left_behind_isnt_adopted_again_once_its_record_has_gone(tmp_path, cluster):
    with Fleet(tmp_path, cluster) as fleet, producer(fleet) as app:
        task = await leave_an_adopted_message(fleet, app)
        assert redis_of(fleet, "p").delete(record_key(fleet, task.id))
        fleet.start_worker()
        app.send_task("toolq.call", ["mcp__p__echo", {}], queue="toolq.p").get(PATIENCE)
        assert (messages_left(fleet), fleet.runs("once")) == (0, 1)


@pytest.mark.exhaustive
@pytest.mark.parametrize("program", ["valkey", *exhaustive("redis-7.0", "redis-8")])
def test_each_server_with_a_password(tmp_path, program):
    with Cluster(tmp_path, program=redis_program(program)) as cluster:
        on_each(cluster, "CONFIG SET", "requirepass", "p@ss/word")
        url = cluster.url.replace("//", "//:p%40ss%2Fword@")
        with Fleet(tmp_path, url, celery_url=cluster.celery.url) as fleet, producer(fleet) as app:
            fleet.start(dict.fromkeys(SERVERS[:3], puppet()))
            assert [fleet.client.call(f"mcp__{name}__echo").text for name in SERVERS[:3]] == ["{}"] * 3
            assert app.send_task("toolq.call", ["mcp__s0__echo", {}], queue="toolq.s0").get(PATIENCE)["content"]
            assert fleet.workers[0].stop() == 0
            assert [each.log for each in fleet.processes if "ss/word" in each.log or "WARNING" in each.log] == []
        assert "Check the user and password" in toolq_command("status", "--redis", cluster.url).stderr
