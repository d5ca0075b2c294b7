"""Commands that show the fleet."""

import asyncio
import socket
import time
from typing import Annotated, Literal

import typer

from toolq import AsyncClient, Event, ToolqError
from toolq_broker import streams
from toolq_broker.link import Link
from toolq_broker.local import locate
from toolq_broker.status import NO_WORKER, FleetStatus, ServerStatus, read_status
from toolq_cli import options
from toolq_cli.connecting import on_link, require_server
from toolq_cli.output import clock, print_json, print_table, print_text
from toolq_core.text import one_line

app = typer.Typer()


@app.command()
def status(
    as_json: options.Json = False,
    redis: options.Redis = None,
    namespace: options.Namespace = None,
    data_dir: options.DataDir = None,
) -> None:
    """Show the servers, the workers and the queues, and why a server is down."""
    fleet = on_link(locate(redis, namespace, data_dir), read_status)
    if as_json:
        print_json(fleet)
    else:
        _print_status(fleet)


@app.command()
def health(
    part: Literal["worker", "registry"],
    redis: options.Redis = None,
    namespace: options.Namespace = None,
    data_dir: options.DataDir = None,
) -> None:
    """For a container's health check: exit with 0 if a worker on this host has a lease, or a registry leads."""
    fleet, host = on_link(locate(redis, namespace, data_dir), read_status), socket.gethostname()
    if part == "registry" and not fleet.registry:
        raise ToolqError("No registry is leading.")
    if part == "worker" and not any(worker.name.endswith(f"@{host}") for worker in fleet.workers):
        raise ToolqError(f"No worker on {host} has a lease.")


@app.command()
def logs(
    server: options.ServerName,
    lines: Annotated[int, typer.Option("--lines", "-n", min=1)] = 200,
    follow: options.Follow = False,
    as_json: options.Json = False,
    redis: options.Redis = None,
    namespace: options.Namespace = None,
    data_dir: options.DataDir = None,
) -> None:
    """Print what a server last wrote to stderr, on any worker."""

    def show(entry: streams.Entry) -> None:
        if as_json:
            print_json({"time": entry.time, **entry.fields})
        else:
            print_text(entry.fields.get("line", ""))

    async def main(link: Link) -> None:
        stream = link.keys.logs + server
        entries = await streams.latest(link, stream, lines)
        if not entries:
            await require_server(link, server)
        for entry in entries:
            show(entry)
        if follow:
            async for entry in streams.read(link, stream, entries[-1].id if entries else "0", follow=True):
                show(entry)

    on_link(locate(redis, namespace, data_dir), main)


@app.command()
def events(
    after: Annotated[
        str | None, typer.Option(metavar="ID", help="Resume after this event; 0 is the oldest kept.")
    ] = None,
    as_json: options.Json = False,
    redis: options.Redis = None,
    namespace: options.Namespace = None,
    data_dir: options.DataDir = None,
) -> None:
    """Print the fleet's events as they happen. --json gives JSON Lines."""

    async def main() -> None:
        async with AsyncClient(redis, namespace=namespace, data_dir=data_dir) as fleet:
            async for event in fleet.events(after):
                print_json(event) if as_json else print_text(_describe(event))

    asyncio.run(main())


def _describe(event: Event) -> str:
    progress = None if event.progress is None else f"{event.progress:g}" + (f"/{event.total:g}" if event.total else "")
    parts = (
        event.tool or event.server,
        event.generation and f"generation {event.generation}",
        event.state,
        event.code,
        progress,
        event.message,
        None if event.run_ms is None else f"{event.run_ms} ms",
        event.agent and f"by {event.agent}",
        event.call_id,
    )
    return f"{clock(event.time)}  {event.type:<13}  " + "  ".join(one_line(str(part)) for part in parts if part)


def _print_status(fleet: FleetStatus) -> None:
    registry = "" if fleet.registry else "; no registry is running, so start `toolq registry CONFIG`"
    print_text(f"Generation {fleet.generation}{registry}\n\n")
    print_table(
        ("SERVER", "STATE", "REPLICAS", "TOOLS", "QUEUED"),
        ((each.name, each.state, len(each.replicas), each.tools, each.queued) for each in fleet.servers),
    )
    print()
    print_table(
        ("WORKER", "RUNNING", "SERVERS"), ((each.name, each.running, ", ".join(each.servers)) for each in fleet.workers)
    )
    for server in fleet.servers:
        if notes := _notes(server):
            print_text("\n".join(["", f"{server.name}:", *(f"  {note}" for note in notes)]))
    if fleet.held:
        print_text(f"\nCalls that wait for approval: {fleet.held}. See `toolq calls --state held`.")
    if fleet.paused_agents:
        print_text(f"\nPaused agents: {', '.join(fleet.paused_agents)}")
    if fleet.malformed:
        print_text(f"\nMalformed messages set aside: {fleet.malformed}. The last: {fleet.last_malformed[-1]['reason']}")


def _notes(server: ServerStatus) -> list[str]:
    notes = list(server.warnings)
    notes += [f"it is paused, until `toolq resume {server.name}`"] if server.paused else []
    notes += (
        [f"withheld until `toolq accept {server.name}`: {', '.join(server.withheld[:10])}"] if server.withheld else []
    )
    down = [replica for replica in server.replicas if not replica.state.is_ready]
    for replica in down:
        retry = f", next retry in {max(0, replica.next_retry - time.time()):.0f} s" if replica.next_retry else ""
        notes.append(f"{replica.state} on {replica.worker}, attempt {replica.attempt}{retry}")
        notes += [f"last error: {replica.last_error}"] if replica.last_error else []
    if down:
        notes += [f"stderr: {line}" for line in server.stderr]
    elif server.unavailable or server.state == NO_WORKER:
        notes.append(server.unavailable or "no worker serves it, so its calls wait; start `toolq worker CONFIG`")
    return notes
