"""Draining a backlog of a million calls beside one of 100,000."""

import asyncio
import time
from contextlib import AsyncExitStack
from functools import partial

from benchmarks.contenders import EVERYSEC, IN_FLIGHT, NO_LOG, durable_fleet, echo_entry
from benchmarks.measuring import interleaved
from toolq_broker.operate.counters import CallLabels, read_counters

SIZES, SECONDS = (100_000, 1_000_000), 3
COMPLETED = CallLabels("mcp__echo__echo", "completed", "")


async def fill(client, count):
    for start in range(0, count, 2000):
        batch = range(start, min(count, start + 2000))
        await asyncio.gather(*(client.submit("mcp__echo__echo", {"text": f"hello {number}"}) for number in batch))


async def drain(fleet, client, size):
    """For a few seconds. Then the backlog is filled up again."""
    redis = fleet.redis
    await fill(client, size - fleet.server("echo")["queued"])
    while redis.client.info("persistence")["aof_rewrite_in_progress"]:
        await asyncio.sleep(0.2)

    def reading():
        calls = fleet.on_link(read_counters, "echo").calls
        if calls.keys() - {COMPLETED}:
            raise AssertionError(f"not all calls completed: {calls}")
        return calls.get(COMPLETED, 0), time.perf_counter(), redis.client.info("memory")["used_memory"]

    before = reading()
    fleet.set_paused("server", "echo", False)
    await asyncio.sleep(SECONDS)
    fleet.set_paused("server", "echo", True)
    calls, seconds, grown = (new - old for new, old in zip(reading(), before, strict=True))
    await asyncio.sleep(0.3)
    return {"calls/s": calls / seconds, "bytes added by ending": grown / calls}


async def large_over_small(folder, redis_options):
    async with AsyncExitStack() as stack:
        rounds = {}
        for size in SIZES:
            fleet = stack.enter_context(durable_fleet(folder / str(size), redis_options))
            fleet.start({"echo": echo_entry(concurrency=IN_FLIGHT, maxQueued=size)}, retention={"maxBytes": 4 * 2**30})
            client = await stack.enter_async_context(fleet.async_client())
            fleet.set_paused("server", "echo", True)
            await fill(client, size)
            rounds[f"{size:,} queued"] = partial(drain, fleet, client, size)
        small, large = (await interleaved(rounds)).values()
    return large.over(small)


async def run(folder):
    bare, logged = await large_over_small(folder / "bare", NO_LOG), await large_over_small(folder / "logged", EVERYSEC)
    return [
        ("calls/s from a million, over those from 100,000", bare, ">=", 0.95),
        ("the same, with the append-only log", logged, None, None),
    ]
