"""OpenTelemetry: one trace from the caller, through the queue and the worker, into the server's `_meta`.

Tracing is on if the process has set a tracer provider. If it hasn't, this module makes no spans and doesn't import
OpenTelemetry, and a caller's trace context passes through unchanged.
"""

import asyncio
import logging
import os
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import msgspec
from msgspec.structs import replace

from toolq_broker.calls.submit import Submission
from toolq_broker.delivery.deliveries import Delivery
from toolq_core.calls import DEFAULT_CONTEXT, TOOLS_CALL, CallRequest
from toolq_core.errors import ToolqError, UsageError
from toolq_core.tools import Tool

if TYPE_CHECKING:
    from opentelemetry.trace import Span

log = logging.getLogger("toolq")

CONTEXT_KEYS = ("traceparent", "tracestate", "baggage")

_IS_PROVIDER_NAMED = "OTEL_PYTHON_TRACER_PROVIDER" in os.environ
_switch = SimpleNamespace(is_off=False)


def configure(service: str) -> None:
    """Sets up tracing in one of toolq's own processes, from OpenTelemetry's standard variables."""
    has_endpoint = any(os.environ.get(f"OTEL_EXPORTER_OTLP_{kind}ENDPOINT") for kind in ("", "TRACES_"))
    exporter = os.environ.get("OTEL_TRACES_EXPORTER", "").strip().lower() or ("otlp" if has_endpoint else "none")
    if exporter != "none" and "otlp" not in exporter:
        log.warning("No traces are sent: OTEL_TRACES_EXPORTER is %r, and toolq has only otlp", exporter)
    if "otlp" not in exporter or os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true":
        _switch.is_off = True
        return
    try:
        from opentelemetry import trace
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
    except ImportError:
        raise UsageError(
            "Tracing is set up, and needs toolq's `otel` extra. Install it, or set OTEL_TRACES_EXPORTER=none."
        ) from None
    named = OTELResourceDetector().detect().attributes.get(SERVICE_NAME)
    provider = TracerProvider(resource=Resource.create({SERVICE_NAME: named or f"toolq-{service}"}))
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    trace.set_tracer_provider(provider)


def is_on() -> bool:
    trace = None if _switch.is_off else sys.modules.get("opentelemetry.trace")
    # Until a provider is set, asking for it reads the environment, which would be 4% of a caller's work.
    if trace is None or (getattr(trace, "_TRACER_PROVIDER", True) is None and not _IS_PROVIDER_NAMED):
        return False
    return not isinstance(trace.get_tracer_provider(), (trace.ProxyTracerProvider, trace.NoOpTracerProvider))


def context_in(carrier: Mapping[str, object]) -> dict[str, str]:
    """The trace context in a request's `_meta`, in its HTTP headers, or in a Celery message's headers."""
    return {name: value[:8192] for name in CONTEXT_KEYS if isinstance(value := carrier.get(name), str)}


def calling(call: Submission) -> AbstractContextManager["Span | None"]:
    """Opens the caller's span, and puts its context in the request, so that the worker's spans are its children."""
    return _calling(call.request, call.tool) if is_on() else nullcontext()


@contextmanager
def _calling(request: CallRequest, tool: Tool) -> Iterator["Span"]:
    context = request.context or DEFAULT_CONTEXT
    attributes = _attributes(request.id, request.method, tool.server, tool.name, request.agent, request.options.user)
    with _span(f"call {tool.name}", "PRODUCER", context.meta, attributes) as (span, onward):
        request.context = replace(context, meta=onward)
        yield span


@contextmanager
def running(call: Delivery) -> Iterator["Span"]:
    """Records the call's wait in the queue, and opens the worker's span, which takes in its hooks."""
    given, record = call.context.meta, call.record
    attributes = _attributes(call.id, record.method, record.server, record.tool, record.agent, record.user)
    queued_at_ns = min(record.created * 10**6, time.time_ns())
    with _span(f"wait toolq.{record.server}", "INTERNAL", given, attributes, queued_at_ns):
        pass
    with _span(f"run {record.tool}", "CONSUMER", given, attributes) as (span, onward):
        call.context = replace(call.context, meta=onward)
        yield span


