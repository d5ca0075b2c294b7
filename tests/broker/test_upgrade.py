"""The release that had format 1 is stopped, and today's is started on the same Redis or data folder."""

import json
import signal
import time
import tomllib

import msgspec
import psutil
import pytest

import toolq
from tests.formats import old_fleet as old
from tests.formats.old_fleet import OLD_TOOLQ, old_fleet
from tests.support.harness import ROOT, puppet
from tests.support.histories import ask, catch_up, keeper_of, trail
from tests.support.mcp_over_http import Wire
from tests.support.processes import SCRIPTS, Process, clean_environment, toolq_command
from tests.support.producers import USES_CELERY, producer
from tests.support.stored import record_of
from tests.support.waiting import PATIENCE, until
from toolq_broker.catalog.pins import read_pins
from toolq_broker.history.reader import HistoryReader
from toolq_broker.operate import audit
from toolq_core.calls import CallFilter

pytestmark = USES_CELERY


@pytest.fixture(scope="module")
def upgraded(tmp_path_factory):
    """Two workers, a registry and a gateway have started at once. What was paused still is, at first."""
    with old_fleet(tmp_path_factory.mktemp("upgraded")) as fleet:
        old.fill(fleet)
        fleet.old_pins = fleet.redis.client.hget("toolq:pins", "p").decode()
        fleet.start_worker(), fleet.start_worker("--server", "p"), fleet.start_registry()
        fleet.gateway = fleet.start_gateway()
        until(lambda: fleet.client.get(fleet.ids["running"]).state().final)
        fleet.wait_for("q")
        fleet.status_at_first, fleet.runs_at_first = fleet.status(), fleet.journal("tools/call")
        for server in ("q", "s"):
            fleet.run("resume", server)
        yield fleet


def call(fleet, name):
    return fleet.client.get(fleet.ids[name])


def tags(journal):
    return [entry["params"]["arguments"].get("tag") for entry in journal]


def test_the_version_is_above_the_old_releases():
    """With the same version, pip leaves the old release installed, and reports no error."""
    projects = [folder / "pyproject.toml" for folder in (OLD_TOOLQ.parents[1] / "source", ROOT)]
    released, todays = (tomllib.loads(path.read_text())["project"]["version"] for path in projects)
    assert [*map(int, todays.split("."))] > [*map(int, released.split("."))]


@pytest.mark.parametrize("name", ["keyed", "large", "failed", "used session"])
def test_an_ended_call_reads_as_it_did(upgraded, name):
    """The fields that have been added since have their defaults."""
    info, old_info = call(upgraded, name).info(), upgraded.old_infos[upgraded.ids[name]]
    assert (info, old_info.keys() - info.to_json().keys()) == (msgspec.convert(old_info, toolq.CallInfo), set())


def test_every_call_is_listed(upgraded):
    assert {info.id for info in upgraded.client.calls(limit=None)} >= upgraded.old_infos.keys()


def test_a_large_result_is_whole(upgraded):
    assert call(upgraded, "large").result().content[0]["text"] == "x" * old.LARGE_RESULT


def test_a_key_still_gives_its_call(upgraded):
    again = upgraded.client_of("ann").submit("mcp__p__echo", {"big": 2**70}, key="once")
    assert (again.id, again.result().structured["arguments"]) == (upgraded.ids["keyed"], {"big": 2**70})


def test_a_key_still_refuses_other_arguments(upgraded):
    with pytest.raises(toolq.KeyConflict):
        upgraded.client_of("ann").submit("mcp__p__echo", {"big": 1}, key="once")


def test_the_key_of_a_call_that_was_queued_gives_it(upgraded):
    assert upgraded.client.submit("mcp__q__echo", {"tag": "last"}, key="last").id == upgraded.ids["last"]


def test_an_interrupted_call_waits_for_a_person_and_can_be_retried(upgraded):
    assert upgraded.ids["interrupted"] in [info.id for info in upgraded.client.calls(state="interrupted")]
    call(upgraded, "interrupted").retry()
    until(lambda: upgraded.runs("interrupted") == 2)


