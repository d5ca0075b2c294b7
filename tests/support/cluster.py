"""A real Redis Cluster on loopback, with the plain Redis that Celery needs beside it."""

import subprocess
from contextlib import ExitStack, contextmanager

from tests.support.harness import RedisServer
from tests.support.ports import free_port
from tests.support.programs import redis_program
from tests.support.waiting import PATIENCE, until
from toolq_broker.redis.nodes import SLOTS, slot_of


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
            until(lambda: node.client.info("replication").get("master_link_status") == "up")
        return node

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
        while move_keys(100):
            pass
        for node in dict.fromkeys([target, source, *self.nodes]):
            self.ask(node, "SETSLOT", slot, "NODE", target.id)

    def reshard(self, source, target, count):
        """Has redis-cli move the source's first slots."""
        command = [redis_program("redis-8").with_name("redis-cli"), "--cluster", "reshard", f"127.0.0.1:{source.port}"]
        command += ["--cluster-from", source.id, "--cluster-to", target.id, "--cluster-slots", str(count)]
        subprocess.run([*command, "--cluster-yes"], check=True, timeout=2 * PATIENCE)

    def wait_until_agreed(self):
        def agrees(node):
            info = self.ask(node, "INFO").decode()
            lines = self.ask(node, "NODES").decode()
            return "cluster_state:ok" in info and all(each.id in lines for each in self.nodes)

        until(lambda: all(agrees(node) for node in self.nodes if node.process.poll() is None))

    @staticmethod
    def ask(node, *words):
        return node.client.execute_command("CLUSTER", *words)

    def _start_node(self):
        options = ["--cluster-enabled", "yes", "--cluster-port", bus := free_port(), "--cluster-node-timeout", 2000]
        options += ["--repl-diskless-sync-delay", 0, *self.options]
        node = self.enter_context(RedisServer(self.folder, *options, program=self.program))
        node.bus, node.id = bus, self.ask(node, "MYID").decode()
        self.nodes.append(node)
        return node

    def _introduce(self, node):
        for other in self.nodes:
            if other is not node and other.process.poll() is None:
                self.ask(node, "MEET", "127.0.0.1", other.port, other.bus)
