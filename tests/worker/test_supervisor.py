import json
import signal
import sys
from itertools import pairwise

import anyio
import pytest
from hypothesis import given
from hypothesis import strategies as st

import toolq
from tests.support.harness import PUPPET, puppet
from tests.support.processes import is_alive
from tests.support.waiting import PATIENCE, until
from toolq_config.server_settings import Reconnect
from toolq_worker.pools.supervisor import Supervisor, backoff_ms
from toolq_worker.process.warden import ProcessSurvived

QUICK_PROBES = {"intervalMs": 100, "timeoutMs": 500}


def pid_of(fleet, server="p"):
    return json.loads(fleet.client.call(f"mcp__{server}__act").text)["pid"]


@given(st.floats(1, 1e6), st.floats(1, 1000), st.integers(1, 10_000))
def test_the_delay_doubles_up_to_its_bound(initial, factor, failures):
    policy = Reconnect(initialDelayMs=initial, maxDelayMs=initial * factor)
    full = min(initial * 2 ** min(failures - 1, 20), initial * factor)
    assert 0.8 * full <= backoff_ms(policy, failures) <= full


async def supervise(lifetimes, **policy):
    """The states that it goes through. A lifetime of None fails to connect, and an exception is raised."""
    states, lifetimes, finished = [], iter(lifetimes), anyio.Event()

    async def attempt(connected):
        if (lifetime := next(lifetimes, finished)) is finished:
            finished.set()
            await anyio.sleep_forever()
        if isinstance(lifetime, float):
            connected()
            await anyio.sleep(lifetime)
        raise lifetime if isinstance(lifetime, Exception) else OSError("down")

    def on_change():
        states.append(supervisor.state.value)
        if supervisor.state == "disabled" and supervisor.next_retry is None:
            finished.set()

    reconnect = Reconnect(**{"initialDelayMs": 1, "retryAfterMs": None} | policy)
    supervisor = Supervisor(attempt, reconnect, reconnect.retry_after_ms, on_change)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(supervisor.run)
        await finished.wait()
        tasks.cancel_scope.cancel()
    return " ".join(state for state in states if state != "connecting")


@pytest.mark.parametrize(
    ("lifetimes", "policy", "states"),
    [
        ([None] * 9, {"maxAttempts": 3}, "backoff backoff disabled"),
        ([0.0] * 9, {"maxAttempts": 2}, "connected backoff connected disabled"),
        ([0.02] * 3, {"maxAttempts": 2, "maxDelayMs": 10}, "connected backoff connected backoff connected backoff"),
        ([0.0] * 9, {"enabled": False}, "connected disabled"),
        ([None] * 3, {"maxAttempts": 2, "retryAfterMs": 1}, "backoff disabled backoff"),
        ([ProcessSurvived(), None], {"retryAfterMs": 1}, "disabled"),
    ],
)
async def test_the_state_machine(lifetimes, policy, states):
    assert await supervise(lifetimes, **policy) == states


def test_a_crash_interrupts_only_what_was_in_flight_and_the_server_comes_back(fleet):
    generation = fleet.start({"p": puppet()}).client.tools().generation
    unsafe, safe = fleet.hold("unsafe"), fleet.hold("safe", "mcp__p__wait_safely")
    with pytest.raises(toolq.Interrupted, match="status 7") as caught:
        fleet.client.call("mcp__p__crash")
    assert caught.value.may_have_run
    fleet.release("safe")
    assert safe.result().text == "released safe"
    assert (unsafe.state(), fleet.runs("unsafe"), fleet.runs("safe")) == ("interrupted", 1, 2)
    assert fleet.client.tools().generation == generation


def test_a_repeatable_call_that_kills_its_server_fails_after_three_attempts(fleet):
    with pytest.raises(toolq.ServerError, match="3 attempts") as caught:
        fleet.start({"p": puppet()}).client.call("mcp__p__crash_safely", {"tag": "poison"})
    assert caught.value.may_have_run
    assert fleet.runs("poison") == 3


