"""The whole fleet's metrics, for Prometheus. They are read from Redis, so every endpoint gives the same ones.

Labels are bounded by the config and the catalog: servers, catalogued tools, states, error codes and Redis's masters.
"""

import asyncio
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate
from typing import NamedTuple, get_args

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from toolq_broker.operate.counters import Counters, Histogram, read_counters
from toolq_broker.operate.refused_configs import Service
from toolq_broker.operate.replication import Replication
from toolq_broker.operate.status import UNREACHABLE, FleetStatus, ServerStatus, read_status
from toolq_broker.redis.link import Link
from toolq_core.calls import State
from toolq_core.fleet import ServerState

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


_SERVER_GAUGES: dict[str, tuple[str, Callable[[ServerStatus], float]]] = {
    "server_up": ("1 if a worker can run its calls", lambda each: each.is_up),
    "server_paused": ("1 while it is paused", lambda each: each.paused),
    "backlog": ("Calls that wait for a worker", lambda each: each.queued),
    "oldest_wait_seconds": ("The age of the call that has waited longest", lambda each: each.oldest_wait_ms / 1000),
    "connections": ("Shared connections, on all workers", lambda each: sum(one.connections for one in each.replicas)),
    "slots": ("Calls that those can run at once", lambda each: sum(one.slots for one in each.replicas)),
    "sessions": ("Open sessions, each with its connection", lambda each: sum(one.sessions for one in each.replicas)),
    "tools": ("Tools that it lists", lambda each: each.tools),
    "withheld_tools": ("Tools that wait for `toolq accept`", lambda each: len(each.withheld)),
}


class _Reading(NamedTuple):
    status: FleetStatus
    counters: Mapping[str, Counters]

    def collect(self) -> Iterator[Metric]:
        yield from _fleet_gauges(self.status)
        yield from _storage_gauges(self.status)
        yield from _replication_gauges(self.status.replication)
        yield from _history_gauges(self.status)
        yield from _webhook_metrics(self.status)
        yield from _server_gauges(self.status.servers)
        yield from _counted(self.counters)


async def exposition(link: Link) -> bytes:
    status = await read_status(link)
    names = ["", *(server.name for server in status.servers if server.state != UNREACHABLE)]
    counters = await asyncio.gather(*(read_counters(link, name) for name in names))
    return await asyncio.to_thread(generate_latest, _Reading(status, dict(zip(names, counters, strict=True))))


def _fleet_gauges(status: FleetStatus) -> Iterator[Metric]:
    yield GaugeMetricFamily("toolq_generation", "The number of the current tool generation", status.generation)
    yield GaugeMetricFamily("toolq_registry_up", "1 if a registry leads", status.registry)
    yield GaugeMetricFamily("toolq_workers", "Workers that have a lease", len(status.workers))
    running = sum(worker.running for worker in status.workers)
    yield GaugeMetricFamily("toolq_running_calls", "Calls that workers have taken", running)
    yield GaugeMetricFamily("toolq_held_calls", "Calls that wait for approval", status.held)
    yield GaugeMetricFamily("toolq_waiting_scripts", "Scripts that wait for their steps", status.waiting)
    yield GaugeMetricFamily("toolq_paused_agents", "Agents that are paused", len(status.paused_agents))
    meaning = "Processes that have refused a change to their config, and run on an earlier one"
    refused = GaugeMetricFamily("toolq_refused_configs", meaning, labels=["service"])
    for service in get_args(Service):
        refused.add_metric([service], sum(each.service == service for each in status.refused_configs))
    yield refused


def _storage_gauges(status: FleetStatus) -> Iterator[Metric]:
    usage = status.storage
    yield GaugeMetricFamily("toolq_budget_bytes", "The most that the fleet stores in Redis", usage.budget)
    stored = GaugeMetricFamily("toolq_stored_bytes", "What it stores now", labels=["kind"])
    shares = GaugeMetricFamily("toolq_share_bytes", "The most that one kind may take", labels=["kind"])
    for gauge, by_kind in ((stored, usage.bytes), (shares, usage.shares)):
        for kind, size in by_kind.items():
            gauge.add_metric([kind], size)
        yield gauge
    meaning = "When a damaged record or key was last found, or 0"
    yield GaugeMetricFamily("toolq_damage_timestamp_seconds", meaning, status.damage[-1].time if status.damage else 0)


