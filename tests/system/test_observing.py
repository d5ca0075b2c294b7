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

from tests.support.harness import ROOT, Fleet, puppet
from tests.support.mcp_over_http import Wire
from tests.support.processes import SCRIPTS
from tests.support.producers import USES_CELERY, producer
from tests.support.waiting import PATIENCE, until

pytestmark = USES_CELERY


class Collector(BaseHTTPRequestHandler):
    def do_POST(self):
        export = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.spans += [
            span for each in export.resource_spans for scope in each.scope_spans for span in scope.spans
        ]
        self.server.services |= {attributes_of(each.resource)["service.name"] for each in export.resource_spans}
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def running(tmp_path_factory, redis_server):
    with ThreadingHTTPServer(("127.0.0.1", 0), Collector) as collector:
        collector.spans, collector.services = [], set()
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


def role_of(span):
    return {span.SPAN_KIND_CLIENT: "client", span.SPAN_KIND_SERVER: "server"}.get(span.kind, span.name.split()[0])


def attributes_of(owner):
    return {each.key: each.value.string_value for each in owner.attributes}


def trace_of(fleet, tag, kinds):
    """The spans, by their roles, of the trace that the server was told of."""
    [request] = [
        each["params"] for each in fleet.journal("tools/call") if each["params"]["arguments"].get("tag") == tag
    ]
    _, trace_id, parent_id, _ = request["_meta"]["traceparent"].split("-")

    def spans():
        found = {role_of(span): span for span in fleet.collector.spans if span.trace_id.hex() == trace_id}
        return found.keys() == kinds | {"client"} and found

    found = until(spans)
    assert (found["client"].span_id.hex(), found["client"].parent_span_id) == (parent_id, found["run"].span_id)
    assert found["wait"].parent_span_id == found["run"].parent_span_id
    assert found["wait"].start_time_unix_nano < found["wait"].end_time_unix_nano <= found["run"].start_time_unix_nano
    return found


def test_one_trace_from_a_client_to_the_server(running):
    call_id = running.json("call", "mcp__p__act", "tag=traced", "error=no", "--user", "ann")["id"]
    spans = trace_of(running, "traced", {"call", "wait", "run"})
    assert spans["run"].parent_span_id == spans["call"].span_id
    attributes = attributes_of(spans["run"])
    assert (attributes["toolq.call.id"], attributes["error.type"]) == (call_id, "server_error")
    assert attributes["user.id"] == "ann"


def test_a_tools_own_failure_marks_its_spans(running):
    arguments = json.dumps({"tag": "declined", "raw": '{"content":[],"isError":true}'})
    program = f"""import toolq, toolq_broker.tracing
toolq_broker.tracing.configure("test")
with toolq.Client() as fleet:
    fleet.call("mcp__p__act", {arguments})"""
    subprocess.run([sys.executable, "-c", program], env=running.env, check=True)
    spans = trace_of(running, "declined", {"call", "wait", "run"})
    for span in (spans["call"], spans["run"], spans["client"]):
        assert attributes_of(span)["error.type"] == "tool_error"


@pytest.mark.parametrize(("way", "number"), [("_meta", 1), ("headers", 2), ("celery", 3)])
def test_a_callers_trace_is_continued(running, way, number):
    given = {"traceparent": f"00-{number:032}-{7:016}-01"}
    with Wire(f"{running.gateway.url}/mcp") as wire, producer(running) as app:
        if way == "celery":
            app.send_task("toolq.call", ["mcp__p__echo", {"tag": way}], queue="toolq.p", headers=given).get(PATIENCE)
        else:
            wire.call("mcp__p__echo", {"tag": way}, **{way: given})
    spans = trace_of(running, way, {"wait", "run"} | (set() if way == "celery" else {"server", "call"}))
    first = spans.get("server", spans["run"])
    assert (first.trace_id.hex(), first.parent_span_id.hex()) == (f"{number:032}", f"{7:016}")


def test_the_mcp_spans_follow_the_conventions(running):
    with Wire(f"{running.gateway.url}/mcp") as wire:
        wire.call("mcp__p__act", {"tag": "conventions", "error": "no"})
    spans = trace_of(running, "conventions", {"server", "call", "wait", "run"})
    assert (spans["server"].name, spans["client"].name) == ("tools/call mcp__p__act", "tools/call act")
    common = {"mcp.method.name": "tools/call", "gen_ai.operation.name": "execute_tool"}
    assert attributes_of(spans["server"]).items() > (common | {"network.transport": "tcp"}).items()
    client = attributes_of(spans["client"])
    assert client.items() > (common | {"gen_ai.tool.name": "act", "network.transport": "pipe"}).items()
    assert int(client["error.type"]) == int(client["rpc.response.status_code"]) < 0
    assert client["mcp.protocol.version"] == running.server("p")["replicas"][0]["protocol"]


def test_the_service_has_the_name_that_the_environment_gives(running):
    running.run("call", "mcp__p__echo", env={"OTEL_RESOURCE_ATTRIBUTES": "service.name=billing"})
    until(lambda: running.collector.services >= {"billing", "toolq-worker"})


def test_the_exporter_none_turns_tracing_off(running):
    done = running.run("call", "mcp__p__echo", env={"OTEL_TRACES_EXPORTER": "none", "OTEL_SERVICE_NAME": "silent"})
    assert done.returncode == 0
    assert "silent" not in running.collector.services  # a command sends its spans before it exits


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
