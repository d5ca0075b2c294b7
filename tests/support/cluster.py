"""A real Redis Cluster on loopback, with the plain Redis that Celery needs beside it."""

import subprocess
from contextlib import ExitStack, contextmanager, suppress

from redis import BusyLoadingError

from tests.support.harness import RedisServer
from tests.support.ports import free_port
from tests.support.programs import redis_program
from tests.support.waiting import PATIENCE, until
from toolq_broker.redis.nodes import SLOTS, slot_of

_NODE_TIMEOUT_MS = 2000
_MANUAL_FAILOVER_SECONDS = 10  # Redis gives up on one after five
_KEYS_AT_ONCE = 2000


def url_of(*nodes, between=","):
    return "redis://" + between.join(f"127.0.0.1:{node.port}" for node in nodes)


def replication_of(node):
    return node.client.info("replication")


class ServerGroup(ExitStack):
    """Servers that `_start` brings up together. If it fails halfway, those that did start are stopped."""

    def __enter__(self):
        with ExitStack() as on_failure:
            on_failure.push(self.__exit__)
            self._start()
            on_failure.pop_all()
        return self


class Cluster(ServerGroup):
    def __init__(self, folder, *options, shards=3, replicas=0, program=None, celery_options=()):
        super().__init__()
        self.folder, self.options, self.program = folder, options, program
        self.celery_options = celery_options
        self.shape, self.nodes = (shards, replicas), []

    def _start(self):
        shards, replicas = self.shape
        self.celery = self.enter_context(RedisServer(self.folder, *self.celery_options, program=self.program))
        masters = [self._start_node() for _ in range(shards)]
        for number, master in enumerate(masters):
            self.ask(master, "SET-CONFIG-EPOCH", number + 1)
            self.ask(master, "ADDSLOTSRANGE", number * SLOTS // shards, (number + 1) * SLOTS // shards - 1)
        for master in masters[1:]:
            self._introduce(master)
        self.wait_until_agreed()
        for master in masters * replicas:
            self.add_node(replica_of=master)
        self.url = masters[-1].url

    def kill(self):
        for node in self.nodes:
            node.kill()

    def start(self):
        for node in self.nodes:
            node.start()
        self.wait_until_agreed()

    @property
    def masters(self):
        return [node for node in self.nodes if node.process.poll() is None and replication_of(node)["role"] == "master"]

    def replicas_of(self, master):
        living = (node for node in self.nodes if node.process.poll() is None)
        return [node for node in living if replication_of(node).get("master_port") == master.port]

    def master_of(self, tag):
        living = next(node for node in self.nodes if node.process.poll() is None)
        slots = self.ask(living, "SLOTS")
        [port] = (master[1] for first, last, master, *_ in slots if first <= slot_of(tag) <= last)
        return next(node for node in self.nodes if node.port == port)

    def add_node(self, replica_of=None):
        """A master with no slots, or a replica that has caught up."""
        self._introduce(node := self._start_node())
        self.wait_until_agreed()
        if replica_of:
            self.ask(node, "REPLICATE", replica_of.id)
            until(lambda: replication_of(node).get("master_link_status") == "up")
        return node

    def fail_over(self, master):
        """A planned failover. It returns once the replica has taken over."""
        replica = self.replicas_of(master)[0]
        self.ask(replica, "FAILOVER")
        until(lambda: replica in self.masters, _MANUAL_FAILOVER_SECONDS)

    def kill_master(self, master):
        """Returns once the other masters have elected one of its replicas."""
        replicas = self.replicas_of(master)
        master.kill()
        until(lambda: {*replicas} & {*self.masters})

    @contextmanager
    def without_failovers(self):
        """Meanwhile, the nodes give up on a master only after a minute."""
        try:
            self._set_node_timeout(60_000)
            yield
        finally:
            self._set_node_timeout(_NODE_TIMEOUT_MS)

    def move_slot(self, tag, target):
        with self.slot_half_moved(tag, target):
            pass

    @contextmanager
    def slot_half_moved(self, tag, target):
        """Takes the steps of `redis-cli --cluster reshard`, and yields when half of the keys have moved."""
        slot, source = slot_of(tag), self.master_of(tag)

        def move_keys(count):
            if keys := self.ask(source, "GETKEYSINSLOT", slot, count):
                source.client.migrate("127.0.0.1", target.port, keys, 0, PATIENCE * 1000)
            return keys

        self.ask(target, "SETSLOT", slot, "IMPORTING", source.id)
        self.ask(source, "SETSLOT", slot, "MIGRATING", target.id)
        move_keys(self.ask(source, "COUNTKEYSINSLOT", slot) // 2)
        yield
        while move_keys(_KEYS_AT_ONCE):
            pass
        for node in dict.fromkeys([target, source, *self.masters]):
            self.ask(node, "SETSLOT", slot, "NODE", target.id)

    def finish_moves(self):
        """Has redis-cli finish with the slots that were left half moved, if there are any."""
        if any(b"[" in self.ask(node, "NODES") for node in self.masters):
            self._run_redis_cli("fix", self.masters[0])

    def reshard(self, source, target, count):
        """Has redis-cli move the source's first slots."""
        ends = ["--cluster-from", source.id, "--cluster-to", target.id]
        self._run_redis_cli("reshard", source, *ends, "--cluster-slots", str(count))

    def wait_until_agreed(self):
        def agrees(node):
            info = self.ask(node, "INFO").decode()
            lines = self.ask(node, "NODES").decode()
            return "cluster_state:ok" in info and all(each.id in lines for each in self.nodes)

        until(lambda: all(agrees(node) for node in self.nodes if node.process.poll() is None))

    def wait_until_replicated(self):
        """All nodes agree on every node's role and slots, and each replica has all that was written before."""

        def view_of(node):
            lines = [line.replace("myself,", "").split() for line in self.ask(node, "NODES").decode().splitlines()]
            return frozenset((name, flags, master, *slots) for name, _, flags, master, _, _, _, _, *slots in lines)

        def is_agreed():
            with suppress(BusyLoadingError):
                view, *others = set(map(view_of, self.nodes))
                return not others and all(flags in ("master", "slave") for _, flags, *_ in view)

        def has_reached(master, offset):
            info = replication_of(master)
            replicas = [info[f"slave{number}"] for number in range(info["connected_slaves"])]
            return sum(each["state"] == "online" and each["offset"] >= offset for each in replicas) >= self.shape[1]

        until(is_agreed)
        offsets = {master: replication_of(master)["master_repl_offset"] for master in self.masters}
        until(lambda: all(has_reached(*each) for each in offsets.items()))

    @staticmethod
    def ask(node, *words):
        return node.client.execute_command("CLUSTER", *words)

    def _start_node(self):
        options = ["--cluster-enabled", "yes", "--cluster-port", bus := free_port()]
        options += ["--cluster-node-timeout", _NODE_TIMEOUT_MS, "--repl-diskless-sync-delay", 0, *self.options]
        node = self.enter_context(RedisServer(self.folder, *options, program=self.program))
        node.bus, node.id = bus, self.ask(node, "MYID").decode()
        self.nodes.append(node)
        return node

    def _set_node_timeout(self, ms):
        for node in self.nodes:
            if node.process.poll() is None:
                node.client.config_set("cluster-node-timeout", ms)

    def _run_redis_cli(self, verb, node, *options):
        command = [redis_program("redis-8").with_name("redis-cli"), "--cluster", verb, f"127.0.0.1:{node.port}"]
        subprocess.run([*command, *options, "--cluster-yes"], check=True, timeout=2 * PATIENCE)

    def _introduce(self, node):
        for other in self.nodes:
            if other is not node and other.process.poll() is None:
                self.ask(node, "MEET", "127.0.0.1", other.port, other.bus)
