"""Upgrading what the release with format 1 stored: 200,000 calls, and then a few of the largest."""

import time

from benchmarks.contenders import EVERYSEC, IN_FLIGHT, echo_entry
from benchmarks.measuring import longest_command_ms
from tests.formats.old_fleet import old_fleet
from tests.support.harness import puppet
from tests.support.waiting import until
from toolq_broker.storage.usage import read_usage

ENDED, QUEUED, AT_ONCE = 100_000, 100_000, 5000
RESULT_BYTES, ARGUMENT_BYTES = 30_000_000, 8_000_000


def many_calls(fleet):
    """The ended ones have keys."""
    fleet.start_old({"echo": echo_entry(concurrency=IN_FLIGHT)})
    for start in range(0, ENDED, AT_ONCE):
        fleet.old(f"submit_many('mcp__echo__echo', range({start}, {start + AT_ONCE}), has_keys=True)")
    until(lambda: not fleet.redis.client.exists("toolq:open"), 600)
    fleet.run_old("pause", "echo")
    for _ in range(0, QUEUED, AT_ONCE):
        fleet.old(f"submit_many('mcp__echo__echo', range({AT_ONCE}), has_keys=False)")
    fleet.old_registry.stop()
    return ENDED + QUEUED


def large_calls(fleet):
    """A result, a late result, a queued call's arguments, and those of a Celery message in front of another call."""
    fleet.start_old({"p": puppet()})
    fleet.until_old_state(fleet.old(f"client().submit('mcp__p__act', {{'size': {RESULT_BYTES}}})"), "completed")
    fleet.until_old_state(late := fleet.old("client().submit('mcp__p__crash')"), "interrupted")
    fleet.redis.client.hset(f"toolq:call:{late}", "late_result", b'{"text":"%b"}' % (b"x" * RESULT_BYTES))
    fleet.run_old("pause", "p")
    fleet.old_registry.stop()
    fleet.old(f"task('mcp__p__echo', {{'text': 'x' * {ARGUMENT_BYTES}}}).delay()")
    fleet.old(f"client().submit('mcp__p__echo', {{'text': 'x' * {ARGUMENT_BYTES}}})")
    return 3


def upgrade(folder, fill):
    with old_fleet(folder, *EVERYSEC) as fleet:
        calls, redis = fill(fleet), fleet.redis.client
        fleet.old_worker.stop()
        until(lambda: not redis.info("persistence")["aof_rewrite_in_progress"])
        before = redis.info("memory")["used_memory"]
        redis.config_set("maxmemory", before // 2)
        longest_command_ms(fleet)
        started = time.perf_counter()
        counted = sum(fleet.on_link(read_usage).bytes.values())
        seconds = time.perf_counter() - started
        longest_ms, _ = longest_command_ms(fleet)
        after = redis.info("memory")["used_memory"]
        if (found := len(redis.keys("toolq:record:*"))) != calls:
            raise AssertionError(f"{found} of {calls} calls are there")
        print(f"{calls:,} calls: Redis used {before / 1e6:.0f} MB, then {after / 1e6:.0f}; {counted / 1e6:.0f} counted")
        return seconds, longest_ms


async def run(folder):
    (seconds, many_ms), (_, large_ms) = upgrade(folder / "many", many_calls), upgrade(folder / "large", large_calls)
    return [
        ("seconds to upgrade 200,000 calls on a full Redis", seconds, None, None),
        ("ms of the longest step among them", many_ms, "<=", 50),
        ("ms of the longest step with a 30 MB result and 8 MB of arguments", large_ms, "<=", 50),
    ]
