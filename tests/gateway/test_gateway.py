"""The fleet as one MCP endpoint."""

import json
import os
import pty
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import httpx2
import pytest
from mcp import Client, StdioServerParameters
from mcp_types import ElicitResult

import toolq
from tests.support.harness import puppet
from tests.support.mcp_over_http import MODERN, TASKS, Wire, read_messages
from tests.support.processes import SCRIPTS
from tests.support.programs import NODE, NODE_PROJECT
from tests.support.waiting import PATIENCE, until

REVISIONS = ["2025-06-18", "2025-11-25", MODERN]
FORM = {"message": "Who?", "requestedSchema": {"type": "object", "properties": {"name": {"type": "string"}}}}
QUESTION = {"question": {"method": "elicitation/create", "params": FORM}}
ACCEPTED = {"action": "accept", "content": {"name": "Ada"}}


@pytest.fixture(scope="module")
def servers():
    return {
        "p": puppet(script={"library": "p"}),
        "old": puppet(script={"revision": "2025-06-18"}),
        "new": puppet(script={"revision": MODERN, "library": "new"}),
        "single": puppet(concurrency=1),
        "fickle": puppet(),
        "shared": puppet(),
    }


@pytest.fixture(scope="module")
def gateway(running):
    return running.start_gateway()


@pytest.fixture(params=REVISIONS)
def wire(request, gateway):
    with Wire(f"{gateway.url}/mcp", request.param, {"elicitation": {}}) as wire:
        yield wire


def said(result):
    return json.loads(result["content"][0]["text"])


@pytest.mark.cluster_too
@pytest.mark.parametrize("server", ["old", "p", "new"])
def test_a_client_of_any_revision_reaches_a_server_of_any(wire, server):
    result = wire.call(f"mcp__{server}__echo", {"big": 2**53 + 1})
    assert result["structuredContent"]["arguments"] == {"big": 2**53 + 1}
    assert result.get("resultType") == ("complete" if wire.revision == MODERN else None)


@pytest.mark.parametrize("mode", ["auto", "legacy"])
@pytest.mark.parametrize("transport", ["http", "stdio"])
async def test_the_python_sdks_client(running, gateway, mode, transport):
    async def on_elicitation(context, params):
        return ElicitResult(**ACCEPTED)

    async def on_progress(progress, total, message):
        if message is None:  # the gateway's own reports have one
            seen.append(progress)

    seen, stdio = (
        [],
        StdioServerParameters(command=str(SCRIPTS / "toolq"), args=["gateway", "--stdio"], env=running.env),
    )
    async with Client(
        stdio if transport == "stdio" else f"{gateway.url}/mcp", mode=mode, elicitation_callback=on_elicitation
    ) as client:
        assert "mcp__p__echo" in [tool.name for tool in (await client.list_tools()).tools]
        assert not (
            await client.call_tool("mcp__p__act", {"progress": 3, "sleep": 0.1}, progress_callback=on_progress)
        ).is_error
        for server in ("single", "new"):
            assert json.loads((await client.call_tool(f"mcp__{server}__act", QUESTION)).content[0].text) == ACCEPTED
        assert (await client.read_resource("new://pages/7")).contents[0].text == "from new"
    assert seen == [1, 2, 3]


def test_the_typescript_sdks_client(gateway):
    command = [NODE, NODE_PROJECT / "client.mjs", f"{gateway.url}/mcp", "mcp__new__echo"]
    seen = json.loads(subprocess.check_output(command, timeout=PATIENCE))
    assert ("mcp__old__echo" in seen["names"], said(seen["result"])) == (True, {"from": "typescript"})


def test_one_server_under_its_own_names(gateway):
    with Wire(f"{gateway.url}/mcp/p") as wire:
        assert wire.ask("tools/list")["tools"][0] == {
            "name": "echo",
            "description": "Says its arguments back",
            "inputSchema": {"type": "object"},
        }
        assert said(wire.call("echo", {"a": 1})) == {"a": 1}
        assert wire.call("mcp__new__echo")["code"] == -32602
        assert wire.ask("prompts/list")["prompts"] == [{"name": "greet.me"}]
    with Wire(f"{gateway.url}/mcp/neww") as wire:
        assert "Did you mean new?" in wire.ask("tools/list")["message"]


