"""Stops the fleet after a run, and looks for what shouldn't be left."""

from contextlib import suppress

from tests.support.processes import is_alive
from tests.support.stored import kind_of
from tests.support.waiting import until

PERMANENT_KEYS = {
    *("policy", "servers", "counters", "format", "retention", "usage", "sizes", "unmeasured", "segments", "refusals"),
    *("inlet-marks", "pulse", "offsets", "catalog", "audit", "events", "notices", "conditions", "content"),
    *("content-users", "unused-content", "partitions", "placements", "pauses-version", "skills", "token-marks"),
}
KEYS_OF_PROCESSES = {"leases", "reports", "digests", "rooms", "standby", "registry"}


def stop_and_find_leftovers(redis, services, workers, retention_seconds):
    def keys_beyond(expected):
        names = (name.decode() for node in redis.nodes for name in node.client.scan_iter(count=100))
        return (name for name in names if kind_of(name) not in expected)

    with suppress(AssertionError):
        until(lambda: not any(keys_beyond(PERMANENT_KEYS | KEYS_OF_PROCESSES)), retention_seconds + 30)
    for service in services:
        service.mend()  # it notes one that has ended by itself
        service.stop()
    with suppress(AssertionError):  # in a Cluster's partitions, the mark of the registry's last visit has to expire
        until(lambda: not any(keys_beyond(PERMANENT_KEYS)), 0 if len(redis.nodes) == 1 else 10)
    descendants = (each for worker in workers for each in worker.descendants)
    return {
        "keys left after retention": list(keys_beyond(PERMANENT_KEYS)),
        "processes left": [each for each in descendants if each.is_running() and is_alive(each.pid)],
    }


def tracebacks(processes):
    """The first of each log, with what came just before it."""
    logs = {process.log_path.name: process.log.partition("Traceback") for process in processes}
    return [f"{name}: {before[-300:]}{word}{after[:4000]}" for name, (before, word, after) in logs.items() if word]
