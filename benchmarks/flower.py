"""Flower's memory at full load: successes, and then as long a flood of failures. BENCH_SECONDS shortens the run."""

import asyncio
import os
import time
from contextlib import suppress

import psutil

import toolq
from benchmarks.contenders import DURABLE, IN_FLIGHT, echo_entry
from tests.harness import Fleet, RedisServer
from tests.test_flower import Flower

SECONDS = float(os.environ.get("BENCH_SECONDS", 600))
LOOK_EVERY = 2


async def run(folder):
    with RedisServer(folder, *DURABLE) as server, Fleet(folder, server.url) as fleet:
        flower = Flower(fleet.start({"echo": echo_entry(concurrency=IN_FLIGHT)}))
        process, made, figures = psutil.Process(flower.process.pid), 0, []
        print(f"Idle, Flower had {process.memory_info().rss / 1e6:.0f} MB.")

        async def keep_calling(client, arguments, until):
            nonlocal made
            while time.monotonic() < until:
                with suppress(toolq.InvalidArguments):
                    await client.call("mcp__echo__echo", arguments)
                made += 1

        async with fleet.async_client() as client:
            for kind, arguments in (("successes", {"text": "hello"}), ("failures", {})):
                made_before, until, sizes, slowest = made, time.monotonic() + SECONDS / 2, [], 0
                load = asyncio.gather(*(keep_calling(client, arguments, until) for _ in range(IN_FLIGHT)))
                while not load.done():
                    await asyncio.wait([load], timeout=LOOK_EVERY)
                    asked_at = time.monotonic()
                    await asyncio.to_thread(flower.json, "/fleet/overview")  # as an open tab does
                    slowest = max(slowest, time.monotonic() - asked_at)
                    sizes.append(process.memory_info().rss / 1e6)
                load.result()
                # In the first half, its list of tasks fills up.
                growth = max(sizes) - max(sizes[: len(sizes) // 2 + 1])
                figures += [
                    (f"{kind} a second", (made - made_before) / (SECONDS / 2), None, None),
                    (f"peak MB of Flower under {kind}", max(sizes), "<=", 250),
                    ("MB that the second half added to that peak", growth, "<=", 10),
                    ("seconds for the Fleet tab's slowest refresh", slowest, None, None),
                ]
        print(
            "Workers left out {leftOut} successes, and Flower dropped {dropped} events.".format(
                **flower.json("/fleet/sampling")
            )
        )
        overview = flower.json("/fleet/overview")
    return [
        *figures,
        ("calls by which the Fleet tab's count is off", abs(overview["summary"]["calls"] - made), "<=", 0),
    ]