def test_results_pass_whole_and_are_made_readable(wire):
    image = {"type": "image", "mimeType": "image/png", "data": "AA=="}
    raw = {
        "content": [image, {"type": "text", "text": "x" * 100_000}, {"type": "hologram"}],
        "structuredContent": [1],
        "extra": 1,
    }
    raw["_meta"] = {"io.modelcontextprotocol/serverInfo": {}, "kept": True}
    result = wire.call("mcp__p__act", {"raw": json.dumps(raw)})
    assert result["content"] == [*raw["content"][:2], {"type": "text", "text": "[unsupported content type: hologram]"}]
    assert result["structuredContent"] == ([1] if wire.revision == MODERN else {"result": [1]})
    assert (result["extra"], result["_meta"]) == (1, {"kept": True})


def test_errors_are_results_that_a_model_can_read(wire):
    assert wire.call("mcp__p__ecko")["code"] == -32602
    refused, lost = wire.call("mcp__p__typed"), wire.call("mcp__old__crash")
    assert (refused["isError"], refused["_meta"]["toolq/error"]["code"]) == (True, "invalid_arguments")
    assert lost["_meta"]["toolq/error"].items() >= {"code": "interrupted", "mayHaveRun": True}.items()
    assert ["may have run" in each["content"][0]["text"] for each in (refused, lost)] == [False, True]


def test_a_key_in_meta_or_in_a_header(running, wire):
    arguments = {"tag": f"keyed {wire.revision}"}
    wire.call("mcp__p__echo", arguments, _meta={"toolq/key": wire.revision})
    wire.call("mcp__p__echo", arguments, headers={"Idempotency-Key": wire.revision})
    assert running.runs(arguments["tag"]) == 1


def test_progress_and_logs_come_ahead_of_the_result(wire):
    if wire.revision != MODERN:
        wire.ask("logging/setLevel", level="warning")
    meta = {"progressToken": "mine", "io.modelcontextprotocol/logLevel": "warning"}
    with wire.messages(
        "tools/call", name="mcp__single__act", arguments={"progress": 2, "log": ["info", "error"]}, _meta=meta
    ) as messages:
        *ahead, response = messages
    assert [message["params"] for message in ahead if "message" not in message["params"]] == [
        {"progressToken": "mine", "progress": 1, "total": 2},
        {"progressToken": "mine", "progress": 2, "total": 2},
        {"level": "error", "data": {"said": "error"}},
    ]
    assert "result" in response


def test_logs_reach_the_python_client_and_progress_a_terminal(running):
    events = running.client.submit("mcp__single__act", {"log": ["error"]}).events()
    assert [(event.level, event.message) for event in events if event.type == "tool_log"] == [
        ("error", '{"said":"error"}')
    ]
    screen, terminal = pty.openpty()
    with os.fdopen(screen, "rb", buffering=0) as shown:
        arguments = json.dumps({"progress": 4, "then": "bar"})
        caller = running.spawn("call", "mcp__p__act", "--args", arguments, stderr=terminal, env={"TERM": "xterm"})
        os.close(terminal)
        text = b""
        while b"100%" not in text:
            text += shown.read(1000)
        running.release("bar")
        with suppress(OSError):
            shown.read()
    assert caller.wait(PATIENCE) == 0


def test_giving_up_cancels_as_the_revision_says(running, wire):
    tag = f"cancel {wire.revision}"
    orders = {"tag": tag, "progress": 1, "then": "never"}
    with wire.messages("tools/call", name="mcp__p__act", arguments=orders, _meta={"progressToken": 1}) as messages:
        until(lambda: next(messages)["params"]["progress"] >= 1)
        [call] = [running.client.get(info.id) for info in running.client.calls(state="running")]
    if wire.revision != MODERN:
        wire.ask("ping")
        assert call.state() == "running"
        wire.tell(method="notifications/cancelled", params={"requestId": 1})
    until(lambda: call.state() == "cancelled")


def test_callers_with_one_request_id_get_their_own_replies(gateway):
    def keep_calling(caller):
        with Wire(f"{gateway.url}/mcp", REVISIONS[caller % 3]) as wire:
            return {said(wire.call("mcp__p__echo", {"caller": caller}))["caller"] for _ in range(20)}

    with ThreadPoolExecutor(9) as threads:
        assert list(threads.map(keep_calling, range(9))) == [{caller} for caller in range(9)]


