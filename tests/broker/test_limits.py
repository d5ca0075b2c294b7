"""Rates, caps and the brake, across two workers."""

import asyncio
from contextlib import ExitStack

import pytest

import toolq
from tests.support.guarded import WAYS_IN
from tests.support.harness import puppet
from tests.support.producers import USES_CELERY
from tests.support.stored import changing, record_key, redis_of
from tests.support.waiting import until

pytestmark = USES_CELERY


def test_a_servers_rate_holds_in_every_window_across_workers(guarded):
    root = guarded.client_of("root")
    calls = [root.submit("mcp__paced__echo") for _ in range(12)]
    assert [call.result().text for call in calls] == ["{}"] * 12
    starts = sorted(call.info().started for call in calls)
    assert min(later - earlier for earlier, later in zip(starts, starts[5:], strict=False)) >= 1000


def test_calls_that_are_never_sent_dont_use_a_servers_rate(guarded):
    window = f"{guarded.namespace}toolq:server-rate:1000:paced"
    refused = [guarded.send_task("idle", "mcp__paced__echo") for _ in range(7)]
    until(lambda: all(task.ready() for task in refused))
    guarded.client_of("root").call("mcp__paced__echo")
    counted = {place.split()[1].decode() for place in redis_of(guarded, "paced").zrange(window, 0, -1)}
    assert counted.isdisjoint(task.id for task in refused)


@pytest.mark.exhaustive
def test_each_attempt_counts_against_a_servers_rate(fleet):
    fleet.start({"p": puppet(rate="2/h")})
    with pytest.raises(toolq.Expired, match="rate"):
        fleet.client.call("mcp__p__crash_safely", {"tag": "again"}, queue_timeout=3)
    assert fleet.runs("again") == 2


def test_a_new_rate_doesnt_wait_out_the_old_ones_span(guarded):
    until(lambda: guarded.attempt("client", "slow", "mcp__p__look")[0])
    with guarded.reconfigured({"slow": {"allow": ["*"], "rate": "1/m", "maxPending": 1}}):
        # Two servers have prompts, and listing them is one request.
        assert len(guarded.client_of("slow").prompts()) == 2
        assert guarded.attempt("client", "slow", "mcp__p__look")[2] <= 60


def test_an_agents_streams_and_subscriptions_are_bounded(guarded):
    with guarded.wire("brisk", "/mcp/p", revision="2025-11-25") as wire, ExitStack() as streams:
        opened = [streams.enter_context(wire.stream("GET", f"{guarded.gateway.url}/events")) for _ in range(17)]
        assert [response.status_code for response in opened] == [200] * 16 + [429]
        answers = [wire.ask("resources/subscribe", uri=f"p://{number:02000}") for number in range(40)]
        assert (answers[0], "as many subscriptions" in answers[-1]["message"]) == (None, True)
        wire.ask("resources/unsubscribe", uri=f"p://{0:02000}")
        assert wire.ask("resources/subscribe", uri=f"p://{40:02000}") is None


@pytest.mark.parametrize("way_in", WAYS_IN)
def test_an_agents_rate_refuses_with_a_time_to_retry(guarded, way_in):
    guarded.attempt("client", "slow", "mcp__p__look")
    code, message, retry_after = guarded.attempt(way_in, "slow", "mcp__p__look", {"tag": "too soon"})
    assert (code, "its rate" in message, guarded.runs("too soon")) == ("rate_limited", True, 0)
    assert 2700 < retry_after <= 3600


async def test_a_rate_counts_a_burst_and_frees_itself(guarded):
    async with guarded.async_client(agent="brisk") as client:
        await client.tools()
        outcomes = await asyncio.gather(
            *(client.call("mcp__p__look", key=str(n)) for n in range(5)), return_exceptions=True
        )
        assert [type(each) for each in outcomes] == [toolq.Result] * 3 + [toolq.RateLimited] * 2
        assert (await client.call("mcp__p__look", key="0")).call_id == outcomes[0].call_id  # no new call, so no charge
        await asyncio.sleep(outcomes[-1].retry_after + 0.01)
        await client.call("mcp__p__look", key="4")


def test_max_pending_refuses_one_agent_until_a_call_ends(guarded):
    capped = guarded.client_of("capped")
    open_calls = [capped.submit("mcp__p__wait", {"tag": "pending"}) for _ in range(2)]
    for way_in in WAYS_IN:
        code, message, retry_after = guarded.attempt(way_in, "capped", "mcp__p__look")
        assert (code, "maxPending" in message, retry_after) == ("rate_limited", True, 1)
    assert guarded.attempt("client", "root", "mcp__p__look")[0] is None
    open_calls[0].cancel()
    assert guarded.attempt("celery", "capped", "mcp__p__look")[0] is None
    guarded.release("pending")
    open_calls[1].result()


def test_a_paused_agents_calls_wait_and_hold_up_no_other(guarded):
    assert guarded.run("pause", "--agent", "root", "--by", "on-call").returncode == 0
    try:
        root = guarded.client_of("root")
        waiting = [root.submit("mcp__narrow__echo", {"tag": "parked"}) for _ in range(4)]
        waiting.append(guarded.send_task("root", "mcp__narrow__echo", {"tag": "parked"}))
        assert guarded.client_of("capped").call("mcp__narrow__echo").text == "{}"
        with pytest.raises(toolq.Expired, match="paused"):
            root.call("mcp__narrow__echo", queue_timeout=0.1)
        assert waiting.pop(1).cancel()
        assert (guarded.runs("parked"), guarded.status()["pausedAgents"]) == (0, ["root"])
    finally:
        guarded.run("resume", "--agent", "root")
    assert all(root.get(call.id).result() for call in waiting)
    assert guarded.runs("parked") == 4
    assert guarded.audit(type="paused", agent="root")[-1]["by"] == "on-call"
    assert guarded.audit(type="resumed", agent="root")


def test_a_paused_server_finishes_what_runs_and_its_queue_timeout_stands_still(guarded):
    root = guarded.client_of("root")
    running = root.submit("mcp__vault__wait", {"tag": "under way"})
    until(lambda: guarded.runs("under way"))
    guarded.run("pause", "vault")
    try:
        waiting = root.submit("mcp__vault__echo", {"tag": "braked"})
        redis = redis_of(guarded, "vault")
        redis.execute_command(*changing(record_key(guarded, waiting.id), deadline=1))
        redis.zadd(f"{guarded.namespace}toolq:open", {waiting.id: 1})
        until(lambda: redis.zscore(f"{guarded.namespace}toolq:open", waiting.id) != 1)
        guarded.release("under way")
        running.result()
        assert (waiting.state(), guarded.runs("braked")) == ("queued", 0)
        assert "it is paused" in guarded.run("status").stdout
    finally:
        guarded.run("resume", "vault")
    assert waiting.result().text


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [(["vaul"], "Did you mean vault"), (["--agent", "rot"], "Did you mean root"), ([], "either")],
)
def test_a_brake_on_a_wrong_name_is_an_error(guarded, arguments, complaint):
    done = guarded.run("pause", *arguments)
    assert (bool(done.returncode), complaint in done.stderr) == (True, True)
