"""What one worker takes to hold 10,000 calls at once."""

import asyncio

from benchmarks.contenders import durable_fleet, echo_entry
from benchmarks.measuring import resident_mb

CALLS, WAVES, SECONDS_EACH = 10_000, 3, 6


async def run(folder):
    with durable_fleet(folder) as fleet:
        worker = fleet.start({"echo": echo_entry(concurrency=CALLS)}).workers[0].pid
        idle = peak = resident_mb(worker)
        most_held = 0
        async with fleet.async_client() as client:
            for _ in range(WAVES):
                calls = (client.call("mcp__echo__echo", {"text": str(n), "delay": SECONDS_EACH}) for n in range(CALLS))
                wave = asyncio.gather(*calls)
                while not wave.done():
                    await asyncio.wait([wave], timeout=0.2)
                    peak = max(peak, resident_mb(worker))
                    most_held = max(most_held, fleet.status()["workers"][0]["running"])
                if [result.text for result in wave.result()] != list(map(str, range(CALLS))):
                    raise AssertionError("a call got another's reply")
    return [
        ("calls that the worker held at once", most_held, ">=", CALLS),
        ("MB of the worker and its warden, idle", idle, None, None),
        ("MB of the two at their peak", peak, "<=", 250),
    ]
