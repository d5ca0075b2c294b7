"""Pools that grow and shrink, and work that spreads over workers."""

import json
from collections import Counter

import psutil
import pytest

from tests.support.harness import puppet
from tests.support.processes import is_alive
from tests.support.waiting import PATIENCE, until


@pytest.fixture(scope="module")
def servers():
    return {
        "elastic": puppet(connections={"min": 1, "max": 3, "idleMs": 300}, concurrency=2),
        "dormant": puppet(connections={"min": 0, "max": 2, "idleMs": 200}),
        "shaky": puppet(
            connections={"min": 1, "max": 2},
            concurrency=1,
            script={"failWhile": "broken"},
            reconnect={"enabled": False, "initialDelayMs": 50, "maxDelayMs": 50},
        ),
        "wide": puppet(connections=3),
    }


def replica(fleet, server):
    return fleet.server(server)["replicas"][0]


def pids_that_got(fleet, tag):
    return Counter(each["pid"] for each in fleet.journal("tools/call") if each["params"]["arguments"].get("tag") == tag)


def test_a_pool_grows_with_its_backlog_up_to_max_and_shrinks_to_min(running):
    calls = [running.client.submit("mcp__elastic__wait", {"tag": "grow"}) for _ in range(8)]
    until(lambda: running.runs("grow") == 6)
    assert (list(pids_that_got(running, "grow").values()), running.server("elastic")["queued"]) == ([2, 2, 2], 2)
    running.release("grow")
    assert all(call.result() for call in calls)
    until(lambda: sum(map(is_alive, pids_that_got(running, "grow"))) == 1 == replica(running, "elastic")["connections"])
    assert (replica(running, "elastic")["state"], replica(running, "elastic")["lastError"]) == ("connected", None)


def test_with_min_0_an_idle_server_has_no_process_and_the_next_call_starts_it(running):
    generation, pids = running.client.tools().generation, set()
    for _ in range(2):
        running.wait_for_state("dormant", "idle")
        assert not any(map(is_alive, pids))
        assert "mcp__dormant__act" in running.client.tools()
        pids.add(json.loads(running.client.call("mcp__dormant__act").text)["pid"])
    assert (len(pids), running.client.tools().generation) == (2, generation)


def test_a_connection_that_failed_to_open_doesnt_stop_the_pool_from_growing(running):
    (running.folder / "broken").touch()
    calls = [running.client.submit("mcp__shaky__wait", {"tag": "shaky"}) for _ in range(2)]
    until(lambda: replica(running, "shaky")["lastError"])
    (running.folder / "broken").unlink()
    until(lambda: running.runs("shaky") == 2)
    assert all(call.cancel() for call in calls)


def test_calls_go_to_the_least_busy_connection(running):
    until(lambda: replica(running, "wide")["connections"] == 3)
    calls = [running.client.submit("mcp__wide__wait", {"tag": "even"}) for _ in range(6)]
    until(lambda: running.runs("even") == 6)
    assert list(pids_that_got(running, "even").values()) == [2, 2, 2]
    assert all(call.cancel() for call in calls)


def test_no_worker_hoards_and_those_that_join_take_their_share(fleet):
    fleet.start({"p": puppet(concurrency=3)})
    calls = [fleet.client.submit("mcp__p__wait", {"tag": "shared"}) for _ in range(10)]
    until(lambda: fleet.runs("shared") == 3)
    assert fleet.server("p")["queued"] == 7

    crew = fleet.start_worker("--processes", 2, "--name", "crew")
    until(lambda: fleet.runs("shared") == 9)
    running = {worker["name"].partition("@")[0]: worker["running"] for worker in fleet.status()["workers"]}
    assert (running["crew-1"], running["crew-2"], fleet.server("p")["queued"]) == (3, 3, 1)

    family = [process.pid for process in psutil.Process(crew.pid).children(recursive=True)]
    crew.terminate()
    until(lambda: sum(each["state"] == "draining" for each in fleet.server("p")["replicas"]) == 2)
    fleet.release("shared")
    assert all(call.result() for call in calls)
    assert crew.wait(PATIENCE) == 0
    until(lambda: not any(map(is_alive, family)))


def test_one_of_several_processes_that_dies_is_replaced(fleet):
    def workers():
        return {child for child in psutil.Process(crew.pid).children() if "worker" in child.cmdline()}

    fleet.configure({"p": puppet()})
    fleet.start_registry()
    crew = fleet.start_worker("--processes", 2)
    fleet.wait_for("p", replicas=2)
    dead, survivor = workers()
    dead.kill()
    until(lambda: len(fleet.journal("start")) == 3)
    assert (dead in workers(), survivor in workers(), len(workers())) == (False, True, 2)


def test_processes_that_cant_start_end_the_command(running):
    done = running.run("worker", running.config, "--processes", 2, "--server", "typo")
    assert (done.returncode, "no enabled server named 'typo'" in done.stderr) == (2, True)