def test_a_question_reaches_its_caller_and_only_its_caller(running, gateway):
    url, elicits = f"{gateway.url}/mcp", {"elicitation": {}}
    with Wire(url, "2025-11-25", elicits) as mine, Wire(url, "2025-11-25", elicits) as theirs, Wire(url) as takes_none:
        with mine.messages("tools/call", name="mcp__single__act", arguments=QUESTION) as messages:
            question = next(messages)
            assert (question["method"], question["params"]) == ("elicitation/create", FORM)
            assert len(running.client.calls(state="input_required")) == 1
            with Wire(url, capabilities=TASKS) as onlooker:
                assert onlooker.ask("tasks/get", taskId=question["id"].partition("/")[0])["code"] == -32602
            theirs.tell(id=question["id"], result={"action": "cancel"})
            mine.tell(id=question["id"], result=ACCEPTED)
            assert said(next(messages)["result"]) == ACCEPTED
        assert said(takes_none.call("mcp__single__act", QUESTION)) == {"action": "decline"}
        running.hold("bystander", "mcp__shared__wait")
        assert said(mine.call("mcp__shared__act", QUESTION)) == {"action": "decline"}
        running.release("bystander")


@pytest.mark.exhaustive
@pytest.mark.parametrize("revision", ["2025-11-25", MODERN])
def test_a_question_that_is_never_answered_says_so(fleet, revision):
    fleet.start({"p": puppet(script={"revision": revision}, answerTimeoutMs=200)})
    with pytest.raises(toolq.Timeout, match="answerTimeoutMs"):
        fleet.client.submit("mcp__p__act", QUESTION, answers=["elicitation"]).result()


def test_a_server_can_withdraw_its_question(running, gateway):
    request = {"name": "mcp__fickle__act", "arguments": QUESTION | {"withdraw": "question"}}
    connection = Wire(f"{gateway.url}/mcp", "2025-11-25", {"elicitation": {}})
    with connection as wire, wire.messages("tools/call", **request) as messages:
        question = next(messages)
        running.release("question")
        notice = next(messages)
        assert (notice["method"], notice["params"]) == ("notifications/cancelled", {"requestId": question["id"]})
        call = running.client.get(question["id"].partition("/")[0])
        assert call.state() == "running"
        call.cancel()


def test_a_question_of_a_kind_that_was_not_declared_is_declined(wire):
    by_url = {"method": "elicitation/create", "params": {"mode": "url", "message": "Go", "url": "https://a.test"}}
    assert said(wire.call("mcp__single__act", {"question": by_url})) == {"action": "decline"}


def test_a_caller_that_comes_back_with_its_key_takes_over_the_question(gateway):
    request = {"name": "mcp__single__act", "arguments": QUESTION, "_meta": {"toolq/key": "comes back"}}
    connect = partial(Wire, f"{gateway.url}/mcp", "2025-11-25", {"elicitation": {}})
    with connect() as lost, lost.messages("tools/call", **request) as messages:
        question = next(messages)
    with connect() as wire, wire.messages("tools/call", **request) as messages:
        assert next(messages) == question
        wire.tell(id=question["id"], result=ACCEPTED)
        assert said(next(messages)["result"]) == ACCEPTED


def test_a_key_has_one_result_whatever_is_answered_later(running, gateway):
    with Wire(f"{gateway.url}/mcp", capabilities={"elicitation": {}}) as wire:
        call = partial(wire.call, "mcp__new__act", QUESTION, _meta={"toolq/key": "rounds"})
        asked = call()
        [name], state = asked["inputRequests"], asked["requestState"]
        assert said(call(requestState=state, inputResponses={name: ACCEPTED})) == ACCEPTED
        sent = len(running.journal("tools/call"))
        for again in (
            {},
            {"inputResponses": {}},
            {"requestState": state, "inputResponses": {name: {"action": "cancel"}}},
        ):
            assert said(call(**again)) == ACCEPTED
        assert len(running.journal("tools/call")) == sent


def test_a_cancellation_that_overtakes_its_request_still_holds(gateway):
    with Wire(f"{gateway.url}/mcp", "2025-11-25") as wire:
        wire.tell(method="notifications/cancelled", params={"requestId": 1})
        assert wire.call("mcp__p__act", {"then": "never"})["_meta"]["toolq/error"]["code"] == "cancelled"


def test_a_2026_server_is_told_only_what_the_caller_declared(running, wire):
    wire.call("mcp__new__echo", _meta={"traceparent": "00-1-2-01", "private": "x"})
    meta = running.journal("tools/call")[-1]["params"]["_meta"]
    assert meta["io.modelcontextprotocol/clientCapabilities"] == {"elicitation": {}}
    assert (meta["traceparent"], "private" in meta) == ("00-1-2-01", False)


