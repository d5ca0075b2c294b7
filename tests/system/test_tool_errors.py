"""A result with `isError`: its call is completed, and is marked as the tool's own failure wherever it shows."""

import json

import httpx2
import pytest
from celery import chain, chord

import toolq
from tests.support.harness import Fleet, puppet
from tests.support.producers import USES_CELERY, producer
from tests.support.waiting import PATIENCE, until

pytestmark = USES_CELERY

DECLINED = {"content": [{"type": "text", "text": 'card declined ,"result":'}], "isError": True}
DECLINE = {"raw": json.dumps(DECLINED)}


@pytest.fixture(scope="module")
def running(tmp_path_factory, redis_server):
    with Fleet(tmp_path_factory.mktemp("fleet"), redis_server) as fleet:
        fleet.gateway = fleet.start({"p": puppet(), "counted": puppet()}, audit={"results": True}).start_gateway()
        yield fleet
        fleet.check_logs()


@pytest.fixture
def app(running):
    with producer(running) as app:
        yield app


def step(app, arguments, **options):
    return toolq.celery.signature("mcp__p__act", arguments, app=app, **options)


@pytest.mark.parametrize(
    ("raw", "is_error"),
    [
        ('{"content":[],"isError":true}', True),
        ('{"is\\u0045rror" : true}', True),
        ('{"content":[],"isError":false}', False),
        ('{"content":[],"isError":"true"}', False),
        ('{"content":[],"structuredContent":{"isError":true}}', False),
    ],
)
def test_the_record_the_event_and_the_audit_agree_with_the_result(running, raw, is_error):
    result = running.client.call("mcp__p__act", {"raw": raw})
    call = running.client.get(result.call_id)
    assert (result.is_error, call.info().is_error, call.state()) == (is_error, is_error, "completed")
    assert bool(list(call.events())[-1].is_error) == is_error
    assert running.audit(call.id)[0].get("isError", False) == is_error


@pytest.mark.cluster_too
def test_the_commands_find_such_calls(running):
    declined = running.client_of("listed").call("mcp__p__act", DECLINE).call_id
    running.client_of("listed").call("mcp__p__act")
    for command in ("calls", "audit"):
        [line] = running.run(command, "--agent", "listed", "--tool-errors").stdout.splitlines()[command == "calls" :]
        assert {declined, "completed", "tool_error"} <= set(line.split())


def test_the_gateway_marks_and_finds_them(running):
    url = running.gateway.url
    status = httpx2.post(f"{url}/v1/calls?wait=30", json={"tool": "mcp__p__act", "arguments": DECLINE}).json()
    assert (status["state"], status["info"]["isError"]) == ("completed", True)
    with toolq.Client(url) as client:
        client.call("mcp__p__act")
        assert client.calls(tool_errors=True)[0].id == status["id"]


def test_they_are_counted_by_tool(running):
    for tool, arguments in [("act", DECLINE), ("act", DECLINE), ("act", {}), ("echo", {})]:
        running.client.call(f"mcp__counted__{tool}", arguments)
    lines = httpx2.get(f"{running.gateway.url}/metrics").text.splitlines()
    assert [line for line in lines if line.startswith('toolq_tool_errors_total{server="counted"')] == [
        'toolq_tool_errors_total{server="counted",tool="mcp__counted__act"} 2.0',
        'toolq_tool_errors_total{server="counted",tool="mcp__counted__echo"} 0.0',
    ]


def test_by_default_a_chain_goes_on(running, app):
    chain(step(app, DECLINE), step(app, {"tag": "goes on"}), app=app)().get(PATIENCE)
    assert running.runs("goes on") == 1


def test_raise_on_error_stops_a_chain_and_runs_its_errback(running, app):
    broken = step(app, DECLINE, raise_on_error=True).on_error(step(app, {"tag": "errback"}))
    with pytest.raises(Exception, match="tool_error: mcp__p__act reported a failure: card declined"):
        chain(broken, step(app, {"tag": "refund"}), app=app)().get(PATIENCE)
    until(lambda: running.runs("errback"))
    assert running.runs("refund") == 0


def test_raise_on_error_fails_a_chord(running, app):
    parts = [step(app, {}, raise_on_error=True), step(app, DECLINE, raise_on_error=True)]
    with pytest.raises(Exception, match="tool_error"):
        chord(parts, step(app, {"tag": "body"}), app=app)().get(PATIENCE)
    assert running.runs("body") == 0


@pytest.mark.parametrize("size", [1, 2_000_000])
def test_a_step_that_raised_is_still_a_completed_call_with_its_result(running, app, size):
    sent = DECLINED | {"padding": "x" * size}
    args = ["mcp__p__act", {"raw": json.dumps(sent)}]
    task = app.send_task("toolq.call", args, {"raise_on_error": True}, queue="toolq.p")
    assert str(task.get(PATIENCE, propagate=False)).startswith("tool_error")
    call = running.client.get(task.id)
    assert (task.state, call.state(), call.result().raw) == ("FAILURE", "completed", sent)
    audited = running.audit(task.id)[0]["result"]
    assert audited == sent if size == 1 else audited.startswith('{"content"')


@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize("second", [True, False])
def test_a_message_that_repeats_a_key_raises_by_its_own_option(running, app, first, second):
    key = f"repeated {first} {second}"
    step(app, DECLINE, key=key, raise_on_error=first).delay().get(PATIENCE, propagate=False)
    task = step(app, DECLINE, key=key, raise_on_error=second).delay()
    value = task.get(PATIENCE, propagate=False)
    assert str(value).startswith("tool_error") if second else value == DECLINED
    call = running.client.get(task.id)
    assert (call.info().is_error, call.result().raw) == (True, DECLINED)


def test_raise_on_error_takes_only_a_boolean(app):
    task = app.send_task("toolq.call", ["mcp__p__echo", {}], {"raise_on_error": "no"}, queue="toolq.p")
    assert "must be true or false" in str(task.get(PATIENCE, propagate=False))
