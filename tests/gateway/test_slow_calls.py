"""What an unmodified client hears while its call waits, and what becomes of the call when the client gives up."""

import asyncio
import json
import subprocess
from contextlib import contextmanager

import fastmcp
import mcp
import pytest

from tests.gateway.test_gateway import QUESTION
from tests.support.harness import Fleet, puppet
from tests.support.mcp_over_http import MODERN, Wire, request
from tests.support.typescript import typescript_calls
from tests.support.waiting import PATIENCE, until

RECENT = "2025-11-25"
AGENTS = {
    "default": {"allow": ["*"], "requireApproval": ["mcp__guarded__*"]},
    "resting": {"allow": ["*"], "token": "token-of-resting"},
}
exhaustive = pytest.mark.exhaustive


@pytest.fixture(scope="module")
def running(tmp_path_factory, redis_server):
    servers = {
        "p": puppet(concurrency=64),
        "single": puppet(concurrency=1),
        "guarded": puppet(),
        "stateful": puppet(sessions={"max": 2}),
    }
    with Fleet(tmp_path_factory.mktemp("fleet"), redis_server) as fleet:
        yield fleet.start(servers, agents=AGENTS)
        fleet.check_logs()


@pytest.fixture(scope="module")
def url(running):
    return f"{running.start_gateway().url}/mcp"


@pytest.fixture
def wire(url):
    with Wire(url, RECENT, {"elicitation": {}}) as wire:
        yield wire


@pytest.fixture
def tag(request):
    return "".join(filter(str.isalnum, request.node.name))


@contextmanager
def progress_of(wire, name, arguments):
    """Yields the params of the call's progress notifications, and in the end cancels the call."""
    with wire.messages("tools/call", name=name, arguments=arguments, _meta={"progressToken": "mine"}) as messages:
        yield (each["params"] for each in messages if each.get("method") == "notifications/progress")
        wire.tell(method="notifications/cancelled", params={"requestId": 1})


def first_message(wire, name, arguments=None):
    with progress_of(wire, name, arguments or {}) as reports:
        return next(reports)["message"]


@contextmanager
def paused(running, kind, name):
    running.set_paused(kind, name, True)
    try:
        yield
    finally:
        running.set_paused(kind, name, False)


@contextmanager
def over_stdio(running):
    """Yields a function that sends a message, and the messages that come, after a handshake."""

    def send(**message):
        print(json.dumps({"jsonrpc": "2.0", **message}), file=process.stdin, flush=True)

    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    with running.spawn("gateway", "--stdio", text=True, **pipes) as process:
        send(**request(0, "initialize", protocolVersion=RECENT))
        process.stdout.readline()
        yield send, map(json.loads, process.stdout)


def keyed(tag):
    return {"name": "mcp__p__wait", "arguments": {"tag": tag}, "_meta": {"toolq/key": tag}}


def call_of(running, tag):
    """The running call that has this tag."""
    until(lambda: running.runs(tag))
    calls = [running.client.get(info.id) for info in running.client.calls(state="running")]
    return next(call for call in calls if (call.arguments() or {}).get("tag") == tag)


def code_of(result):
    return result["_meta"]["toolq/error"]["code"]


def test_progress_rises_from_a_held_call_through_the_servers_own_reports(running, wire):
    with progress_of(wire, "mcp__guarded__act", {"progress": 2, "then": "never"}) as reports:
        held = next(reports)
        assert held["message"].endswith("waits for a person's approval.")
        running.client.get(held["message"].split()[1]).approve()
        seen = [held]
        while seen[-1]["progress"] <= 2:
            seen.append(next(reports))
    values = [each["progress"] for each in seen]
    assert (values == sorted(set(values)), {each["progressToken"] for each in seen}) == (True, {"mine"})
    assert [(each["progress"], each["total"]) for each in seen if "message" not in each] == [(1, 2), (2, 2)]
    assert (seen[-1]["message"], "total" in seen[-1]) == ("Server 'guarded' is working on the call.", False)


