"""Stateful servers: a private connection for each session, and never a fresh state in silence."""

import json
import os
import signal
import subprocess

import pytest

import toolq
from tests.gateway.test_gateway import said
from tests.support.harness import Fleet, puppet
from tests.support.mcp_over_http import Wire
from tests.support.processes import SCRIPTS, is_alive
from tests.support.producers import USES_CELERY, producer
from tests.support.servers.remote import HttpPuppet, serving
from tests.support.stored import keys_like, redis_of
from tests.support.waiting import PATIENCE, until
from toolq_broker.calls.records import read_waiting
from toolq_broker.catalog.manifests import read_manifest
from toolq_core.calls import State

pytestmark = USES_CELERY

ACT = "mcp__s__act"


@pytest.fixture(scope="module")
def running(tmp_path_factory, redis_server):
    servers = {
        "s": puppet(sessions=True),
        "few": puppet(sessions={"max": 2}),
        "brief": puppet(sessions={"idleMs": 200}),
        "fickle": puppet(sessions=True, script={"failWhile": "broken"}),
        "p": puppet(),
    }
    with Fleet(tmp_path_factory.mktemp("sessions"), redis_server) as fleet:
        fleet.gateway = fleet.start(servers, workers=2).start_gateway()
        yield fleet
        fleet.check_logs()


def pid_of(result):
    return json.loads(result.text)["pid"]


async def is_offered_for_retry(link, call):
    return call.id in [each.id for each in await read_waiting(link, State.INTERRUPTED, 100, 0)]


@pytest.mark.cluster_too
def test_a_sessions_calls_reach_one_private_process_in_order(running):
    with running.client.session() as mine, running.client.session() as other:
        calls = [mine.submit(ACT, {"tag": "ordered", "place": place}, priority=9 - place) for place in range(10)]
        [pid] = {pid_of(call.result()) for call in calls}
        shared = {pid for replica in running.server("s")["replicas"] for pid in replica["pids"]}
        assert pid not in {pid_of(other.call(ACT)), *shared}
        assert mine.call("mcp__p__echo").text == "{}"
        last = mine.submit(ACT, {"sleep": 0.2})
    arguments = [entry["params"]["arguments"] for entry in running.journal("tools/call")]
    assert [each["place"] for each in arguments if each.get("tag") == "ordered"] == list(range(10))
    assert pid_of(last.result()) == pid
    until(lambda: not is_alive(pid))
    with pytest.raises(toolq.SessionLost):
        mine.call(ACT)


def test_every_way_in_reaches_the_same_session_and_another_agent_doesnt(running):
    pid = pid_of(running.client.call(ACT, session="shared"))
    assert json.loads(running.run("call", ACT, "--session", "shared").stdout)["pid"] == pid
    with producer(running) as app:
        tasks = [toolq.celery.signature(ACT, {"n": n}, session="shared", app=app).delay() for n in range(5)]
        assert {said(task.get(PATIENCE))["pid"] for task in tasks} == {pid}
    with Wire(f"{running.gateway.url}/mcp") as wire:
        assert said(wire.call(ACT, _meta={"toolq/session": "shared"}))["pid"] == pid
        assert said(wire.call(ACT, headers={"Toolq-Session": "shared"}))["pid"] == pid
        theirs = pid_of(running.client_of("other").call(ACT, session="shared"))
        assert theirs != pid
        assert running.run("close-session", "shared", "--agent", "other").returncode == 0
        until(lambda: not is_alive(theirs))
        assert pid_of(running.client.call(ACT, session="shared")) == pid
        wire.delete(wire.url, headers={"Toolq-Session": "shared"})
    until(lambda: not is_alive(pid))


def test_a_call_that_names_none_is_refused_by_every_way_in(running):
    with pytest.raises(toolq.SessionRequired):
        running.client.call(ACT)
    assert running.json("call", ACT)["error"]["code"] == "session_required"
    with Wire(f"{running.gateway.url}/mcp") as wire, producer(running) as app:
        assert wire.call(ACT)["_meta"]["toolq/error"]["code"] == "session_required"
        task = app.send_task("toolq.call", [ACT], queue="toolq.s")
        assert str(task.get(PATIENCE, propagate=False)).startswith("session_required")


def test_a_2025_clients_session_is_its_own_and_starts_afresh_once_told(running):
    url = f"{running.gateway.url}/mcp"
    with Wire(url, "2025-11-25") as first, Wire(url, "2025-11-25") as second:
        pid = said(first.call(ACT))["pid"]
        assert said(first.call(ACT))["pid"] == pid != said(second.call(ACT))["pid"]
        assert first.call("mcp__s__crash")["_meta"]["toolq/error"]["code"] == "interrupted"
        assert first.call(ACT)["_meta"]["toolq/error"]["code"] == "session_lost"
        fresh = said(first.call(ACT))["pid"]
        for wire in (first, second):
            wire.delete(url)
    until(lambda: not is_alive(fresh))


