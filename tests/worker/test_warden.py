"""Workers that are killed on a machine that lives on. The lease is too long to run out in any of these tests."""

import os
import signal

import psutil
import pytest

import toolq
from tests.support.harness import DURABLE, Fleet, RedisServer, puppet
from tests.support.matrix import exhaustive
from tests.support.processes import is_alive, kill_warden, warden_of
from tests.support.stored import redis_of
from tests.support.waiting import until

AN_HOUR = 3_600_000


def is_interrupted(call):
    return until(lambda: call.state() == "interrupted")


def test_a_killed_workers_call_is_interrupted_without_a_sweep(fleet):
    call = fleet.start({"p": puppet()}, leaseMs=AN_HOUR).hold("orphan")
    fleet.registry.stop()
    fleet.workers[0].kill()
    assert is_interrupted(call)


@pytest.mark.exhaustive
def test_a_killed_workers_repeatable_call_runs_on_another(fleet):
    call = fleet.start({"p": puppet()}, leaseMs=AN_HOUR).hold("again", "mcp__p__wait_safely")
    fleet.start_worker()
    fleet.workers[0].kill()
    until(lambda: fleet.runs("again") == 2)
    fleet.release("again")
    assert call.result().text == "released again"


def test_a_server_that_ignores_sigterm_is_dead_before_its_call_is_settled(fleet):
    call = fleet.start({"p": puppet(script={"stubborn": True})}, leaseMs=AN_HOUR).hold("orphan")
    pids = [*fleet.server("p")["replicas"][0]["pids"], *fleet.journal("children")[0]["pids"]]
    fleet.workers[0].kill()
    assert is_interrupted(call)
    assert not any(map(is_alive, pids))


def test_the_warden_ends_the_lease_that_replaced_a_lost_one(fleet):
    fleet.start({"p": puppet()}, leaseMs=AN_HOUR)
    first = fleet.server("p")["replicas"][0]["lease"]
    redis_of(fleet).zrem(f"{fleet.namespace}toolq:leases", first)
    until(lambda: [replica for replica in fleet.server("p")["replicas"] if replica["lease"] != first])
    call = fleet.hold("orphan")
    fleet.workers[0].kill()
    assert is_interrupted(call)


def test_a_killed_wardens_successor_ends_the_servers_and_the_lease(fleet):
    servers = {"p": puppet(script={"stubborn": True})}
    call = fleet.start(servers, leaseMs=AN_HOUR).hold("orphan")
    [server] = fleet.server("p")["replicas"][0]["pids"]
    kill_warden(fleet.workers[0])
    fleet.configure(servers | {"later": puppet()}, leaseMs=AN_HOUR)
    fleet.wait_for("later")  # the successor hears of this one only after all that came before
    fleet.workers[0].kill()
    assert is_interrupted(call)
    assert not is_alive(server)


def test_a_fork_that_holds_the_pipe_open_doesnt_hide_the_death(fleet):
    (fleet.folder / "forking.py").write_text(
        "import os, pathlib, time\n"
        "def setup(scope, config):\n"
        "    if scope.role == 'worker':\n"
        "        if not (pid := os.fork()):\n"
        "            time.sleep(600)\n"
        "            os._exit(0)\n"
        "        pathlib.Path(config['note']).write_text(str(pid))\n"
    )
    note = fleet.folder / "fork.pid"
    fleet.start({"p": puppet()}, leaseMs=AN_HOUR, plugins=[{"use": "forking:setup", "config": {"note": str(note)}}])
    fleet.callback(os.kill, fork := int(note.read_text()), signal.SIGKILL)
    call = fleet.hold("orphan")
    fleet.workers[0].kill()
    assert is_interrupted(call)
    assert is_alive(fork)


@pytest.mark.parametrize("victim", ["a worker", *exhaustive("their parent")])
def test_with_several_processes(fleet, victim):
    fleet.configure({"p": puppet()}, leaseMs=AN_HOUR)
    fleet.start_registry()
    group = fleet.start_worker("--processes", 2)
    replicas = fleet.wait_for("p", replicas=2)["replicas"]
    call = fleet.hold("orphan")
    [server] = [replica["pids"][0] for replica in replicas if replica["worker"] == call.info().worker]
    (group if victim == "their parent" else psutil.Process(server).parent()).kill()
    assert is_interrupted(call)


def test_the_warden_logs_in_with_a_password_that_its_command_line_and_the_servers_dont_show(tmp_path):
    with (
        RedisServer(tmp_path, "--requirepass", "open-sesame") as redis,
        Fleet(tmp_path, redis.url.replace("//", "//:open-sesame@")) as fleet,
    ):
        call = fleet.start({"p": puppet()}, leaseMs=AN_HOUR).hold("orphan")
        server = psutil.Process(fleet.server("p")["replicas"][0]["pids"][0])
        assert "sesame" not in str([warden_of(fleet.workers[0]).cmdline(), server.cmdline(), server.environ()])
        fleet.workers[0].kill()
        assert is_interrupted(call)


@pytest.mark.parametrize("outage", [signal.SIGKILL, *exhaustive(signal.SIGSTOP)], ids=["dead", "silent"])
def test_the_warden_gives_up_on_a_redis_that_is_down(tmp_path, outage):
    with RedisServer(tmp_path, *DURABLE) as redis, Fleet(tmp_path, redis.url) as fleet:
        warden = warden_of(fleet.start({"p": puppet()}, leaseMs=AN_HOUR).workers[0])
        redis.process.send_signal(outage)
        fleet.workers[0].kill()
        until(lambda: not is_alive(warden.pid))
        fleet.check_logs()


def test_a_lost_machines_call_waits_for_its_lease(fleet):
    call = fleet.start({"p": puppet()}, leaseMs=3000).hold("lost")
    fleet.workers[0].lose_machine()
    with pytest.raises(toolq.Interrupted, match="died or was cut off"):
        call.result()


def test_a_reload_changes_the_leases_life(fleet):
    def ms_left():
        [(_, expiry)] = redis_of(fleet, "p").zrange(f"{fleet.namespace}toolq:leases", 0, -1, withscores=True)
        return expiry - redis_of(fleet, "p").time()[0] * 1000

    fleet.start({"p": puppet()}, leaseMs=AN_HOUR)
    assert ms_left() > AN_HOUR / 2
    fleet.configure({"p": puppet()}, leaseMs=20_000)
    until(lambda: ms_left() <= 21_000)
