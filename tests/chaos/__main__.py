"""Drives calls through a fleet that keeps breaking, and checks the guarantees against a server's own ledger.

It runs in a user and network namespace of its own, so it needs no root, and no packet leaves it.
"""

import argparse
import asyncio
import os
import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

import toolq
from tests.chaos import network
from tests.chaos.callers import IN_FLIGHT, STEPS_ON, Callers, is_repeatable
from tests.chaos.faults import FAILOVERS, PLAIN_FAULTS, SENTINEL_FAULTS, Faults
from tests.support.cluster import Cluster
from tests.support.harness import DURABLE, Fleet, RedisServer
from tests.support.processes import is_alive
from tests.support.replicas import UnderSentinels
from tests.support.stored import kind_of
from tests.support.waiting import until

HERE = Path(__file__).parent
WORKERS = 3
# Longer than any fault, so that a caller which was cut off still finds its result.
RETENTION_MS = 20_000
PERMANENT_KEYS = {
    "policy",
    "servers",
    "counters",
    "format",
    "retention",
    "usage",
    "sizes",
    "unmeasured",
    "segments",
    "refusals",
    "inlet-marks",
    "pulse",
    "offsets",
    "catalog",
    "audit",
    "events",
    "notices",
    "conditions",
    "content",
    "content-users",
    "unused-content",
    "partitions",
    "placements",
    "pauses-version",
}


async def drive(faults, kinds, callers, count):
    calling = asyncio.create_task(callers.run())
    await faults.run(kinds, enough=lambda: len(callers.outcomes) >= count)
    callers.stopping = True
    await asyncio.wait([calling], timeout=120)


def check_ledger(outcomes, runs):
    """The calls that break each promise."""
    completed = {number: each for number, each in outcomes.items() if isinstance(each, toolq.Result)}
    errors = {number: each for number, each in outcomes.items() if isinstance(each, toolq.ToolqError)}
    return {
        "accepted calls that never ended": [number for number, each in outcomes.items() if each is None],
        "unrepeatable calls that ran twice": [
            number for number in runs if runs[number] > 1 and not is_repeatable(number)
        ],
        "repeatable calls that ran over three times": [number for number in runs if runs[number] > 3],
        "completed calls that aren't in the ledger": [number for number in completed if not runs[number]],
        "completed calls with another's result": [
            number for number, each in completed.items() if each.text != str(number)
        ],
        "calls that ran and whose error says they didn't": [
            n for n, each in errors.items() if runs[n] and not each.may_have_run
        ],
        "calls with an error that no fault explains": [
            f"{number}: {each.code}: {each.message}"
            for number, each in errors.items()
            if each.code != ("server_error" if is_repeatable(number) else "interrupted")
        ],
    }


def check_leftovers(redis, faults):
    def keys_beyond(expected):
        names = (name.decode() for node in redis.nodes for name in node.client.scan_iter(count=10_000))
        return [name for name in names if kind_of(name) not in expected]

    with suppress(AssertionError):
        until(
            lambda: not keys_beyond(PERMANENT_KEYS | {"leases", "reports", "digests", "rooms", "standby", "registry"}),
            RETENTION_MS / 1000 + 30,
        )
    statuses = faults.stop_all()
    with suppress(AssertionError):  # in a Cluster's partitions, the mark of the registry's last visit has to expire
        until(lambda: not keys_beyond(PERMANENT_KEYS), 0 if len(redis.nodes) == 1 else 10)
    return {
        "processes that didn't stop cleanly": [status for status in statuses if status],
        "keys left after retention": keys_beyond(PERMANENT_KEYS),
        "processes left": [
            process.pid for process in faults.processes if process.is_running() and is_alive(process.pid)
        ],
    }