def test_a_held_call_runs_with_its_large_arguments_once_approved(upgraded):
    assert "held" not in tags(upgraded.journal("tools/call"))
    assert call(upgraded, "held").approve()
    assert call(upgraded, "held").result().structured["arguments"]["text"] == "é" * (old.LARGE_ARGUMENT // 2)


def test_a_call_that_was_running_is_interrupted_and_not_run_again(upgraded):
    assert (call(upgraded, "running").state(), upgraded.runs("running")) == ("interrupted", 1)


def test_a_message_that_repeated_its_key_ends_with_it(upgraded):
    until(lambda: call(upgraded, "follower").state() == "interrupted")


def test_a_repeatable_call_that_was_running_runs_again(upgraded):
    upgraded.release("repeatable")
    assert (call(upgraded, "repeatable").result().text, upgraded.runs("repeatable")) == ("released repeatable", 2)


def test_servers_stay_paused(upgraded):
    paused = {server["name"] for server in upgraded.status_at_first["servers"] if server["paused"]}
    assert paused == {"q", "s"}
    assert not {"adopted", 0, "turn 0"} & set(tags(upgraded.runs_at_first))


def test_queued_calls_run_once_and_in_order(upgraded):
    call(upgraded, "last").result()
    expected = ["adopted", "first", *range(old.QUEUED + 1), "last"]
    assert [tag for tag in tags(upgraded.journal("tools/call")) if tag in expected] == expected


@pytest.mark.parametrize(("name", "tag"), [("adopted", "adopted"), ("message", "message"), ("chain", "second")])
def test_a_celery_producer_gets_its_result(upgraded, name, tag):
    with producer(upgraded) as app:
        result = app.AsyncResult(upgraded.ids[name]).get(PATIENCE)
    assert (result["structuredContent"]["arguments"]["tag"], upgraded.runs(tag)) == (tag, 1)


def test_a_message_that_was_cancelled_before_it_had_a_record_never_runs(upgraded):
    until(lambda: record_of(upgraded.redis.client, upgraded, upgraded.ids["revoked"]))
    assert (call(upgraded, "revoked").state(), upgraded.runs("revoked")) == ("cancelled", 0)


def test_a_delayed_call_still_waits_for_its_time(upgraded):
    due_ms = upgraded.redis.client.zscore("toolq:open", upgraded.ids["delayed"])
    info = call(upgraded, "delayed").info()
    assert (info.state, due_ms - info.created) == ("scheduled", pytest.approx(3_600_000, abs=PATIENCE * 1000))


def test_a_paused_agents_calls_run_when_it_resumes(upgraded):
    assert upgraded.runs("parked") == 0
    upgraded.run("resume", "--agent", "idle")
    assert not any(upgraded.client.get(each).result().is_error for each in upgraded.ids["parked"])
    assert upgraded.runs("parked") == old.PARKED


def test_a_session_that_had_not_opened_runs_in_order_in_one_process_and_closes(upgraded):
    results = [json.loads(upgraded.client.get(each).result().text) for each in upgraded.ids["in new session"]]
    expected = [f"turn {at}" for at in range(old.IN_SESSION)]
    assert [tag for tag in tags(upgraded.journal("tools/call")) if tag in expected] == expected
    [pid] = {result["pid"] for result in results}
    assert json.loads(upgraded.client.session("new").call("mcp__s__act").text)["pid"] != pid


def test_a_session_whose_state_died_with_the_old_worker_says_so(upgraded):
    with pytest.raises(toolq.SessionLost):
        call(upgraded, "in used session").result()
    assert upgraded.runs("in used session") == 0


def test_an_mcp_clients_session_goes_on(upgraded):
    wire = Wire(f"{upgraded.gateway.url}/mcp", "2025-11-25", headers={"Mcp-Session-Id": upgraded.mcp_session})
    assert wire.call("mcp__p__echo")["content"][0]["text"] == "{}"
    wire.close()


def test_pins_are_kept(upgraded):
    assert upgraded.on_link(read_pins) == {"p": upgraded.old_pins}


def test_skills_are_kept(upgraded):
    assert upgraded.client.skills.get("kept", files=True).files == {"a.txt": b"A file."}


def test_the_audit_trail_reads_as_it_did(upgraded):
    assert upgraded.audit()[: len(upgraded.old_audit)] == upgraded.old_audit


def test_the_old_audit_trail_goes_into_a_history(upgraded):
    with keeper_of(upgraded, url := f"sqlite:///{upgraded.folder}/history.db") as keeper:
        catch_up(upgraded, keeper)
    copied = [entry | {"created": None} for entry in trail(upgraded, url)[: len(upgraded.old_audit)]]
    assert copied == [entry | {"created": None} for entry in upgraded.old_audit]
    assert ask(upgraded, url, HistoryReader.find, CallFilter(state=toolq.State.FAILED)).calls


def test_a_cursor_of_the_old_audit_trail_leads_on_without_a_gap(upgraded):
    async def read(link):
        return [entry async for entry in audit.read(link, after=upgraded.old_audit[-2]["cursor"])]

    last_old, *new = upgraded.on_link(read)
    assert last_old == upgraded.old_audit[-1]
    assert upgraded.ids["running"] in [entry["id"] for entry in new]
    assert "gap" not in [entry["type"] for entry in new]


def test_nothing_is_found_damaged_or_malformed(upgraded):
    call(upgraded, "last").result()
    assert upgraded.redis.client.exists("toolq:damaged", "toolq:malformed") == 0


@pytest.mark.exhaustive
def test_it_waits_and_says_why_until_the_old_worker_and_the_old_registry_have_stopped(tmp_path):
    with old_fleet(tmp_path) as fleet:
        fleet.start_old({"p": puppet()})
        worker = fleet.start_worker()
        until(lambda: "waits for the old processes to stop: 1 worker and a registry." in worker.log)
        assert fleet.old("client().call('mcp__p__echo').text") == "{}"
        fleet.old_worker.stop()
        until(lambda: "waits for the old processes to stop: a registry." in worker.log)
        queued = fleet.old("client().submit('mcp__p__echo')")
        fleet.old_registry.stop()
        until(lambda: "Upgrading" in worker.log)
        assert fleet.client.get(queued).result().text == "{}"


@pytest.fixture(scope="module")
def still_old(tmp_path_factory):
    with old_fleet(tmp_path_factory.mktemp("old")) as fleet:
        fleet.start_old({"p": puppet()})
        yield fleet
        assert fleet.redis.client.get("toolq:format") == b"1"


@pytest.mark.exhaustive
def test_a_command_gives_up_waiting_and_says_why(still_old):
    done = still_old.run("status")
    assert done.returncode != 0
    assert "waits for the old processes to stop: 1 worker and a registry." in done.stderr


@pytest.mark.parametrize("part", ["worker", "registry"])
def test_a_process_that_waits_can_be_stopped(still_old, part):
    process = still_old.spawn(part, still_old.config)
    until(lambda: "waits for the old processes" in process.log)
    assert process.stop() == 0


@pytest.mark.exhaustive
def test_an_old_worker_that_was_frozen_through_the_upgrade_exits_and_drops_no_call(tmp_path):
    with old_fleet(tmp_path) as fleet:
        fleet.start_old({"p": puppet()})
        delayed = fleet.old("task('mcp__p__echo', {'tag': 'delayed'}).apply_async(countdown=3600)")
        fleet.until_old_state(delayed, "scheduled")
        fleet.old_registry.stop()
        fleet.old_worker.send_signal(signal.SIGSTOP)
        until(lambda: psutil.Process(fleet.old_worker.pid).status() == psutil.STATUS_STOPPED)
        # Its lease runs out, and the call falls due.
        redis, past = fleet.redis.client, int(time.time() * 1000) - 1000
        redis.zadd("toolq:leases", dict.fromkeys(redis.zrange("toolq:leases", 0, -1), past))
        redis.zadd("toolq:open", {delayed: past})
        assert fleet.client.get(delayed).state() == "scheduled"

        fleet.old_worker.send_signal(signal.SIGCONT)
        assert fleet.old_worker.wait(PATIENCE) != 0
        fleet.start_worker()
        assert (fleet.client.get(delayed).result().is_error, fleet.runs("delayed")) == (False, 1)


@pytest.mark.exhaustive
def test_toolq_up_goes_on_from_the_old_data_folder(tmp_path):
    config, data = tmp_path / "mcp.json", tmp_path / "data"
    config.write_text(json.dumps({"mcpServers": {"p": puppet()}}))
    env, up = clean_environment(TOOLQ_DATA_DIR=str(data)), ["up", config, "--port", 0, "--flower-port", 0, "--"]
    old_work = """
import subprocess, sys, toolq
with toolq.Client() as client:
    (done := client.submit("mcp__p__echo", {"tag": "done"}, key="once")).result()
    subprocess.run([sys.argv[1], "pause", "p"], check=True)
    open(sys.argv[2], "w").write(f"{done.id} {client.submit('mcp__p__echo', {'tag': 'queued'}).id}")
"""
    command = [OLD_TOOLQ, *up, OLD_TOOLQ.with_name("python"), "-c", old_work, OLD_TOOLQ, tmp_path / "ids"]
    with Process(command, tmp_path / "old.log", env=env, cwd=tmp_path) as stack:
        assert stack.wait(2 * PATIENCE) == 0, stack.log
    done, queued = (tmp_path / "ids").read_text().split()

    new_work = '"$0" result $1 && "$0" resume p >&2 && "$0" result $2'
    after = toolq_command(*up, "sh", "-c", new_work, SCRIPTS / "toolq", done, queued, env=env)
    assert (after.returncode, after.stdout) == (0, '{"tag": "done"}\n{"tag": "queued"}\n'), after.stderr
