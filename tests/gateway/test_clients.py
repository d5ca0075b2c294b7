"""Clients as they really are: old ones, those that send batches, and those that take only JSON."""

import json
import socket
import subprocess
import sys
from http.client import HTTPResponse

import httpx2
import pytest

from tests.gateway.test_gateway import ACCEPTED, QUESTION, said
from tests.support.harness import ROOT, puppet
from tests.support.mcp_over_http import MODERN, OLD, Wire, read_messages, request
from tests.support.processes import SCRIPTS
from tests.support.programs import NODE, NODE_PROJECT
from tests.support.stored import redis_of
from tests.support.waiting import PATIENCE

APP_SERVER = {"command": sys.executable, "args": [str(ROOT / "tests/support/servers/app_server.py")]}
NULL_LISTS = {"command": sys.executable, "args": ["-S", str(ROOT / "tests/support/servers/null_lists.py")]}
STDIO = [SCRIPTS / "toolq", "gateway", "--stdio"]
JSON_BODY = {"Content-Type": "application/json"}
JSON_ONLY = {"Accept": "application/json"}
AUDIO = {"type": "audio", "data": "AA==", "mimeType": "audio/wav"}
LINK = {"type": "resource_link", "name": "bell", "uri": "sounds://bell"}
NULL_BLOCKS = [
    {"type": "text", "text": "a", "annotations": None},
    {"type": "resource", "resource": {"uri": "a://b", "mimeType": None, "text": "c", "blob": None}},
]
SEVERAL = {"type": "array", "items": {"type": "string", "enum": ["a", "b"]}}


@pytest.fixture(scope="module")
def servers():
    return {
        "p": puppet(script={"library": "p"}),
        "single": puppet(concurrency=1),
        "clock": APP_SERVER,
        "nulls": NULL_LISTS,
    }


@pytest.fixture(scope="module")
def gateway(running):
    return running.start_gateway()


@pytest.fixture(scope="module")
def url(gateway):
    return f"{gateway.url}/mcp"


def text(words):
    return {"type": "text", "text": words}


def returning(**result):
    return {"name": "mcp__p__act", "arguments": {"raw": json.dumps(result)}}


def echo(request_id):
    return request(request_id, "tools/call", name="mcp__p__echo", arguments={"id": request_id})


def asking_for(fields, required=()):
    form = {"message": "Which?", "requestedSchema": {"type": "object", "properties": fields, "required": required}}
    return {"name": "mcp__single__act", "arguments": {"question": {"method": "elicitation/create", "params": form}}}


def over_stdio(running, revision, lines, count):
    """Sends the lines after a handshake, and returns the first `count` replies."""
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    with running.spawn("gateway", "--stdio", text=True, **pipes) as process:
        for line in [request(0, "initialize", protocolVersion=revision), *lines]:
            print(line if isinstance(line, str) else json.dumps(line), file=process.stdin, flush=True)
        return [json.loads(process.stdout.readline()) for _ in range(count + 1)][1:]


@pytest.mark.parametrize("framing", ["length", "chunked"])
def test_an_offer_to_upgrade_gets_an_ordinary_reply_and_the_connection_goes_on(gateway, framing):
    offer = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk\r\n"
    with socket.create_connection(("127.0.0.1", gateway.port), PATIENCE) as raw:
        for number, upgrade in enumerate([offer, offer, b""]):
            body = json.dumps(request(number, "ping")).encode()
            rest = (
                b"Content-Length: %d\r\n\r\n%b"
                if framing == "length"
                else b"Transfer-Encoding: chunked\r\n\r\n%x\r\n%b\r\n0\r\n\r\n"
            )
            head = b"POST /mcp HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n" + upgrade
            raw.sendall(head + rest % (len(body), body))
            with HTTPResponse(raw) as response:
                response.begin()
                assert json.load(response) == {"jsonrpc": "2.0", "id": number, "result": {}}
    assert "upgrade" not in gateway.log.lower()


def test_a_body_may_come_later_than_its_offer_to_upgrade(gateway):
    body = json.dumps(request(1, "ping")).encode()
    with socket.create_connection(("127.0.0.1", gateway.port), PATIENCE) as raw:
        raw.sendall(
            b"POST /mcp HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nExpect: 100-continue\r\n"
            b"Connection: close, Upgrade\r\nUpgrade: h2c\r\nContent-Length: %d\r\n\r\n" % len(body)
        )
        assert raw.recv(1000).startswith(b"HTTP/1.1 100")
        raw.sendall(body)
        with HTTPResponse(raw) as response:
            response.begin()
            assert json.load(response)["result"] == {}


