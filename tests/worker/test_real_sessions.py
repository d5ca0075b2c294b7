"""Sessions on unmodified stateful servers from npm, on two workers."""

import json
import os
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest
from celery import Celery

import toolq
from tests.support.harness import ROOT, Fleet
from tests.support.mcp_over_http import Wire
from tests.support.processes import is_alive
from tests.support.programs import PATH_WITH_NODE, debian_program
from tests.support.waiting import until

THINK = "mcp__thinking__sequentialthinking"
THOUGHT = {"thought": "Hm.", "nextThoughtNeeded": True, "thoughtNumber": 1, "totalThoughts": 2}
LENGTH = "thoughtHistoryLength"
# Chromium would otherwise call its makers.
QUIET = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]


@pytest.fixture(scope="module")
def running(tmp_path_factory, redis_server):
    with Fleet(tmp_path_factory.mktemp("sessions"), redis_server) as fleet:
        fleet.env |= {"PATH": PATH_WITH_NODE, "CHROMIUM": debian_program("chromium")}
        launch = {"args": QUIET} | ({"chromiumSandbox": False} if os.geteuid() == 0 else {})
        (settings := fleet.folder / "playwright.json").write_text(json.dumps({"browser": {"launchOptions": launch}}))
        browser = {"cwd": str(fleet.folder), "env": {"PLAYWRIGHT_MCP_CONFIG": str(settings)}, "sessions": {"max": 1}}
        thinking = {"command": "mcp-server-sequential-thinking", "sessions": {"max": 4}}
        configs = [ROOT / "examples/browser.yaml", fleet.configure({"browser": browser, "thinking": thinking})]
        fleet.workers = [fleet.spawn("worker", *configs) for _ in range(2)]
        fleet.spawn("registry", *configs)
        until(lambda: {tool.server for tool in fleet.client.tools()} == {"browser", "thinking"})
        yield fleet
        for worker in fleet.workers:
            assert "Traceback" not in worker.log, worker.log


class Page(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.end_headers()
        self.wfile.write(f"<h1>The page {self.path}</h1><input aria-label='Note'>".encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def site():
    with ThreadingHTTPServer(("127.0.0.1", 0), Page) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def browsers_of(worker):
    found = []
    for child in psutil.Process(worker.pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):  # Chromium's helpers come and go
            found += [child.pid] if "chrom" in child.name() else []
    return found


def test_a_session_keeps_its_thoughts_and_two_dont_mix(running):
    with running.client_of("ada").session("plan") as ada, running.client_of("bob").session("plan") as bob:
        calls = [each.submit(THINK, THOUGHT) for each in (ada, bob, ada, ada, bob)]
        assert [call.result().structured[LENGTH] for call in calls] == [1, 1, 2, 3, 2]
    with pytest.raises(toolq.SessionRequired):
        running.client.call(THINK, THOUGHT)


def test_every_way_in_reaches_the_same_thoughts(running):
    url = f"{running.start_gateway().url}/mcp"
    with running.client.session("shared") as session, Celery(broker=running.url, set_as_current=False) as app:
        app.conf.broker_transport_options = {"global_keyprefix": running.namespace}
        assert session.call(THINK, THOUGHT).structured[LENGTH] == 1
        called = running.json("call", THINK, "--args", json.dumps(THOUGHT), "--session", "shared")
        assert called["result"]["structuredContent"][LENGTH] == 2
        sent = app.send_task("toolq.call", [THINK, THOUGHT], {"session": "shared"}, queue="toolq.thinking")
        until(lambda: sent.id in {each.id for each in running.client.calls(state="completed")})
        assert running.client.get(sent.id).result().structured[LENGTH] == 3
        with Wire(url) as modern, Wire(url, "2025-11-25") as older:
            results = [
                modern.call(THINK, THOUGHT, headers={"Toolq-Session": "shared"}),
                older.call(THINK, THOUGHT),  # its MCP session is one of its own
                modern.call(THINK, THOUGHT, _meta={"toolq/session": "shared"}),
                older.call(THINK, THOUGHT),
            ]
    assert [result["structuredContent"][LENGTH] for result in results] == [4, 1, 5, 2]


@pytest.mark.exhaustive
def test_two_agents_on_two_workers_each_keep_their_own_page(running, site):
    def use(name, tool, **arguments):
        result = sessions[name].call(f"mcp__browser__browser_{tool}", arguments)
        assert not result.is_error, result.text
        return result.text

    sessions = {name: running.client_of(name).session("web") for name in ("ada", "bob")}
    for name in sessions:
        use(name, "navigate", url=f"{site}/{name}")
        note = f"document.querySelector('input').value = 'typed by {name}'"
        use(name, "evaluate", function=f"() => {{ {note}; document.cookie = '{name}=here' }}")
    for name, other in (("ada", "bob"), ("bob", "ada")):
        page = use(name, "snapshot")
        assert (f"The page /{name}" in page, f"typed by {name}" in page, other in page) == (True, True, False)
        assert f'"{name}=here"' in use(name, "evaluate", function="() => document.cookie")

    browsers = [browsers_of(worker) for worker in running.workers]
    assert all(browsers)
    for session in sessions.values():
        session.close()
    until(lambda: not any(is_alive(pid) for pids in browsers for pid in pids))
