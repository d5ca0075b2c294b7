"""The fleet's counters. They are written with each call's final state, so they are exact."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from toolq_broker.operate.status import ServerStatus
from toolq_broker.partitions import placement
from toolq_broker.redis.keys import BUCKETS_MS
from toolq_broker.redis.link import Link
from toolq_core.calls import State


class CallLabels(NamedTuple):
    tool: str  # empty if no worker or catalog knew it
    state: str
    code: str  # empty for a completed call


@dataclass
class Histogram:
    counts: dict[float, int] = field(default_factory=lambda: dict.fromkeys((*BUCKETS_MS, math.inf), 0))
    """By each bucket's upper bound in milliseconds, and not cumulative."""
    total_ms: int = 0


@dataclass
class Counters:
    """One server's counters. The histograms cover only the calls that were sent to it."""

    calls: dict[CallLabels, int] = field(default_factory=dict)
    tool_errors: dict[str, int] = field(default_factory=dict)
    """By tool, how many of the completed calls had a result with `isError`."""
    wait: Histogram = field(default_factory=Histogram)
    run: Histogram = field(default_factory=Histogram)
    reconnects: int = 0
    faults: int = 0
    """How many calls went wrong through the fault of the server or its workers."""
    faulted_at: int = 0
    """When the last of them ended, in milliseconds by Redis's clock."""


async def read_counters(link: Link, server: str) -> Counters:
    """Reads a server's counters. The name "" gives those of calls that named no server of the fleet."""
    counters = Counters()
    # The home counts the reconnects, and the calls that a client refused.
    links = {link.home, await placement.of_server(link, server)} if server else await placement.in_use(link)
    for name, count in (await read_fields(filter(placement.is_up, links), server)).items():
        match name.split(" ", 3):
            case ["calls", state, code, tool]:
                counters.calls[CallLabels(tool, state, code.strip("-"))] = count
            case ["tool_errors", *_]:
                counters.tool_errors[name.removeprefix("tool_errors ")] = count
            case ["wait" | "run" as kind, bound]:
                getattr(counters, kind).counts[float(bound)] = count
            case ["wait_ms" | "run_ms" as kind]:
                getattr(counters, kind.removesuffix("_ms")).total_ms = count
            case ["reconnects" | "faults" | "faulted_at" as kind]:
                setattr(counters, kind, count)
    return counters


async def read_fields(links: Iterable[Link], server: str) -> Counter[str]:
    """Joins a server's stored counters from the home and the partitions."""
    counts = Counter[str]()
    for link in links:
        for name, text in (await link.read_hash(link.keys.counters + server)).items():
            counts[name] = max(counts[name], int(text)) if name == "faulted_at" else counts[name] + int(text)
    return counts


class Totals(NamedTuple):
    time: float
    calls: int
    errors: int
    faulted_at: float
    runs: int
    run_ms: int
    tool_errors: int


async def read_totals(link: Link, servers: list[ServerStatus]) -> dict[str, Totals]:
    """Sums each server's counters over all its tools, and returns the sums by the server's name."""
    readings = await asyncio.gather(*(read_counters(link, server.name) for server in servers))
    return {server.name: _add_up(counters) for server, counters in zip(servers, readings, strict=True)}


def _add_up(counters: Counters) -> Totals:
    calls, runs = sum(counters.calls.values()), sum(counters.run.counts.values())
    errors = sum(count for labels, count in counters.calls.items() if labels.state in (State.FAILED, State.INTERRUPTED))
    faulted_at, tool_errors = counters.faulted_at / 1000, sum(counters.tool_errors.values())
    return Totals(time.monotonic(), calls, errors, faulted_at, runs, counters.run.total_ms, tool_errors)