def _replication_gauges(masters: list[Replication]) -> Iterator[Metric]:
    healthy = GaugeMetricFamily("toolq_redis_replicas", "A Redis master's healthy replicas", labels=["node"])
    wanted = GaugeMetricFamily("toolq_redis_replicas_wanted", "How many it should have at least", labels=["node"])
    for master in masters:
        healthy.add_metric([master.node], master.healthy)
        wanted.add_metric([master.node], master.wanted)
    yield from (healthy, wanted)


def _history_gauges(status: FleetStatus) -> Iterator[Metric]:
    if not (history := status.history):
        return
    for name, meaning, value in (
        ("up", "1 if a registry leads and reaches the history's database", status.registry and not history.error),
        ("lag_seconds", "The age of the oldest audit entry that the history lacks", history.lag_seconds),
        ("lag_entries", "Audit entries that the history has yet to get", history.lag_entries),
        ("bytes", "About how much the history takes", history.bytes),
        ("gap_timestamp_seconds", "When the history last missed entries, or 0", history.last_gap / 1000),
    ):
        yield GaugeMetricFamily(f"toolq_history_{name}", meaning, value)


def _webhook_metrics(status: FleetStatus) -> Iterator[Metric]:
    labels = ["webhook"]
    lag = GaugeMetricFamily(
        "toolq_webhook_lag_seconds", "The age of the oldest notice that it failed on", labels=labels
    )
    dropped = CounterMetricFamily("toolq_webhook_dropped", "Notices that it never got", labels=labels)
    for webhook in status.webhooks:
        lag.add_metric([webhook.receiver], webhook.lag_seconds)
        dropped.add_metric([webhook.receiver], webhook.dropped)
    yield from (lag, dropped)


def _server_gauges(servers: list[ServerStatus]) -> Iterator[Metric]:
    for name, (meaning, value_of) in _SERVER_GAUGES.items():
        gauge = GaugeMetricFamily(f"toolq_{name}", meaning, labels=["server"])
        for server in servers:
            gauge.add_metric([server.name], value_of(server))
        yield gauge
    meaning = "Workers that host it, by its state there"
    replicas = GaugeMetricFamily("toolq_replicas", meaning, labels=["server", "state"])
    for server in servers:
        counts = Counter(replica.state for replica in server.replicas)
        for state in sorted(set(ServerState) - {ServerState.REMOVED}):
            replicas.add_metric([server.name, state.value], counts[state])
    yield replicas


def _counted(by_server: Mapping[str, Counters]) -> Iterator[Metric]:
    calls = CounterMetricFamily("toolq_calls", "Calls that have ended", labels=["server", "tool", "state", "code"])
    totals = CounterMetricFamily("toolq_server_calls", "Calls that have ended, of any tool", labels=["server", "state"])
    tool_errors = CounterMetricFamily("toolq_tool_errors", "Results with isError", labels=["server", "tool"])
    faults = CounterMetricFamily("toolq_faults", "Calls that a server or its workers let down", labels=["server"])
    reconnects = CounterMetricFamily("toolq_reconnects", "Connections that were made again", labels=["server"])
    wait = HistogramMetricFamily("toolq_wait_seconds", "From a call's acceptance to its claim", labels=["server"])
    run = HistogramMetricFamily("toolq_run_seconds", "From a call's claim to its end", labels=["server"])
    for server, counters in by_server.items():
        for labels, count in sorted(counters.calls.items()):
            calls.add_metric([server, *labels], count)
        # A tool's series starts at 0, so that its first error shows as an increase.
        completed = (labels.tool for labels in counters.calls if labels.state == State.COMPLETED)
        for tool, count in sorted((dict.fromkeys(completed, 0) | counters.tool_errors).items()):
            tool_errors.add_metric([server, tool], count)
        if server:
            # A series that first appears at 1 shows no increase, so these totals are there from the start.
            for state in filter(lambda each: each.final, State):
                total = sum(count for labels, count in counters.calls.items() if labels.state == state)
                totals.add_metric([server, state.value], total)
            faults.add_metric([server], counters.faults)
            reconnects.add_metric([server], counters.reconnects)
            _add_histogram(wait, server, counters.wait)
            _add_histogram(run, server, counters.run)
    yield from (calls, totals, tool_errors, faults, reconnects, wait, run)


def _add_histogram(family: HistogramMetricFamily, server: str, histogram: Histogram) -> None:
    bounds = ("+Inf" if bound == math.inf else str(bound / 1000) for bound in histogram.counts)
    buckets = list(zip(bounds, accumulate(histogram.counts.values()), strict=True))
    family.add_metric([server], buckets, histogram.total_ms / 1000)
