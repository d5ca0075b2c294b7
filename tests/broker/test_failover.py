"""A planned failover under load loses no accepted call and repeats none, and every connection follows it."""

import asyncio
import itertools
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress

import pytest
import redis
from celery import chain, chord, current_app

import toolq
from tests.dashboard.test_flower import Flower
from tests.support.cluster import replication_of
from tests.support.harness import ROOT, Fleet, RedisServer, puppet
from tests.support.matrix import exhaustive
from tests.support.ports import free_port
from tests.support.producers import USES_CELERY
from tests.support.replicas import Shard, UnderSentinels
from tests.support.waiting import PATIENCE, until
from toolq.celery import signature
from toolq_broker.celery.app import make_app
from toolq_broker.redis.address import Address

pytestmark = USES_CELERY

LEDGER = {"command": sys.executable, "args": ["-S", str(ROOT / "tests/chaos/ledger_server.py"), "ledger"]}
ON_CLUSTER = [pytest.mark.on_cluster, pytest.mark.cluster_too]


@asynccontextmanager
async def under_load(fleet, url_for_newcomers):
    """Some callers keep one client, and others connect for each call. An error fails the test."""
    numbers, ids, is_stopping = itertools.count(), {}, False

    async def call(client):
        number = next(numbers)
        accepted = await client.submit(f"mcp__ledger__{'once' if number % 3 else 'again'}", {"number": number})
        assert (await accepted.result()).text == str(number)
        ids[number] = accepted.id

    async def keep_calling(client):
        while not is_stopping:
            await call(client)

    async def keep_connecting():
        while not is_stopping:
            async with toolq.AsyncClient(url_for_newcomers, namespace=fleet.namespace) as client:
                await call(client)

    async def see_progress():
        before = len(ids)
        await asyncio.to_thread(until, lambda: len(ids) > before + 200)

    async with fleet.async_client() as shared, asyncio.timeout(2 * PATIENCE):
        async with asyncio.TaskGroup() as tasks:
            for caller in [*(keep_calling(shared) for _ in range(48)), *(keep_connecting() for _ in range(4))]:
                tasks.create_task(caller)
            await see_progress()
            yield see_progress
            await see_progress()
            is_stopping = True
        assert set(await asyncio.gather(*(shared.get(each).state() for each in ids.values()))) == {"completed"}
    assert sorted(map(int, (fleet.folder / "ledger").read_text().split())) == sorted(ids)
    fleet.check_logs()


@pytest.mark.parametrize("replicas", [1, *exhaustive(2)])
async def test_sentinel_failover(tmp_path, replicas):
    with UnderSentinels(tmp_path, replicas=replicas) as redis, Fleet(tmp_path, redis) as fleet:
        fleet.start({"ledger": LEDGER}, workers=2)
        # One Sentinel that is down, and one that hears of the failover only when it is over.
        async with under_load(fleet, redis.url.partition(",")[0] + f",127.0.0.1:{free_port()}/main/0"):
            await asyncio.to_thread(redis.fail_over)


@pytest.mark.parametrize(
    "how",
    [pytest.param((), marks=[*ON_CLUSTER, pytest.mark.exhaustive]), pytest.param(("TAKEOVER",), marks=ON_CLUSTER)],
)
async def test_cluster_failover(tmp_path, how):
    with Shard(tmp_path, replicas=2) as redis, Fleet(tmp_path, redis) as fleet:
        fleet.start({"ledger": LEDGER}, workers=2)
        async with under_load(fleet, redis.url):
            await asyncio.to_thread(redis.fail_over, *how)


def test_a_node_that_sentinel_names_is_refused_if_it_is_no_master(tmp_path):
    with UnderSentinels(tmp_path) as redis, Fleet(tmp_path, redis) as fleet:
        redis.master.client.replicaof("127.0.0.1", free_port())
        with pytest.raises(toolq.BrokerUnavailable, match="the node that Sentinel names is a replica"):
            fleet.client.tools()


def test_a_master_that_comes_back_empty_during_its_failover_isnt_believed(tmp_path):
    def is_promoting():
        with suppress(redis.ResponseError):  # it has yet to hear from the replica, or has begun
            group.sentinels[0].execute_command("SENTINEL", "FAILOVER", "main")
        return b"wait_promotion" in group.sentinels[0].execute_command("SENTINEL", "MASTER", "main")

    with UnderSentinels(tmp_path, replicas=1) as group:
        master, replica = group.nodes
        replica.client.execute_command("ACL", "SETUSER", "default", "-slaveof", "-replicaof")  # stalls the promotion
        until(is_promoting)
        master.kill()
        master.start()
        with toolq.Client(group.url, outage_timeout=0.5) as client, pytest.raises(toolq.ToolqError) as caught:
            client.call("mcp__p__echo")  # the empty node would say that there is no such tool
    assert (caught.type, "promoting" in caught.value.message) == (toolq.BrokerUnavailable, True)


@pytest.mark.exhaustive
@pytest.mark.parametrize("is_celerys_own", [False, *exhaustive(True)])
def test_celery_follows_while_the_old_master_still_takes_writes(tmp_path, is_celerys_own):
    with UnderSentinels(tmp_path) as redis, RedisServer(tmp_path) as plain:
        urls = (plain.url, None, redis.url) if is_celerys_own else (redis.url,)
        with Fleet(tmp_path, *urls) as fleet, make_app(Address.parse(redis.url, fleet.namespace)) as app:
            flower, old = Flower(fleet.start({"p": puppet()})), redis.master
            # So Sentinel can't make it a replica, which would end every connection to it.
            old.client.execute_command("ACL", "SETUSER", "default", "-slaveof", "-replicaof", "-client|kill")

            def run_workflow(tag, meanwhile):
                steps = [signature("mcp__p__echo", {"tag": f"{tag} {n}"}, server="p", app=app) for n in range(4)]
                meanwhile()
                last = chain(steps[0], chord(steps[1:3], steps[3], app=app), app=app)()
                until(last.successful)
                assert [fleet.runs(f"{tag} {n}") for n in range(4)] == [1] * 4

            run_workflow("before", flower.see_a_call)
            run_workflow("after", redis.fail_over)
            until(lambda: app.control.ping(limit=1))
            flower.see_a_call()
            assert replication_of(old)["role"] == "master"
            fleet.check_logs()


@pytest.mark.exhaustive
def test_a_producer_made_by_toolq_loses_no_message(tmp_path, request):
    request.addfinalizer(current_app.set_current)  # the one that was current before
    with (
        UnderSentinels(tmp_path) as redis,
        Fleet(tmp_path, redis) as fleet,
        toolq.celery.app(redis.url, namespace=fleet.namespace) as app,
        ThreadPoolExecutor() as threads,
    ):
        numbers = itertools.count()

        def send():
            number = next(numbers)
            signature("mcp__ledger__once", {"number": number}, server="ledger", app=app).apply_async(ignore_result=True)
            return number

        fleet.start({"ledger": LEDGER})
        sent, failover = [send()], threads.submit(redis.fail_over)
        while not failover.done():
            sent.append(send())
        failover.result()
        sent += [send() for _ in range(100)]  # the old master would still take these
        until(lambda: len(fleet.audit(type="call", state="completed")) == len(sent))
        assert sorted(map(int, (tmp_path / "ledger").read_text().split())) == sent
