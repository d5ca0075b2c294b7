"""What a call costs Redis, beside the release of format 1, and how well the budget counts it."""

import asyncio
import json
import subprocess
from contextlib import ExitStack

from benchmarks.contenders import EVERYSEC, IN_FLIGHT, durable_fleet, echo_entry
from benchmarks.measuring import interleaved
from tests.support.harness import ROOT, RedisServer
from tests.support.processes import SCRIPTS, Process, clean_environment
from tests.support.programs import release_scripts
from tests.support.stored import bytes_in_redis
from tests.support.waiting import until

CALLS, LONE_CALLS, QUEUED, KEYS, ROUNDS = 20_000, 1000, 50_000, 100_000, 7
ECHO = "mcp__echo__echo"
RELEASES = {"now": SCRIPTS, "format 1": release_scripts(1)}


class Release(ExitStack):
    """A worker and a registry of one release, with default settings, on a Redis of their own."""

    def __init__(self, folder, scripts, redis_options):
        super().__init__()
        server = self.enter_context(RedisServer(folder, *redis_options))
        self.redis, self.scripts, self.env = server.client, scripts, clean_environment(TOOLQ_REDIS_URL=server.url)
        config = server.folder / "toolq.json"
        config.write_text(json.dumps({"mcpServers": {"echo": echo_entry(concurrency=IN_FLIGHT)}}))
        for service in ("worker", "registry"):
            command = [scripts / "toolq", service, config]
            self.enter_context(Process(command, server.folder / f"{service}.log", env=self.env))
        until(lambda: ECHO in self.run("toolq", "tools", check=False).stdout)

    def run(self, program, *arguments, check=True):
        command = [self.scripts / program, *map(str, arguments)]
        return subprocess.run(command, env=self.env, capture_output=True, text=True, check=check)

    def make(self, verb, count, in_flight):
        """Returns the µs of Redis's CPU, and the bytes of its memory, that each call took."""

        def reading():
            info = self.redis.info()
            return (info["used_cpu_user"] + info["used_cpu_sys"]) * 1e6, info["used_memory"]

        before = reading()
        self.run("python", "-P", ROOT / "benchmarks/caller.py", verb, count, in_flight)
        return [(new - old) / count for new, old in zip(reading(), before, strict=True)]

    async def measure(self):
        return {
            "µs under load": self.make("call", CALLS, IN_FLIGHT)[0],
            "µs alone": self.make("call", LONE_CALLS, 1)[0],
        }

    def queued_bytes(self):
        self.run("toolq", "pause", "echo")
        return self.make("submit", QUEUED, IN_FLIGHT)[1]


async def costs(folder, label, redis_options):
    with ExitStack() as stack:
        fleets = {name: stack.enter_context(Release(folder, each, redis_options)) for name, each in RELEASES.items()}
        now, old = (await interleaved({name: fleet.measure for name, fleet in fleets.items()}, ROUNDS)).values()
        queued = {name: fleet.queued_bytes() for name, fleet in fleets.items()}
    return [
        (f"Redis's CPU for a call, over format 1's, {label}", now.over(old, "µs under load"), "<=", 0.5),
        (f"the same for a lone call, {label}", now.over(old, "µs alone"), None, None),
        *([("bytes for a queued call", queued["now"], "<=", 700)] if not redis_options else []),
        *([("the same in format 1", queued["format 1"], None, None)] if not redis_options else []),
    ]


async def keys_and_budget(folder):
    """The budget is small, so most of the calls have gone, and their keys are left."""

    async def keep_calling():
        for number in numbers:
            await client.call(ECHO, {"text": "hello"}, key=f"order {number}")

    numbers = iter(range(KEYS))
    with durable_fleet(folder) as fleet:
        fleet.start({"echo": echo_entry(concurrency=IN_FLIGHT)}, retention={"maxBytes": 32_000_000})
        async with fleet.async_client(agent="bench") as client:
            await asyncio.gather(*(keep_calling() for _ in range(IN_FLIGHT)))
        redis, counted = fleet.redis.client, sum(fleet.status()["storage"]["bytes"].values())
        names = (f"{fleet.namespace}toolq:{name}" for name in ("idempotency", "retained:keys:bench"))
        key_bytes = sum(redis.memory_usage(name, samples=0) for name in names) / KEYS
        error = abs(counted / bytes_in_redis(fleet) - 1)
    return [("bytes for a key", key_bytes, "<=", 150), ("% by which the budget's count is off", error * 100, "<=", 15)]


async def run(folder):
    return [
        *await costs(folder, "with no log", ()),
        *await costs(folder, "with the append-only log", EVERYSEC),
        *await keys_and_budget(folder),
    ]
