"""Calls per second and the latency of a lone call, beside stock Celery and the SDK's client in process."""

import asyncio
import itertools
import time
from collections import defaultdict
from contextlib import AsyncExitStack
from statistics import median, quantiles

import psutil

from benchmarks.contenders import IN_FLIGHT, with_sdk, with_stock_celery, with_toolq

ROUNDS, SECONDS, LONE_CALLS = 3, 5, 400
CONTENDERS = {"toolq": with_toolq, "stock Celery": with_stock_celery, "SDK in process": with_sdk}

numbers = itertools.count()


async def checked(call):
    text = f"hello {next(numbers)}"
    started = time.perf_counter()
    if (reply := await call(text)) != text:
        raise AssertionError(f"sent {text!r}, got {reply!r}")
    return time.perf_counter() - started


async def load(call, seconds, in_flight=IN_FLIGHT):
    """Each call's latency, and the time that all took."""
    latencies, started = [], time.perf_counter()

    async def keep_calling():
        while time.perf_counter() - started < seconds:
            latencies.append(await checked(call))

    await asyncio.gather(*(keep_calling() for _ in range(in_flight)))
    return latencies, time.perf_counter() - started


def cpu_seconds(pid):
    """Of a process and its children, but for the echo server."""
    root = psutil.Process(pid)
    family = [root, *(root.children(recursive=True) if pid else ())]
    return sum(sum(each.cpu_times()[:2]) for each in family if "echo_server" not in " ".join(each.cmdline()))


async def measure(call, pids):
    pids = {"caller": None, **pids}
    before = {name: cpu_seconds(pid) for name, pid in pids.items()}
    latencies, elapsed = await load(call, SECONDS)
    cpu = {f"{name} ms": (cpu_seconds(pid) - before[name]) / len(latencies) * 1000 for name, pid in pids.items()}
    await asyncio.sleep(1)
    lone = [await checked(call) for _ in range(LONE_CALLS)]
    return {
        "calls/s": len(latencies) / elapsed,
        "loaded p99 ms": quantiles(latencies, n=100)[98] * 1000,
        "lone median ms": median(lone) * 1000,
        "lone p99 ms": quantiles(lone, n=100)[98] * 1000,
        **cpu,
    }


async def run(folder):
    samples = {name: defaultdict(list) for name in CONTENDERS}
    async with AsyncExitStack() as stack:
        running = {name: await stack.enter_async_context(start(folder)) for name, start in CONTENDERS.items()}
        for call, _ in running.values():
            await checked(call)
            await load(call, 1)
        for _, (name, (call, pids)) in itertools.product(range(ROUNDS), running.items()):
            for figure, value in (await measure(call, pids)).items():
                samples[name][figure].append(value)
    figures = {name: {figure: median(values) for figure, values in own.items()} for name, own in samples.items()}

    print(f"{IN_FLIGHT} calls in flight; the median of {ROUNDS} interleaved rounds. The last three are CPU per call.")
    heads = list(figures["toolq"])
    print(f"{'':16}" + "".join(f"{head:>16}" for head in heads))
    for name, own in figures.items():
        print(f"{name:16}" + "".join(f"{own[head]:16.2f}" if head in own else f"{'':16}" for head in heads))

    def ratio(figure, peer):
        return figures["toolq"][figure] / figures[peer][figure]

    return [
        ("calls/s, over stock Celery's", ratio("calls/s", "stock Celery"), ">=", 5),
        ("a lone call's median, over stock Celery's", ratio("lone median ms", "stock Celery"), "<=", 0.7),
        ("calls/s, over the SDK's in process", ratio("calls/s", "SDK in process"), None, None),
    ]
