"""A quiet caller beside a flood and behind a backlog, and the share of an agent that has many users."""

import asyncio
import sys
from collections import Counter
from contextlib import suppress
from functools import partial

import uvloop

import toolq
from benchmarks.contenders import durable_fleet, echo_entry
from benchmarks.measuring import checked, interleaved, p99_ms
from tests.support.harness import ROOT
from tests.support.processes import Process
from tests.support.waiting import until

SLOTS, FLOODERS, QUIET_CALLS = 16, 64, 200
AGENTS = {"quiet": {"allow": ["*"]}, "flood": {"allow": ["*"], "rate": "500/s", "maxPending": SLOTS // 2}}
DELAYS = {"20 ms": 0.02, "no time": 0}


async def flood(delay):
    """It sends again as soon as it is refused, whatever `retry_after` says."""

    async def keep_calling():
        while True:
            with suppress(toolq.RateLimited):
                await client.call("mcp__echo__echo", {"text": "flood", "delay": delay})

    async with toolq.AsyncClient(agent="flood") as client:
        await client.tools()
        print("flooding", flush=True)
        await asyncio.gather(*(keep_calling() for _ in range(FLOODERS)))


async def behind_a_backlog(folder, busy_caller, quiet_caller):
    """The longest that the quiet caller waits, with default settings, while another has 1,000 calls of 50 ms queued."""
    with durable_fleet(folder) as fleet:
        fleet.start({"echo": echo_entry(concurrency=4)})
        async with fleet.async_client(**busy_caller) as busy, fleet.async_client(**quiet_caller) as quiet:
            await asyncio.gather(*(busy.submit("mcp__echo__echo", {"text": "", "delay": 0.05}) for _ in range(1000)))

            async def call(text):
                return (await quiet.call("mcp__echo__echo", {"text": text})).text

            seconds = [await checked(call) for _ in range(20)]
            if not fleet.server("echo")["queued"]:
                raise AssertionError("the backlog was gone before the last call")
    return max(seconds)


async def share_with_users(folder, users=1000):
    """The calls of an agent with many users over those of an agent with none, while both have a backlog."""
    with durable_fleet(folder) as fleet:
        fleet.start({"echo": echo_entry(concurrency=4)})
        fleet.set_paused("server", "echo", True)
        async with fleet.async_client(agent="crowded") as crowded, fleet.async_client(agent="alone") as alone:
            submits = [crowded.submit("mcp__echo__echo", {"text": ""}, user=str(user)) for user in range(users)]
            submits += [alone.submit("mcp__echo__echo", {"text": ""}) for _ in range(users)]
            calls = await asyncio.gather(*submits)
            fleet.set_paused("server", "echo", False)
            await asyncio.gather(*(call.result() for call in calls))
            infos = await asyncio.gather(*(call.info() for call in calls))
    first = Counter(info.agent for info in sorted(infos, key=lambda info: info.started)[:users])
    return first["crowded"] / max(1, first["alone"])


async def run(folder):
    async def measure(delay):
        async def call(text):
            return (await client.call("mcp__echo__echo", {"text": text, "delay": delay})).text

        alone = [await checked(call) for _ in range(QUIET_CALLS)]
        (log := folder / "flood.log").write_text("")
        with Process([sys.executable, "-m", __name__, delay], log, env=fleet.env, cwd=ROOT) as flooder:
            until(lambda: flooder.log)
            flooded = [await checked(call) for _ in range(QUIET_CALLS)]
            if flooder.poll() is not None:
                raise AssertionError(flooder.log)
        return {"alone p99 ms": p99_ms(alone), "flooded p99 ms": p99_ms(flooded)}

    with durable_fleet(folder) as fleet:
        fleet.start({"echo": echo_entry(concurrency=SLOTS)}, agents=AGENTS)
        async with fleet.async_client(agent="quiet") as client:
            figures = await interleaved({name: partial(measure, delay) for name, delay in DELAYS.items()}, rounds=3)
    agents, users = ({"agent": "busy"}, {"agent": "quiet"}), ({"user": "busy"}, {"user": "quiet"})
    return [
        (f"flooded over alone, for a tool that takes {name}", own["flooded p99 ms"] / own["alone p99 ms"], "<=", 3)
        for name, own in figures.items()
    ] + [
        ("seconds behind an agent's backlog, at most", await behind_a_backlog(folder, *agents), "<=", 0.5),
        ("seconds behind a user's backlog, at most", await behind_a_backlog(folder, *users), "<=", 0.5),
        ("calls of an agent with 1,000 users, over those of one with none", await share_with_users(folder), "<=", 1.1),
    ]


if __name__ == "__main__":
    uvloop.run(flood(float(sys.argv[1])))
