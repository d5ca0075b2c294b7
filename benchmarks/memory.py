"""What one worker takes to hold 2,000 one-second calls at once."""

import asyncio
import time

import psutil

from benchmarks.contenders import DURABLE, echo_entry
from tests.harness import Fleet, RedisServer

CALLS, WAVES = 2000, 5


async def run(folder):
    with RedisServer(folder, *DURABLE) as server, Fleet(folder, server.url) as fleet:
        fleet.start({"echo": echo_entry(concurrency=CALLS)})
        worker = psutil.Process(fleet.workers[0].pid)
        own = [worker, *(child for child in worker.children() if "echo_server" not in " ".join(child.cmdline()))]
        idle = peak = sum(process.memory_info().rss for process in own)
        most_held, started = 0, time.perf_counter()
        async with fleet.async_client() as client:
            for _ in range(WAVES):
                calls = (client.call("mcp__echo__echo", {"text": str(n), "delay": 1}) for n in range(CALLS))
                wave = asyncio.gather(*calls)
                while not wave.done():
                    await asyncio.wait([wave], timeout=0.1)
                    peak = max(peak, sum(process.memory_info().rss for process in own))
                    most_held = max(most_held, fleet.status()["workers"][0]["running"])
                if [result.text for result in wave.result()] != list(map(str, range(CALLS))):
                    raise AssertionError("a call got another's reply")
    print(f"A wave of {CALLS} took {(time.perf_counter() - started) / WAVES:.2f} s. Idle, it had {idle / 1e6:.0f} MB.")
    return [
        ("calls that the worker held at once", most_held, ">=", CALLS),
        ("peak MB of the worker and its warden", peak / 1e6, "<=", 200),
    ]
