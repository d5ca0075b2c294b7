"""`toolq call` as a whole process, beside a Python that only imports redis.asyncio and pydantic."""

import subprocess
import time

from benchmarks.contenders import durable_fleet, echo_entry, install
from benchmarks.measuring import interleaved
from tests.support.processes import SCRIPTS


async def run(folder):
    def timed(command, expected):
        async def measure():
            started = time.perf_counter()
            if (output := subprocess.check_output(command, env=fleet.env, text=True)) != expected:
                raise AssertionError(f"expected {expected!r}, got {output!r}")
            return {"ms": (time.perf_counter() - started) * 1000}

        return measure

    # In an environment of its own, since redis-py also imports OpenTelemetry where it finds it.
    python = install("redis[hiredis]", "pydantic") / "python"
    with durable_fleet(folder) as fleet:
        fleet.start({"echo": echo_entry()})
        contenders = {
            "toolq call": timed([SCRIPTS / "toolq", "call", "mcp__echo__echo", "text=hello"], "hello\n"),
            "the imports": timed([python, "-c", "import redis.asyncio, pydantic"], ""),
        }
        figures = await interleaved(contenders, rounds=11)
    return [("its time, over that of the imports", figures["toolq call"].over(figures["the imports"], "ms"), "<=", 2.5)]
