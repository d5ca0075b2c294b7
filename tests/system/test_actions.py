"""An operator's actions on the command line. Each reports what really happened."""

import pytest

import toolq
from tests.support.harness import Fleet, RedisServer, puppet
from tests.support.waiting import until
from toolq_broker.backend.redis_backend import RedisBackend
from toolq_broker.calls.records import read_waiting
from toolq_broker.operate.actions import Approve

AGENTS = {"default": {"allow": ["*"]}, "watched": {"allow": ["*"], "requireApproval": ["*"]}}


def bill(verb):
    return {"name": "bill", "description": f"顧客の請求書を{verb}します。"}


@pytest.fixture(scope="module")
def running(tmp_path_factory, redis_server):
    servers = {"p": puppet(), "pinned": puppet(pin=True, script={"tools": [bill("作成")]})}
    with Fleet(tmp_path_factory.mktemp("fleet"), redis_server) as fleet:
        yield fleet.start(servers, agents=AGENTS)
        fleet.check_logs()


@pytest.fixture(scope="module")
def late(running):
    tags = ("alone", "in bulk", "forced")
    return dict(zip(tags, running.answer_late(*tags), strict=True))


def held(fleet):
    call = fleet.client_of("watched").submit("mcp__p__echo")
    until(lambda: call.state() == "held")
    return call


def waiting(fleet):
    return [info.id for info in fleet.on_link(read_waiting, toolq.State.INTERRUPTED, 100)]


def test_a_dismissed_call_is_audited_and_waits_no_longer(running):
    call = running.interrupt("dismissed")
    assert call.id in waiting(running)
    assert running.run("dismiss", call.id, "--by", "ann", "--reason", "The bank has it").stderr == "Dismissed.\n"
    [entry] = running.audit(type="call_dismissed", callId=call.id)
    assert (entry["by"], entry["message"]) == ("ann", "The bank has it")
    assert (call.state(), call.info().dismissed_by) == ("interrupted", "ann")
    assert call.id not in waiting(running)
    assert call.id not in running.run("retry", "--state", "interrupted", "--dry-run").stdout
    assert "if need be" not in running.run("show", call.id).stdout
    again = running.run("dismiss", call.id)
    assert (again.returncode, "it was dismissed by ann" in again.stderr) == (1, True)


@pytest.mark.exhaustive
def test_only_an_interrupted_call_can_be_dismissed(running):
    done = running.run("dismiss", running.client.call("mcp__p__echo").call_id)
    assert (done.returncode, "isn't interrupted: it is completed" in done.stderr) == (1, True)


@pytest.mark.exhaustive
def test_a_late_results_outcome_isnt_called_unknown(running, late):
    done = running.run("result", late["alone"].id)
    assert "released alone" in done.stderr
    assert "unknown" not in done.stderr


def test_retry_shows_a_late_result_and_doesnt_run_the_tool_again(running, late):
    done = running.run("retry", late["alone"].id)
    assert done.returncode == 1
    assert "A retry runs it a second time. The result:\nreleased alone" in done.stderr
    assert late["alone"].info().retried_as is None


@pytest.mark.exhaustive
def test_a_list_marks_a_late_result_and_a_bulk_retry_leaves_it_alone(running, late):
    call = late["in bulk"]
    [line] = [line for line in running.run("calls", "--state", "interrupted").stdout.splitlines() if call.id in line]
    assert line.endswith("interrupted, has a late result")
    running.set_paused("server", "p", True)  # so that the other tests' calls don't crash it again
    assert f"Call {call.id} wasn't retried" in running.run("retry", "--state", "interrupted").stderr
    for retry in running.client.calls(state="queued"):
        running.client.get(retry.id).cancel()
    running.set_paused("server", "p", False)
    assert call.info().retried_as is None


@pytest.mark.exhaustive
def test_force_retries_despite_a_late_result(running, late):
    [retry] = running.json("retry", late["forced"].id, "--force")["calls"]
    assert running.client.get(retry["id"]).result().text == "released forced"
    assert running.runs("forced") == 2


def test_an_approval_of_other_arguments_than_the_held_ones_is_refused(running):
    call = held(running)
    with pytest.raises(toolq.ToolqError, match="other arguments than those that were shown"):
        running.on_link(lambda link: Approve(call.id, digest="0" * 64).perform(RedisBackend(link), "ann"))
    assert call.state() == "held"


def test_a_held_call_says_when_it_expires(running):
    info = held(running).info()
    assert 3_600_000 <= info.held_until - info.created < 3_700_000


def test_the_audit_says_that_a_risk_is_a_guess(running):
    running.release("sure")
    calls = running.client.call("mcp__p__echo"), running.client.call("mcp__p__wait_safely", {"tag": "sure"})
    entries = [running.audit(each.call_id)[0] for each in calls]
    assert [(each["risk"], each["riskSource"]) for each in entries] == [("read", "guess"), ("read", "annotations")]


def test_accept_quotes_the_changed_word_and_says_that_no_registry_publishes_it(running):
    running.client.call("mcp__pinned__act", {"tools": [bill("削除")], "announce": 1})
    until(lambda: running.server("pinned")["withheld"])
    running.registry.stop()
    done = running.run("accept", "pinned")
    assert '+  "description": "顧客の請求書を削除します。",\n? added: 削除\n' in done.stdout
    assert "the tools stay withheld until a registry publishes it. None is running" in done.stderr
    assert running.json("accept", "pinned")["published"] is False
    running.registry = running.start_registry()
    until(lambda: not running.server("pinned")["withheld"])


@pytest.mark.exhaustive
def test_a_push_says_that_no_registry_publishes_it(fleet):
    (fleet.folder / "tidy").mkdir()
    (fleet.folder / "tidy/SKILL.md").write_text("---\nname: tidy\ndescription: Tidies\n---\nTidy it.\n")
    assert "only once a registry runs" in fleet.run("skills", "push", fleet.folder / "tidy").stderr


@pytest.mark.exhaustive
def test_an_approval_that_redis_doesnt_confirm_is_said_to_be_unknown(tmp_path):
    with RedisServer(tmp_path) as redis, Fleet(tmp_path, redis) as fleet:
        call = held(fleet.start({"p": puppet()}, agents=AGENTS))
        redis.client.client_pause(100_000, all=False)  # reads go on
        done = fleet.run("approve", call.id)
        assert (done.returncode, f"It isn't known whether call {call.id} was approved" in done.stderr) == (1, True)
