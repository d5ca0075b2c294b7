"""A master with replicas that can take over from it: under Sentinels, or as the one shard of a Cluster."""

import socket
import threading
from contextlib import suppress

import redis

from tests.support.cluster import Cluster, ServerGroup, replication_of
from tests.support.harness import RedisServer, default_redis_program, is_listening
from tests.support.ports import free_port
from tests.support.processes import Process
from tests.support.waiting import until


class Valve:
    """A relay in front of a master. While it is shut, what the master sends to a replica waits here."""

    def __init__(self, master):
        self._master_port, self._is_open = master.port, threading.Event()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets, self.port = [self._listener], self._listener.getsockname()[1]
        self.open()

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *error):
        self.cut()

    def open(self):
        self._is_open.set()

    def shut(self):
        self._is_open.clear()

    def cut(self):
        """What was waiting never arrives."""
        _close(*self._sockets)
        self.open()

    def _accept(self):
        with suppress(OSError):
            while True:
                self._sockets.append(near := self._listener.accept()[0])
                self._sockets.append(far := socket.create_connection(("127.0.0.1", self._master_port)))
                is_replica = threading.Event()
                for source, sink in ((near, far), (far, near)):
                    threading.Thread(
                        target=self._copy, args=(source, sink, is_replica, source is far), daemon=True
                    ).start()

    def _copy(self, source, sink, is_replica, is_from_master):
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(65536):
                if not is_from_master and b"PSYNC" in data:
                    is_replica.set()
                elif is_from_master and is_replica.is_set():
                    self._is_open.wait()
                sink.sendall(data)
        _close(source, sink)


def _close(*sockets):
    for each in sockets:
        with suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
        each.close()


class Replicated(ServerGroup):
    """A master and its replicas, with nothing to make one take over. With `has_valve`, they replicate through one."""

    def __init__(self, folder, *options, replicas=1, has_valve=False, program=None, host="127.0.0.1"):
        super().__init__()
        self.celery = self
        self.folder, self.program, self.has_valve, self._count = folder, program, has_valve, replicas
        self.host, self.options = host, ("--repl-diskless-sync-delay", 0, *options)

    @property
    def master(self):
        """The one that was last made master."""
        masters = [
            node for node in self.nodes if node.process.poll() is None and replication_of(node)["role"] == "master"
        ]
        return max(masters, key=lambda node: replication_of(node)["second_repl_offset"], default=None)

    @property
    def client(self):
        return self.master.client

    def wait_until_replicated(self):
        """Every other node is a replica, and has all that was written."""
        count = len(self.nodes) - 1

        def is_acknowledged():
            # Sentinels may demote the node that was just found to be a master.
            with suppress(redis.ReadOnlyError), self.master.client.pipeline(transaction=False) as commands:
                return commands.set("mark", 1, px=1).wait(count, 100).execute()[1] == count

        until(is_acknowledged)

    def _start(self):
        self.nodes = [master := self._start_node()]
        self.valve = self.enter_context(Valve(master)) if self.has_valve else None
        self.nodes += [
            self._start_node("--replicaof", self.host, (self.valve or master).port) for _ in range(self._count)
        ]
        self.url = master.url
        self.wait_until_replicated()

    def _kill_master(self):
        (old := self.master).kill()
        if self.valve:
            self.valve.cut()
        return old

    def _start_node(self, *options):
        return self.enter_context(RedisServer(self.folder, *self.options, *options, program=self.program))


class UnderSentinels(Replicated):
    """Three Sentinels. The first leads a planned failover, and the URL names it last."""

    def fail_over(self):
        """Returns once a replica has been promoted, which is long before the old master hears of it."""
        old = self.master

        def is_started():
            with suppress(redis.ResponseError):  # it has yet to hear from the replicas
                return self.sentinels[0].execute_command("SENTINEL", "FAILOVER", "main")

        until(is_started)
        until(lambda: self.master is not old)

    def kill_master(self, until_switched=False):
        """Sentinels are impatient only for now, so that a busy machine causes no failover of its own.

        If they turn patient before the switch, the dead master looks well to them, and they may demote the new one.
        """
        old = self._kill_master()
        self.ask_each("SET", "main", "down-after-milliseconds", 1500, "failover-timeout", 3000)
        until(self._is_master_named if until_switched else lambda: self.master)
        self.ask_each("SET", "main", "down-after-milliseconds", 30_000)
        return old

    def _is_master_named(self):
        ports = {int(port) for _, port in self.ask_each("GET-MASTER-ADDR-BY-NAME", "main")}
        return (master := self.master) and ports == {master.port}

    def ask_each(self, *words):
        return [sentinel.execute_command("SENTINEL", *words) for sentinel in self.sentinels]

    def _start(self):
        super()._start()
        ports = [free_port() for _ in range(3)]
        self.sentinels = list(map(self._start_sentinel, ports))
        self.url = f"sentinel://{','.join(f'{self.host}:{port}' for port in reversed(ports))}/main/0"
        until(lambda: all(len(known) == self._count for known in self.ask_each("REPLICAS", "main")))
        until(lambda: all(len(known) == 2 for known in self.ask_each("SENTINELS", "main")))

    def _start_sentinel(self, port):
        lines = [
            f"port {port}",
            f"bind {' '.join({'127.0.0.1', self.host})}",
            "protected-mode no",
            f"dir {self.folder}",
        ]
        lines += [f"sentinel monitor main {self.host} {self.nodes[0].port} 2"]
        (settings := self.folder / f"sentinel-{port}.conf").write_text("\n".join(lines) + "\n")
        command = [self.program or default_redis_program(), settings, "--sentinel"]
        self.enter_context(Process(command, settings.with_suffix(".log")))
        until(lambda: is_listening(port))
        return self.enter_context(redis.Redis(port=port, protocol=2))


class Shard(Replicated):
    def fail_over(self, *how):
        old = self.master
        Cluster.ask(next(node for node in self.nodes if node is not old), "FAILOVER", *how)
        until(lambda: self.master not in (old, None))

    def kill_master(self):
        """A lone shard has no other masters to elect its replica."""
        old = self._kill_master()
        Cluster.ask(next(node for node in self.nodes if node is not old), "FAILOVER", "TAKEOVER")
        return old

    def _start(self):
        options = (*self.options, "--cluster-node-timeout", 30_000)
        cluster = self.enter_context(Cluster(self.folder, *options, shards=1, program=self.program))
        [master] = self.nodes = cluster.nodes
        self.valve = self.enter_context(Valve(master)) if self.has_valve else None
        if self.valve:
            master.client.config_set("cluster-announce-port", self.valve.port)
        for _ in range(self._count):
            cluster.add_node(replica_of=master)
        self.url, self.celery = master.url, cluster.celery
        self.wait_until_replicated()
