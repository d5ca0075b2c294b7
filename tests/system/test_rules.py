"""Rules on arguments, on every way in."""

import json

import pytest

import toolq
from tests.support import guarded as support
from tests.support.guarded import WAYS_IN
from tests.support.producers import USES_CELERY
from tests.support.rules import at_most, rule
from tests.support.waiting import until

pytestmark = USES_CELERY

ECHO, TYPED = "mcp__p__echo", "mcp__p__typed"
NEEDS_APPROVAL = "A large one. A call needs approval unless `count` is a number, at most 50."
AGENTS = {
    "clerk": {"allow": ["*"], "rules": [rule(unless=at_most(500))]},
    "junior": {"extends": "clerk", "rules": [rule("requireApproval", unless=at_most(50), reason="A large one")]},
    "finance": {"approves": ["*"]},
}
STRICTER = {"clerk": {"allow": ["*"], "rules": [rule(unless=at_most(5))]}}


@pytest.fixture(scope="module", autouse=True)
def agents():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(support, "AGENTS", support.AGENTS | AGENTS)
        yield


def held(call):
    until(lambda: call.state() == "held")
    return call


@pytest.mark.cluster_too
@pytest.mark.parametrize("way_in", WAYS_IN)
def test_a_denial_says_what_would_be_allowed(guarded, way_in):
    code, message, _ = guarded.attempt(way_in, "junior", ECHO, {"count": 501, "tag": "too much"})
    assert (code, guarded.runs("too much")) == ("denied", 0)
    assert message.endswith("with these arguments. A call is denied unless `count` is a number, at most 500.")


@pytest.mark.parametrize("way_in", WAYS_IN)
def test_a_call_within_the_rules_runs(guarded, way_in):
    assert guarded.attempt(way_in, "junior", ECHO, {"count": 50, "tag": way_in}) == (None, None, None)
    assert guarded.runs(way_in) == 1


def test_a_rule_leaves_other_tools_and_agents_alone(guarded):
    assert guarded.client_of("junior").call("mcp__p__act").text
    assert guarded.client_of("root").call(ECHO, {"count": 501}).text


def test_a_rule_hides_no_tool(guarded):
    def listed_for(agent):
        with guarded.wire(agent) as wire:
            return wire.ask("tools/list")["tools"]

    assert listed_for("junior") == listed_for("root")
    assert ECHO in guarded.client_of("junior").tools()


def test_it_judges_what_leniency_made_of_the_arguments(guarded):
    assert json.loads(guarded.client_of("clerk").call(TYPED, {"count": "500"}).text) == {"count": 500}
    assert guarded.attempt("client", "clerk", TYPED, {"count": "501"})[0] == "denied"


def test_it_judges_what_hooks_made_of_the_arguments(guarded):
    assert guarded.attempt("client", "clerk", TYPED, {"count": 1, "hook": "rewrite", "to": 501})[0] == "denied"
    assert guarded.attempt("client", "clerk", TYPED, {"count": 501, "hook": "rewrite", "to": 1})[0] is None


@pytest.mark.cluster_too
def test_a_held_call_runs_once_it_is_approved(guarded):
    call = held(guarded.client_of("junior").submit(ECHO, {"count": 51, "tag": "large"}))
    assert (call.info().held_reason, guarded.runs("large")) == (NEEDS_APPROVAL, 0)
    assert f"Why it is held: {NEEDS_APPROVAL}" in guarded.run("approve", call.id).stdout
    assert json.loads(call.result().text)["count"] == 51
    assert guarded.audit(call.id)[0]["heldReason"] == NEEDS_APPROVAL


def test_an_approver_at_the_gateway_is_told_why(guarded):
    call = held(guarded.client_of("junior").submit(ECHO, {"count": 51}))
    with toolq.Client(guarded.gateway.url, token="token-of-finance") as finance:
        assert finance.get(call.id).info().held_reason == NEEDS_APPROVAL


def test_a_celery_call_is_held(guarded):
    task = guarded.send_task("junior", ECHO, {"count": 51})
    until(lambda: task.id in [info.id for info in guarded.client.calls(state="held")])


def test_a_rule_holds_for_a_call_that_was_queued_before_it(guarded):
    guarded.set_paused("agent", "clerk", True)
    call = guarded.client_of("clerk").submit(ECHO, {"count": 6})
    with guarded.reconfigured(STRICTER):
        guarded.set_paused("agent", "clerk", False)
        with pytest.raises(toolq.Denied, match=r"at most 5\."):
            call.result()


def test_approval_doesnt_outrank_a_later_rule_that_denies(guarded):
    call = held(guarded.client_of("junior").submit(ECHO, {"count": 51}))
    with guarded.reconfigured(STRICTER):
        assert call.approve()
        with pytest.raises(toolq.Denied, match=r"at most 5\."):
            call.result()


def test_the_retry_of_an_approved_call_is_held_again(guarded):
    call = held(guarded.client_of("junior").submit(ECHO, {"count": 51, "tag": "retried"}))
    with guarded.reconfigured(STRICTER):
        call.approve()
        until(lambda: call.state() == "failed")
    assert held(call.retry()).info().held_reason == NEEDS_APPROVAL
    assert guarded.runs("retried") == 0


def test_a_change_of_a_rule_is_audited(guarded):
    with guarded.reconfigured(STRICTER):
        change = guarded.audit(type="policy_changed")[-1]["changes"]["agents.clerk"]
    assert [change[when]["rules"][0]["unless"] for when in ("before", "after")] == [at_most(500), at_most(5)]
