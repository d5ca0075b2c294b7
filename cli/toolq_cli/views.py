"""The fleet's status and its events, as lines for a terminal."""

import time
from collections.abc import Mapping
from typing import NamedTuple

from rich.text import Text

from toolq_broker.operate.refused_configs import describe_refusals
from toolq_broker.operate.status import NO_WORKER, FleetStatus, ServerStatus
from toolq_cli.output import STYLE_OF_WORD, clock, table
from toolq_core.events import Event
from toolq_core.fleet import ServerState
from toolq_core.names import first_few
from toolq_core.results import TOOL_ERROR
from toolq_core.text import one_line


class Rates(NamedTuple):
    """How many of a server's calls ended and failed per second, over the last few seconds."""

    ended: float
    failed: float


def event_line(event: Event) -> Text:
    progress = None if event.progress is None else f"{event.progress:g}" + (f"/{event.total:g}" if event.total else "")
    parts = (
        (event.tool or event.server, "bold"),
        (event.generation and f"generation {event.generation}", ""),
        (event.state, STYLE_OF_WORD.get(event.state or "", "")),
        (event.code if event.code != event.state else None, "red"),
        (event.is_error and TOOL_ERROR, "red"),
        (progress, ""),
        (event.message, ""),
        (None if event.run_ms is None else f"{event.run_ms} ms", ""),
        (event.agent and f"agent {event.agent}", "blue"),
        (event.user and f"user {event.user}", "blue"),
        (event.by and f"by {event.by}", "magenta"),
        (event.call_id or event.worker, "dim"),
    )
    head = [Text(clock(event.time), "dim"), Text(f"{event.type:<13}", "cyan" if event.call_id else "magenta")]
    return Text("  ").join([*head, *(Text(one_line(str(part)), style) for part, style in parts if part)])


def status_lines(fleet: FleetStatus, rates: Mapping[str, Rates] | None = None) -> list[Text]:
    title = Text(f"Generation {fleet.generation}")
    if not fleet.registry:
        title.append("; no registry is running, so start `toolq registry CONFIG`", "red")
    heads = ["SERVER", "STATE", "REPLICAS", "TOOLS", "QUEUED", "OLDEST"]
    if rates is not None:
        heads += ["CALLS/S", "FAILED/S"]
    rows = [_server_row(server, rates) for server in fleet.servers]
    if any(replica.is_sandboxed for server in fleet.servers for replica in server.replicas):
        heads += ["SANDBOXED"]
        rows = [[*row, _sandboxing_of(server)] for row, server in zip(rows, fleet.servers, strict=True)]
    if any(server.node for server in fleet.servers):
        heads += ["PARTITION", "NODE"]
        rows = [[*row, server.partition, server.node] for row, server in zip(rows, fleet.servers, strict=True)]
    lines = [title, Text(), *table(heads, rows), Text()]
    workers = ((each.name, each.running, ", ".join(each.servers)) for each in fleet.workers)
    lines += table(("WORKER", "RUNNING", "SERVERS"), workers)
    for server in fleet.servers:
        if notes := _notes_on_server(server):
            lines += [Text(), Text(f"{one_line(server.name)}:", "bold")]
            lines += [Text(f"  {one_line(note)}") for note in notes]
    for note in _notes_on_fleet(fleet):
        lines += [Text(), Text(one_line(note), "yellow")]
    return lines


def _server_row(server: ServerStatus, rates: Mapping[str, Rates] | None) -> list[object]:
    oldest = f"{server.oldest_wait_ms / 1000:.1f} s" if server.queued else None
    state = "paused" if server.paused else server.state
    row: list[object] = [server.name, state, len(server.replicas), server.tools, server.queued, oldest]
    if rates is not None:
        row += [f"{rate:,.1f}" for rate in rates[server.name]] if server.name in rates else [None, None]
    return row


def _sandboxing_of(server: ServerStatus) -> str | None:
    """Each worker has its own config, so they may differ."""
    count, total = sum(replica.is_sandboxed for replica in server.replicas), len(server.replicas)
    return {total: "yes", 0: "no"}.get(count, f"{count} of {total}") if total else None


def _notes_on_server(server: ServerStatus) -> list[str]:
    notes = list(server.warnings)
    if server.paused:
        notes.append(f"it is paused, until `toolq resume {server.name}`")
    if server.withheld:
        notes.append(f"withheld until `toolq accept {server.name}`: {first_few(server.withheld, 10)}")
    down = [replica for replica in server.replicas if not replica.state.is_ready]
    for replica in down:
        retry = f", next retry in {max(0, replica.next_retry - time.time()):.0f} s" if replica.next_retry else ""
        if replica.state is ServerState.LOGIN_REQUIRED:
            notes.append(f"on {replica.worker}: {replica.last_error}")
            continue
        notes.append(f"{replica.state} on {replica.worker}, attempt {replica.attempt}{retry}")
        notes += [f"last error: {replica.last_error}"] if replica.last_error else []
    if down:
        notes += [f"stderr: {line}" for line in server.stderr]
    elif server.unavailable or server.state == NO_WORKER:
        notes.append(server.unavailable or "no worker serves it, so its calls wait; start `toolq worker CONFIG`")
    return notes


def _notes_on_fleet(fleet: FleetStatus) -> list[str]:
    notes = describe_refusals(fleet.refused_configs)
    if fleet.held:
        notes.append(f"Calls that wait for approval: {fleet.held}. See `toolq calls --state held`.")
    if fleet.waiting:
        notes.append(f"Scripts that wait for their steps: {fleet.waiting}. See `toolq calls --state waiting`.")
    if fleet.paused_agents:
        notes.append(f"Paused agents: {', '.join(fleet.paused_agents)}")
    if fleet.malformed:
        notes.append(f"Malformed messages set aside: {fleet.malformed}. The last: {fleet.last_malformed[-1]['reason']}")
    notes += fleet.warnings()
    if fleet.damage:
        last = fleet.damage[-1]
        notes.append(f"Damage found in Redis: {len(fleet.damage)}. The last, in {last.subject}: {last.reason}")
    return notes
