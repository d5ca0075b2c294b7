"""A fleet, and a seeded schedule of things that go wrong with it."""

import asyncio
import itertools
import signal
from collections import Counter
from contextlib import suppress

import psutil

from toolq_broker.delivery import lease

WORKER_FAULTS = ("kill worker", "lose machine", "crash server", "freeze worker", "restart worker", "partition")
PLAIN_FAULTS = (*WORKER_FAULTS, "kill registry", "restart Redis")
FAILOVERS = ("planned failover", "kill master")
SENTINEL_FAULTS = (*WORKER_FAULTS, "kill registry", *FAILOVERS)
# Shorter than a lease's life, and longer.
DURATIONS = (1.5, lease.LIFE + 2.5)
_URL_VARIABLES = ("TOOLQ_REDIS_URL", "TOOLQ_CELERY_URL")


class Faults:
    def __init__(self, fleet, redis, hosts, random, command):
        self.done = Counter()
        self.processes = set()
        self._fleet, self._redis, self._hosts, self._random, self._command = fleet, redis, hosts, random, command
        self._workers = [self._start_worker(host) for host in hosts]
        self._registry = fleet.start_registry()
        self._busy = {}

    async def run(self, kinds, enough):
        """Every kind once per round, each on a part that isn't suffering another."""
        for turn in itertools.count():
            for fault in self._random.sample(kinds, len(kinds)):
                await asyncio.sleep(self._random.uniform(1, 2.5))
                part = self._random.randrange(len(self._hosts)) if fault in WORKER_FAULTS else fault
                part = "Sentinel" if fault in FAILOVERS else part
                seconds, one_way = DURATIONS[(turn + 1) % 2], self._random.random() < 0.5
                if part in self._busy:
                    await self._busy[part]
                self._busy[part] = asyncio.create_task(self._inflict(fault, part, seconds, one_way))
                self.done[fault] += 1
            if enough():
                await asyncio.gather(*self._busy.values())
                return

    def stop_all(self):
        self._note_processes()
        return [process.stop() for process in (*self._workers, self._registry)]

    async def _inflict(self, fault, part, seconds, one_way):
        self._note_processes()
        match fault:
            case "kill worker" | "restart worker":
                await asyncio.to_thread(
                    self._workers[part].stop, signal.SIGKILL if fault == "kill worker" else signal.SIGTERM
                )
                self._workers[part] = self._start_worker(self._hosts[part])
                await self._revive(part)
            case "lose machine":
                await self._revive(part)  # one that is still starting has no warden yet
                await asyncio.to_thread(self._workers[part].lose_machine)
                self._workers[part] = self._start_worker(self._hosts[part])
                await self._revive(part)
            case "freeze worker":
                self._workers[part].send_signal(signal.SIGSTOP)
                await asyncio.sleep(seconds)
                self._workers[part].send_signal(signal.SIGCONT)
            case "crash server":
                for child in psutil.Process(self._workers[part].pid).children():
                    with suppress(psutil.Error):
                        if "ledger_server" in " ".join(child.cmdline()):
                            child.kill()
            case "partition":
                self._hosts[part].cut(["output"] if one_way else ["input", "output"])
                await asyncio.sleep(seconds)
                self._hosts[part].mend()
            case "kill registry":
                await asyncio.to_thread(self._registry.stop, signal.SIGKILL)
                await asyncio.sleep(seconds / 2)
                self._registry = self._fleet.start_registry()
                while "now publishes" not in self._registry.log:
                    if self._registry.poll() is not None:
                        self._registry = self._fleet.start_registry()
                    await asyncio.sleep(0.1)
            case "restart Redis":
                node = self._redis.nodes[self.done[fault] % len(self._redis.nodes)]  # on a Cluster, each in turn
                await asyncio.to_thread(node.kill)
                await asyncio.sleep(seconds / 2)
                await asyncio.to_thread(node.start)
            case "planned failover":
                await asyncio.to_thread(self._redis.wait_until_replicated)
                await asyncio.to_thread(self._redis.fail_over)
            case "kill master":
                await asyncio.to_thread(self._redis.wait_until_replicated)
                killed = await asyncio.to_thread(self._redis.kill_master)
                await asyncio.to_thread(killed.start)

    async def _revive(self, part):
        """As an orchestrator would: a worker that starts while Redis is down says so and exits."""
        while "connected" not in self._workers[part].log:
            if self._workers[part].poll() is not None:
                self._workers[part] = self._start_worker(self._hosts[part])
            await asyncio.sleep(0.1)

    def _start_worker(self, host):
        urls = {name: value for name, value in self._fleet.env.items() if name in _URL_VARIABLES}
        env = {name: url.replace("127.0.0.1", host.gateway) for name, url in urls.items()}
        return self._fleet.start_worker(prefix=[*host.enter.split(), *self._command], env=env)

    def _note_processes(self):
        for worker in self._workers:
            with suppress(psutil.Error):
                self.processes.update(psutil.Process(worker.pid).children(recursive=True))
