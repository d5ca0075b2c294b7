"""Commands that make one call, or wait for one."""

import sys
from collections.abc import Iterator
from importlib.util import decode_source
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from toolq import AsyncCall, Forecast, Tool, ToolqError
from toolq_broker import tracing
from toolq_broker.catalog import reports
from toolq_broker.catalog.manifests import read_manifest
from toolq_broker.redis.link import Link
from toolq_cli import options
from toolq_cli.assignments import read_arguments
from toolq_cli.following import follow, say_how_to_approve
from toolq_cli.output import print_json, print_text, say
from toolq_cli.target import AgentTarget, with_target
from toolq_core.backend import Json
from toolq_core.calls import CallOptions
from toolq_core.errors import UsageError
from toolq_core.fleet import ServerState
from toolq_core.names import RUN_SCRIPT
from toolq_core.skill_catalog import SKILL_TOOL
from toolq_core.text import readable_json

app = typer.Typer()

Seconds = Annotated[float | None, typer.Option(metavar="S")]

_WAIT_FOR_A_WORKER = 10.0
_OUTCOMES = {
    "run": "The call would run.",
    "held": "The call would be held for approval.",
    "refused": "The call would be refused ({code}):",
    "unknown": "A dry run can't tell what would happen.",
}


@app.command()
@with_target
async def call(
    target: AgentTarget,
    tool: str,
    assignments: Annotated[list[str] | None, typer.Argument(metavar="[NAME=VALUE]...")] = None,
    args: Annotated[str | None, typer.Option(metavar="JSON", help="The arguments, or @FILE, or - for stdin.")] = None,
    agent: options.Agent = None,
    user: options.ForUser = None,
    key: Annotated[str | None, typer.Option(help="An idempotency key.")] = None,
    session: Annotated[str | None, typer.Option(metavar="NAME", help="For a stateful server.")] = None,
    timeout: Seconds = None,
    queue_timeout: Seconds = None,
    priority: Annotated[int, typer.Option(min=0, max=9, help="0 is first.")] = 0,
    no_wait: Annotated[bool, typer.Option("--no-wait", help="Print the call's id once it is accepted.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Say what would happen, and make no call.")] = False,
    as_json: options.Json = False,
) -> None:
    """Call a tool and print its result.

    --timeout is the seconds that it may run, and --queue-timeout the seconds that it may wait.
    """
    given = CallOptions.among(locals())

    async def read() -> tuple[Tool | str, Json]:
        if tool == SKILL_TOOL:
            raise UsageError("The skill tool is for models. Use `toolq skills show NAME`.")
        tools = await target.client(agent).tools()
        known = next((each for each in tools if each.name == tool), None)
        return known or tool, read_arguments(args, assignments or [], known.input_schema if known else {})

    async def submit() -> AsyncCall:
        return await _submit(target, agent, *await read(), given, waits=not no_wait)

    if dry_run:
        _, arguments = await read()
        forecast = await target.client(agent).dry_run(tool, arguments, key=key, session=session, user=user)
        print_json(forecast) if as_json else print_text("\n".join(_forecast_lines(forecast)))
        raise typer.Exit(int(forecast.outcome == "refused"))
    tracing.configure("cli")
    await follow(submit, wait=not no_wait, as_json=as_json, is_own=key is None)


@app.command()
@with_target
async def run(
    target: AgentTarget,
    file: Annotated[str, typer.Argument(metavar="FILE", help="The script, or - for stdin.")],
    agent: options.Agent = None,
    user: options.ForUser = None,
    key: Annotated[str | None, typer.Option(help="An idempotency key.")] = None,
    session: Annotated[str | None, typer.Option(metavar="NAME", help="For steps on stateful servers.")] = None,
    timeout: Seconds = None,
    queue_timeout: Seconds = None,
    priority: Annotated[int, typer.Option(min=0, max=9, help="0 is first.")] = 0,
    no_wait: Annotated[bool, typer.Option("--no-wait", help="Print the script's id once it is accepted.")] = False,
    as_json: options.Json = False,
) -> None:
    """Run a Python script that calls tools, and print its result.

    --timeout is the seconds that it may run, without those in which it waits for its steps.
    """
    given = CallOptions.among(locals())
    if not (code := _read_script(file)).strip():
        raise UsageError("The script is empty.")

    async def submit() -> AsyncCall:
        tool = next((each for each in await target.client(agent).tools() if each.name == RUN_SCRIPT), RUN_SCRIPT)
        return await _submit(target, agent, tool, {"code": code}, given, waits=not no_wait)

    tracing.configure("cli")
    await follow(submit, wait=not no_wait, as_json=as_json, is_own=key is None)


@app.command()
@with_target
async def result(
    target: AgentTarget,
    call_id: options.CallId,
    no_wait: Annotated[bool, typer.Option("--no-wait", help="If it hasn't ended, print its state.")] = False,
    as_json: options.Json = False,
) -> None:
    """Wait for a call, and print its result."""

    async def get() -> AsyncCall:
        return target.client().get(await target.whole_id(call_id, to_act=False))

    await follow(get, wait=not no_wait, as_json=as_json, is_own=None)


@app.command("close-session")
@with_target
async def close_session(
    target: AgentTarget, name: str, agent: options.Agent = None, user: options.ForUser = None
) -> None:
    """End a session's processes once its calls have run. Its name may then be used afresh."""
    if not await target.client(agent, user).session(name).aclose():
        who = agent or ("The agent" if target.gateway else "A caller with no name")
        raise ToolqError(f"{who} has no session named {name!r}{f' for {user}' if user else ''}.")


def _read_script(file: str) -> str:
    """Decodes it as Python does: in UTF-8, unless it declares another encoding."""
    try:
        return decode_source(sys.stdin.buffer.read() if file == "-" else Path(file).read_bytes())
    except OSError as error:
        raise UsageError(f"{file} can't be read: {error.strerror}.") from None
    except (SyntaxError, ValueError, LookupError):
        raise UsageError(f"{'The script' if file == '-' else file} isn't text in UTF-8. Save it as that.") from None


async def _submit(
    target: AgentTarget, agent: str | None, tool: Tool | str, arguments: Json, given: Json, *, waits: bool
) -> AsyncCall:
    """Submits a call, and says what it will wait for. A tool that isn't in the catalog is given by its name."""
    client = target.client(agent)
    if isinstance(tool, str) or target.gateway:  # only Redis can tell whether a worker runs, and what the policy is
        return await client.submit(tool if isinstance(tool, str) else tool.name, arguments, **given)
    if not await _has_worker(target.link, tool.server):
        say(f"toolq: no worker serves {tool.server!r}, so the call waits. Start `toolq worker CONFIG`.")
        if waits:
            given = given | {"queue_timeout": given["queue_timeout"] or _WAIT_FOR_A_WORKER}
    accepted = await client.submit(tool.name, arguments, **given)
    if (await read_manifest(target.link)).policy.decide(agent, tool).needs_approval:
        say_how_to_approve(accepted.id)
    return accepted


def _forecast_lines(forecast: Forecast) -> Iterator[str]:
    yield f"{_OUTCOMES[forecast.outcome].format(code=forecast.code)} {forecast.reason or ''}".rstrip()
    if forecast.arguments is not None:
        yield f"Its arguments: {readable_json(msgspec.json.encode(forecast.arguments).decode())}"
    yield from (f"Caveat: {caveat}" for caveat in forecast.caveats)


async def _has_worker(link: Link, server: str) -> bool:
    _, replicas = await reports.read_reports(link, server)
    return any(replica.state is not ServerState.REMOVED for replica in replicas)
