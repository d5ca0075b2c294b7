"""Drives calls through a fleet that keeps breaking, and checks the guarantees against a server's own ledger.

It runs in a user and network namespace of its own, so it needs no root, and no packet leaves it.
"""

import argparse
import asyncio
import gc
import logging
import os
import random
import resource
import shutil
import signal
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path

import uvloop

from tests.chaos import faults as kinds
from tests.chaos import leftovers, network, parts, report
from tests.chaos.accounts import Accounts
from tests.chaos.callers import AGENTS, BUSY, QUIET, SERVERS, Callers
from tests.chaos.evidence import Evidence
from tests.chaos.faults import Faults
from tests.support.cluster import Cluster
from tests.support.harness import DURABLE, Fleet, RedisServer
from tests.support.processes import start_forking
from tests.support.replicas import UnderSentinels
from tests.support.stored import tag_of
from toolq_broker.redis.address import Address
from toolq_core.names import SCRIPTS_SERVER

HERE = Path(__file__).parent
WORKERS = 3
GATEWAYS = 2
# Longer than any few faults in a row, so that a caller which was cut off still finds its result. Together with the
# short audit trail, it keeps Redis small however long the run is, so that a replica is soon copied and a slot moved.
RETENTION_SECONDS = 30
AUDIT_ENTRIES = 30_000
PROGRESS_SECONDS = 60
# The fleet keeps two pipes for each process that it has ever forked.
OPEN_FILES = 16_384


def make_redis(options, folder, hosts):
    settings = ["--protected-mode", "no", "--bind", "127.0.0.1", *(host.gateway for host in hosts)]
    if not options.sentinel and not options.cluster:
        return RedisServer(folder, *DURABLE, *settings)
    for host in hosts:
        host.join_network()  # Sentinel and a Cluster name one address to all
    if options.cluster:
        own = ["--cluster-announce-ip", hosts[0].gateway, "--cluster-require-full-coverage", "no"]
        return Cluster(folder, *DURABLE, *settings, *own, replicas=1, celery_options=settings)
    return UnderSentinels(folder, *settings, replicas=2, host=hosts[0].gateway)


def configure(fleet, in_flight):
    server = {"command": sys.executable, "args": ["-S", str(HERE / "ledger_server.py"), "ledger", "--signed"]}
    server["reconnect"] = {"initialDelayMs": 100, "maxDelayMs": 1000}
    busy = server | {"args": [*server["args"], "--in-waves"]}
    busy["concurrency"] = in_flight // 2 // WORKERS  # the other half of the calls is the backlog
    retention = dict.fromkeys(("resultsMs", "keysMs", "interruptedMs"), RETENTION_SECONDS * 1000)
    retention["auditEntries"] = AUDIT_ENTRIES
    fleet.configure(dict.fromkeys(BUSY, busy) | {QUIET: server}, agents=AGENTS, retention=retention, scripts={})


def store_and_its_faults(options, redis, fleet):
    if options.cluster:
        busy, others = ([tag_of(fleet, name) for name in names] for names in (BUSY, (QUIET, SCRIPTS_SERVER)))
        return parts.ClusterStore(redis, busy, others), kinds.RESTARTS | kinds.FAILOVERS | kinds.MOVES
    if options.sentinel:
        return parts.SentinelStore(redis), kinds.FAILOVERS
    return parts.Store(redis), kinds.RESTARTS


async def drive(count, callers, accounts, faults, evidence):
    """Goes on until there have been enough calls and every kind of fault, or until a promise is broken."""

    def has_failed():
        return any(accounts.broken.values())

    def is_enough():
        return calling.done() or has_failed() or (accounts.ended >= count and faults.has_tried_all)

    def is_spared(part):
        """Every script must complete, and one fails by design when three workers in a row die under it."""
        return isinstance(part, parts.Worker) and callers.has_endangered_script

    async def watch(task, is_over=lambda: False):
        nonlocal progress_at
        while not task.done() and not is_over():
            await asyncio.wait([task], timeout=0.5)
            accounts.check()
            callers.stopping |= has_failed()  # more calls would push the evidence out of the audit trail
            await evidence.print_new(callers.link)
            if time.monotonic() >= progress_at:
                report.print_progress(time.monotonic() - started, accounts, faults)
                progress_at += PROGRESS_SECONDS

    async with callers:
        started = time.monotonic()
        progress_at = started + PROGRESS_SECONDS
        calling = asyncio.create_task(callers.run())
        try:
            await watch(breaking := asyncio.create_task(asyncio.to_thread(faults.run, is_enough, is_spared)))
            breaking.result()
            callers.stopping = True
            await watch(calling, is_over=has_failed)  # a call that stays open breaks a promise in the end
            if calling.done():
                calling.result()
        finally:
            calling.cancel()
            await asyncio.wait([calling])
        return time.monotonic() - started


