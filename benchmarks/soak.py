"""Twenty minutes at full load, on default settings: half successes, and half a flood of failures.

`soak=MB` gives Redis a `maxmemory`, and SOAK_SECONDS shortens it.
"""

import asyncio
import itertools
import os
import time
from contextlib import suppress

import psutil

import toolq
from benchmarks.contenders import IN_FLIGHT, durable_fleet, echo_entry
from benchmarks.gateway import connect
from benchmarks.measuring import checked, resident_mb
from tests.dashboard.test_flower import Flower
from tests.support.stored import bytes_in_redis
from toolq_core.limits import Retention

SECONDS = float(os.environ.get("SOAK_SECONDS", 1200))
MOST_ERROR = 0.15  # of the budget's count
ECHO = "mcp__echo__echo"


class Callers:
    """A client's plain and keyed calls, requests to the gateway, and sessions that open and close."""

    def __init__(self, client, connections):
        self.made, self.is_failing, self.is_done = 0, False, False
        self.keys_refused = 0
        self._client, self._keys = client, itertools.count()
        kinds = [self._plain] * IN_FLIGHT + [self._keyed] * 8 + [each.call for each in connections] + [self._in_session]
        self.all = asyncio.gather(*map(self._keep_calling, kinds))

    async def _keep_calling(self, call):
        while not self.is_done:
            with suppress(toolq.InvalidArguments):
                await checked(call)
            self.made += 1

    async def _plain(self, text):
        return (await self._client.call(ECHO, {} if self.is_failing else {"text": text})).text

    async def _keyed(self, text):
        """Keys are kept for a day, so they fill their share. No other kind of call may be refused."""
        try:
            return (await self._client.call(ECHO, {"text": text}, key=str(next(self._keys)))).text
        except toolq.Overloaded as error:
            if "Idempotency keys" not in error.message:
                raise
        self.keys_refused += 1
        await asyncio.sleep(0.1)
        return text

    async def _in_session(self, text):
        async with self._client.session() as session:
            return (await session.call("mcp__stateful__echo", {"text": text, "delay": 2})).text


def read(pids, redis):
    return {
        **{f"{name} MB": resident_mb(pid, children=False) for name, pid in pids.items()},
        **{f"{name} descriptors": psutil.Process(pid).num_fds() for name, pid in pids.items()},
        "Redis MB": redis.info("memory")["used_memory"] / 1e6,
    }


async def run(folder, maxmemory_mb=0):
    most_mb = int(maxmemory_mb) or round(Retention().max_bytes * (1 + MOST_ERROR) / 10**6)
    with durable_fleet(folder) as fleet:
        fleet.redis.client.config_set("maxmemory", int(maxmemory_mb) * 10**6)
        fleet.start({"echo": echo_entry(), "stateful": echo_entry(sessions=True)})
        gateway, flower, redis = fleet.start_gateway(), Flower(fleet), fleet.redis.client
        pids = {"client": None, "worker": fleet.workers[0].pid, "registry": fleet.registry.pid}
        pids |= {"gateway": gateway.pid, "Flower": flower.process.pid}
        connections = [await connect(gateway.port, "/mcp/echo") for _ in range(16)]
        async with fleet.async_client() as client:
            await client.call(ECHO, {"text": "first"})
            callers, quarters = Callers(client, connections), []
            for quarter in range(4):
                callers.is_failing, until, readings = quarter >= 2, time.monotonic() + SECONDS / 4, []
                while time.monotonic() < until and not callers.all.done():
                    await asyncio.sleep(2)
                    await asyncio.to_thread(flower.json, "/fleet/overview")  # as an open tab does
                    readings.append(read(pids, redis))
                quarters.append({name: max(each[name] for each in readings) for name in readings[0]})
            callers.is_done = True
            await callers.all
        await asyncio.sleep(5)
        counted = flower.json("/fleet/overview")["summary"]["calls"]
        sampling, stored = flower.json("/fleet/sampling"), fleet.status()["storage"]["bytes"]
        error = abs(sum(stored.values()) / bytes_in_redis(fleet) - 1)

    print(f"{callers.made:,} calls, of which {callers.keys_refused:,} were refused a key. Bytes at the end: {stored}")
    print("Workers left out {leftOut:,} successes, and Flower dropped {dropped:,} events.".format(**sampling))
    print(f"{'peak in each quarter':24}" + "".join(f"{kind:>12}" for kind in ("successes", "", "failures", "")))
    for name in quarters[0]:
        print(f"{name:24}" + "".join(f"{quarter[name]:12.0f}" for quarter in quarters))

    def growth(kind):
        """Under each load, from the first quarter, in which buffers fill, to the second."""
        names = [name for name in quarters[0] if name.endswith(kind) and name != "Redis MB"]
        return max(quarters[late][name] - quarters[late - 1][name] for late in (1, 3) for name in names)

    return [
        ("MB by which any process grew", growth("MB"), "<=", 5),
        ("descriptors by which any process grew", growth("descriptors"), "<=", 3),
        ("MB of Redis at its peak", max(quarter["Redis MB"] for quarter in quarters), "<=", most_mb),
        ("% by which the budget's count is off at the end", error * 100, "<=", MOST_ERROR * 100),
        ("calls by which the Fleet tab's count is off", abs(counted - callers.made - 1), "<=", 0),
    ]
