"""Commands that show the fleet."""

import socket
from contextlib import aclosing
from typing import Annotated, Literal

import typer

from toolq import ToolqError
from toolq_broker.operate import logs as stderr
from toolq_broker.operate.status import read_status, require_server
from toolq_cli import options
from toolq_cli.output import print_json, print_lines, print_text
from toolq_cli.target import AgentTarget, Target, with_target

app = typer.Typer()


@app.command()
@with_target
async def status(
    target: Target,
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Show it anew each second, with rates.")] = False,
    as_json: options.Json = False,
) -> None:
    """Show the servers, the workers and the queues, and why a server is down."""
    from toolq_cli.views import status_lines

    if watch:
        from toolq_cli.status_watch import watch_status

        await watch_status(target.link, as_json=as_json)
    else:
        fleet = await read_status(target.link)
        print_json(fleet) if as_json else print_lines(status_lines(fleet))


@app.command()
@with_target
async def health(target: Target, part: Literal["worker", "registry"]) -> None:
    """For a container's health check: exit with 0 if a worker on this host has a lease, or a registry leads."""
    fleet, host = await read_status(target.link), socket.gethostname()
    if part == "registry" and not fleet.registry:
        raise ToolqError("No registry is leading.")
    if part == "worker" and not any(worker.name.endswith(f"@{host}") for worker in fleet.workers):
        raise ToolqError(f"No worker on {host} has a lease.")


@app.command()
@with_target
async def logs(
    target: Target,
    server: options.ServerName,
    lines: Annotated[int, typer.Option("--lines", "-n", min=1)] = 200,
    follow: options.Follow = False,
    as_json: options.Json = False,
) -> None:
    """Print what a server last wrote to stderr, on any worker."""

    def show(time: float, fields: dict[str, str]) -> None:
        print_json({"time": time, **fields}) if as_json else print_text(fields.get("line", ""))

    if not (entries := await stderr.latest(target.link, server, lines)):
        await require_server(target.link, server)
    for entry in entries:
        show(entry.time, entry.fields)
    if follow:
        async for entry in stderr.follow(target.link, server, entries[-1].id if entries else "0"):
            show(entry.time, entry.fields)


@app.command()
@with_target
async def events(
    target: AgentTarget,
    after: Annotated[
        str | None, typer.Option(metavar="ID", help="Resume after this event; 0 is the oldest kept.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Print the fleet's events as they happen. --json gives JSON Lines."""
    from toolq_cli.views import event_line

    async with aclosing(target.client().events(after)) as events:
        async for event in events:
            print_json(event) if as_json else print_lines([event_line(event)])
