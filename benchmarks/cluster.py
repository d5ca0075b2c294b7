"""Twelve busy servers on a plain Redis, and on Clusters of 1, 3 and 6 shards."""

import asyncio
from contextlib import AsyncExitStack
from functools import partial

from benchmarks.contenders import EVERYSEC, echo_entry
from benchmarks.measuring import interleaved, load
from tests.support.cluster import Cluster
from tests.support.harness import Fleet, RedisServer

SERVERS = [f"echo{number}" for number in range(12)]
IN_FLIGHT, SECONDS, IDLE_SECONDS, ROUNDS = 64, 3, 1, 5  # in flight to each server
KINDS = {"plain": RedisServer} | {f"{count} shards": partial(Cluster, shards=count) for count in (1, 3, 6)}


def cpu_seconds_of(nodes):
    return [sum(map(node.client.info("cpu").get, ("used_cpu_user", "used_cpu_sys"))) for node in nodes]


async def measure(nodes, client):
    async def call(server, text):
        return (await client.call(f"mcp__{server}__echo", {"text": text})).text

    at_first = cpu_seconds_of(nodes)
    await asyncio.sleep(IDLE_SECONDS)
    before = cpu_seconds_of(nodes)
    loads = await asyncio.gather(*(load(partial(call, server), SECONDS, IN_FLIGHT) for server in SERVERS))
    spent = [after - earlier for after, earlier in zip(cpu_seconds_of(nodes), before, strict=True)]
    calls = sum(len(latencies) for latencies, _ in loads)
    return {
        "calls/s": calls / max(elapsed for _, elapsed in loads),
        "busiest µs": max(spent) / calls * 1e6,
        "all µs": sum(spent) / calls * 1e6,
        "busiest's share": max(spent) / sum(spent),
        "idle, % of a core": (sum(before) - sum(at_first)) / IDLE_SECONDS * 100,
    }


async def run(folder):
    async with AsyncExitStack() as stack:
        rounds = {}
        for name, kind in KINDS.items():
            redis = stack.enter_context(kind(folder / name, *EVERYSEC))
            fleet = stack.enter_context(Fleet(folder / name, redis))
            fleet.start(dict.fromkeys(SERVERS, echo_entry(concurrency=IN_FLIGHT)))
            rounds[name] = partial(measure, redis.nodes, await stack.enter_async_context(fleet.async_client()))
        plain, one, three, six = (await interleaved(rounds, ROUNDS)).values()
    return [
        ("the busiest shard's share of Redis's CPU, with three", three["busiest's share"], "<=", 0.5),
        ("its CPU for a call, over that of one shard", three.over(one, "busiest µs"), "<=", 0.5),
        ("the same with six", six.over(one, "busiest µs"), None, None),
        ("one shard's CPU for a call, over a plain Redis's", one.over(plain, "busiest µs"), None, None),
    ]
