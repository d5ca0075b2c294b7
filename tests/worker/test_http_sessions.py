"""The sessions and streams of 2025 HTTP servers: forgotten, broken, resumed and closed."""

import os
import socket
import threading
from contextlib import ExitStack, contextmanager

import pytest

import toolq
from tests.support.harness import ROOT, Fleet, is_listening
from tests.support.matrix import exhaustive
from tests.support.ports import free_port
from tests.support.processes import Process
from tests.support.programs import NODE, NODE_PROJECT, OLD_SDK_PYTHON
from tests.support.servers.remote import serving
from tests.support.servers.verbatim import replies
from tests.support.servers.verbatim_remote import QUICK, VerbatimHttp, event
from tests.support.waiting import PATIENCE, until

SERVERS = ROOT / "tests/support/servers"
EVERYTHING = NODE_PROJECT / "node_modules/@modelcontextprotocol/server-everything/dist/index.js"
ERROR = b'{"jsonrpc":"2.0","id":%b,"error":{"code":-32000,"message":"%b"}}'
FORGOTTEN = {
    "404": (404, b""),
    "400 as text": (400, b"Bad Request: No valid session ID provided"),
    "400 with no body": (400, b""),
    "400 with a null id": (400, ERROR % (b"null", b"Bad Request: Server not initialized")),
    "400 with the request's id": (400, ERROR % (b"$ID", b"Unknown session")),
    "400 in words that vary": (400, b"Request $ID names no session"),
}
MODES = {"json": "json", "sse": "sse", "quiet": "json", "stream": "stream", "changing": "json", "moving": "sse"}


@pytest.fixture(scope="module")
def remotes():
    with ExitStack() as stack:
        yield {name: stack.enter_context(serving(VerbatimHttp(mode))) for name, mode in MODES.items()}


@pytest.fixture(scope="module")
def running(tmp_path_factory, redis_server, remotes):
    # With no GET stream, only a call can find out that its session is forgotten.
    remotes["json"].on_get = remotes["quiet"].on_get = lambda http: http.reply(405) or True
    servers = {name: server.entry for name, server in remotes.items()}
    servers["moving"] = {"url": servers["moving"]["url"], "reconnect": QUICK}
    servers |= {f"stateful_{name}": remotes[name].entry | {"sessions": True} for name in ("json", "sse")}
    with Fleet(tmp_path_factory.mktemp("http"), redis_server) as fleet:
        yield fleet.start(servers)
        fleet.check_logs()


def hang_up(http):
    http.connection.shutdown(socket.SHUT_RDWR)


@contextmanager
def real_server(folder, kind, port):
    command = {
        "everything": [NODE, "--require", SERVERS / "on_loopback.cjs", EVERYTHING, "streamableHttp"],
        "python-1.12": [OLD_SDK_PYTHON, SERVERS / "old_sdk_server.py", port],
    }[kind]
    with Process(command, folder / f"{kind}.log", env=os.environ | {"PORT": str(port)}):
        until(lambda: is_listening(port))
        yield


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["python-1.12", *exhaustive("everything")])
def test_a_real_server_that_restarts_gets_a_new_session(fleet, kind):
    port = free_port()
    entry = {"url": f"http://127.0.0.1:{port}/mcp", "reconnect": QUICK}
    with real_server(fleet.folder, kind, port):
        fleet.start({"shared": entry, "stateful": entry | {"sessions": True}})
        session = fleet.enter_context(fleet.client.session())
        assert session.call("mcp__stateful__echo", {"message": "before"}).text == "Echo: before"
    with real_server(fleet.folder, kind, port):
        call = fleet.client.submit("mcp__shared__echo", {"message": "after"})
        assert (call.result().text, call.info().attempt) == ("Echo: after", 1)
        with pytest.raises(toolq.SessionLost):
            session.call("mcp__stateful__echo", {"message": "after"})


