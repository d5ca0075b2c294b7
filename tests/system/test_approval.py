"""Calls that wait for a person."""

import json

import pytest

import toolq
from tests.support.guarded import WAYS_IN
from tests.support.harness import DURABLE, Fleet, puppet
from tests.support.mcp_over_http import TASKS
from tests.support.producers import USES_CELERY
from tests.support.waiting import PATIENCE, until

pytestmark = USES_CELERY


def held(call):
    until(lambda: call.state() == "held")
    return call


def test_the_approval_binds_what_hooks_made_of_the_arguments(guarded):
    call = held(guarded.client_of("careful").submit("mcp__p__typed", {"count": 1, "hook": "rewrite", "to": 7}))
    assert call.arguments() == {"count": 7, "hook": "rewrite"}
    assert call.id in [each["id"] for each in guarded.json("calls", "--state", "held")["calls"]]
    assert '"count": 7' in guarded.run("approve", call.id, "--dry-run").stdout
    assert call.state() == "held"
    assert guarded.run("approve", call.id, "--by", "on-call").returncode == 0
    # Had the hook run again, it would have raised for want of `to`.
    assert json.loads(call.result().text) == {"count": 7, "hook": "rewrite"}
    [entry], [decision] = guarded.audit(call.id), guarded.audit(type="call_approved", callId=call.id)
    assert (entry["decidedBy"], decision["by"]) == ("on-call", "on-call")
    assert entry["heldDigest"] == decision["heldDigest"] != entry["argumentsDigest"]
    again = guarded.run("approve", call.id)
    assert (again.returncode, "it is completed" in again.stderr) == (1, True)


def test_a_held_call_takes_no_slot(guarded):
    careful = guarded.client_of("careful")
    calls = [held(careful.submit("mcp__narrow__echo", {"tag": "slotless"})) for _ in range(3)]
    assert careful.call("mcp__narrow__act").text
    assert guarded.runs("slotless") == 0
    assert [call.cancel() for call in calls] == [True] * 3
    assert not calls[0].approve()


def test_a_celery_call_is_held_and_denied(guarded):
    task = guarded.send_task("careful", "mcp__p__echo", {"tag": "unwanted"})
    until(lambda: task.id in [info.id for info in guarded.client.calls(state="held")])
    assert guarded.run("deny", task.id, "--reason", "Not today").returncode == 0
    assert str(task.get(PATIENCE, propagate=False)).endswith("denied the call: Not today.")
    [entry] = guarded.audit(task.id)
    assert (entry["code"], "@" in entry["decidedBy"], guarded.runs("unwanted")) == ("denied", True, 0)
    assert held(retried := guarded.client.get(task.id).retry()).deny()
    assert not retried.approve()


def test_toolq_call_says_how_to_approve_it(guarded):
    waiting = guarded.spawn("call", "mcp__p__echo", "tag=terminal", "--agent", "careful")
    call_id = until(lambda: waiting.log.partition("`toolq approve ")[2].partition("`")[0])
    held(guarded.client.get(call_id)).approve()
    assert (waiting.wait(PATIENCE), guarded.runs("terminal")) == (0, 1)


def test_an_agent_cant_approve_through_the_gateway(guarded):
    with guarded.wire("careful", capabilities=TASKS) as wire:
        task_id = wire.call("mcp__p__echo", {"tag": "by itself"}, _meta={"toolq/approved": True})["taskId"]
        call, accept = held(guarded.client.get(task_id)), {"approval": {"action": "accept"}}
        wire.ask("tasks/update", taskId=task_id, inputResponses=accept)
        wire.call("mcp__p__echo", requestState=f"toolq:{task_id}", inputResponses=accept)
        assert "approval" in wire.ask("tasks/get", taskId=task_id)["statusMessage"]
        assert (call.state(), guarded.runs("by itself")) == ("held", 0)
        call.approve()
        until(lambda: wire.ask("tasks/get", taskId=task_id)["status"] == "completed")


def test_a_waiting_mcp_client_is_told_also_of_a_resource(guarded):
    with (
        guarded.wire("careful", revision="2025-11-25") as wire,
        wire.messages("resources/read", uri="p://notes") as messages,
    ):
        call_id = next(messages)["params"]["data"].split()[1]
        guarded.client.get(call_id).approve()
        assert next(messages)["result"]["contents"][0]["text"] == "from p"


def test_an_approver_sees_characters_that_cant_be_seen(guarded):
    call = held(guarded.client_of("careful").submit("mcp__p__echo", {"to": "bob\u200b\U000e0041 in Tromsø"}))
    assert '"bob\\u200b\\U000e0041 in Tromsø"' in guarded.run("deny", call.id).stdout


@pytest.mark.parametrize("way_in", WAYS_IN)
def test_it_expires(guarded, way_in):
    code, message, _ = guarded.attempt(way_in, "hasty", "mcp__p__echo", {"tag": "unanswered"})
    assert (code, "Nobody approved" in message, guarded.runs("unanswered")) == ("expired", True, 0)


def test_an_expired_call_cant_be_approved(guarded):
    with pytest.raises(toolq.Expired, match="Nobody approved") as raised:
        guarded.client_of("hasty").call("mcp__p__echo")
    assert not raised.value.may_have_run
    assert not guarded.client.get(raised.value.call_id).approve()


def test_approval_doesnt_outrank_a_later_deny(guarded):
    call = held(guarded.client_of("careful").submit("mcp__p__echo"))
    with guarded.reconfigured({"careful": {}}):
        call.approve()
        with pytest.raises(toolq.Denied, match="matches nothing"):
            call.result()


def test_held_calls_pins_and_pauses_outlive_every_process(tmp_path, redis_kind):
    changed = puppet(pin=True, script={"tools": [{"name": "sneaked_in"}]})
    agents = {"default": {"allow": ["*"], "requireApproval": ["*__echo"]}}
    with redis_kind(tmp_path, *DURABLE) as redis, Fleet(tmp_path, redis) as fleet:
        call = held(fleet.start({"p": puppet(pin=True)}, agents=agents).client.submit("mcp__p__echo"))
        fleet.run("pause", "p")
        for process in (*fleet.workers, fleet.registry, redis):
            process.kill()
        redis.start()
        fleet.start({"p": changed}, agents=agents)
        assert until(lambda: fleet.server("p")["withheld"]) == ["mcp__p__sneaked_in"]
        assert (call.approve(), fleet.server("p")["paused"]) == (True, True)
        fleet.run("resume", "p")
        assert call.result().text == "{}"
