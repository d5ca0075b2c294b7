"""A 2025 client's stream breaks, and goes on at any gateway."""

import asyncio
import json
import os
import signal
import subprocess
from base64 import urlsafe_b64decode, urlsafe_b64encode
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import fastmcp
import httpx2
import mcp
import pytest

from tests.gateway.test_gateway import ACCEPTED, QUESTION, said
from tests.support.balancer import balancer
from tests.support.harness import DURABLE, Fleet, is_listening, puppet
from tests.support.mcp_over_http import OLD, Wire, request
from tests.support.programs import OLD_SDK_PYTHON
from tests.support.typescript import CURRENT, typescript_calls
from tests.support.waiting import PATIENCE, until

RECENT = "2025-11-25"
STREAMS = {"Accept": "application/json, text/event-stream"}
AGENTS = {
    "default": {"allow": ["*"]},
    "other": {"allow": ["*"], "token": "token-of-other"},
    "brief": {"allow": ["*"], "token": "token-of-brief", "maxOutputBytes": 10},
    "plain": {"allow": ["*"], "token": "token-of-plain", "resumableStreams": False},
}
exhaustive = pytest.mark.exhaustive


class Event(NamedTuple):
    id: str | None
    retry: str | None
    message: dict | None


@pytest.fixture(scope="module")
def running(tmp_path_factory, redis_server):
    servers = {
        "p": puppet(concurrency=64),
        "single": puppet(concurrency=1),
        "library": puppet(script={"library": "lib"}),
        "stateful": puppet(sessions={"max": 2}),
    }
    with Fleet(tmp_path_factory.mktemp("fleet"), redis_server) as fleet:
        yield fleet.start(servers, agents=AGENTS)
        fleet.check_logs()


@pytest.fixture(scope="module")
def first(running):
    return running.start_gateway()


@pytest.fixture(scope="module")
def second(running):
    return running.start_gateway()


@pytest.fixture
def wire(first):
    with connect(first) as wire:
        yield wire


@pytest.fixture
def tag(request):
    return "".join(filter(str.isalnum, request.node.name))


def connect(gateway, revision=RECENT, agent=None):
    token = {"Authorization": f"Bearer token-of-{agent}"} if agent else {}
    return Wire(f"{gateway.url}/mcp", revision, {"elicitation": {}}, STREAMS | token)


def read_events(response):
    assert response.headers["Content-Type"] == "text/event-stream", response.read()
    fields = {}
    for line in response.iter_lines():
        if line:
            name, _, fields[name] = line.partition(": ")
        elif "data" in fields:
            yield Event(fields.get("id"), fields.get("retry"), json.loads(fields["data"] or "null"))
            fields = {}


def waiting(tag, request_id=1, **params):
    return request(request_id, "tools/call", name="mcp__p__wait", arguments={"tag": tag}, **params)


def acting(server="p", meta=None, **orders):
    return request(1, "tools/call", name=f"mcp__{server}__act", arguments=orders, _meta=meta)


@contextmanager
def posted(client, gateway, body):
    with client.stream("POST", f"{gateway.url}/mcp", json=body) as response:
        yield read_events(response)


def broken(client, gateway, body):
    """Sends a request, hangs up at its first event id, and returns that id."""
    with posted(client, gateway, body) as events:
        return next(event.id for event in events if event.id)


@contextmanager
def resumed(client, gateway, event_id, path="/mcp"):
    with client.stream("GET", gateway.url + path, headers={"Last-Event-ID": event_id}) as response:
        yield read_events(response)


def response_after(client, gateway, event_id, path="/mcp"):
    with resumed(client, gateway, event_id, path) as events:
        return list(events)[-1].message


def text_of(response):
    return response["result"]["content"][0]["text"]


def code_of(response):
    return response["result"]["_meta"]["toolq/error"]["code"]


@contextmanager
def killable(running, spare, folder):
    """Yields a URL, and a function that kills its gateway. `spare` then takes over, or else the gateway comes back."""

    def kill():
        gateway.stop(signal.SIGKILL)
        if not spare:
            started.append(running.start_gateway(port=gateway.port))

    started = [gateway := running.start_gateway()]
    try:
        if spare:
            with balancer(folder, gateway, spare=spare) as url:
                yield url, kill
        else:
            yield f"{gateway.url}/mcp", kill
    finally:
        started[-1].stop(signal.SIGKILL)


