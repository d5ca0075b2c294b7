"""Traces, logs, and what a terminal shows."""

import json
import os
import pty
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.harness import ROOT, SCRIPTS, Fleet, puppet
from tests.support.mcp_over_http import Wire
from tests.support.producers import USES_CELERY, producer
from tests.support.waiting import PATIENCE, until

pytestmark = USES_CELERY


class Collector(BaseHTTPRequestHandler):
    def do_POST(self):
        export = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.spans += [
            span for each in export.resource_spans for scope in each.scope_spans for span in scope.spans
        ]
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def running(tmp_path_factory, redis_server):
    with ThreadingHTTPServer(("127.0.0.1", 0), Collector) as collector:
        collector.spans = []
        threading.Thread(target=collector.serve_forever).start()
        with Fleet(tmp_path_factory.mktemp("observed"), redis_server) as fleet:
            endpoint = f"http://127.0.0.1:{collector.server_port}"
            fleet.env |= {
                "OTEL_EXPORTER_OTLP_ENDPOINT": endpoint,
                "OTEL_BSP_SCHEDULE_DELAY": "50",
                "PYTHONPATH": str(ROOT),
            }
            plugins = [{"use": "tests.support.servers.extensions:hooks", "config": {"name": "h"}}]
            fleet.collector, fleet.gateway = collector, fleet.start({"p": puppet()}, plugins=plugins).start_gateway()
            yield fleet
        collector.shutdown()


def trace_of(fleet, tag, kinds):
    """The spans, by the first word of their names, of the trace that the server was told of."""
    [request] = [
        each["params"] for each in fleet.journal("tools/call") if each["params"]["arguments"].get("tag") == tag
    ]
    _, trace_id, parent_id, _ = request["_meta"]["traceparent"].split("-")

    def spans():
        found = {span.name.split()[0]: span for span in fleet.collector.spans if span.trace_id.hex() == trace_id}
        return found.keys() == kinds and found

    found = until(spans)
    assert found["run"].span_id.hex() == parent_id
    assert found["wait"].parent_span_id == found["run"].parent_span_id
    assert found["wait"].start_time_unix_nano < found["wait"].end_time_unix_nano <= found["run"].start_time_unix_nano
    return found


def test_one_trace_from_a_client_to_the_server(running):
    call_id = running.json("call", "mcp__p__act", "tag=traced", "error=no")["id"]
    spans = trace_of(running, "traced", {"call", "wait", "run"})
    assert spans["run"].parent_span_id == spans["call"].span_id
    attributes = {each.key: each.value.string_value for each in spans["run"].attributes}
    assert (attributes["toolq.call.id"], attributes["error.type"]) == (call_id, "server_error")


def test_a_tools_own_failure_marks_its_spans(running):
    arguments = json.dumps({"tag": "declined", "raw": '{"content":[],"isError":true}'})
    program = f"""import toolq, toolq_broker.tracing
toolq_broker.tracing.configure("test")
with toolq.Client() as fleet:
    fleet.call("mcp__p__act", {arguments})"""
    subprocess.run([sys.executable, "-c", program], env=running.env, check=True)
    spans = trace_of(running, "declined", {"call", "wait", "run"})
    for span in (spans["call"], spans["run"]):
        assert {each.key: each.value.string_value for each in span.attributes}["error.type"] == "tool_error"


@pytest.mark.parametrize(("way", "number"), [("_meta", 1), ("headers", 2), ("celery", 3)])
def test_a_callers_trace_is_continued(running, way, number):
    given = {"traceparent": f"00-{number:032}-{7:016}-01"}
    with Wire(f"{running.gateway.url}/mcp") as wire, producer(running) as app:
        if way == "celery":
            app.send_task("toolq.call", ["mcp__p__echo", {"tag": way}], queue="toolq.p", headers=given).get(PATIENCE)
        else:
            wire.call("mcp__p__echo", {"tag": way}, **{way: given})
    spans = trace_of(running, way, {"wait", "run"} | (set() if way == "celery" else {"call"}))
    first = spans.get("call", spans["run"])
    assert (first.trace_id.hex(), first.parent_span_id.hex()) == (f"{number:032}", f"{7:016}")


def test_when_it_is_off_nothing_of_it_is_loaded(running):
    program = """import sys, toolq
with toolq.Client() as fleet:
    fleet.call("mcp__p__echo")
print([name for name in sys.modules if name.startswith("opentelemetry")])"""
    assert subprocess.check_output([sys.executable, "-c", program], env=running.env, text=True) == "[]\n"


def test_logs_are_json_lines_that_carry_the_calls_id(running):
    call = running.client.submit("mcp__p__echo", {"hook": "raise"})
    worker = running.workers[0]
    until(lambda: worker.log.count(call.id) >= 2 and worker.log.endswith("\n"))
    hook, end = (line for line in map(json.loads, worker.log.splitlines()) if line.get("callId") == call.id)
    assert (hook["level"], "a bug" in hook["message"], end["message"]) == (
        "WARNING",
        True,
        "mcp__p__echo: failed, denied",
    )


@contextmanager
def on_a_terminal(fleet, *arguments):
    """Yields a function that waits for a text to appear, and returns all that has."""
    screen, terminal = pty.openpty()
    environment, seen = fleet.env | {"TERM": "xterm", "COLUMNS": "160", "NO_COLOR": ""}, bytearray()

    def wait_for(text):
        while text.encode() not in seen:
            seen.extend(os.read(screen, 65536))
        return seen.decode(errors="replace")

    with subprocess.Popen(
        [SCRIPTS / "toolq", *arguments], env=environment, stdout=terminal, stderr=terminal
    ) as process:
        os.close(terminal)
        try:
            yield wait_for
        finally:
            process.kill()
            os.close(screen)


def test_a_terminal_gets_readable_logs_coloured_events_and_a_live_status(running):
    with on_a_terminal(running, "registry", running.config, "--namespace", f"{running.namespace}other") as wait_for:
        assert " INFO    toolq.registry: This registry" in wait_for("now publishes")
    call_id = running.client.call("mcp__p__act", {"log": ["\x1b[2Jinfo"]}).call_id
    with on_a_terminal(running, "events", "--after", "0") as wait_for:
        shown = wait_for("\x1b[32mcompleted")
        assert "\x1b[2J" not in shown + wait_for(call_id)
    with on_a_terminal(running, "status", "--watch") as wait_for:
        assert "CALLS/S" in wait_for("connected")
        running.run("pause", "p")
        wait_for("toolq resume p")