def run(options, folder):
    """Returns the cases that break each promise."""
    network.run("ip link set lo up")
    with ExitStack() as stack:
        hosts = [stack.enter_context(network.host(number, folder)) for number in range(WORKERS)]
        redis = stack.enter_context(make_redis(options, folder, hosts))
        fleet = stack.enter_context(Fleet(folder, redis, namespace=""))
        accounts = stack.enter_context(closing(Accounts(folder)))
        configure(fleet, options.in_flight)
        command = [sys.executable, HERE / "without_claim.py"] if options.without_claim else []
        workers = [parts.Worker(fleet, number, host, command) for number, host in enumerate(hosts)]
        gateways, registry = [parts.Gateway(fleet, number) for number in range(GATEWAYS)], parts.Registry(fleet)
        for name in (*SERVERS, SCRIPTS_SERVER):
            fleet.wait_for(name, replicas=WORKERS)
        store, of_store = store_and_its_faults(options, redis, fleet)
        services = [*gateways, *workers, registry]
        for part in (*services, store):
            part.mend()

        targets = [(of_store, [store])]
        if options.sentinel != "alone":
            targets += [(kinds.OF_WORKERS, workers), (kinds.OF_GATEWAYS, gateways), (kinds.OF_REGISTRY, [registry])]
        faults = Faults(targets, random.Random(options.seed), folder / "faults")
        address = Address.parse(fleet.url, fleet.namespace).with_celery_at(fleet.celery_url)
        callers = Callers(fleet, address, [each.url for each in gateways], accounts, options.in_flight)
        evidence = Evidence(folder, accounts, faults)
        gc.freeze()
        gc.set_threshold(50_000)  # each collection goes over the calls in flight, and finds little
        seconds = uvloop.run(drive(options.calls, callers, accounts, faults, evidence))
        report.print_summary(options.seed, seconds, accounts, callers, faults)

        broken = accounts.broken | report.never_happened(accounts, faults)
        if not any(accounts.broken.values()):
            broken |= leftovers.stop_and_find_leftovers(redis, services, workers, RETENTION_SECONDS)
            accounts.check()  # a call may have run after its caller had heard of its end
            uvloop.run(evidence.print_new(link=None))
        broken["processes that didn't start, run or stop cleanly"] = [
            complaint for service in services for complaint in service.complaints
        ]
        broken["logs with a traceback"] = leftovers.tracebacks(fleet.processes)
    return broken


def main(options):
    os.environ["NO_PROXY"] = os.environ["no_proxy"] = "*"
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))  # so the fleet is stopped then too
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, OPEN_FILES)), hard))
    folder = Path(tempfile.mkdtemp(prefix="chaos-", dir=options.folder)).absolute()
    print(f"The logs, the ledger, the calls and the faults go to {folder}, which stays if the run fails.", flush=True)
    logging.getLogger("toolq").addHandler(handler := logging.FileHandler(folder / "callers.log"))
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    start_forking()  # or much of the CPU would go to the imports of the processes that replace the dead
    report.print_verdict(broken := run(options, folder))
    if any(broken.values()):
        print(f"The run failed. See {folder}.")
        return 1
    shutil.rmtree(folder)
    return 0


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--calls", type=int, default=100_000, help="at least; it goes on until it has had every fault")
parser.add_argument("--in-flight", type=int, default=2000, help="the open calls to each busy server; 100 or more")
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--folder", type=Path, help="where to make the run's folder; by default, among the temporary ones")
kinds_of_redis = parser.add_mutually_exclusive_group()
kinds_of_redis.add_argument(
    "--cluster",
    action="store_true",
    help="use a Cluster of three shards with a replica each, and restart them, fail them over and move their slots",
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
sys.exit(main(options))