@pytest.mark.parametrize("name", ["json", "sse"])
@pytest.mark.parametrize("case", FORGOTTEN)
def test_a_forgotten_session_is_renewed_and_each_call_runs_once(running, remotes, name, case):
    server = remotes[name]
    running.client.call(f"mcp__{name}__say")
    server.forgotten = FORGOTTEN[case]
    server.sessions.clear()
    calls = [running.client.submit(f"mcp__{name}__say", {"tag": f"{case} {n}"}) for n in range(5)]
    assert all(call.result().text in server.sessions for call in calls)
    assert [server.runs(f"{case} {n}") for n in range(5)] == [1] * 5


@pytest.mark.parametrize("name", ["json", "sse"])
def test_a_stateful_session_that_is_forgotten_is_lost(running, remotes, name):
    server, tool = remotes[name], f"mcp__stateful_{name}__say"
    server.forgotten = FORGOTTEN["400 as text"]
    with running.client.session() as session:
        del server.sessions[session.call(tool).text]
        with pytest.raises(toolq.SessionLost):
            session.call(tool, {"tag": "stateful"})
    assert server.runs("stateful") == 0


@pytest.mark.parametrize("name", ["json", "sse"])
@pytest.mark.parametrize("body", [b"Bad Request", b"No valid session ID", ERROR % (b"1", b"No such browser session")])
def test_a_400_that_is_the_calls_own_fault_is_not_resent(running, remotes, name, body):
    server, tool = remotes[name], f"mcp__{name}__say"
    session = running.client.call(tool).text
    server.on_call = lambda http, _: http.reply(400, body)
    with pytest.raises(toolq.ServerError, match=r"\(Bad Request\)|No valid session|browser session"):
        running.client.call(tool, {"tag": body.hex()})
    assert (server.runs(body.hex()), running.client.call(tool).text) == (1, session)


def test_a_server_that_answers_400_to_pings_and_to_failed_calls_keeps_its_session(running, remotes, monkeypatch):
    server = remotes["quiet"]
    monkeypatch.setattr(server, "has_ping", False)
    server.on_call = lambda http, _: http.reply(400)
    with pytest.raises(toolq.ServerError, match="400"):
        running.client.call("mcp__quiet__say", {"tag": "no ping"})
    assert server.runs("no ping") == 1


@pytest.mark.parametrize("words", ["The tool crashed", "The browser session crashed"])
def test_a_call_that_ran_and_took_its_session_down_is_not_resent(running, remotes, words):
    def fail(http, request):
        del server.sessions[http.session]
        http.reply(400, ERROR % (b"%d" % request["id"], words.encode()))

    server = remotes["quiet"]
    server.forgotten, server.on_call = FORGOTTEN["400 as text"], fail
    with pytest.raises(toolq.ServerError, match=words) as caught:
        running.client.call("mcp__quiet__say", {"tag": words})
    assert (caught.value.may_have_run, server.runs(words)) == (True, 1)


def test_a_server_that_forgets_each_new_session_fails_the_call(running, remotes):
    def forget(http, _):
        server.on_call = forget
        del server.sessions[http.session]
        http.reply(*server.forgotten)

    server = remotes["quiet"]
    server.forgotten, server.on_call = FORGOTTEN["400 as text"], forget
    with pytest.raises(toolq.ServerError, match="400 Bad Request to each new session") as caught:
        running.client.call("mcp__quiet__say")
    server.on_call = None
    assert not caught.value.may_have_run


