"""A Cluster changes under load, and a server's own ledger shows that every call ran once."""

import itertools
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest

from tests.support.cluster import Cluster
from tests.support.harness import ROOT, Fleet, puppet
from tests.support.producers import USES_CELERY, producer
from tests.support.programs import redis_program
from tests.support.stored import keys_like, kinds_of_key, record_key, redis_of, tag_of
from tests.support.waiting import PATIENCE, until
from toolq_broker.delivery import lease
from toolq_broker.redis.nodes import HOME_TAG, slot_of

pytestmark = [*USES_CELERY, pytest.mark.on_cluster]

LEDGER = {"command": sys.executable, "args": ["-S", str(ROOT / "tests/chaos/ledger_server.py"), "ledger"]}
SERVERS = {
    "busy": LEDGER | {"concurrency": 4},  # it always has a backlog
    "quiet": LEDGER,  # its calls come alone, so they are handed over
    "stateful": LEDGER | {"sessions": True},
    "tasks": LEDGER,
    "p": puppet(),
}
CALLERS = {"busy": 16, "quiet": 1, "stateful": 2, "tasks": 1}


class Load(ExitStack):
    """Calls that may not be repeated: plain, keyed, large, in sessions and from Celery. An error fails the test."""

    def __init__(self, fleet):
        super().__init__()
        self.done = {server: [] for server in CALLERS}
        self._fleet, self._numbers, self._stopping = fleet, itertools.count(), threading.Event()

    def __enter__(self):
        self._app = self.enter_context(producer(self._fleet))
        threads = self.enter_context(ThreadPoolExecutor(sum(CALLERS.values())))
        self._callers = [threads.submit(self._keep_calling, server) for server in Counter(CALLERS).elements()]
        self.callback(lambda: [caller.result() for caller in self._callers])
        self.callback(self._stopping.set)
        return self

    def see_progress(self, servers=CALLERS):
        wanted = {server: len(self.done[server]) + 2 * CALLERS[server] for server in servers}

        def has_progressed():
            assert not [caller.result() for caller in self._callers if caller.done()]
            return all(len(self.done[server]) >= count for server, count in wanted.items())

        until(has_progressed)

    def _keep_calling(self, server):
        tool, client = f"mcp__{server}__once", self._fleet.client
        caller = client.session() if server == "stateful" else client
        while not self._stopping.is_set():
            number = next(self._numbers)
            arguments = {"number": number, "padding": "x" * 300_000 * (number % 50 == 49)}
            if server == "tasks":
                content = self._app.send_task("toolq.call", [tool, arguments], queue="toolq.tasks").get(PATIENCE)
                text = content["content"][0]["text"]
            else:
                text = caller.call(tool, arguments, key=None if number % 3 else str(number)).text
            assert text == str(number)
            self.done[server].append(number)


@contextmanager
def under_load(folder, cluster):
    """Checks every promise at its end. One call, and a wait for it, last from its start to its end."""
    with Fleet(folder, cluster) as fleet, ThreadPoolExecutor() as threads:
        waiter = threads.submit(fleet.start(SERVERS).hold("throughout", timeout=600).result)
        try:
            with Load(fleet) as load:
                load.see_progress()
                yield fleet, load
                load.see_progress()
        finally:
            fleet.release("throughout")
        assert (waiter.result().text, fleet.runs("throughout")) == ("released throughout", 1)
        numbers = sorted(itertools.chain(*load.done.values()))
        assert sorted(map(int, (folder / "ledger").read_text().split())) == numbers
        assert_nothing_is_half_done(fleet, calls=len(numbers) + 1)
        until(lambda: is_handed_over(fleet))
        fleet.check_logs()


def assert_nothing_is_half_done(fleet, calls):
    until(lambda: not {"open", "open-counts", "lane", "queue", "taken", "session-calls"} & kinds_of_key(fleet))
    ended = Counter(entry["id"] for entry in fleet.audit(type="call", state="completed"))
    assert (len(ended), ended.total(), len(keys_like(fleet.redis, f"{fleet.namespace}*:record:*"))) == (calls,) * 3
    status = fleet.status()
    assert (status["damage"], status["storage"]["bytes"]["open"]) == ([], 0)


def is_handed_over(fleet):
    call = fleet.client.submit("mcp__quiet__once", {"number": 9})  # the server takes its time over this number
    record = redis_of(fleet, "quiet").get(record_key(fleet, call.id))
    return call.result() and b"standby" in record


def tags_of(fleet):
    return [HOME_TAG, *(tag_of(fleet, server) for server in SERVERS)]


def another_master(cluster, tag):
    return next(node for node in cluster.nodes if node is not cluster.master_of(tag))


@pytest.mark.parametrize("program", [pytest.param("redis-8", marks=pytest.mark.cluster_too), "redis-7.0", "valkey"])
def test_every_slot_in_use_moves(tmp_path, program):
    with Cluster(tmp_path, program=redis_program(program)) as cluster, under_load(tmp_path, cluster) as (fleet, load):
        for tag in tags_of(fleet):
            cluster.move_slot(tag, another_master(cluster, tag))
            load.see_progress()


@pytest.mark.parametrize("part", ["partitions", "home"])
def test_slots_are_left_half_moved_for_longer_than_a_lease(tmp_path, part):
    with Cluster(tmp_path) as cluster, under_load(tmp_path, cluster) as (fleet, _), ExitStack() as moves:
        for tag in tags_of(fleet)[1:] if part == "partitions" else [HOME_TAG]:
            moves.enter_context(cluster.slot_half_moved(tag, another_master(cluster, tag)))
        time.sleep(lease.LIFE + 1)


def test_a_new_shard_is_given_slots_by_redis_cli(tmp_path):
    with Cluster(tmp_path) as cluster, under_load(tmp_path, cluster) as (fleet, _):
        newcomer, first = cluster.add_node(), min(tags_of(fleet), key=slot_of)
        cluster.reshard(cluster.master_of(first), newcomer, slot_of(first) + 1)
        assert cluster.master_of(first) is newcomer


@pytest.mark.exhaustive
@pytest.mark.cluster_too
def test_each_master_in_turn_is_killed_and_its_replica_takes_over(tmp_path):
    with Cluster(tmp_path, replicas=1) as cluster, under_load(tmp_path, cluster) as (fleet, load):
        for master, tag in {cluster.master_of(tag): tag for tag in tags_of(fleet)}.items():
            master.kill()
            until(lambda master=master, tag=tag: cluster.master_of(tag) is not master)
            cluster.wait_until_agreed()
            load.see_progress()


@pytest.mark.parametrize("part", ["partition", "home"])
def test_while_one_shard_is_down_calls_on_the_others_go_on(tmp_path, part):
    options = ["--cluster-require-full-coverage", "no", "--appendonly", "yes", "--appendfsync", "always"]
    with Cluster(tmp_path, *options) as cluster, under_load(tmp_path, cluster) as (fleet, load):
        home, shards = cluster.master_of(HOME_TAG), {name: cluster.master_of(tag_of(fleet, name)) for name in CALLERS}
        victim = home if part == "home" else next(shard for shard in shards.values() if shard is not home)
        spared = [name for name, shard in shards.items() if shard is not victim]
        on_victim = {name for name in SERVERS if cluster.master_of(tag_of(fleet, name)) is victim}
        assert spared
        victim.kill()
        time.sleep(lease.LIFE + 1)
        load.see_progress(spared)
        if victim is not home:
            unreachable = {each["name"] for each in fleet.status()["servers"] if each["state"] == "unreachable"}
            assert unreachable == on_victim
        victim.start()
        cluster.wait_until_agreed()