def test_a_server_that_cant_start_is_explained_and_delays_no_other(fleet):
    reconnect = {"initialDelayMs": 50, "maxAttempts": 4}
    fleet.configure(
        {
            "exits": puppet(script={"exit": True, "stderr": "no licence"}, reconnect=reconnect),
            "hangs": puppet(script={"startSeconds": 600}, startupTimeoutMs=600_000),
            "slow": puppet(script={"startSeconds": 600}, startupTimeoutMs=200, reconnect={"enabled": False}),
            "missing": {"command": "no-such-command", "reconnect": {"enabled": False}},
            "unset": puppet(env={"KEY": "${NOT_SET_ANYWHERE}"}),
            "p": puppet(),
        }
    )
    fleet.start_worker()
    fleet.start_registry()
    fleet.wait_for("p")
    assert not fleet.client.call("mcp__p__echo").is_error
    causes = {
        "exits": "status 3",
        "slow": "startupTimeoutMs",
        "missing": "'no-such-command' was not found",
        "unset": "NOT_SET_ANYWHERE",
    }
    for name, cause in causes.items():
        assert cause in fleet.wait_for_state(name, "disabled")["lastError"]
    assert fleet.server("hangs")["state"] == "connecting"
    status = fleet.run("status").stdout
    assert all(part in status for part in ("attempt 4, next retry in", "last error:", "stderr: no licence"))
    until(lambda: "disabled" in fleet.client.tools().unavailable["exits"])
    with pytest.raises(toolq.ServerUnavailable, match="no licence"):
        fleet.client.call("mcp__exits__echo")


def test_calls_wait_during_backoff_fail_once_it_is_disabled_and_restart_revives_it(fleet):
    broken = fleet.folder / "broken"
    reconnect = {"initialDelayMs": 400, "maxAttempts": 4, "retryAfterMs": None}
    fleet.start({"p": puppet(script={"failWhile": str(broken)}, reconnect=reconnect)})
    broken.touch()
    with pytest.raises(toolq.Interrupted):
        fleet.client.call("mcp__p__crash")
    waiting = fleet.client.submit("mcp__p__echo")
    with pytest.raises(toolq.ServerUnavailable, match="disabled"):
        waiting.result()
    assert len(fleet.client.tools()) == 0
    starts = [entry["time"] for entry in fleet.journal("start")]
    assert [later - earlier for earlier, later in pairwise(starts)][-1] >= 0.8 * 1.6
    broken.unlink()
    assert fleet.run("restart", "p").returncode == 0
    fleet.wait_for("p")
    assert waiting.retry().result().text == "{}"


def test_fail_on_startup_error_ends_the_worker(fleet):
    fleet.configure(
        {"p": puppet(script={"exit": True, "stderr": "no licence"}, failOnStartupError=True), "q": puppet()}
    )
    done = fleet.run("worker", fleet.config)
    assert done.returncode == 1
    assert "Server 'p' didn't start" in done.stderr
    assert "no licence" in done.stderr
    assert not [entry for entry in fleet.journal("start") if is_alive(entry["pid"])]


def test_restart_lets_calls_finish_and_never_overlaps_two_copies(fleet):
    old = pid_of(fleet.start({"p": puppet(script={"stubborn": True})}))
    call = fleet.hold("busy")
    fleet.run("restart", "p")
    fleet.wait_for_state("p", "draining")
    fleet.release("busy")
    assert call.result().text == "released busy"
    until(lambda: len(fleet.journal("start")) == 2)
    assert not any(map(is_alive, [old, *fleet.journal("children")[0]["pids"]]))
    assert pid_of(fleet) != old


def test_a_server_that_stops_answering_is_replaced(fleet):
    old = pid_of(fleet.start({"p": puppet(healthCheck=QUICK_PROBES)}))
    fleet.client.call("mcp__p__act", {"deaf": True})
    until(lambda: not is_alive(old))
    assert "health probe" in until(lambda: fleet.server("p")["lastError"])
    assert pid_of(fleet) != old


