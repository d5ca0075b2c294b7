"""Rules on arguments, on every way in."""

import asyncio
import json
from contextlib import ExitStack, aclosing
from functools import partial

import pytest

import toolq
from tests.support import guarded as support
from tests.support.guarded import WAYS_IN
from tests.support.harness import puppet
from tests.support.producers import USES_CELERY
from tests.support.rules import at_most, having, rule
from tests.support.stored import redis_of
from tests.support.waiting import PATIENCE, until
from toolq_broker.backend.redis_backend import RedisBackend
from toolq_broker.catalog.manifests import read_policy
from toolq_core.calls import CallRequest

pytestmark = USES_CELERY

ECHO, TYPED = "mcp__p__echo", "mcp__p__typed"
NEEDS_APPROVAL = "A large one. A call needs approval unless `count` is a number, at most 50."
AGENTS = {
    "clerk": {"allow": ["*"], "rules": [rule(unless=at_most(500))]},
    "junior": {"extends": "clerk", "rules": [rule("requireApproval", unless=at_most(50), reason="A large one")]},
    "finance": {"approves": ["*"]},
    "shopper": {
        "allow": ["*"],
        "actsFor": ["*"],
        "rules": [
            rule(tools=["mcp__shop__typed"], unless=at_most(5)),
            rule(tools=["mcp__shop__refund"], when=having(label={"type": "string", "const": "mallory"})),
            rule(tools=["mcp__shop__echo"], unless=having(region={"type": "string", "const": "north"})),
        ],
    },
}
SHOP = puppet(
    tools={
        "typed": {"as": "refund", "defaults": {"count": 6}, "fixed": {"label": "${user}"}},
        "echo": {"fixed": {"region": "${TOOLQ_TEST_REGION:-north}"}},
    }
)
STRICTER = {"clerk": {"allow": ["*"], "rules": [rule(unless=at_most(5))]}}


@pytest.fixture(scope="module", autouse=True)
def agents():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(support, "AGENTS", support.AGENTS | AGENTS)
        patch.setattr(support, "SERVERS", {"p": puppet(), "strict": puppet(validate="strict"), "shop": SHOP})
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


@pytest.mark.exhaustive
def test_a_scripts_step_is_judged(guarded):
    with guarded.reconfigured(STRICTER, scripts={}):
        guarded.wait_for("scripts", replicas=2)
        result = guarded.client_of("clerk").run(f'await call("{ECHO}", {{"count": 6, "tag": "step"}})')
    assert ("at most 5." in result.text, guarded.runs("step")) == (True, 0)


def test_the_retry_of_an_approved_call_is_held_again(guarded):
    call = held(guarded.client_of("junior").submit(ECHO, {"count": 51, "tag": "retried"}))
    with guarded.reconfigured(STRICTER):
        call.approve()
        until(lambda: call.state() == "failed")
    assert held(call.retry()).info().held_reason == NEEDS_APPROVAL
    assert guarded.runs("retried") == 0


def test_it_judges_a_default_and_matches_a_renamed_tools_old_name(guarded):
    shopper = guarded.client_of("shopper")
    assert shopper.call("mcp__shop__refund", {"count": 5}, user="ann").text
    with pytest.raises(toolq.Denied, match=r"at most 5\."):
        shopper.call("mcp__shop__refund", user="ann")


def test_it_judges_a_fixed_value_and_matches_a_renamed_tools_new_name(guarded):
    with pytest.raises(toolq.Denied, match="denied when `label`"):
        guarded.client_of("shopper").call("mcp__shop__refund", {"count": 5}, user="mallory")


def test_it_judges_a_fixed_variable_and_not_its_placeholder(guarded):
    assert not guarded.client_of("shopper").call("mcp__shop__echo").is_error


def test_toolq_call_says_that_a_rule_holds_it(guarded):
    waiting = guarded.spawn("call", ECHO, "count=51", "--agent", "junior")
    call_id = until(lambda: waiting.log.partition("`toolq approve ")[2].partition("`")[0])
    assert NEEDS_APPROVAL in waiting.log
    guarded.client.get(call_id).approve()
    assert waiting.wait(PATIENCE) == 0


def test_explain_shows_the_rules(guarded):
    lines = guarded.run("tools", "--agent", "junior", "--explain").stdout.splitlines()
    [row] = [line for line in lines if line.startswith(ECHO)]
    assert row.endswith("see agents.junior.rules.0, agents.clerk.rules.0")
    assert "agents.clerk.rules.0: a call is denied unless `count` is a number, at most 500." in lines


def test_explain_gives_the_conditions_as_json(guarded):
    tools = {tool["name"]: tool["rules"] for tool in guarded.json("tools", "--agent", "clerk", "--explain")["tools"]}
    assert tools[ECHO] == [rule(unless=at_most(500)) | {"source": "agents.clerk.rules.0"}]
    assert tools["mcp__p__act"] == []


@pytest.fixture(params=["redis", "gateway"])
def client_of(request, guarded):
    with ExitStack() as clients:

        def at_gateway(agent):
            return clients.enter_context(toolq.Client(guarded.gateway.url, token=f"token-of-{agent}"))

        yield guarded.client_of if request.param == "redis" else at_gateway