def test_the_get_stream_is_reopened_after_refusals_and_the_tools_are_listed_again(running, remotes):
    server, refusals = remotes["changing"], [502, 502]
    session = running.client.call("mcp__changing__say").text
    stream = until(lambda: server.sessions[session])
    server.on_get = lambda http: refusals and (http.reply(refusals.pop()) or True)
    hang_up(stream)
    until(lambda: not refusals)
    server.tools.append("missed")
    until(lambda: server.sessions[session] is not stream)
    until(lambda: "mcp__changing__missed" in running.client.tools(), patience=PATIENCE // 2)
    server.tools.append("announced")
    server.sessions[session].wfile.write(event(b'{"method":"notifications/tools/list_changed"}'))
    until(lambda: "mcp__changing__announced" in running.client.tools(), patience=PATIENCE // 2)


def test_the_get_stream_finds_a_forgotten_session_without_a_call(running, remotes):
    server = remotes["stream"]
    session = running.client.call("mcp__stream__say").text
    until(lambda: server.sessions[session])
    server.forgotten = FORGOTTEN["400 as text"]
    hang_up(server.sessions.pop(session))
    until(lambda: any(server.sessions.values()))


def test_a_broken_answer_is_resumed_after_its_last_event(running, remotes):
    def begin(http, request):
        def resume(get):
            if get.headers["Last-Event-ID"] != "first":
                return False
            get.start()
            get.wfile.write(event(replies(request, session="resumed")[0]))
            return True

        server.on_get = resume
        http.open_stream()(b"id: first\nretry: 10\ndata:\n\nid: unfinished\ndata: {")

    server = remotes["stream"]
    server.on_call = begin
    assert running.client.call("mcp__stream__say", {"tag": "resumed"}).text == "resumed"
    assert server.runs("resumed") == 1


@pytest.mark.parametrize("start", [b"", b"id: gone\nretry: 10\ndata:\n\n"])
def test_an_answer_that_cannot_be_resumed_is_interrupted(running, remotes, start):
    server = remotes["stream"]
    server.on_get = lambda http: http.headers["Last-Event-ID"] and (http.reply(404) or True)
    server.on_call = lambda http, _: http.open_stream()(start)
    with pytest.raises(toolq.Interrupted, match="broke before the answer"):
        running.client.call("mcp__stream__say", {"tag": f"broken {start}"})
    assert server.runs(f"broken {start}") == 1


@pytest.mark.parametrize(("name", "has_begun"), [("json", False), ("stream", True), ("sse", False)])
def test_a_cancelled_call_that_is_never_answered_frees_its_socket(running, remotes, name, has_begun):
    def ignore(http, request):
        if has_begun:
            http.start()
        ids.append(request["id"])
        http.until_hung_up()
        closed.set()

    server, ids, closed = remotes[name], [], threading.Event()
    server.on_call = ignore
    call = running.client.submit(f"mcp__{name}__say")
    until(lambda: ids)
    call.cancel()
    until(closed.is_set)
    until(lambda: {"requestId": ids[0]} in [message.get("params") for message in server.received])


def test_a_closed_session_is_deleted(running, remotes):
    with running.client.session() as session:
        its_id = session.call("mcp__stateful_json__say").text
    until(lambda: its_id in remotes["json"].deleted)


def test_a_redirect_within_the_origin_is_followed(running, remotes):
    remotes["json"].on_call = lambda http, _: http.reply(307, headers={"Location": "/mcp/"})
    assert running.client.call("mcp__json__say").text in remotes["json"].sessions


def test_a_redirect_to_another_origin_is_not_followed(running, remotes):
    elsewhere = remotes["quiet"].url
    remotes["json"].on_call = lambda http, _: http.reply(307, headers={"Location": f"{elsewhere}/mcp?key=1"})
    with pytest.raises(toolq.ServerError, match=rf"doesn't follow it to {elsewhere}/mcp\. "):
        running.client.call("mcp__json__say")


def test_a_guessed_sse_server_may_come_back_as_streamable_http(running, remotes):
    server = remotes["moving"]
    stream = server.sessions[running.client.call("mcp__moving__say").text]
    server.mode = "json"
    hang_up(stream)
    until(lambda: running.client.tools()["mcp__moving__say"].transport == "streamable-http")


@pytest.mark.exhaustive
def test_an_sse_endpoint_on_another_origin_is_named(fleet):
    with serving(VerbatimHttp("sse")) as server:
        elsewhere = f"http://localhost:{server.server_port}"
        server.endpoint = f"{elsewhere}/messages"
        fleet.configure({"p": server.entry})
        fleet.start_worker()
        error = until(lambda: (fleet.server("p") or {}).get("lastError"))
        assert f"posted to {elsewhere}, which is another origin than its `url` has ({server.url})" in error
        assert server.received == []