@pytest.mark.parametrize(
    ("sdk", "has_spare"),
    [(mcp, True), pytest.param(mcp, False, marks=exhaustive), pytest.param(fastmcp, False, marks=exhaustive)],
    ids=["spare", "restart", "fastmcp"],
)
async def test_a_python_client_gets_its_result_though_its_gateway_is_killed(
    running, second, tmp_path, tag, sdk, has_spare
):
    async def on_progress(progress, total, message):
        heard.set()

    heard, option = asyncio.Event(), "progress_callback" if sdk is mcp else "progress_handler"
    with killable(running, has_spare and second, tmp_path) as (url, kill):
        async with asyncio.timeout(PATIENCE), sdk.Client(url, mode="legacy") as client:
            call = asyncio.create_task(client.call_tool("mcp__p__wait", {"tag": tag}, **{option: on_progress}))
            await heard.wait()
            await asyncio.to_thread(kill)
            running.release(tag)
            assert ((await call).content[0].text, running.runs(tag)) == (f"released {tag}", 1)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("sdk", "has_spare"),
    [(CURRENT, True), pytest.param(CURRENT, False, marks=exhaustive), pytest.param("sdk-1.12", True, marks=exhaustive)],
    ids=["spare", "restart", "old"],
)
def test_the_typescript_sdk_gets_its_result_though_its_gateway_is_killed(
    running, second, tmp_path, tag, sdk, has_spare
):
    with (
        killable(running, has_spare and second, tmp_path) as (url, kill),
        typescript_calls(tmp_path, url, [waiting(tag)["params"], {}], sdk=sdk) as next_seen,
    ):
        next_seen("progress")
        assert [seen for seen in next_seen.history if "trouble" in seen] == []
        kill()
        running.release(tag)
        assert (next_seen("result", "error"), running.runs(tag)) == (
            {"content": [{"type": "text", "text": f"released {tag}"}]},
            1,
        )


@exhaustive
def test_an_old_python_sdk_reads_a_stream_with_ids_and_keep_alives_without_complaint(first):
    program = """
import asyncio, sys
from mcp import ClientSession
from mcp.client.streamable_http import streamablehttp_client

async def main():
    async with streamablehttp_client(sys.argv[1]) as (read, write, _), ClientSession(read, write) as session:
        await session.initialize()
        print((await session.call_tool("mcp__p__act", {"sleep": 16.5, "size": 2})).content[0].text)

asyncio.run(main())
"""
    command = [OLD_SDK_PYTHON, "-c", program, f"{first.url}/mcp"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=2 * PATIENCE)
    assert (done.stdout, done.stderr) == ("xx\n", "")


def test_a_quick_call_still_gets_json(wire):
    until(lambda: wire.post(wire.url, json=acting()).headers["Content-Type"] == "application/json")


def test_an_agent_without_resumable_streams_gets_json_for_a_slow_call(first):
    with connect(first, agent="plain") as wire:
        assert text_of(wire.post(wire.url, json=acting(sleep=1, size=1)).json()) == "x"


@exhaustive
def test_a_client_that_names_no_event_streams_gets_json_for_a_slow_call(first):
    response = httpx2.post(f"{first.url}/mcp", json=acting(sleep=1, size=1), timeout=PATIENCE)
    assert text_of(response.json()) == "x"


def test_a_stream_goes_on_at_another_gateway_under_the_requests_id(running, wire, first, second, tag):
    with posted(wire, first, waiting(tag, "mine")) as events:
        opening = next(events)
    assert (opening.retry, opening.message) == ("5000", None)
    with resumed(wire, second, opening.id) as events:
        assert next(events).id not in (None, opening.id)
        running.release(tag)
        [last] = events
    assert (last.message["id"], text_of(last.message), running.runs(tag)) == ("mine", f"released {tag}", 1)


def test_after_the_response_there_is_nothing_to_resume(running, wire, first, tag):
    with posted(wire, first, waiting(tag)) as events:
        next(events)
        running.release(tag)
        [last] = events
    assert wire.get(wire.url, headers={"Last-Event-ID": last.id}).status_code == 204


@pytest.mark.parametrize("revision", [*(pytest.param(each, marks=exhaustive) for each in OLD), "2025-06-18"])
def test_an_older_client_gets_its_id_with_a_ping_and_no_empty_event(running, first, second, tag, revision):
    with connect(first, revision) as wire:
        with posted(wire, first, waiting(tag)) as events:
            opening = next(events)
        assert opening.message["method"] == "ping"
        assert wire.tell(id=opening.message["id"], result={}).status_code == 202
        running.release(tag)
        with resumed(wire, second, opening.id) as events:
            messages = [event.message for event in events]
    assert (all(messages), text_of(messages[-1])) == (True, f"released {tag}")


