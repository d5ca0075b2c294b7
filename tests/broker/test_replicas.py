"""A step counts only once the replicas have it, under Sentinel and on a Cluster's shard alike."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest

import toolq
from tests.support.cluster import Cluster
from tests.support.harness import Fleet, RedisServer, puppet
from tests.support.matrix import exhaustive
from tests.support.programs import redis_program
from tests.support.replicas import Replicated, Shard, UnderSentinels
from tests.support.stored import keys_like
from tests.support.waiting import PATIENCE, until
from toolq_broker.calls.record import read_record
from toolq_broker.operate.metrics import exposition
from toolq_broker.operate.replication import read_replication
from toolq_broker.redis.server import read_time

AGENTS = {"default": {"allow": ["*"]}, "watched": {"allow": ["*"], "requireApproval": ["*"]}}
RELEASED_ACL = (
    "on >secret ~team:* &team:* &team:/0.celeryev/* -@all +@read +@write +@pubsub +@transaction +client -@dangerous "
    "+eval +evalsha +time +info +ping"
)
SHARD = pytest.param(Shard, marks=[pytest.mark.on_cluster, pytest.mark.cluster_too])
SLOW_SHARD = pytest.param(Shard, marks=[pytest.mark.on_cluster, pytest.mark.exhaustive])
KINDS = [UnderSentinels, SHARD]


@contextmanager
def started(folder, redis, **settings):
    with redis, Fleet(folder, redis) as fleet, ThreadPoolExecutor(16) as fleet.threads, ExitStack() as stack:
        stack.callback(fleet.client.close)  # or a failing test would wait for its threads
        yield fleet.start({"p": puppet()}, agents=AGENTS, **settings)
        fleet.check_logs()


def stored_state(fleet, call_id):
    """On the master, whether or not it counts."""
    record = fleet.on_link(read_record, call_id)
    return record and record.state


def count_records(fleet):
    return len(keys_like(fleet.redis.master, f"{fleet.namespace}*:record:*"))


def see_waits_time_out(fleet):
    """Returns once someone has waited for the replicas for several rounds, so a reply that didn't wait has come."""

    def waits():
        return fleet.redis.master.client.info("commandstats")["cmdstat_wait"]["calls"]

    before = waits()
    until(lambda: waits() > before + 6)


def gauges(fleet):
    lines = fleet.on_link(exposition).decode().splitlines()
    return [float(line.split()[-1]) for line in lines if line.startswith("toolq_redis_replicas")]