@contextmanager
def requesting(call: Delivery, tool: Tool, revision: str | None, url: str | None) -> Iterator["Span"]:
    """Opens the MCP client span, around the request to the server. The server gets that span's context."""
    attributes = _mcp_attributes(call.record.method, tool.remote_name, call.arguments, revision)
    attributes |= {"toolq.call.id": call.id} | _network_attributes(tool.transport, url)
    with _span(_mcp_name(attributes), "CLIENT", call.context.meta, attributes) as (span, onward):
        call.context = replace(call.context, meta=onward)
        yield span


@contextmanager
def serving(request: CallRequest, revision: str, *, over_http: bool) -> Iterator["Span"]:
    """Opens the MCP server span, around the gateway's handling of a client's request."""
    context = request.context or DEFAULT_CONTEXT
    attributes = _mcp_attributes(request.method, request.name, request.arguments, revision)
    attributes |= _network_attributes("streamable-http" if over_http else "stdio", None)
    with _span(_mcp_name(attributes), "SERVER", context.meta, attributes) as (span, onward):
        request.context = replace(context, meta=onward)
        yield span


def note_error(span: "Span", code: str) -> None:
    """Records only the error's code, because its message may quote what a server said."""
    from opentelemetry.trace import StatusCode

    span.set_attribute("error.type", code)
    span.set_status(StatusCode.ERROR, code)


@contextmanager
def _span(
    name: str, kind: str, given: Mapping[str, str], attributes: Mapping[str, str | int], start_ns: int | None = None
) -> Iterator[tuple["Span", dict[str, str]]]:
    from opentelemetry import context, propagate, trace

    parent = propagate.extract(given) if given else context.get_current()
    tracer = trace.get_tracer("toolq")
    start_span = partial(tracer.start_as_current_span, record_exception=False, set_status_on_exception=False)
    with start_span(name, parent, trace.SpanKind[kind], attributes, start_time=start_ns) as span:
        onward: dict[str, str] = {}
        propagate.inject(onward, trace.set_span_in_context(span, parent))
        try:
            yield span, context_in(onward)
        except ToolqError as error:
            if kind == "CLIENT" and isinstance(status := (error.upstream or {}).get("code"), int):
                span.set_attribute("rpc.response.status_code", str(status))
                note_error(span, str(status))
            else:
                note_error(span, error.code)
            raise
        except (Exception, asyncio.CancelledError) as error:
            if kind == "CLIENT":  # the connection broke, or the call was cancelled or timed out
                note_error(span, type(error).__name__)
            raise


def _attributes(
    call_id: str, method: str, server: str, tool: str, agent: str | None, user: str | None
) -> dict[str, str]:
    known = {"toolq.call.id": call_id, "mcp.method.name": method, "toolq.server": server, "gen_ai.tool.name": tool}
    return known | ({"toolq.agent": agent} if agent else {}) | ({"user.id": user} if user else {})


def _mcp_attributes(method: str, tool: str, params: object, revision: str | None) -> dict[str, str | int]:
    """These follow OpenTelemetry's conventions for MCP. A resource's URI is left out, like any other argument."""
    attributes: dict[str, str | int] = {"mcp.method.name": method}
    if revision:
        attributes["mcp.protocol.version"] = revision
    if method == TOOLS_CALL:
        attributes |= {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": tool}
    elif method == "prompts/get":
        given = msgspec.json.decode(params) if isinstance(params, bytes) else params
        attributes["gen_ai.prompt.name"] = str(given.get("name"))[:200] if isinstance(given, dict) else ""
    return attributes


def _mcp_name(attributes: Mapping[str, str | int]) -> str:
    target = attributes.get("gen_ai.tool.name") or attributes.get("gen_ai.prompt.name", "")
    return f"{attributes['mcp.method.name']} {target}".rstrip()


def _network_attributes(transport: str | None, url: str | None) -> dict[str, str | int]:
    if transport in (None, "python", "stdio"):
        return {"network.transport": "pipe"} if transport == "stdio" else {}
    protocol = "websocket" if transport == "websocket" else "http"
    attributes: dict[str, str | int] = {"network.transport": "tcp", "network.protocol.name": protocol}
    if url and (parts := urlsplit(url)).hostname:
        port = parts.port or (443 if parts.scheme in ("https", "wss") else 80)
        attributes |= {"server.address": parts.hostname, "server.port": port}
    return attributes