def test_resources_prompts_and_completions_of_the_whole_fleet(running, wire):
    assert [each["uri"] for each in wire.ask("resources/list")["resources"]] == ["new://notes", "p://notes"]
    assert wire.ask("resources/read", uri="p://pages/1")["contents"][0]["text"] == "from p"
    assert wire.ask("resources/read", uri="nobody://has")["code"] == -32602
    prompt = wire.ask("prompts/list")["prompts"][0]["name"]
    assert wire.ask("prompts/get", name=prompt)["messages"][0]["content"]["text"] == "new greet.me"
    completion = wire.ask(
        "completion/complete", ref={"type": "ref/prompt", "name": prompt}, argument={"name": "a", "value": "b"}
    )
    assert completion["completion"]["values"] == ["new b"]


@pytest.mark.parametrize("server", ["p", "new"])
def test_changes_are_announced(running, wire, server):
    uri = f"{server}://pages/{wire.revision}"
    with wire.changes(toolsListChanged=True, promptsListChanged=True, resourceSubscriptions=[uri]) as changes:
        until(
            lambda: uri in json.dumps(running.journal("resources/subscribe") + running.journal("subscriptions/listen"))
        )
        for method, params in {"prompts/list_changed": {}, "resources/updated": {"uri": uri}}.items():
            unwatched = {"notifications/resources/updated": {"uri": "other://one"}}
            running.client.call(f"mcp__{server}__act", {"notify": unwatched | {f"notifications/{method}": params}})
            change = next(changes)
            assert (change["method"], change["params"].get("uri")) == (f"notifications/{method}", params.get("uri"))
        running.client.call(f"mcp__{server}__act", {"tools": [{"name": wire.revision}], "announce": 1})
        assert next(changes)["method"] == "notifications/tools/list_changed"
    assert f"mcp__{server}__{wire.revision}" in [tool["name"] for tool in wire.ask("tools/list")["tools"]]


def test_events_are_streamed_and_can_be_resumed(running, gateway):
    with httpx2.stream("GET", f"{gateway.url}/events", timeout=PATIENCE) as response:
        call_id = running.client.call("mcp__p__echo").call_id
        start = next(event for event in read_messages(response) if event.get("callId") == call_id)
    with httpx2.stream("GET", f"{gateway.url}/events", headers={"Last-Event-ID": start["id"]}) as response:
        following = next(event for event in read_messages(response) if event.get("callId") == call_id)
    assert (start["type"], following["type"]) == ("tool_start", "tool_result")


@pytest.mark.parametrize(
    ("body", "headers", "status", "code"),
    [
        (b"{", {}, 400, -32700),
        (b"\xff", {}, 400, -32700),
        (b"[]", {}, 400, -32600),
        (b'{"jsonrpc": "2.0", "id": 1, "method": 5, "result": {}}', {}, 400, -32600),
        (b'{"jsonrpc": "2.0", "id": {}, "method": "ping"}', {}, 400, -32600),
        (b'{"jsonrpc": "2.0", "id": 1, "method": "ping", "params": []}', {}, 400, -32600),
        (b"[" * 1_000_000, {}, 400, -32600),
        (b"{}", {"Content-Type": "text/plain"}, 415, -32600),
        (b"{}", {"Origin": "http://other.test"}, 403, -32600),
        (b"{}", {"Origin": "null"}, 403, -32600),
        (b"{}", {"Host": "rebound.test"}, 421, -32600),
        (b'{"jsonrpc": "2.0", "id": 1, "method": "ping"}', {"Mcp-Session-Id": "ended"}, 404, -32600),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_request_gets_the_protocols_own_error(gateway, body, headers, status, code):
    response = httpx2.post(f"{gateway.url}/mcp", content=body, headers={"Content-Type": "application/json"} | headers)
    assert (response.status_code, response.json()["error"]["code"]) == (status, code)


def test_a_body_that_is_too_large_is_refused_before_it_is_sent(gateway):
    with socket.create_connection(("127.0.0.1", gateway.port), PATIENCE) as raw:
        raw.sendall(
            b"POST /mcp HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
            b"Content-Length: 99000000\r\n\r\n"
        )
        assert raw.recv(1000).startswith(b"HTTP/1.1 413")


def test_a_quick_call_is_no_task_and_a_slow_one_is(running, gateway):
    with Wire(f"{gateway.url}/mcp", capabilities=TASKS) as wire:
        task = wire.call("mcp__old__wait", {"tag": "task"})
        assert (task["resultType"], task["status"]) == ("task", "working")
        running.release("task")
        assert running.client.get(task["taskId"]).result().text == "released task"
        assert wire.ask("tasks/get", taskId=task["taskId"])["result"]["content"][0]["text"] == "released task"
        until(lambda: wire.call("mcp__old__echo")["resultType"] == "complete")