def test_a_stdio_client_is_one_session(running):
    request = {"jsonrpc": "2.0", "method": "tools/call", "params": {"name": ACT}}
    command = [SCRIPTS / "toolq", "gateway", "--stdio"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=running.env, text=True) as client:
        print(*(json.dumps(request | {"id": number}) for number in (1, 2)), sep="\n", file=client.stdin, flush=True)
        [pid] = {said(json.loads(client.stdout.readline())["result"])["pid"] for _ in range(2)}
        client.stdin.close()
        until(lambda: not is_alive(pid))


def test_sessions_spread_over_workers_and_at_max_a_new_one_waits(running):
    until(lambda: not any(replica["sessions"] for replica in running.server("few")["replicas"]))
    sessions = [running.client.session() for _ in range(5)]
    calls = [session.submit("mcp__few__act") for session in sessions]
    for call in calls[:4]:
        call.result()
    until(lambda: [replica["sessions"] for replica in running.server("few")["replicas"]] == [2, 2])
    assert sessions[1].call("mcp__few__echo").text == "{}"
    assert (calls[4].state(), running.server("few")["queued"]) == ("queued", 1)
    sessions[0].close()
    assert calls[4].result().text
    assert [session.close() for session in sessions] == [False, True, True, True, True]


def test_when_its_process_dies_every_later_call_is_told_until_it_is_closed(running):
    with running.client.session("fragile") as session:
        pid = pid_of(session.call(ACT))
        running_call = session.submit("mcp__s__wait_safely", {"tag": "cut short"})
        waiting = session.submit(ACT, {"tag": "behind"})
        until(lambda: running.runs("cut short"))
        os.kill(pid, signal.SIGKILL)
        with pytest.raises(toolq.Interrupted):
            running_call.result()
        assert running.on_link(is_offered_for_retry, running_call)
        for outcome in (waiting.result, lambda: session.call(ACT), waiting.retry, running_call.retry):
            with pytest.raises(toolq.SessionLost, match="Killed") as raised:
                outcome()
            assert not raised.value.may_have_run
        assert not running.on_link(is_offered_for_retry, running_call)
    assert (running.runs("cut short"), running.runs("behind")) == (1, 0)
    with running.client.session("fragile") as afresh:
        assert pid_of(afresh.call(ACT)) != pid


def test_a_name_that_is_used_again_starts_afresh_even_while_its_close_waits(running):
    with running.client.session("twice") as first:
        old = [first.submit(ACT, {"then": "closing"}), first.submit(ACT)]
    with running.client.session("twice") as second:
        new = [second.submit(ACT), second.submit(ACT)]
        old.pop().cancel()
        running.release("closing")
        assert pid_of(old[0].result()) != pid_of(new[0].result()) == pid_of(new[1].result()) == pid_of(second.call(ACT))


def test_a_retry_or_a_scheduled_call_doesnt_outlive_its_session(running):
    with producer(running) as app:
        with running.client.session("late") as session:
            with pytest.raises(toolq.ServerError):
                (failed := session.submit(ACT, {"error": "no"})).result()
            with pytest.raises(toolq.ServerError):
                (failed := failed.retry()).result()
            task = toolq.celery.signature(ACT, session="late", app=app).apply_async(countdown=3600)
            until(lambda: running.client.calls(state="scheduled"))
        with running.client.session("late") as another:
            another.call(ACT)
            with pytest.raises(toolq.SessionLost):
                failed.retry()
            redis_of(running, "s").zadd(f"{running.namespace}toolq:open", {task.id: 1})
            assert str(task.get(PATIENCE, propagate=False)).startswith("session_lost")


def test_idling_ends_the_process_but_a_long_call_doesnt(running):
    with running.client.session() as session:
        pid = pid_of(session.call("mcp__brief__act", {"sleep": 0.6}))
        until(lambda: not is_alive(pid))
        with pytest.raises(toolq.SessionLost, match="idle"):
            session.call("mcp__brief__act")


def test_a_cancelled_call_passes_the_turn_on(running):
    with running.client.session() as session:
        first, second, third = (session.submit(tool, {"tag": "turn"}) for tool in ("mcp__s__wait", ACT, ACT))
        until(lambda: running.runs("turn"))
        assert (second.cancel(), first.cancel()) == (True, True)
        assert third.result().text
    assert running.runs("turn") == 2


def test_a_session_that_no_call_reached_has_nothing_to_lose(running):
    with running.client.session() as session:
        (running.folder / "broken").touch()
        with pytest.raises(toolq.ServerUnavailable, match="status 3"):
            session.call("mcp__fickle__echo")
        (running.folder / "broken").unlink()
        with pytest.raises(toolq.InvalidArguments):
            session.call("mcp__fickle__typed")
        assert session.call("mcp__fickle__echo").text == "{}"


