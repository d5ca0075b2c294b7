"""Eight workers beside one, on a server that takes 50 ms a call and 8 at a time; and a worker that is idle."""

import asyncio
from contextlib import AsyncExitStack
from functools import partial

from benchmarks.contenders import EVERYSEC, NO_LOG, durable_fleet, echo_entry
from benchmarks.measuring import cpu_seconds, interleaved, load

SECONDS, IDLE_SERVERS, IDLE_SECONDS = 4, 50, 20


async def throughput(client, workers):
    async def call(text):
        return (await client.call("mcp__echo__echo", {"text": text, "delay": 0.05})).text

    latencies, elapsed = await load(call, SECONDS, 16 * workers)
    return {"calls/s": len(latencies) / elapsed}


async def eight_over_one(folder, redis_options):
    async with AsyncExitStack() as stack:
        rounds = {}
        for workers in (1, 8):
            fleet = stack.enter_context(durable_fleet(folder / str(workers), redis_options))
            fleet.start({"echo": echo_entry(concurrency=8)}, workers=workers)
            rounds[f"{workers} workers"] = partial(
                throughput, await stack.enter_async_context(fleet.async_client()), workers
            )
        await asyncio.sleep(3)  # Celery starts after the servers have connected
        one, eight = (await interleaved(rounds, rounds=5)).values()
    return eight.over(one)


async def run(folder):
    bare, logged = await eight_over_one(folder / "bare", NO_LOG), await eight_over_one(folder / "logged", EVERYSEC)
    with durable_fleet(folder / "idle") as fleet:
        worker = fleet.start({f"echo{number}": echo_entry() for number in range(IDLE_SERVERS)}).workers[0].pid
        await asyncio.sleep(3)
        before = cpu_seconds(worker)
        await asyncio.sleep(IDLE_SECONDS)
        idle = (cpu_seconds(worker) - before) / IDLE_SECONDS * 100
    return [
        ("calls/s of eight workers, over those of one", bare, ">=", 7.5),
        ("the same, with the append-only log", logged, None, None),
        (f"% of a core for an idle worker with {IDLE_SERVERS} servers", idle, "<=", 2),
    ]