@pytest.mark.parametrize(
    ("agent", "tool", "arguments", "outcome"),
    [
        ("junior", TYPED, {"count": "50"}, "run"),
        ("junior", TYPED, {"count": "51"}, "held"),
        ("junior", TYPED, {"count": 501}, "refused"),
        ("junior", TYPED, {"count": "many"}, "refused"),
        ("junior", "mcp__strict__typed", {"count": "50"}, "refused"),
        ("junior", "mcp__p__missing", {}, "refused"),
        ("careful", ECHO, {}, "held"),
        ("idle", ECHO, {}, "refused"),
        ("shopper", "mcp__shop__refund", {"count": 5}, "refused"),  # it names no user
    ],
)
def test_a_dry_run_foretells_the_call(client_of, agent, tool, arguments, outcome):
    client = client_of(agent)
    forecast = client.dry_run(tool, arguments)
    assert forecast.outcome == outcome
    if outcome == "refused":
        with pytest.raises(toolq.ToolqError) as raised:
            client.call(tool, arguments)
        assert (raised.value.code, raised.value.message) == (forecast.code, forecast.reason)
    elif outcome == "held":
        assert held(client.submit(tool, arguments)).info().held_reason in (forecast.reason, None)
    else:
        assert json.loads(client.call(tool, arguments).text) == forecast.arguments


def test_a_dry_run_leaves_no_trace(guarded, client_of):
    before = guarded.audit(), guarded.journal("tools/call")
    for tool, count in ((ECHO, 1), (ECHO, 51), (ECHO, 501), ("mcp__p__missing", 1)):
        client_of("junior").dry_run(tool, {"count": count})
    assert (guarded.audit(), guarded.journal("tools/call")) == before


def test_one_agents_dry_runs_dont_keep_anothers_waiting(guarded):
    async def ended_before_the_other(link):
        async with aclosing(RedisBackend(link)) as backend:
            many = [asyncio.create_task(backend.dry_run(CallRequest("clerk", ECHO, {}))) for _ in range(20)]
            await asyncio.create_task(backend.dry_run(CallRequest("junior", ECHO, {})))
            ended = sum(each.done() for each in many)
            await asyncio.gather(*many)
        return ended

    assert guarded.on_link(ended_before_the_other) <= 2


def test_a_dry_run_doesnt_guess_at_a_fixed_variable(client_of):
    assert client_of("shopper").dry_run("mcp__shop__echo").outcome == "unknown"


def test_a_gateways_dry_run_shows_no_fixed_value(guarded, client_of):
    forecast = client_of("shopper").dry_run("mcp__shop__refund", {"count": 5}, user="ann")
    assert forecast.arguments == {"count": 5} | ({"label": "ann"} if client_of == guarded.client_of else {})


def test_a_gateways_dry_run_checks_the_user(guarded):
    with toolq.Client(guarded.gateway.url, token="token-of-junior") as junior, pytest.raises(toolq.Denied):
        junior.dry_run(ECHO, user="ann")


def test_toolq_call_dry_run_says_what_it_cant_know(guarded):
    done = guarded.run("call", TYPED, "count=51", "--agent", "junior", "--dry-run")
    outcome, arguments, hooks, _ = done.stdout.splitlines()
    assert (done.returncode, outcome) == (0, f"The call would be held for approval. {NEEDS_APPROVAL}")
    assert arguments == 'Its arguments: {"count":51}'
    assert hooks.startswith("Caveat: No hook was run.")


def test_toolq_call_dry_run_at_a_gateway_fails_if_the_call_would(guarded):
    env = {"TOOLQ_TOKEN": "token-of-junior"}
    done = guarded.run("call", TYPED, "count=501", "--dry-run", "--json", "--url", guarded.gateway.url, env=env)
    assert (done.returncode, json.loads(done.stdout)["code"]) == (1, "denied")


MISTAKEN = {"clerk": {"rules": [rule(tools=["mcp__p__typd", TYPED], unless=at_most(5, "cuont"))]}}
WARNINGS = [
    "agents.clerk.rules.0.tools: `mcp__p__typd` matches no tool.",
    "agents.clerk.rules.0: `cuont` isn't among the arguments of mcp__p__typed.",
]


@pytest.mark.parametrize("command", ["status", "check"])
def test_a_rule_that_matches_nothing_is_warned_of(guarded, command):
    with guarded.reconfigured(MISTAKEN):
        until(lambda: WARNINGS[1] in guarded.status()["ruleWarnings"])
        printed = guarded.run(command, *[guarded.config] * (command == "check")).stdout
    assert [each for each in WARNINGS if each in printed] == WARNINGS


def test_a_worker_cant_read_a_policy_with_a_guard_that_it_doesnt_know(guarded):
    redis, name = redis_of(guarded), f"{guarded.namespace}toolq:policy"
    document = redis.hget(name, "document")
    assert json.loads(document)[0] == ["rules"]  # no object, which is all that a worker from before rules reads
    redis.hset(name, "document", document.replace(b'["rules"]', b'["budgets"]', 1))
    try:
        with pytest.raises(toolq.ToolqError, match="can't enforce the policy's budgets"):
            guarded.on_link(partial(read_policy, unless=""))
    finally:
        redis.hset(name, "document", document)


def test_a_change_of_a_rule_is_audited(guarded):
    with guarded.reconfigured(STRICTER):
        change = guarded.audit(type="policy_changed")[-1]["changes"]["agents.clerk"]
    assert [change[when]["rules"][0]["unless"] for when in ("before", "after")] == [at_most(500), at_most(5)]
