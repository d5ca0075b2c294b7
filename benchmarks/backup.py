"""Backing up and restoring 200,000 calls, and then a few of the largest."""

import asyncio
import os
import time

from benchmarks.contenders import EVERYSEC, IN_FLIGHT, echo_entry
from benchmarks.measuring import longest_command_ms
from tests.support.harness import Fleet, RedisServer, puppet
from tests.support.waiting import until

ENDED, QUEUED, AT_ONCE = 100_000, 100_000, 2000
RESULT_BYTES, ARGUMENT_BYTES = 30_000_000, 8_000_000


async def many_calls(fleet):
    """The ended ones have keys."""
    fleet.start({"echo": echo_entry(concurrency=IN_FLIGHT)})
    async with fleet.async_client() as client:
        for start in range(0, ENDED, AT_ONCE):
            keys = map(str, range(start, start + AT_ONCE))
            await asyncio.gather(*(client.call("mcp__echo__echo", {"text": key}, key=key) for key in keys))
        fleet.set_paused("server", "echo", True)
        for _ in range(0, QUEUED, AT_ONCE):
            await asyncio.gather(*(client.submit("mcp__echo__echo", {"text": str(each)}) for each in range(AT_ONCE)))
    return ENDED + QUEUED


async def large_calls(fleet):
    fleet.start({"p": puppet()}).client.call("mcp__p__act", {"size": RESULT_BYTES})
    fleet.set_paused("server", "p", True)
    fleet.client.submit("mcp__p__echo", {"text": "x" * ARGUMENT_BYTES})
    return 2


def measured(fleet, *arguments):
    """The command's seconds, the megabytes of its process at their most, and the milliseconds of its longest step."""
    until(lambda: not fleet.redis.client.info("persistence")["aof_rewrite_in_progress"])
    longest_command_ms(fleet)
    started, process, peak_kb = time.perf_counter(), fleet.spawn(*arguments), 0
    while not os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
        with open(f"/proc/{process.pid}/status") as status:  # noqa: PTH123
            peak_kb = next((int(line.split()[1]) for line in status if line.startswith("VmHWM")), peak_kb)
        time.sleep(0.02)
    if process.wait():
        raise AssertionError(process.log)
    return time.perf_counter() - started, peak_kb / 1000, longest_command_ms(fleet)[0]


async def round_trip(folder, fill):
    path, figures = folder / "fleet.backup", {}
    with RedisServer(folder, *EVERYSEC) as redis, Fleet(folder, redis.url) as old:
        old.redis, calls = redis, await fill(old)
        figures["the backup"] = measured(old, "backup", path)
    for name, flags in {"the restore": [], "the restore with --stopped": ["--stopped"]}.items():
        with RedisServer(folder, *EVERYSEC) as redis, Fleet(folder, redis.url) as new:
            new.redis = redis
            figures[name] = measured(new, "restore", path, *flags)
            if (found := len(redis.client.keys("*toolq:record:*"))) != calls:
                raise AssertionError(f"{found} of {calls} calls are there")
    return figures, path.stat().st_size / 1e6


async def run(folder):
    many, megabytes = await round_trip(folder / "many", many_calls)
    large, _ = await round_trip(folder / "large", large_calls)
    return [
        ("MB of the file of 200,000 calls", megabytes, None, None),
        *((f"seconds of {name}", seconds, None, None) for name, (seconds, _, _) in many.items()),
        *((f"MB of the process of {name}", peak, None, None) for name, (_, peak, _) in many.items()),
        ("ms of the longest step among them", max(ms for _, _, ms in many.values()), "<=", 50),
        (
            "ms of the longest step with 30 MB of result and 8 of arguments",
            max(ms for *_, ms in large.values()),
            "<=",
            50,
        ),
    ]
