import asyncio
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import toolq
from tests.support.harness import puppet
from tests.support.stored import redis_of
from tests.support.waiting import until
from toolq_broker.calls.records import require_record

pytestmark = pytest.mark.cluster_too


@pytest.fixture(scope="module")
def servers():
    return {"p": puppet(), "narrow": puppet(concurrency=1, maxQueued=3)}


def test_a_call_returns_what_the_server_answered(running):
    result = running.client.call("mcp__p__echo", {"word": "héllo"})
    assert json.loads(result.text) == {"word": "héllo"}
    assert result.structured == {"name": "echo", "arguments": {"word": "héllo"}}
    assert result.content[0]["type"] == "text"
    assert not result.is_error


def test_the_catalog_comes_in_both_vendors_formats(running):
    catalog = running.client.tools()
    tool = catalog["mcp__p__echo"]
    assert (tool.server, tool.remote_name, tool.description) == ("p", "echo", "[MCP:p] Says its arguments back")
    no_parameters = {"type": "object", "properties": {}}
    described = {"name": tool.name, "description": tool.description}
    assert {"type": "function", "function": described | {"parameters": no_parameters}} in catalog.for_openai()
    assert described | {"type": "function", "parameters": no_parameters, "strict": False} in catalog.for_openai(
        "responses"
    )
    assert described | {"input_schema": {"type": "object"}} in catalog.for_anthropic()
    assert running.client.tools() is catalog


def test_another_process_gets_the_result_later(running):
    call = running.client.submit("mcp__p__echo", {"n": 1})
    program = f"import toolq\nwith toolq.Client() as fleet: print(fleet.get({call.id!r}).result().text)"
    assert subprocess.check_output([sys.executable, "-c", program], env=running.client_env, text=True) == '{"n": 1}\n'
    assert call.state() == "completed"


@pytest.mark.exhaustive
async def test_thousands_of_waiting_calls_share_a_few_connections_to_redis(running):
    async with running.async_client() as fleet:
        before = redis_of(running, "p").info()["total_connections_received"]
        results = await asyncio.gather(*(fleet.call("mcp__p__echo", {"n": n}) for n in range(3000)))
        # Two may be Celery's. On a Cluster, a new link also opens one for a moment, to ask where the slots are.
        most = 4 if running.celery_url == running.url else 10
        assert redis_of(running, "p").info()["total_connections_received"] - before <= most
    assert [result.structured["arguments"]["n"] for result in results] == list(range(3000))


async def test_every_waiter_of_one_call_gets_its_result(running):
    call = running.hold("shared")
    async with running.async_client() as one, running.async_client() as two:
        waiters = asyncio.gather(*(fleet.get(call.id).result() for fleet in (one, one, two)))
        await asyncio.sleep(0)
        running.release("shared")
        assert [result.text for result in await waiters] == ["released shared"] * 3


def test_threads_share_one_client(running):
    with ThreadPoolExecutor(16) as threads:
        results = threads.map(lambda n: running.client.call("mcp__p__echo", {"n": n}), range(200))
        assert [result.structured["arguments"]["n"] for result in results] == list(range(200))


def test_an_unknown_tool_comes_with_the_nearest_names(running):
    with pytest.raises(toolq.UnknownTool, match="Did you mean mcp__p__echo") as caught:
        running.client.call("mcp__p__ecko")
    assert not caught.value.may_have_run
    assert running.audit(caught.value.call_id)[0]["code"] == "unknown_tool"


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"count": "three"}, "`count`.*integer"),
        ({"count": 1, "tags": ["a", 2]}, "`tags.1`"),
        ({}, '"count" is a required'),
        ([1, 2], "are a list"),
        ("three", "aren't valid JSON"),
        ('{"count": 1', "aren't valid JSON"),
        ({"count": float("nan")}, "aren't valid JSON"),
        ({"count": object()}, "aren't valid JSON"),
    ],
)
def test_arguments_that_dont_fit_never_reach_the_server(running, arguments, complaint):
    before = len(running.journal("tools/call"))
    with pytest.raises(toolq.InvalidArguments, match=complaint) as caught:
        running.client.call("mcp__p__typed", arguments)
    assert not caught.value.may_have_run
    assert len(running.journal("tools/call")) == before


def test_arguments_may_be_json_text(running):
    assert running.client.call("mcp__p__typed", ' {"count": 2}').structured["arguments"] == {"count": 2}


@pytest.mark.parametrize("options", [{"timeout": 0}, {"queue_timeout": "soon"}, {"priority": 10}, {"key": ""}])
def test_a_bad_option_is_named(running, options):
    with pytest.raises(toolq.InvalidArguments, match=next(iter(options))):
        running.client.submit("mcp__p__echo", **options)


def test_a_timeout_is_passed_on_and_frees_the_slot(running):
    call = running.hold("slow", "mcp__narrow__wait_safely", timeout=0.3)
    with pytest.raises(toolq.Timeout) as caught:
        call.result()
    assert caught.value.may_have_run
    [request] = [each for each in running.journal("tools/call") if each["params"]["arguments"].get("tag") == "slow"]
    until(
        lambda: any(each["params"]["requestId"] == request["id"] for each in running.journal("notifications/cancelled"))
    )
    running.release("slow")  # the late reply is dropped
    assert running.client.call("mcp__narrow__echo", {"n": 1}).text == '{"n": 1}'
    assert (call.state(), running.runs("slow")) == ("failed", 1)


