"""From `kill -9` of a worker until the caller of its running call hears `interrupted`."""

import time
from contextlib import suppress
from statistics import median

import toolq
from benchmarks.contenders import durable_fleet
from tests.support.harness import puppet
from tests.support.processes import Process, warden_of

ROUNDS = 5


def measure(folder, script, kill, rounds=ROUNDS):
    (folder := folder / str(time.time())).mkdir()
    seconds = []
    with durable_fleet(folder) as fleet:
        fleet.configure({"p": puppet(script=script)})
        fleet.start_registry()
        for number in range(rounds):
            worker = fleet.start_worker()
            fleet.wait_for("p")
            call = fleet.hold(f"round {number}")
            warden_mb = warden_of(worker).memory_info().rss / 1e6
            started = time.perf_counter()
            kill(worker)
            with suppress(toolq.Interrupted):
                raise AssertionError(f"the call ended with {call.result()}")
            seconds.append(time.perf_counter() - started)
    return seconds, warden_mb


async def run(folder):
    plain, warden_mb = measure(folder, {}, Process.kill)
    stubborn, _ = measure(folder, {"stubborn": True}, Process.kill)
    [lost], _ = measure(folder, {}, Process.lose_machine, rounds=1)
    return [
        (f"seconds, the median of {ROUNDS}", median(plain), None, None),
        ("seconds, at most", max(plain), "<=", 1),
        ("seconds with a server that ignores SIGTERM, at most", max(stubborn), "<=", 1),
        ("seconds when the warden is killed too, as on a lost machine", lost, "<=", 7),
        ("MB of an idle warden", warden_mb, None, None),
    ]