@exhaustive
def test_a_servers_first_report_of_zero_comes_after_the_gateways(running, wire):
    with progress_of(wire, "mcp__guarded__act", {"progress": 1, "from": 0, "then": "never"}) as reports:
        before = next(reports)
        running.client.get(before["message"].split()[1]).approve()
        own = next(each for each in reports if "message" not in each)
    assert (before["progress"], 0 < own["progress"] < 0.001, own["total"]) == (0, True, 1)


@exhaustive
@pytest.mark.parametrize("revision", [RECENT, MODERN])
def test_a_queued_call_says_that_it_waits_for_its_turn(running, url, tag, revision):
    running.hold(tag, "mcp__single__wait")
    with Wire(url, revision) as wire:
        message = first_message(wire, "mcp__single__echo")
    running.release(tag)
    assert message == "The call is queued, and waits for its turn on server 'single'."


@exhaustive
@pytest.mark.parametrize(("kind", "name"), [("server", "single"), ("agent", "resting")])
def test_a_queued_call_says_who_is_paused(running, url, kind, name):
    with paused(running, kind, name), Wire(url, RECENT, headers={"Authorization": "Bearer token-of-resting"}) as wire:
        assert first_message(wire, "mcp__single__echo").endswith(f"an operator to resume {kind} {name!r}.")


@exhaustive
def test_a_queued_call_says_that_it_waits_for_its_session(running, wire, tag):
    running.hold(tag, "mcp__stateful__wait", session=tag)
    wire.headers["Toolq-Session"] = tag
    assert "waits for its session on server 'stateful'" in first_message(wire, "mcp__stateful__echo")
    running.release(tag)


@exhaustive
def test_a_queued_call_says_that_its_server_has_no_worker(fleet):
    gateway = fleet.start({"p": puppet()}).start_gateway()
    fleet.workers[0].kill()
    with Wire(f"{gateway.url}/mcp", RECENT) as wire, progress_of(wire, "mcp__p__echo", {}) as reports:
        until(lambda: next(reports)["message"].endswith("a worker to connect to server 'p'."))


@exhaustive
def test_a_call_says_that_it_waits_for_an_answer(wire):
    assert first_message(wire, "mcp__single__act", QUESTION) == "Server 'single' waits for the answer to its question."


@exhaustive
def test_a_client_that_asked_for_no_progress_gets_none(wire):
    with wire.messages("tools/call", name="mcp__p__act", arguments={"sleep": 3.5}) as messages:
        assert ["result" in message for message in messages] == [True]


@exhaustive
def test_a_stdio_client_hears_progress_too(running):
    with over_stdio(running) as (send, messages):
        send(**request(1, "tools/call", name="mcp__p__act", arguments={"then": "never"}, _meta={"progressToken": 7}))
        assert next(messages)["params"] == {
            "progressToken": 7,
            "progress": 0,
            "message": "Server 'p' is working on the call.",
        }


@exhaustive
def test_progress_keeps_the_typescript_sdk_from_timing_out(url, tmp_path):
    call = {"name": "mcp__p__act", "arguments": {"sleep": 11, "size": 1}}
    with typescript_calls(tmp_path, url, [call, {"timeout": 9000, "resetTimeoutOnProgress": True}]) as next_seen:
        assert next_seen("result", "error") == {"content": [{"type": "text", "text": "x"}]}


@pytest.mark.parametrize("sdk", [fastmcp, pytest.param(mcp, marks=exhaustive)], ids=["fastmcp", "mcp"])
async def test_a_2026_python_client_gets_a_large_result_after_progress(running, url, tag, sdk):
    async def on_progress(progress, total, message):
        running.release(tag)

    orders = {"tag": tag, "progress": 1, "then": tag, "size": 2_000_000}
    option = "progress_callback" if sdk is mcp else "progress_handler"
    async with asyncio.timeout(PATIENCE), sdk.Client(url) as client:
        result = await client.call_tool("mcp__p__act", orders, **{option: on_progress})
    assert (len(result.content[0].text), running.runs(tag)) == (2_000_000, 1)


def test_the_typescript_sdk_times_out_and_its_retry_gets_the_result(running, url, tmp_path, tag):
    with typescript_calls(tmp_path, url, [keyed(tag), {"timeout": 500}], [keyed(tag), {}]) as next_seen:
        assert "Request timed out" in next_seen("result", "error")
        until(lambda: "The same key gets its result" in next_seen("trouble"))  # the first request's stream ends
        running.release(tag)
        assert (next_seen("result", "error")["content"][0]["text"], running.runs(tag)) == (f"released {tag}", 1)