@pytest.fixture(scope="module", params=[Replicated, SHARD])
def shared(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("delayed")
    with started(folder, request.param(folder, has_valve=True)) as fleet:
        yield fleet


@pytest.fixture
def fleet(shared):
    shared.client.call("mcp__p__echo")
    yield shared
    shared.redis.valve.open()
    shared.redis.wait_until_replicated()


@pytest.mark.exhaustive
def test_a_replica_stays_healthy_at_the_turn_of_a_second(fleet):
    """Just then, Redis may give its lag as -1."""

    async def count_healthy(link):
        counts, last_second = set(), await read_time(link) + 3
        while await read_time(link) < last_second:
            await link.confirm()
            counts |= {master.healthy for master in await read_replication([link])}
        return counts

    assert fleet.on_link(count_healthy) == {1}


def test_a_submission_is_not_accepted(fleet):
    fleet.redis.valve.shut()
    submitting = fleet.threads.submit(fleet.client.submit, "mcp__p__echo")
    see_waits_time_out(fleet)
    assert not submitting.done()
    fleet.redis.valve.open()
    assert not submitting.result(PATIENCE).result().is_error


def test_a_claimed_call_is_not_sent(fleet):
    fleet.set_paused("server", "p", True)
    call = fleet.client.submit("mcp__p__echo", {"tag": "claimed"})
    fleet.redis.valve.shut()
    fleet.threads.submit(fleet.set_paused, "server", "p", False)
    until(lambda: stored_state(fleet, call.id) == "running")
    see_waits_time_out(fleet)
    assert fleet.runs("claimed") == 0
    fleet.redis.valve.open()
    assert (call.result().is_error, fleet.runs("claimed")) == (False, 1)


def test_a_result_is_shown_to_no_waiter_and_no_reader(fleet):
    early = fleet.threads.submit(fleet.client.call, "mcp__p__wait", {"tag": "early"})
    call = fleet.hold("ended")
    until(lambda: fleet.runs("early"))
    fleet.redis.valve.shut()
    fleet.release("early")
    fleet.release("ended")
    until(lambda: stored_state(fleet, call.id) == "completed")
    late, state = fleet.threads.submit(call.result), fleet.threads.submit(call.state)
    for _ in range(2):
        see_waits_time_out(fleet)
    assert [each.done() for each in (early, late, state)] == [False] * 3
    fleet.redis.valve.open()
    assert (early.result().text, late.result().text, state.result()) == (
        "released early",
        "released ended",
        "completed",
    )


def test_a_decision_is_not_confirmed_and_not_acted_on(fleet):
    call = fleet.client_of("watched").submit("mcp__p__echo", {"tag": "approved"})
    until(lambda: call.state() == "held")
    fleet.redis.valve.shut()
    approving = fleet.threads.submit(fleet.client.get(call.id).approve)
    until(lambda: stored_state(fleet, call.id) != "held")
    see_waits_time_out(fleet)
    assert (approving.done(), fleet.runs("approved")) == (False, 0)
    fleet.redis.valve.open()
    assert (call.result().is_error, fleet.runs("approved")) == (False, 1)


def test_a_repeated_key_waits_as_the_first_submission_does(fleet):
    before = count_records(fleet)
    fleet.redis.valve.shut()
    fleet.threads.submit(fleet.client.submit, "mcp__p__echo", key="twice")
    until(lambda: count_records(fleet) > before)
    with toolq.Client(fleet.url, namespace=fleet.namespace) as other:
        repeating = fleet.threads.submit(other.submit, "mcp__p__echo", key="twice")
        for _ in range(3):
            see_waits_time_out(fleet)
        assert not repeating.done()
        fleet.redis.valve.open()
        assert not repeating.result(PATIENCE).result().is_error


@pytest.mark.parametrize("kind", KINDS)
def test_killing_a_master_whose_replication_is_delayed_loses_and_repeats_nothing(tmp_path, kind):
    with started(tmp_path, kind(tmp_path, has_valve=True)) as fleet:
        running, tags = fleet.hold("running"), [f"new {number}" for number in range(8)]
        held = fleet.client_of("watched").submit("mcp__p__echo", {"tag": "held"})
        until(lambda: held.state() == "held")
        fleet.redis.valve.shut()
        fleet.release("running")
        waits = [fleet.threads.submit(fleet.client.call, "mcp__p__echo", {"tag": tag}) for tag in tags]
        waits += map(fleet.threads.submit, (running.result, held.result))
        approving = fleet.threads.submit(fleet.client.get(held.id).approve)
        until(lambda: count_records(fleet) == 10 and stored_state(fleet, held.id) != "held")
        until(lambda: stored_state(fleet, running.id) == "completed")
        fleet.redis.kill_master()
        approving.result(PATIENCE)
        ids = [wait.result(PATIENCE).call_id for wait in waits]
        assert [fleet.client.get(call_id).state() for call_id in ids] == ["completed"] * 10
        assert [fleet.runs(tag) for tag in (*tags, "running", "held")] == [1] * 10


@pytest.mark.exhaustive
@pytest.mark.on_cluster
@pytest.mark.cluster_too
def test_a_replica_that_the_cluster_didnt_list_yet_is_found_when_its_master_dies(tmp_path):
    with Shard(tmp_path) as redis, Fleet(tmp_path, redis) as fleet:
        master, replica = redis.nodes
        Cluster.ask(master, "FORGET", replica.id)  # for a minute, and it goes on replicating
        fleet.start({"p": puppet()}).client.call("mcp__p__echo")
        redis.kill_master()
        assert not fleet.client.call("mcp__p__echo", queue_timeout=PATIENCE).is_error


@pytest.mark.exhaustive
def test_a_replica_that_falls_behind_is_left_out_until_it_catches_up(tmp_path):
    with started(tmp_path, Replicated(tmp_path, has_valve=True)) as fleet:
        assert gauges(fleet) == [1, 1]
        fleet.redis.valve.shut()
        assert not fleet.client.call("mcp__p__echo").is_error
        assert gauges(fleet) == [0, 1]
        assert "has no healthy replica" in fleet.run("status").stdout
        fleet.redis.valve.open()
        until(lambda: gauges(fleet) == [1, 1])


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", [UnderSentinels, SLOW_SHARD])
def test_with_no_replica_left_calls_go_on_and_the_status_says_so(tmp_path, kind):
    with started(tmp_path, kind(tmp_path)) as fleet:
        assert "replica" not in fleet.run("status").stdout
        fleet.redis.nodes[1].kill()
        assert not fleet.client.call("mcp__p__echo").is_error
        assert f"Redis at 127.0.0.1:{fleet.redis.master.port} has no healthy replica" in fleet.run("status").stdout
        assert gauges(fleet) == [0, 1]


def test_a_redis_without_replicas_is_never_waited_for(tmp_path):
    with started(tmp_path, RedisServer(tmp_path)) as fleet:
        for _ in range(20):
            fleet.client.call("mcp__p__echo")
        assert "cmdstat_wait" not in fleet.redis.client.info("commandstats")
        assert gauges(fleet) == [0, 0]


@pytest.mark.exhaustive
@pytest.mark.parametrize("program", ["redis-8", *exhaustive("valkey")])
def test_newer_servers_wait_too(tmp_path, program):
    with started(tmp_path, Replicated(tmp_path, has_valve=True, program=redis_program(program))) as fleet:
        call = fleet.hold("newer")
        fleet.redis.valve.shut()
        fleet.release("newer")
        until(lambda: stored_state(fleet, call.id) == "completed")
        reading = fleet.threads.submit(call.state)
        see_waits_time_out(fleet)
        assert not reading.done()
        fleet.redis.valve.open()
        assert reading.result(PATIENCE) == "completed"


@pytest.mark.exhaustive
def test_an_acl_that_denies_role_and_wait_goes_on_working(tmp_path):
    redis = UnderSentinels(tmp_path, "--user", "toolq", *RELEASED_ACL.split())
    with redis, Fleet(tmp_path, redis.url.replace("//", "//toolq:secret@"), "team:") as fleet:
        call = fleet.start({"p": puppet()}).hold("across")
        assert "refuses WAIT, so a failover may lose calls" in fleet.run("status").stdout
        redis.fail_over()
        fleet.release("across")
        assert (call.result().text, fleet.runs("across")) == ("released across", 1)
        fleet.check_logs()
