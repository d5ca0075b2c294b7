"""What it costs to wait for replicas: calls with none, with one that isn't waited for, with one and with two."""

from contextlib import AsyncExitStack
from functools import partial

from benchmarks.contenders import EVERYSEC, IN_FLIGHT, echo_entry
from benchmarks.measuring import Caller, checked, interleaved, load, throughput_and_latency
from tests.support.harness import Fleet
from tests.support.replicas import Replicated

ROUNDS = 5
KINDS = {"no replica": (0, {}), "one, no wait": (1, {"minReplicas": 0}), "one": (1, {}), "two": (2, {})}


async def echo(client, text):
    return (await client.call("mcp__echo__echo", {"text": text})).text


async def run(folder):
    async with AsyncExitStack() as stack:
        rounds = {}
        for name, (replicas, settings) in KINDS.items():
            own = folder / str(len(rounds))
            redis = stack.enter_context(Replicated(own, *EVERYSEC, replicas=replicas))
            fleet = stack.enter_context(Fleet(own, redis))
            fleet.start({"echo": echo_entry(concurrency=IN_FLIGHT)}, **settings)
            await checked(call := partial(echo, await stack.enter_async_context(fleet.async_client())))
            await load(call, 1, IN_FLIGHT)
            pids = {"worker": fleet.workers[0].pid, "Redis": redis.master.process.pid}
            rounds[name] = partial(throughput_and_latency, Caller(call), IN_FLIGHT, pids)
        _, unwaited, one, _ = (await interleaved(rounds, ROUNDS)).values()
    return [
        ("calls/s with the wait for one replica, over those without", one.over(unwaited), ">=", 0.8),
        ("a lone call's median, over that without", one.over(unwaited, "lone median ms"), "<=", 2.5),
    ]