def test_a_request_for_a_tunnel_is_refused(gateway):
    with socket.create_connection(("127.0.0.1", gateway.port), PATIENCE) as raw:
        raw.sendall(b"CONNECT localhost:%d HTTP/1.1\r\nHost: localhost\r\n\r\n" % gateway.port)
        assert raw.recv(1000).startswith(b"HTTP/1.1 400")


@pytest.mark.parametrize(
    ("release", "revision", "transport"),
    [
        ("1.0", "2024-11-05", "stdio"),
        ("1.10", "2024-11-05", "http"),
        ("1.12", "2025-03-26", "http"),
        ("1.12", "2025-03-26", "stdio"),
    ],
)
def test_an_old_typescript_sdk_can_read_all_that_it_is_sent(running, url, release, revision, transport):
    messages = [{"role": "user", "content": [text("Listen"), AUDIO]}]
    sampling = {"method": "sampling/createMessage", "params": {"messages": messages, "maxTokens": 1}}
    calls = [
        ("callTool", returning(content=[AUDIO, LINK])),
        ("getPrompt", {"name": "mcp__clock__chime"}),
        ("callTool", {"name": "mcp__single__act", "arguments": {"question": sampling, "log": ["error"]}}),
        ("callTool", returning(content=NULL_BLOCKS, isError=None, structuredContent=None, _meta=None)),
        *((method, {}) for method in ("listTools", "listPrompts", "listResources", "listResourceTemplates")),
    ]
    command = [NODE, NODE_PROJECT / "old_client.mjs", release, json.dumps(calls)]
    command += STDIO if transport == "stdio" else [url]
    seen = json.loads(subprocess.check_output(command, env=running.env, timeout=PATIENCE))
    result, prompt, sampled, nulls, _, prompts, resources, _ = seen["results"]
    audio = AUDIO if revision == "2025-03-26" else text("[audio: audio/wav, content discarded]")
    assert result["content"] == [audio, text("[resource: content discarded] sounds://bell")]
    assert [message["content"] for message in prompt["messages"]] == result["content"]
    assert [message["content"] for message in seen["asked"]] == [text("Listen"), audio]
    assert said(sampled)["content"] == text("sampled")
    assert nulls["content"] == [text("a"), {"type": "resource", "resource": {"uri": "a://b", "text": "c"}}]
    assert {"mcp__nulls__a", "mcp__nulls__b"} < {each["name"] for each in prompts["prompts"]}
    assert "nulls://a" in [each["uri"] for each in resources["resources"]]
    assert seen["errors"] == []


def test_malformed_fields_are_left_out_of_lists(url):
    with Wire(f"{url}/nulls") as wire:
        assert wire.ask("resources/list")["resources"][-1] == {"name": "odd", "uri": "nulls://odd", "annotations": {}}
        odd = [{"name": "c"}, {"name": "d", "arguments": [{"name": "e"}]}]
        assert wire.ask("prompts/list")["prompts"][-2:] == odd


def test_a_call_without_a_name_is_told_so(url):
    with Wire(url) as wire:
        assert "`name`" in wire.ask("tools/call")["message"]


@pytest.mark.parametrize("revision", ["2025-06-18", "2025-11-25", MODERN])
def test_a_later_client_gets_those_blocks_as_they_are(url, revision):
    with Wire(url, revision) as wire:
        assert wire.ask("tools/call", **returning(content=[AUDIO, LINK]))["content"] == [AUDIO, LINK]


def test_an_old_client_gets_structured_content_as_text_if_there_is_no_other(url):
    with Wire(url, "2025-03-26") as wire:
        assert said(wire.ask("tools/call", **returning(content=[], structuredContent={"a": 1}))) == {"a": 1}


@pytest.mark.parametrize(("named", "kind"), [({}, "text"), ({"MCP-Protocol-Version": "2025-06-18"}, "resource_link")])
def test_a_session_that_was_stored_without_its_revision_still_opens(running, url, named, kind):
    stored = {"terms": '{"agent":null,"server":null,"capabilities":{}}', "agent": ""}
    redis_of(running).hset(f"{running.namespace}toolq:client-session:earlier", mapping=stored)
    call = request(1, "tools/call", **returning(content=[LINK]))
    response = httpx2.post(url, json=call, headers={"Mcp-Session-Id": "earlier", **named}, timeout=PATIENCE)
    assert response.json()["result"]["content"][0]["type"] == kind


def test_a_form_is_put_in_the_terms_of_2025_06_18(url):
    titled = {"type": "string", "oneOf": [{"const": "r", "title": "Red"}]}
    connection = Wire(url, "2025-06-18", {"elicitation": {}})
    with connection as wire, wire.messages("tools/call", **asking_for({"one": titled, "more": SEVERAL})) as messages:
        question = next(messages)
        wire.tell(id=question["id"], result=ACCEPTED)
        assert said(next(messages)["result"]) == ACCEPTED
    assert question["params"]["requestedSchema"]["properties"] == {
        "one": {"type": "string", "enum": ["r"], "enumNames": ["Red"]}
    }


