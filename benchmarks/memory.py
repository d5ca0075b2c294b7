"""What one worker takes to hold 100,000 calls at once, and what waiting for them costs."""

import asyncio
import gc
import math
import time

from benchmarks.contenders import NO_LOG, durable_fleet, echo_entry
from benchmarks.measuring import cpu_seconds, resident_mb

CALLS, WAVES, SECONDS_EACH, IDLE_SECONDS = 100_000, 2, 60, 15


async def idle_percents(pids):
    before, started = {name: cpu_seconds(pid) for name, pid in pids.items()}, time.perf_counter()
    await asyncio.sleep(IDLE_SECONDS)
    seconds = time.perf_counter() - started
    return {name: (cpu_seconds(pid) - before[name]) / seconds * 100 for name, pid in pids.items()}


async def run(folder):
    with durable_fleet(folder, NO_LOG) as fleet:
        worker = fleet.start({"echo": echo_entry(concurrency=CALLS, toolCallTimeoutMs=300_000)}).workers[0].pid
        pids = {"the caller": None, "Redis": fleet.redis.process.pid, "the worker": worker}
        idle = peak = resident_mb(worker)
        most_held, waiting = 0, {}
        async with fleet.async_client() as client:
            for _ in range(WAVES):
                calls = (client.call("mcp__echo__echo", {"text": str(n), "delay": SECONDS_EACH}) for n in range(CALLS))
                wave = asyncio.gather(*calls)
                while not wave.done():
                    await asyncio.wait([wave], timeout=1)
                    peak = max(peak, resident_mb(worker))
                    most_held = max(most_held, fleet.status()["workers"][0]["running"])
                    if most_held == CALLS and not waiting:
                        gc.collect()  # the one that the submissions have made due
                        waiting = await idle_percents(pids)
                if [result.text for result in wave.result()] != list(map(str, range(CALLS))):
                    raise AssertionError("a call got another's reply")
    return [
        ("calls that the worker held at once", most_held, ">=", CALLS),
        ("MB of the worker and its warden, idle", idle, None, None),
        ("MB of the two at their peak", peak, "<=", 1000),
        ("% of a core for the caller, while all the calls wait", waiting.pop("the caller", math.nan), "<=", 1),
        *((f"the same for {name}", share, None, None) for name, share in waiting.items()),
    ]
