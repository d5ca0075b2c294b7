"""What the benchmarks share: checked calls, load, and interleaved rounds."""

import asyncio
import itertools
import operator
import time
from collections import defaultdict
from contextlib import suppress
from statistics import median, quantiles

import psutil

from tests.support.harness import ROOT
from toolq_broker.redis import scripts

ROUNDS, SECONDS, LONE_CALLS = 15, 3, 400

numbers = itertools.count()


async def checked(call):
    """The seconds that it took."""
    text = f"hello {next(numbers)}"
    started = time.perf_counter()
    if (reply := await call(text)) != text:
        raise AssertionError(f"sent {text!r}, got {reply!r}")
    return time.perf_counter() - started


async def load(call, seconds, in_flight):
    """Each call's latency, and the time that all took."""
    latencies, started = [], time.perf_counter()

    async def keep_calling():
        while time.perf_counter() - started < seconds:
            latencies.append(await checked(call))

    await asyncio.gather(*(keep_calling() for _ in range(in_flight)))
    return latencies, time.perf_counter() - started


class Caller:
    """Makes and times calls in this process, with `call(text) -> text`."""

    pid = None

    def __init__(self, call):
        self.call = call

    async def load(self, seconds, in_flight):
        return await load(self.call, seconds, in_flight)

    async def lone(self, calls):
        return [await checked(self.call) for _ in range(calls)]


def p99_ms(latencies):
    return quantiles(latencies, n=100, method="inclusive")[98] * 1000


def family_total(pid, read, *, children=True):
    """Of a process and its children, but for the echo server. With no pid, of this process alone."""
    root = psutil.Process(pid)
    total = read(root)
    for child in root.children(recursive=True) if pid and children else ():
        with suppress(psutil.NoSuchProcess):  # such as Redis's, which rewrites its log and ends
            total += 0 if "echo_server" in " ".join(child.cmdline()) else read(child)
    return total


def cpu_seconds(pid):
    """With that of the children which have ended."""
    return family_total(pid, lambda process: sum(process.cpu_times()[:4]))


def resident_mb(pid, *, children=True):
    return family_total(pid, lambda process: process.memory_info().rss, children=children) / 1e6


def longest_command_ms(fleet):
    """By SLOWLOG, how long the slowest command or script since the last call took, and its name.

    The first call only starts the log.
    """
    redis, package = fleet.redis.client, ROOT / "broker/toolq_broker"
    redis.config_set("slowlog-log-slower-than", 500, "slowlog-max-len", 100_000)
    entries = redis.slowlog_get(-1)
    redis.slowlog_reset()
    entries = [entry for entry in entries if not entry["command"].startswith(b"SLOWLOG")]
    if not entries:
        return 0, "nothing"
    slowest = max(entries, key=lambda entry: entry["duration"])
    command = slowest["command"].decode(errors="replace")
    names = (str(path.relative_to(package).with_suffix("")) for path in package.rglob("*.lua"))
    # A script is sent by its digest, or the first time by its source, which starts with its name.
    known = (name for name in names if scripts.build(name, fleet.namespace).sha in command or f"'{name}'" in command)
    return slowest["duration"] / 1000, next(known, command.split()[0])


async def throughput_and_latency(caller, in_flight, pids, redis=None):
    """One round: under load, and then alone. CPU is per call under load."""

    def trips():
        return redis.client.info("stats")["total_reads_processed"] if redis else 0

    pids = {"caller": caller.pid, **pids}
    before, trips_before = {name: cpu_seconds(pid) for name, pid in pids.items()}, trips()
    latencies, elapsed = await caller.load(SECONDS, in_flight)
    cpu = {f"{name} CPU ms": (cpu_seconds(pid) - before[name]) / len(latencies) * 1000 for name, pid in pids.items()}
    loaded_trips = (trips() - trips_before) / len(latencies)
    await asyncio.sleep(0.5)
    trips_before = trips()
    lone = await caller.lone(LONE_CALLS)
    return {
        "calls/s": len(latencies) / elapsed,
        "loaded p99 ms": p99_ms(latencies),
        "lone median ms": median(lone) * 1000,
        "lone p99 ms": p99_ms(lone),
        **cpu,
        **(
            {"loaded Redis trips": loaded_trips, "lone Redis trips": (trips() - trips_before) / LONE_CALLS}
            if redis
            else {}
        ),
    }


class Medians(dict):
    """The median of each of a contender's figures."""

    def __init__(self, samples):
        super().__init__({figure: median(values) for figure, values in samples.items()})
        self.samples = samples

    def over(self, other, figure="calls/s"):
        """The median of the rounds' own ratios. The machine's speed drifts, so two medians may be from unlike times."""
        return median(map(operator.truediv, self.samples[figure], other.samples[figure]))


async def interleaved(contenders, rounds=ROUNDS):
    """Each is an async function that measures one round. Prints, and returns, their `Medians`."""
    samples = {name: defaultdict(list) for name in contenders}
    for _, (name, measure) in itertools.product(range(rounds), contenders.items()):
        for figure, value in (await measure()).items():
            samples[name][figure].append(value)
    figures = {name: Medians(own) for name, own in samples.items()}
    print(f"{f'median of {rounds} rounds':22}" + "".join(f"{name:>20}" for name in figures))
    for head in dict.fromkeys(figure for own in figures.values() for figure in own):
        print(f"{head:22}" + "".join(f"{own[head]:20,.3f}" if head in own else " " * 20 for own in figures.values()))
    return figures