def test_a_form_that_2025_06_18_has_no_terms_for_is_declined(url):
    with Wire(url, "2025-06-18", {"elicitation": {}}) as wire:
        assert said(wire.ask("tools/call", **asking_for({"more": SEVERAL}, ["more"]))) == {"action": "decline"}


def mixed_batch():
    too_deep = request("deep", "ping", nested=json.loads("[" * 200 + "]" * 200))
    notice = {"jsonrpc": "2.0", "method": "notifications/initialized"}
    opening = request("again", "initialize", protocolVersion="2025-03-26")
    return [echo(1), 5, notice, request("odd", "nothing"), too_deep, opening, {"id": "bare"}, echo(2)]


def check_mixed_batch(responses):
    assert [said(each["result"]) for each in responses if "result" in each] == [{"id": 1}, {"id": 2}]
    failed = {each["id"]: each["error"]["code"] for each in responses if "error" in each}
    assert failed == {None: -32600, "odd": -32601, "deep": -32600, "again": -32600, "bare": -32600}


@pytest.mark.parametrize("revision", OLD)
def test_a_bad_member_of_a_batch_fails_alone(url, revision):
    with Wire(url, revision) as wire:
        check_mixed_batch(wire.post(url, json=mixed_batch()).json())


def test_a_batch_over_stdio(running):
    check_mixed_batch(*over_stdio(running, "2025-03-26", [mixed_batch()], 1))


def test_a_member_of_a_batch_can_be_cancelled_over_stdio(running):
    stuck = request(1, "tools/call", name="mcp__p__act", arguments={"then": "never"})
    cancel = {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 1}}
    [responses] = over_stdio(running, "2025-03-26", [[stuck, echo(2)], [cancel]], 1)
    assert [response["id"] for response in responses] == [2]


def test_a_batch_may_stream_and_its_question_be_answered_in_another(url):
    batch = [request(1, "tools/call", name="mcp__single__act", arguments=QUESTION), echo(2)]
    with Wire(url, "2025-03-26", {"elicitation": {}}) as wire, wire.stream("POST", url, json=batch) as response:
        messages = read_messages(response)
        answered = wire.post(url, json=[{"jsonrpc": "2.0", "id": next(messages)["id"], "result": ACCEPTED}])
        assert (answered.status_code, answered.content) == (202, b"")
        assert [said(message["result"]) for message in messages] == [ACCEPTED, {"id": 2}]


@pytest.mark.parametrize(
    ("revision", "size", "headers", "complaint"),
    [
        ("2025-03-26", 101, {}, "from 1 to 100 messages"),
        ("2025-03-26", 2, {"Idempotency-Key": "shared"}, "A key names one call"),
        ("2025-06-18", 1, {}, "MCP 2025-06-18 has no batches"),
        (MODERN, 1, {}, f"MCP {MODERN} has no batches"),
    ],
)
def test_a_batch_that_is_refused_says_why(url, revision, size, headers, complaint):
    with Wire(url, revision) as wire:
        refused = wire.post(url, json=[request(number, "ping") for number in range(size)], headers=headers)
    assert refused.status_code == 400
    assert complaint in refused.json()["error"]["message"]


@pytest.mark.parametrize("params", [None, {"_meta": None}])
def test_null_params_are_no_params(url, params):
    with Wire(url, "2025-11-25") as wire:
        assert wire.tell(method="notifications/initialized", params=params).status_code == 202
        assert wire.tell(id=7, method="ping", params=params).json() == {"jsonrpc": "2.0", "id": 7, "result": {}}


MALFORMED = [
    '{"jsonrpc": "2.0", "id": 7, "method": "ping", "params": []}',
    '{"jsonrpc": "1.0", "id": 7, "method": "ping"}',
    '{"jsonrpc": "2.0", "id": 7, "method": "ping", "params": {"id": 8, "ratio": NaN}}',
    '{"method": "ping", "params": {"id": 8, "deep": ' + "[" * 50_000 + "]" * 50_000 + '}, "jsonrpc": "2.0", "id": 7}',
]


@pytest.mark.parametrize("body", MALFORMED, ids=["params", "version", "nan", "deep"])
def test_the_refusal_of_a_malformed_request_has_its_id(url, body):
    refused = httpx2.post(url, content=body, headers=JSON_BODY)
    assert (refused.status_code, refused.json()["id"]) == (400, 7)


@pytest.mark.parametrize(
    ("path", "headers", "status"),
    [("/absent", {}, 404), ("", {"Content-Type": "text/plain"}, 415), ("", {"Mcp-Session-Id": "ended"}, 404)],
)
def test_a_refusal_for_its_path_or_headers_has_the_requests_id(url, path, headers, status):
    refused = httpx2.post(url + path, json=request(7, "ping"), headers=headers)
    assert (refused.status_code, refused.json()["id"]) == (status, 7)