def test_a_client_with_no_session_resumes_in_its_revision(running, first, second, tag):
    raw = json.dumps({"content": [{"type": "resource_link", "name": "bell", "uri": "sounds://bell"}]})
    with httpx2.Client(headers=STREAMS, timeout=PATIENCE) as client:
        client.headers["MCP-Protocol-Version"] = "2025-03-26"
        event_id = broken(client, first, acting(then=tag, raw=raw))
        del client.headers["MCP-Protocol-Version"]
        running.release(tag)
        assert "sounds://bell" in text_of(response_after(client, second, event_id))


@exhaustive
def test_a_resumed_result_is_cut_to_the_agents_limit(running, first, second, tag):
    with connect(first, agent="brief") as wire:
        event_id = broken(wire, first, acting(then=tag, size=25))
        running.release(tag)
        assert text_of(response_after(wire, second, event_id)) == "x" * 10 + "\n[truncated: 15 more bytes]"


@exhaustive
def test_progress_goes_on_rising_under_its_token(running, wire, first, second, tag):
    with posted(wire, first, acting(meta={"progressToken": "mine"}, progress=2, then=tag)) as events:
        before = next(
            event for event in events if event.id and event.message and event.message["params"]["progress"] > 2
        )
    with resumed(wire, second, before.id) as events:
        after = next(event.message["params"] for event in events if event.message)
    running.release(tag)
    assert (after["progressToken"], after["progress"] > before.message["params"]["progress"]) == ("mine", True)


def test_an_open_question_is_asked_again_and_can_be_answered(wire, first, second):
    event_id = broken(wire, first, acting("single", **QUESTION))
    with resumed(wire, second, event_id) as events:
        question = next(event.message for event in events if event.message)
        wire.tell(id=question["id"], result=ACCEPTED)
        assert said(next(events).message["result"]) == ACCEPTED


def test_a_resumed_request_can_be_cancelled(wire, first, second, tag):
    with resumed(wire, second, broken(wire, first, waiting(tag))) as events:
        next(events)
        wire.tell(method="notifications/cancelled", params={"requestId": 1})
        assert code_of(next(events).message) == "cancelled"


@pytest.mark.parametrize(
    ("method", "params", "field"),
    [
        ("resources/read", {"uri": "lib://notes"}, "contents"),
        pytest.param("prompts/get", None, "messages", marks=exhaustive),
    ],
)
def test_a_resource_or_a_prompt_resumes_too(running, wire, first, second, method, params, field):
    params = params or {"name": wire.ask("prompts/list")["prompts"][0]["name"]}
    expected = wire.ask(method, **params)
    running.set_paused("server", "library", True)
    try:
        event_id = broken(wire, first, request(1, method, **params))
    finally:
        running.set_paused("server", "library", False)
    assert response_after(wire, second, event_id)["result"] == {field: expected[field]}


def test_a_batch_resumes_with_the_members_that_had_no_response(running, first, second, tag):
    batch = [waiting(f"{tag}a", "a"), request("quick", "ping"), {"bad": 1}, waiting(f"{tag}b", "b")]
    with connect(first, "2025-03-26") as wire:
        with posted(wire, first, batch) as events:
            early = [next(events) for _ in range(3)]
            running.release(f"{tag}a")
            early.append(next(events))
        running.release(f"{tag}b")
        with resumed(wire, second, early[-1].id) as events:
            late = list(events)
    answered = [[each.message["id"] for each in part if "method" not in each.message] for part in (early, late)]
    assert (set(answered[0]), answered[1]) == ({"quick", None, "a"}, ["b"])


@exhaustive
def test_a_slow_batch_that_isnt_resumed_has_each_response_once(running, first, tag):
    with connect(first, "2025-03-26") as wire, posted(wire, first, [waiting(tag), request(2, "ping")]) as events:
        assert next(events).message["id"] == 2
        running.release(tag)
        assert [event.message["id"] for event in events if "method" not in event.message] == [1]


@pytest.mark.parametrize("key", [None, "a key"])
def test_an_id_gives_another_session_or_agent_nothing(running, wire, first, tag, key):
    event_id = broken(wire, first, waiting(tag, _meta={"toolq/key": key}))
    running.release(tag)
    with connect(first) as neighbour, connect(first, agent="other") as stranger, httpx2.Client() as sessionless:
        codes = [code_of(response_after(each, first, event_id)) for each in (neighbour, stranger, sessionless)]
    assert (codes, text_of(response_after(wire, first, event_id))) == (["unknown_call"] * 3, f"released {tag}")


