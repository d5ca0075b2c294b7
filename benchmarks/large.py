"""A 10 MB result, beside the SDK's client in process, and what it does to another server's small calls."""

import asyncio
import sys
import time
from statistics import median

from mcp import Client, StdioServerParameters

from benchmarks.contenders import ECHO_SERVER, durable_fleet, echo_entry
from benchmarks.measuring import checked, interleaved

TEXT, TIMES = "0123456789", 1_000_000
ARGUMENTS = {"text": TEXT, "times": TIMES}


async def timed(fetch):
    took = []
    for _ in range(4):
        started = time.perf_counter()
        text = await fetch()
        took.append(time.perf_counter() - started)
        if text != TEXT * TIMES:
            raise AssertionError("the result isn't whole")
    return {"large ms": median(took) * 1000}


async def run(folder):
    with durable_fleet(folder) as fleet:
        fleet.start({"large": echo_entry(), "small": echo_entry()})
        async with (
            fleet.async_client() as client,
            Client(StdioServerParameters(command=sys.executable, args=[ECHO_SERVER])) as sdk,
        ):

            async def through_toolq():
                return (await client.call("mcp__large__echo", ARGUMENTS)).content[0]["text"]

            async def through_sdk():
                return (await sdk.call_tool("echo", ARGUMENTS)).content[0].text

            async def small(text):
                return (await client.call("mcp__small__echo", {"text": text})).text

            async def with_small_calls():
                """They share the client, its connections, Redis and the worker with the large ones."""
                large, latencies = asyncio.ensure_future(timed(through_toolq)), []
                while not large.done():
                    latencies.append(await checked(small))
                return await large | {"slowest small ms": max(latencies) * 1000}

            figures = await interleaved(
                {
                    "toolq": lambda: timed(through_toolq),
                    "SDK in process": lambda: timed(through_sdk),
                    "toolq, mixed": with_small_calls,
                }
            )
    return [
        ("its time, over the SDK's", figures["toolq"].over(figures["SDK in process"], "large ms"), "<=", 2),
        ("ms of the slowest small call meanwhile", figures["toolq, mixed"]["slowest small ms"], "<=", 100),
    ]
