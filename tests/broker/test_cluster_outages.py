"""What spans a Cluster's partitions, while a shard or the registry is down."""

import asyncio
import signal
from contextlib import aclosing

import pytest

import toolq
from tests.support.cluster import Cluster
from tests.support.harness import DURABLE, Fleet, puppet
from tests.support.producers import producer
from tests.support.relay import relay
from tests.support.scripts import start_with_scripts
from tests.support.stored import keys_like, tag_of
from tests.support.waiting import PATIENCE, until
from toolq_broker.operate.actions import set_paused
from toolq_broker.redis.link import Link
from toolq_broker.redis.nodes import HOME_TAG
from toolq_core.names import RUN_SCRIPT

pytestmark = [pytest.mark.on_cluster, pytest.mark.cluster_too]

ALL = {"allow": ["*"]}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster"), "--cluster-require-full-coverage", "no", *DURABLE) as started:
        yield started


@pytest.fixture
def fleet(tmp_path, cluster):
    """Its first two servers get a shard each, and the home has the third."""
    with Fleet(tmp_path, cluster) as empty:
        yield empty
        empty.check_logs()
    for node in cluster.nodes:
        if node.process.poll() is not None:
            node.start()
    cluster.wait_until_agreed()


def shard_of(fleet, server):
    shard = fleet.redis.master_of(tag_of(fleet, server))
    assert shard is not fleet.redis.master_of(HOME_TAG)
    return shard


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "limit", [{"maxPending": 2}, pytest.param({"perUser": {"maxPending": 2}}, marks=pytest.mark.exhaustive)]
)
def test_the_open_calls_of_a_shard_that_is_down_count_towards_max_pending(fleet, limit):
    fleet.start({"p": puppet(), "q": puppet()}, agents={"default": ALL | limit}).hold("on p", user="ann")
    until(lambda: keys_like(fleet.redis, f"{fleet.namespace}*pending-copy*"))
    shard_of(fleet, "p").kill()
    fleet.hold("on q", "mcp__q__wait", user="ann")
    with pytest.raises(toolq.RateLimited, match="maxPending"):
        fleet.client.submit("mcp__q__echo", user="ann")


@pytest.mark.exhaustive
def test_a_shard_that_is_down_is_asked_for_its_counts_once_and_not_for_each_call(fleet):
    fleet.start({"p": puppet(), "q": puppet()}, agents={"default": ALL | {"maxPending": 2}})
    with toolq.Client(fleet.url, namespace=fleet.namespace, outage_timeout=600) as client:
        client.call("mcp__q__echo")
        (shard := shard_of(fleet, "p")).kill()
        for _ in range(10):
            client.call("mcp__q__echo")
        for process in fleet.processes:
            process.stop(signal.SIGKILL)
        shard.command += ["--slowlog-log-slower-than", 0, "--slowlog-max-len", 1000]
        shard.start()
        client.calls(server="p")  # this is sent after every request that has waited for that shard
    commands = [entry["command"] for entry in shard.client.slowlog_get(1000)]
    assert sum(command.startswith(b"HGET") and command.endswith(b"open-counts calls\t") for command in commands) == 1


@pytest.mark.exhaustive
def test_celery_learns_of_a_scripts_end_while_the_shard_of_its_step_is_down(fleet):
    start_with_scripts(fleet, {"p": puppet()})
    with producer(fleet) as celery:
        code = "await call('mcp__p__wait', {'tag': 'cut off'})"
        task = celery.send_task("toolq.call", [RUN_SCRIPT, {"code": code}], queue="toolq.scripts")
        until(lambda: fleet.runs("cut off") and fleet.client.get(task.id).state() == "waiting")
        assert shard_of(fleet, "p") is not shard_of(fleet, "scripts")
        shard_of(fleet, "p").kill()
        fleet.client.get(task.id).cancel()
        until(lambda: task.state == "REVOKED")


@pytest.mark.exhaustive
async def test_a_wait_over_http_for_a_shard_that_is_down_holds_up_no_other_in_its_batch(fleet):
    fleet.through(fleet.start({"p": puppet(), "q": puppet()}).start_gateway())
    ids = [fleet.client.call(f"mcp__{name}__echo").call_id for name in "pq"]
    shard_of(fleet, "p").kill()
    async with fleet.async_client(outage_timeout=0) as client:
        waits = asyncio.as_completed([client.get(call_id).result() for call_id in ids])
        assert (await next(waits)).call_id == ids[1]
        with pytest.raises(toolq.BrokerUnavailable, match=ids[0]):
            await next(waits)


@pytest.mark.exhaustive
async def test_calls_go_on_if_the_registry_dies_between_copying_a_policy_and_publishing_it(fleet):
    fleet.start({"p": puppet()}).registry.stop()
    stricter = fleet.configure({"p": puppet()}, fleet.folder / "stricter.json", agents={"somebody": ALL})

    async def die_before_publishing(request):
        if b"\xa7subject\xa5tools" in request:
            registry.kill()
            raise ConnectionResetError

    async with relay(fleet.redis, on_request=die_before_publishing) as url:
        registry = fleet.spawn("registry", stricter, "--redis", url)
        await asyncio.to_thread(until, registry.poll)
    assert not fleet.client.call("mcp__p__echo", queue_timeout=PATIENCE).is_error


def test_a_shard_that_missed_a_pause_starts_none_of_that_agents_calls(fleet):
    fleet.start({"p": puppet(concurrency=1)}).registry.stop()
    fleet.hold("ahead")
    waiting = fleet.client_of("stopped").submit("mcp__p__echo", {"tag": "paused"})
    (shard := shard_of(fleet, "p")).kill()

    async def pause(link):
        async with aclosing(Link(link.address, outage_timeout=1)) as impatient:
            await set_paused(impatient, "agent", "stopped", paused=True, by="an operator")

    with pytest.raises(toolq.BrokerUnavailable, match="The agent stopped is paused, and a shard that is down"):
        fleet.on_link(pause)
    fleet.release("ahead")
    shard.start()
    for _ in range(2):
        fleet.client.call("mcp__p__echo")
    assert (waiting.state(), fleet.runs("paused")) == ("queued", 0)