@pytest.mark.exhaustive
def test_on_an_http_server_each_has_its_own_mcp_session_and_is_told_when_the_server_forgets_it(fleet):
    with serving(HttpPuppet(fleet.folder)) as server:
        fleet.start({"s": {"url": f"{server.url}/mcp", "sessions": True}})
        with fleet.client.session() as mine, fleet.client.session() as other:
            for session in (mine, other, mine):
                session.call(ACT)
            first, second, third = (headers["Mcp-Session-Id"] for _, headers in server.calls)
            assert first == third != second
            server.sessions.remove(first)
            with pytest.raises(toolq.SessionLost) as raised:
                mine.call(ACT)
            assert (raised.value.may_have_run, len(server.calls)) == (False, 3)
            assert other.call(ACT).text


@pytest.mark.exhaustive
def test_a_held_call_keeps_its_place_in_its_session(guarded):
    with guarded.client_of("careful").session() as session:
        first, second = (session.submit(f"mcp__stateful__{tool}") for tool in ("echo", "act"))
        until(lambda: first.state() == "held")
        assert second.state() == "queued"
        first.approve()
        assert second.result().text
        assert first.info().finished <= second.info().started


@pytest.mark.exhaustive
def test_a_draining_worker_serves_its_sessions_and_a_dead_ones_are_lost(fleet):
    hosts = fleet.start({"s": puppet(sessions=True)}, drainTimeoutMs=600_000).workers
    sessions = [fleet.client.session() for _ in range(2)]
    pids = [pid_of(sessions[0].call(ACT))]

    hosts[0].terminate()
    fleet.wait_for_state("s", "draining")
    newcomer = sessions[1].submit(ACT)
    assert (pid_of(sessions[0].call(ACT)), newcomer.state()) == (pids[0], "queued")
    hosts.append(fleet.start_worker())
    pids.append(pid_of(newcomer.result()))
    assert f"-{hosts[1].pid}@" in newcomer.info().worker
    sessions[0].close()
    assert hosts[0].wait(PATIENCE) == 0

    hosts[1].lose_machine()
    waiting = sessions[1].submit(ACT)
    leases = f"{fleet.namespace}toolq:leases"
    for redis in (redis_of(fleet), redis_of(fleet, "s")):
        for lease in redis.zrange(leases, 0, -1):
            redis.zadd(leases, {lease: 1}, xx=True)
    with pytest.raises(toolq.SessionLost, match="worker died"):
        waiting.result()
    sessions[1].close()
    until(lambda: not is_alive(pids[1]))
    for kind in ("session", "session-calls", "hosted", "turns", "rooms"):
        until(lambda kind=kind: not keys_like(fleet.redis, f"{fleet.namespace}*toolq:{kind}:*"))


@pytest.mark.exhaustive
def test_a_worker_without_sessions_leaves_their_calls_to_one_that_has_them(fleet):
    fleet.start({"s": puppet()})
    newer = fleet.start_worker(config=fleet.configure({"s": puppet(sessions={"max": 1})}, fleet.folder / "newer.json"))
    until(lambda: fleet.on_link(read_manifest).policy.stateful)
    with (client := fleet.client_of("fresh")).session() as first, client.session() as second:
        calls = [session.submit(ACT) for session in (first, first, second)]
        calls[1].result()
        first.close()
        calls[2].result()
        assert all(f"-{newer.pid}@" in call.info().worker for call in calls)


@pytest.mark.exhaustive
def test_a_restart_a_reload_a_lost_lease_and_the_grace_period_end_a_session_aloud(fleet):
    fleet.start({"s": puppet(sessions=True, connections={"min": 0, "max": 1, "idleMs": 50})}, drainTimeoutMs=200)
    restarted, reloaded, cut_off, stopped = (fleet.client.session() for _ in range(4))
    fleet.wait_for_state("s", "idle")
    pid = pid_of(restarted.call(ACT))
    fleet.run("restart", "s")
    until(lambda: not is_alive(pid))
    pid = pid_of(reloaded.call(ACT))
    fleet.configure({"s": puppet(sessions={"max": 3, "idleMs": 600_000})}, drainTimeoutMs=200)
    until(lambda: not is_alive(pid))
    pid = pid_of(cut_off.call(ACT))
    leases = f"{fleet.namespace}toolq:leases"
    redis_of(fleet, "s").zadd(leases, dict.fromkeys(redis_of(fleet, "s").zrange(leases, 0, -1), 0))
    until(lambda: not is_alive(pid))
    stopped.call(ACT)
    assert fleet.workers[0].stop() == 0
    causes = {restarted: "was restarted", reloaded: "config changed", cut_off: "cut off", stopped: "worker stopped"}
    for session, cause in causes.items():
        with pytest.raises(toolq.SessionLost, match=cause):
            session.call(ACT)