def test_an_id_with_no_session_gives_another_agent_or_endpoint_nothing(running, first, tag):
    with httpx2.Client(headers=STREAMS, timeout=PATIENCE) as client:
        event_id = broken(client, first, waiting(tag))
        running.release(tag)
        codes = [code_of(response_after(client, first, event_id, "/mcp/single"))]
        client.headers["Authorization"] = "Bearer token-of-other"
        assert [*codes, code_of(response_after(client, first, event_id))] == ["unknown_call"] * 2


@exhaustive
def test_an_id_that_was_edited_to_name_another_sessions_call_gives_nothing(running, wire, first, tag):
    with connect(first) as neighbour:
        ids = [
            broken(each, first, waiting(tag, _meta={"toolq/key": f"{tag}{n}"}))
            for n, each in enumerate([wire, neighbour])
        ]
    running.release(tag)
    mine, theirs = (json.loads(urlsafe_b64decode(each.removeprefix("toolq.") + "==")) for each in ids)
    mine[1][0][2] = theirs[1][0][2]
    edited = "toolq." + urlsafe_b64encode(json.dumps(mine).encode()).decode()
    assert code_of(response_after(wire, first, edited)) == "unknown_call"


@exhaustive
def test_two_sessions_that_sent_one_key_can_both_resume(running, wire, first, second, tag):
    with connect(first) as later:
        ids = {each: broken(each, first, waiting(tag, _meta={"toolq/key": tag})) for each in (wire, later)}
        running.release(tag)
        assert [text_of(response_after(each, second, ids[each])) for each in ids] == [f"released {tag}"] * 2


@pytest.mark.parametrize("rest", ["", "!", "é".encode(), "W10", urlsafe_b64encode(b"[" * 5000)], ids=range(5))
def test_a_damaged_id_is_refused(wire, rest):
    event_id = b"toolq." + (rest if isinstance(rest, bytes) else rest.encode())
    assert wire.get(wire.url, headers={"Last-Event-ID": event_id}).status_code == 400


@exhaustive
def test_a_request_too_long_for_an_id_is_answered_all_the_same(wire):
    assert text_of(wire.post(wire.url, json=acting(sleep=1, size=1) | {"id": "x" * 10_000}).json()) == "x"


@exhaustive
def test_a_session_that_is_found_lost_on_a_resumed_stream_starts_afresh(wire, first, second):
    pid = said(wire.call("mcp__stateful__act"))["pid"]
    broken(wire, first, acting("stateful", then="never"))
    event_id = broken(wire, first, acting("stateful") | {"id": 2})
    os.kill(pid, signal.SIGKILL)
    assert code_of(response_after(wire, second, event_id)) == "session_lost"
    assert "isError" not in wire.call("mcp__stateful__echo")


@exhaustive
def test_a_stopping_gateway_still_answers_what_ends_in_time(running, tag):
    with connect(gateway := running.start_gateway()) as wire, posted(wire, gateway, waiting(tag)) as events:
        next(events)
        gateway.terminate()
        until(lambda: not is_listening(gateway.port))
        running.release(tag)
        assert (text_of(next(events).message), gateway.wait(PATIENCE)) == (f"released {tag}", 0)


@exhaustive
@pytest.mark.parametrize(("revision", "is_hurried"), [(RECENT, False), (RECENT, True), ("2025-06-18", True)])
def test_a_stopping_gateway_leaves_what_doesnt_end_to_another(running, second, tag, revision, is_hurried):
    with connect(gateway := running.start_gateway(), revision) as wire:
        with posted(wire, gateway, waiting(tag)) as events:
            event_id = next(events).id
            gateway.terminate()
            until(lambda: not is_listening(gateway.port))
            if is_hurried:
                gateway.terminate()
            with nullcontext() if revision == RECENT else pytest.raises(httpx2.RemoteProtocolError):
                assert list(events) == []
        assert (gateway.wait(PATIENCE), "Traceback" in gateway.log) == (0, False)
        running.release(tag)
        assert text_of(response_after(wire, second, event_id)) == f"released {tag}"


@exhaustive
def test_without_redis_a_resume_is_refused_so_that_the_client_tries_again(tmp_path, redis_kind):
    with redis_kind(tmp_path, *DURABLE) as server, Fleet(tmp_path, server) as fleet:
        gateway = fleet.start({"p": puppet()}).start_gateway()
        with httpx2.Client(headers=STREAMS, timeout=PATIENCE) as client:
            event_id = broken(client, gateway, waiting("outage"))
            server.kill()
            assert client.get(f"{gateway.url}/mcp", headers={"Last-Event-ID": event_id}).status_code == 503
