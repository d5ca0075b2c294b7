"""The parts of a fleet that faults happen to. Each has `mend`, which returns once it is whole, whatever was done to it.

A method that inflicts a fault blocks, and raises if the harness failed to inflict it.
"""

import itertools
import signal
import threading
import time
from contextlib import suppress

import psutil

from tests.support.ports import free_port
from tests.support.waiting import PATIENCE, until
from toolq_broker.redis.nodes import HOME_TAG

_URL_VARIABLES = ("TOOLQ_REDIS_URL", "TOOLQ_CELERY_URL")
# toolq notices a first replica within a second, and promises nothing of a failover to it before that.
_NOTICING_SECONDS = 1.5
# Starting a fork polls all the others, and of two threads that poll one, only the first gets its true status.
_forking = threading.Lock()


class Service:
    """A toolq process that is started again when it has been ended, as by an orchestrator."""

    def __init__(self, fleet, name, arguments, ready, **options):
        """It has started once its log has the words `ready`."""
        self.name, self.complaints = name, []
        self._fleet, self._arguments, self._ready, self._options = fleet, arguments, ready, options
        self._spawn()

    def __str__(self):
        return f"{self.name} (pid {self.process.pid}, {self.process.log_path.name})"

    def mend(self):
        deadline = time.monotonic() + PATIENCE
        while (has_ended := self._status() is not None) or self._ready not in self.process.log:
            if time.monotonic() > deadline:
                self.complaints.append(f"{self} didn't start")
                return
            if has_ended:  # one that starts while Redis is down says so and exits
                self._expect_end()
                self._spawn()
            time.sleep(0.5)
        self._is_meant_to_run = True

    def kill(self, seconds=0):
        self._expect_end()
        self.process.stop(signal.SIGKILL)
        time.sleep(seconds / 4)

    def stop(self, seconds=0):
        self._expect_end()
        self.process.terminate()
        with suppress(AssertionError):
            until(lambda: self._status() is not None)
        if (status := self._status()) != 0:
            self.complaints.append(f"{self} didn't stop" if status is None else f"{self} stopped with status {status}")
        self.kill(seconds)

    def _expect_end(self):
        if self._is_meant_to_run and (status := self._status()) is not None:
            self.complaints.append(f"{self} ended by itself, with status {status}")
        self._is_meant_to_run = False

    def _status(self):
        with _forking:
            return self.process.poll()

    def _spawn(self):
        with _forking:
            self.process = self._fleet.spawn(*self._arguments, **self._options)
        self._is_meant_to_run = False


class Registry(Service):
    def __init__(self, fleet):
        super().__init__(fleet, "registry", ["registry", fleet.config], "now publishes")


class Gateway(Service):
    def __init__(self, fleet, number):
        port = free_port()
        super().__init__(fleet, f"gateway {number}", ["gateway", fleet.config, "--port", port], "The gateway is at")
        self.url = f"http://127.0.0.1:{port}"


class Worker(Service):
    def __init__(self, fleet, number, host, command):
        urls = {name: value for name, value in fleet.env.items() if name in _URL_VARIABLES}
        env = {name: url.replace("127.0.0.1", host.gateway) for name, url in urls.items()}
        options = {"env": env, "prefix": command, "network_of": host.pid}
        super().__init__(fleet, f"worker {number}", ["worker", fleet.config], "connected", **options)
        self.descendants = set()  # of all its processes, as far as they may still be running
        self._host = host
        self._cuts = itertools.cycle([["input", "output"], ["output"], ["output"], ["input", "output"]])

    def kill(self, seconds=0):
        self._note_descendants()
        super().kill()

    def stop(self, seconds=0):
        self._note_descendants()
        super().stop()

    def lose_machine(self, seconds):
        self._note_descendants()
        self._expect_end()
        try:
            self.process.lose_machine()
        finally:
            super().kill()  # if that failed halfway, it is frozen

    def freeze(self, seconds):
        self.process.send_signal(signal.SIGSTOP)
        time.sleep(seconds)
        self.process.send_signal(signal.SIGCONT)

    def crash_servers(self, seconds):
        crashed = 0
        for child in self._note_descendants():
            with suppress(psutil.Error):
                if "ledger_server" in " ".join(child.cmdline()):
                    child.kill()
                    crashed += 1
        assert crashed, "it has no server just now"

    def cut_off(self, seconds):
        self._host.cut(next(self._cuts))
        time.sleep(seconds)
        self._host.mend()

    def _note_descendants(self):
        present = []
        with suppress(psutil.Error):
            present = psutil.Process(self.process.pid).children(recursive=True)
        self.descendants = {each for each in self.descendants if each.is_running()} | {*present}
        return present


class Store:
    """A Redis with a disk."""

    def __init__(self, redis):
        self._redis = redis

    def __str__(self):
        return "Redis"

    def mend(self):
        for node in self._redis.nodes:
            if node.process.poll() is not None:
                node.start()

    def restart(self, seconds):
        self._restart(self._redis, seconds)

    @staticmethod
    def _restart(node, seconds):
        node.kill()
        time.sleep(seconds / 2)
        node.start()


class ReplicatedStore(Store):
    def mend(self):
        """Nothing is promised of a failover to a replica that is behind, so the next fault waits for them all."""
        super().mend()
        self._redis.wait_until_replicated()
        time.sleep(_NOTICING_SECONDS)


class SentinelStore(ReplicatedStore):
    def fail_over(self, seconds):
        self._redis.fail_over()

    def kill_master(self, seconds):
        """It has no disk. If it came back before the switch, Sentinel might keep it, and so empty the replicas."""
        self._redis.kill_master(until_switched=True)


class ClusterStore(ReplicatedStore):
    """Slots move, so a fault finds its shard by a tag that is in use. The busy partitions' come first."""

    def __init__(self, redis, busy_tags, other_tags):
        super().__init__(redis)
        self._busy_tags = itertools.cycle(busy_tags)
        self._tags = itertools.cycle([*busy_tags, HOME_TAG, *other_tags])

    def mend(self):
        Store.mend(self)
        self._redis.finish_moves()
        super().mend()

    def restart(self, seconds):
        """The master comes back from its disk. If it could be voted out meanwhile, it might take writes in vain."""
        with self._redis.without_failovers():
            self._restart(self._next_master(), seconds)
            self._redis.wait_until_replicated()

    def fail_over(self, seconds):
        self._redis.fail_over(self._next_master())

    def kill_master(self, seconds):
        self._redis.kill_master(self._next_master())

    def move_busy_slot(self, seconds):
        self._move(next(self._busy_tags), seconds)

    def move_home_slot(self, seconds):
        self._move(HOME_TAG, seconds)

    def _next_master(self):
        return self._redis.master_of(next(self._tags))

    def _move(self, tag, seconds):
        """Redis itself loses keys if a master is replaced in mid-move, as one might be that is slow to answer."""
        masters = self._redis.masters
        target = masters[masters.index(self._redis.master_of(tag)) - 1]
        with self._redis.without_failovers(), self._redis.slot_half_moved(tag, target):
            time.sleep(seconds / 8)