def test_a_busy_server_delays_no_other_and_its_queue_is_bounded_and_ordered(running):
    first = running.hold("first", "mcp__narrow__wait")
    waiting = [running.client.submit("mcp__narrow__echo", {"tag": f"order{n}"}, priority=n) for n in (9, 4, 0)]
    with pytest.raises(toolq.Overloaded) as caught:
        running.client.submit("mcp__narrow__echo")
    assert caught.value.retry_after > 0
    assert not running.client.call("mcp__p__echo").is_error
    assert running.server("narrow")["queued"] == 3
    running.release("first")
    for call in (first, *waiting):
        call.result()
    tags = [entry["params"]["arguments"].get("tag", "") for entry in running.journal("tools/call")]
    assert [tag for tag in tags if tag.startswith("order")] == ["order0", "order4", "order9"]


def test_cancelling_in_each_state(running):
    started = running.hold("cancel-me", "mcp__narrow__wait")
    queued = running.client.submit("mcp__narrow__echo", {"tag": "never"})
    for call, may_have_run in ((queued, False), (started, True)):
        assert call.cancel()
        with pytest.raises(toolq.Cancelled) as caught:
            call.result()
        assert caught.value.may_have_run is may_have_run
    done = running.client.submit("mcp__narrow__echo")
    done.result()
    assert not done.cancel()
    assert (done.state(), running.runs("never")) == ("completed", 0)


def test_a_call_that_waits_too_long_expires(running):
    running.hold("blocker", "mcp__narrow__wait")
    with pytest.raises(toolq.Expired, match="narrow") as caught:
        running.client.call("mcp__narrow__echo", queue_timeout=0.2)
    running.release("blocker")
    assert not caught.value.may_have_run


async def test_giving_up_on_call_cancels_it(running):
    async with running.async_client(agent="impatient") as fleet:
        waiting = asyncio.create_task(fleet.call("mcp__p__wait", {"tag": "given-up"}))
        await asyncio.to_thread(until, lambda: running.runs("given-up"))
        waiting.cancel()
        await asyncio.wait([waiting])
        assert [info.state for info in await fleet.calls(agent="impatient")] == ["cancelled"]


async def test_a_cancellation_that_overtakes_its_submission_still_counts(running):
    async with running.async_client(agent="hasty") as fleet:
        await fleet.call("mcp__p__echo")
        waits = []
        for _ in range(200):
            waits.append(asyncio.create_task(fleet.call("mcp__p__wait", {"tag": "hasty"})))
            await asyncio.sleep(0)
            waits[-1].cancel()
        await asyncio.wait(waits)
        await fleet.tools()  # behind the cancellations
        assert {info.state for info in await fleet.calls(agent="hasty", limit=None)} <= {"completed", "cancelled"}


def test_an_unknown_id(running):
    for ask in (toolq.Call.result, toolq.Call.state, toolq.Call.cancel):
        with pytest.raises(toolq.UnknownCall):
            ask(running.client.get("no-such-call"))


def test_each_final_state_has_one_audit_entry_without_the_arguments(running):
    with running.new_client(agent="auditor") as fleet:
        [entry] = running.audit(fleet.call("mcp__p__echo", {"secret": "hunter2"}).call_id)
    expected = {"agent": "auditor", "tool": "mcp__p__echo", "mcpServer": "p", "remoteToolName": "echo"}
    expected |= {"transport": "stdio", "risk": "read", "attempt": 1, "state": "completed"}
    assert entry.items() >= expected.items()
    assert entry.keys() >= {"generation", "worker", "waitMs", "runMs", "argumentsDigest"}
    assert "hunter2" not in json.dumps(entry)


async def test_the_last_progress_isnt_overtaken_by_other_calls_ends(running):
    async def last_progress():
        call = await client.submit("mcp__p__act", {"progress": 3})
        return [event.progress async for event in call.events() if event.type == "tool_progress"][-1]

    async with running.async_client() as client:
        assert await asyncio.gather(*(last_progress() for _ in range(40))) == [3] * 40


def test_a_calls_events_run_from_its_start_to_its_result(running):
    events = list(running.client.submit("mcp__p__act", {"progress": 50}).events())
    assert [events[0].type, events[-1].type, events[-1].state] == ["tool_start", "tool_result", "completed"]
    progress = [(event.progress, event.total) for event in events[1:-1]]
    assert (progress[0], progress[-1]) == ((1, 50), (50, 50))
    resumed = running.client.events(after=events[0].id)
    assert next(resumed) == events[1]


def test_a_fleet_with_no_registry_says_so(fleet):
    with pytest.raises(toolq.ServerUnavailable, match="toolq registry"):
        fleet.client.call("mcp__p__echo")


def read_record_of(fleet, call):
    return fleet.on_link(require_record, call.id)


def test_closing_a_client_ends_its_waits_but_not_its_calls(running):
    call = running.hold("outlives")
    client = running.new_client()
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(client.get(call.id).result)
        until(lambda: read_record_of(running, call).waiters)
        client.tools()
        client.close()
        assert isinstance(waiting.exception(), toolq.BrokerUnavailable)
    running.release("outlives")
    assert call.result().text == "released outlives"