@exhaustive
async def test_the_python_sdk_times_out_on_a_held_call_and_its_retry_gets_the_result(running, url, tag):
    async with asyncio.timeout(PATIENCE), mcp.Client(url, mode="legacy") as client:
        arguments, meta = {"tag": tag}, {"toolq/key": tag}
        with pytest.raises(mcp.MCPError, match="timed out"):
            await client.call_tool("mcp__guarded__echo", arguments, read_timeout_seconds=1, meta=meta)
        await client.list_tools()  # the SDK posts in order, so the gateway has now had the cancellation
        [held] = await asyncio.to_thread(until, lambda: running.client.calls(state="held"))
        running.client.get(held.id).approve()
        result = await client.call_tool("mcp__guarded__echo", arguments, meta=meta)
    assert (json.loads(result.content[0].text), running.runs(tag)) == (arguments, 1)


@pytest.mark.parametrize(
    ("reason", "has_key", "code"),
    [
        pytest.param("timed out after 5s", True, "timeout", marks=pytest.mark.cluster_too),
        ("TimeoutError: The operation was aborted due to timeout", True, "timeout"),
        ("context deadline exceeded", True, "timeout"),
        ("AbortError: This operation was aborted", True, "cancelled"),
        ("The runtime output is not needed", True, "cancelled"),
        (None, True, "cancelled"),
        ({"timeout": 1}, True, "cancelled"),
        ("timed out after 5s", False, "cancelled"),
    ],
)
def test_only_a_timeout_spares_a_call_and_only_one_with_a_key(running, wire, tag, reason, has_key, code):
    meta = {"progressToken": 1, "toolq/key": tag if has_key else None}
    orders = {"tag": tag, "progress": 1, "then": tag}
    with wire.messages("tools/call", name="mcp__p__act", arguments=orders, _meta=meta) as messages:
        call = call_of(running, tag)
        wire.tell(method="notifications/cancelled", params={"requestId": 1, "reason": reason})
        *_, response = messages
    assert (code_of(response["result"]), call.state()) == (code, "running" if code == "timeout" else "cancelled")
    running.release(tag)


@exhaustive
def test_a_timeout_that_is_told_to_another_gateway_ends_the_stream(running, wire, tag):
    elsewhere = f"{running.start_gateway().url}/mcp"
    wire.headers["Accept"] = "application/json, text/event-stream"
    with wire.stream("POST", wire.url, json=request(1, "tools/call", **keyed(tag))) as response:
        params = {"requestId": 1, "reason": "timeout"}
        wire.post(elsewhere, json={"jsonrpc": "2.0", "method": "notifications/cancelled", "params": params})
        assert b"The same key gets its result" in response.read()
    assert call_of(running, tag).state() == "running"
    running.release(tag)


@pytest.mark.parametrize(("key", "code"), [("overtaken", "timeout"), (None, "cancelled")])
def test_a_timeout_that_overtakes_its_request_means_the_same(wire, key, code):
    wire.tell(method="notifications/cancelled", params={"requestId": 1, "reason": "timeout"})
    assert code_of(wire.call("mcp__p__act", {"then": "never"}, _meta={"toolq/key": key})) == code


@exhaustive
@pytest.mark.parametrize("revision", [RECENT, MODERN])
def test_on_stdio_a_timeout_spares_a_keyed_call_and_another_reason_doesnt(running, tag, revision):
    envelope = {"io.modelcontextprotocol/protocolVersion": MODERN, "io.modelcontextprotocol/clientCapabilities": {}}
    with over_stdio(running) as (send, _):
        calls = {}
        for reason in ("timeout", "bored"):
            params = keyed(tag + reason)
            params["_meta"] |= envelope if revision == MODERN else {}
            send(**request(reason, "tools/call", **params))
            calls[reason] = call_of(running, tag + reason)
            send(method="notifications/cancelled", params={"requestId": reason, "reason": reason})
        until(lambda: calls["bored"].state() == "cancelled")
        assert calls["timeout"].state() == "running"
    running.release(f"{tag}timeout")