def test_refusals_over_stdio_have_the_requests_id(running):
    too_long = {"method": "ping", "params": {"id": 8, "filler": "x" * 9_000_000}, "jsonrpc": "2.0", "id": 7}
    fine = {"jsonrpc": "2.0", "id": 9, "method": "ping", "params": None}
    *refused, answered = over_stdio(running, "2025-11-25", [*MALFORMED, too_long, fine], len(MALFORMED) + 2)
    assert [(each["id"], "error" in each) for each in refused] == [(7, True)] * 5
    assert answered == {"jsonrpc": "2.0", "id": 9, "result": {}}


@pytest.mark.parametrize("revision", ["2025-11-25", MODERN])
@pytest.mark.parametrize("accept", ["application/json", "application/json, */*", "*/*, text/event-stream;q=0"])
def test_a_client_that_accepts_only_json_gets_nothing_ahead_of_its_result(url, revision, accept):
    call = {"name": "mcp__p__act", "arguments": {"progress": 2, "sleep": 0.1}, "_meta": {"progressToken": 1}}
    with Wire(url, revision, headers={"Accept": accept}) as wire, wire.messages("tools/call", **call) as messages:
        assert ["result" in message for message in messages] == [True]


def test_a_client_that_accepts_only_json_is_not_waited_for_by_a_question(url):
    with Wire(url, "2025-11-25", {"elicitation": {}}, JSON_ONLY) as wire:
        assert said(wire.call("mcp__single__act", QUESTION)) == {"action": "decline"}


def test_nor_by_the_question_of_a_call_that_it_takes_over(url):
    call = {"name": "mcp__single__act", "arguments": QUESTION, "_meta": {"toolq/key": "taken over"}}
    with Wire(url, "2025-11-25", {"elicitation": {}}) as lost, lost.messages("tools/call", **call) as messages:
        next(messages)
    with Wire(url, "2025-11-25", {"elicitation": {}}, JSON_ONLY) as wire:
        assert said(wire.ask("tools/call", **call)) == {"action": "decline"}


def test_a_2026_client_that_accepts_only_json_gets_questions_as_results(url):
    with Wire(url, MODERN, {"elicitation": {}}, JSON_ONLY) as wire:
        asked = wire.call("mcp__single__act", QUESTION)
        answers = dict.fromkeys(asked["inputRequests"], ACCEPTED)
        result = wire.call("mcp__single__act", QUESTION, requestState=asked["requestState"], inputResponses=answers)
    assert said(result) == ACCEPTED


def test_a_client_that_accepts_only_json_is_refused_a_stream_of_changes(url):
    with Wire(url, "2025-11-25", headers=JSON_ONLY) as legacy, Wire(url, headers=JSON_ONLY) as modern:
        assert legacy.get(url).status_code == 406
        assert "text/event-stream" in modern.ask("subscriptions/listen", notifications={})["message"]


@pytest.mark.parametrize(
    ("method", "params", "code"),
    [
        ("tools/call", {"name": "absent"}, "unknown_tool"),
        ("prompts/get", {"name": "absent"}, "invalid_arguments"),
        ("resources/read", {"uri": "absent://one"}, "invalid_arguments"),
    ],
)
def test_an_error_says_its_toolq_code_whether_or_not_it_is_about_a_uri(url, method, params, code):
    with Wire(url) as wire:
        data = wire.ask(method, **params)["data"]
    assert (data["toolq/error"]["code"], data.get("uri")) == (code, params.get("uri"))


def test_a_call_has_one_key_from_the_gateway_and_from_python(running, url):
    arguments = {"tag": "nested", "rows": [{"b": None, "a": 2**70}], "options": {"z": 1.5, "y": "\n"}}
    with Wire(url) as wire:
        assert said(wire.call("mcp__p__echo", arguments, _meta={"toolq/key": "nested"})) == arguments
    running.client.call("mcp__p__echo", dict(reversed(arguments.items())), key="nested")
    assert running.runs("nested") == 1


@pytest.mark.parametrize("connection", [b"keep-alive", b"close"])
def test_a_head_request_gets_its_head_though_no_body_follows(gateway, connection):
    with socket.create_connection(("127.0.0.1", gateway.port), timeout=PATIENCE) as raw:
        raw.sendall(b"HEAD /healthz HTTP/1.1\r\nHost: localhost\r\nConnection: %b\r\n\r\n" % connection)
        head = raw.recv(4096)
    assert head.startswith(b"HTTP/1.1 200 ")
    assert head.endswith(b"\r\n\r\n")