def test_a_deaf_server_is_replaced_though_calls_keep_coming(fleet):
    old = pid_of(fleet.start({"p": puppet(healthCheck=QUICK_PROBES, toolCallTimeoutMs=700)}))
    fleet.client.call("mcp__p__act", {"deaf": True})
    until(lambda: fleet.client.submit("mcp__p__echo") and not is_alive(old))


@pytest.mark.exhaustive
def test_a_server_that_is_busy_with_a_call_is_left_alone(fleet):
    fleet.start({"p": puppet(script={"oneThread": True}, healthCheck={"intervalMs": 100, "timeoutMs": 1000})})
    old = json.loads(fleet.client.call("mcp__p__act", {"sleep": 3}).text)["pid"]
    assert fleet.journal("ping")
    assert pid_of(fleet) == old


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM])
def test_no_process_outlives_its_worker(fleet, ending):
    script = f"'{sys.executable}' -S '{PUPPET}' '{{\"stubborn\": true}}'; true"
    fleet.start({"p": {"command": "sh", "args": ["-c", script]}})
    pids = [*fleet.server("p")["replicas"][0]["pids"], pid_of(fleet), *fleet.journal("children")[0]["pids"]]
    assert sum(map(is_alive, set(pids))) == 4
    fleet.workers[0].stop(ending)
    until(lambda: not any(map(is_alive, pids)), PATIENCE if ending == signal.SIGKILL else 0)


def test_a_dead_server_is_noticed_though_its_children_hold_its_pipes(fleet):
    with pytest.raises(toolq.Interrupted):
        fleet.start({"p": puppet(script={"stubborn": True})}).client.call("mcp__p__crash")
    until(lambda: not any(map(is_alive, fleet.journal("children")[0]["pids"])))


def test_calls_spread_over_a_pools_connections(fleet):
    fleet.start({"p": puppet(connections=3, concurrency=1)})
    calls = [fleet.hold(f"c{n}") for n in range(3)]
    assert len({entry["pid"] for entry in fleet.journal("tools/call")}) == 3
    assert {call.state() for call in calls} == {"running"}


def test_a_child_gets_only_its_own_environment_and_no_shell(fleet):
    fleet.env |= {"MINE": "for-p", "THEIRS": "for-q", "TZ": "UTC"}
    entry = puppet(env={"A": "${MINE}", "B": "$(touch pwned); `id`", "C": "${ABSENT:-fallback}"})
    seen = json.loads(fleet.start({"p": entry, "q": puppet(env={"D": "${THEIRS}"})}).client.call("mcp__p__act").text)
    assert seen["env"].items() >= {"A": "for-p", "B": "$(touch pwned); `id`", "C": "fallback", "TZ": "UTC"}.items()
    assert not seen["env"].keys() & {"MINE", "THEIRS", "D", "TOOLQ_REDIS_URL"}
    assert seen["cwd"] == str(fleet.folder)


def test_secrets_are_masked_everywhere_and_never_reach_redis(fleet, redis_server):
    secret = 'sk-live  "0123456789'
    fleet.env["TOKEN"] = secret
    fleet.start({"p": puppet(env={"API_TOKEN": "${TOKEN}"}, reconnect={"enabled": False})})
    with pytest.raises(toolq.ServerError, match=r"bad \*\*\*"):
        fleet.client.call("mcp__p__act", {"error": f"bad {secret}", "stderr": f"using {secret}\n"})
    with pytest.raises(toolq.Interrupted, match=r"using \*\*\*"):
        fleet.client.call("mcp__p__crash")
    fleet.wait_for_state("p", "disabled")
    shown = [fleet.run("status").stdout, fleet.run("logs", "p").stdout, fleet.workers[0].log]
    assert all("using ***" in text for text in shown)
    reports = [
        redis_server.client.hgetall(name) for name in redis_server.client.keys(f"{fleet.namespace}toolq:reports:*")
    ]
    assert secret not in repr([shown, reports, fleet.status()])
    assert str(PUPPET) not in repr(reports)