def make_redis(options, folder, hosts):
    settings = ["--protected-mode", "no", "--bind", "127.0.0.1", *(host.gateway for host in hosts)]
    if not options.sentinel and not options.cluster:
        return RedisServer(folder, *DURABLE, *settings)
    for host in hosts:
        host.join_network()  # Sentinel and a Cluster name one address to all
    if options.cluster:
        return Cluster(folder, *DURABLE, *settings, "--cluster-announce-ip", hosts[0].gateway, celery_options=settings)
    return UnderSentinels(folder, *settings, replicas=2, host=hosts[0].gateway)


def main(options, folder):
    network.run("ip link set lo up")
    with ExitStack() as stack:
        hosts = [stack.enter_context(network.host(number, folder)) for number in range(WORKERS)]
        redis = make_redis(options, folder, hosts)
        stack.enter_context(redis)
        celery_url = redis.celery.url if options.cluster else None
        fleet = stack.enter_context(Fleet(folder, redis.url, namespace="", celery_url=celery_url))
        server = {"command": sys.executable, "args": ["-S", str(HERE / "ledger_server.py"), "ledger"]}
        server["reconnect"] = {"initialDelayMs": 100, "maxDelayMs": 1000}
        retention = dict.fromkeys(("resultsMs", "keysMs", "interruptedMs"), RETENTION_MS)
        fleet.configure(dict.fromkeys(IN_FLIGHT, server), retention=retention, scripts={})
        command = [sys.executable, HERE / "without_claim.py"] if options.without_claim else []
        faults, callers = Faults(fleet, redis, hosts, random.Random(options.seed), command), Callers(fleet)
        for name in (*IN_FLIGHT, "scripts"):
            fleet.wait_for(name, replicas=WORKERS)

        started = time.monotonic()
        kinds = {None: PLAIN_FAULTS, "with-others": SENTINEL_FAULTS, "alone": FAILOVERS}[options.sentinel]
        asyncio.run(drive(faults, kinds, callers, options.calls))
        runs = Counter(map(int, (folder / "ledger").read_text().split()))
        endings = Counter(getattr(each, "code", "completed") for each in callers.outcomes.values() if each)
        print(
            f"Seed {options.seed}: {len(callers.outcomes)} calls in {time.monotonic() - started:.0f} s, {dict(endings)}"
        )
        print(f"Faults: {dict(faults.done)}")
        print(f"Repeatable calls that ran again: {sum(count > 1 for n, count in runs.items() if is_repeatable(n))}")
        print(f"Calls that were handed over: {callers.handed_over}")
        print(f"Scripts that completed, each with {len(STEPS_ON)} of those calls: {callers.scripts}")
        broken = check_ledger(callers.outcomes, runs) | {"scripts that failed": callers.failed_scripts}
        if options.sentinel:
            redis.wait_until_replicated()  # a master that was killed last is still loading its copy
        if not any(broken.values()):
            broken |= check_leftovers(redis, faults)
            broken["logs with a traceback"] = [each.log[-2000:] for each in fleet.processes if "Traceback" in each.log]
    for promise, cases in broken.items():
        print(f"{len(cases):6}  {promise} {cases[:5] or ''}")
    return any(broken.values())


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--calls", type=int, default=100_000, help="at least; it ends with a whole round of faults")
parser.add_argument("--seed", type=int, default=1)
kinds_of_redis = parser.add_mutually_exclusive_group()
kinds_of_redis.add_argument(
    "--cluster", action="store_true", help="use a Cluster of three shards, and kill each in turn"
)
kinds_of_redis.add_argument(
    "--sentinel",
    choices=["with-others", "alone"],
    help="give Redis two replicas, no disk and three Sentinels, and fail it over, with the other faults or alone",
)
parser.add_argument("--without-claim", action="store_true", help="take the claim out, which must fail the check")
parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
options = parser.parse_args()
if not options.isolated:
    os.execvp("env", network.isolated(sys.executable, "-m", "tests.chaos", *sys.argv[1:], "--isolated"))
with tempfile.TemporaryDirectory() as scratch:
    sys.exit(main(options, Path(scratch)))
