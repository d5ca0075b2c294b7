"""Commands that make, find and handle calls."""

import asyncio
import sys
from collections.abc import Awaitable, Callable
from typing import Annotated, Any

import typer

from toolq import AsyncCall, CallInfo, Result, State, ToolqError
from toolq_broker import tracing
from toolq_broker.catalog import reports
from toolq_broker.catalog.manifests import read_manifest
from toolq_broker.operate.actions import late_result_warning
from toolq_broker.redis.link import Link
from toolq_cli import options
from toolq_cli.assignments import read_arguments
from toolq_cli.output import clock, complain, confirm_on_a_terminal, print_json, print_table, print_text, say
from toolq_cli.progress_bar import with_progress_bar
from toolq_cli.target import AgentTarget, with_target
from toolq_core.calls import CallFilter, CallOptions
from toolq_core.errors import BrokerUnavailable, UsageError
from toolq_core.fleet import ServerState
from toolq_core.moments import moment
from toolq_core.names import operator_name
from toolq_core.results import TOOL_ERROR
from toolq_core.skill_catalog import SKILL_TOOL

app = typer.Typer()

Seconds = Annotated[float | None, typer.Option(metavar="S")]
OptionalId = Annotated[str | None, typer.Argument(metavar="[ID]")]

_WAIT_FOR_A_WORKER = 10.0
_BATCH = 500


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
    as_json: options.Json = False,
) -> None:
    """Call a tool and print its result.

    --timeout is the seconds that it may run, and --queue-timeout the seconds that it may wait.
    """
    given = CallOptions.among(locals())._asdict()

    async def submit() -> AsyncCall:
        if tool == SKILL_TOOL:
            raise UsageError("The skill tool is for models. Use `toolq skills show NAME`.")
        tools = await target.client(agent).tools()
        known = next((each for each in tools if each.name == tool), None)
        arguments = read_arguments(args, assignments or [], known.input_schema if known else {})
        # Only Redis can tell whether a worker runs, and what the policy is.
        if known and not target.gateway and not await _has_worker(target.link, known.server):
            say(f"toolq: no worker serves {known.server!r}, so the call waits. Start `toolq worker CONFIG`.")
            if not no_wait:
                given["queue_timeout"] = queue_timeout or _WAIT_FOR_A_WORKER
        accepted = await target.client(agent).submit(tool, arguments, **given)
        if (
            known
            and not target.gateway
            and (await read_manifest(target.link)).policy.decide(agent, known).needs_approval
        ):
            say(f"toolq: the call needs approval: `toolq approve {accepted.id}`")
        return accepted

    tracing.configure("cli")
    await _follow(submit, wait=not no_wait, as_json=as_json, is_own=key is None)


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

    await _follow(get, wait=not no_wait, as_json=as_json, is_own=None)


@app.command()
@with_target
async def calls(
    target: AgentTarget,
    state: options.InState = None,
    server: options.Server = None,
    agent: options.Agent = None,
    user: options.ForUser = None,
    tool: options.ToolPattern = None,
    key: Annotated[str | None, typer.Option(help="An idempotency key.")] = None,
    code: options.Code = None,
    tool_errors: options.ToolErrors = False,
    since: options.Since = None,
    limit: Annotated[int, typer.Option(min=1)] = 100,
    as_json: options.Json = False,
) -> None:
    """List calls, the newest first: those that Redis has, and those in the history."""
    wanted = CallFilter(state, server, agent, moment(since), user, tool, key, code, tool_errors)
    if target.gateway:
        found = await _find(target, wanted, limit)
    else:
        found, _, warnings = await target.history.find(wanted, limit)
        for warning in warnings:
            say(f"toolq: {warning}")
    _print_calls(found, as_json)


@app.command()
@with_target
async def cancel(
    target: AgentTarget,
    call_id: OptionalId = None,
    state: options.InState = None,
    server: options.Server = None,
    agent: options.Agent = None,
    user: options.ForUser = None,
    since: options.Since = None,
    dry_run: options.DryRun = False,
    as_json: options.Json = False,
) -> None:
    """Cancel a call, or all the open calls that match the filters."""
    call_id = call_id and await target.whole_id(call_id, to_act=True)
    found = await _choose(target, call_id, CallFilter(state, server, agent, moment(since), user))
    chosen = [each.id for each in sorted(found, key=_furthest_from_running) if not each.state.final]
    await _act_on(target, [call_id] if call_id else chosen, None if dry_run else _cancel, as_json)


@app.command()
@with_target
async def retry(
    target: AgentTarget,
    call_id: OptionalId = None,
    state: options.InState = None,
    server: options.Server = None,
    agent: options.Agent = None,
    user: options.ForUser = None,
    since: options.Since = None,
    force: Annotated[bool, typer.Option("--force", help="Even if a late result shows that the tool ran.")] = False,
    dry_run: options.DryRun = False,
    as_json: options.Json = False,
) -> None:
    """Run an interrupted or failed call again as a new one, or all that match the filters."""
    call_id = call_id and await target.whole_id(call_id, to_act=True)
    found = await _choose(target, call_id, CallFilter(state, server, agent, moment(since), user))
    chosen = [each.id for each in sorted(found, key=_oldest_first) if _awaits_retry(each, state)]

    async def check_and_retry(one: AsyncCall) -> AsyncCall:
        if (info := await one.info()).same_as:  # a Celery message that repeated a key
            info = await target.client().get(info.same_as).info()
        if info.has_late_result and not info.retried_as:
            late = await target.client().get(info.id).late_result()
            say(f"toolq: {late_result_warning(info.id)} The result:\n{late.text if late else ''}")
            if not (force or dry_run or (call_id and confirm_on_a_terminal("Run it a second time?"))):
                raise ToolqError(f"Call {one.id} wasn't retried. Run `toolq dismiss {one.id}`, or add --force.")
        return one if dry_run else await one.retry()

    await _act_on(target, [call_id] if call_id else chosen, check_and_retry, as_json)


async def _choose(target: AgentTarget, call_id: str | None, wanted: CallFilter) -> list[CallInfo]:
    """The calls that match a command's filters, the oldest first. With an id instead of filters, there are none."""
    if bool(call_id) == any(wanted):
        raise UsageError("Give either a call's id, or filters: --state, --server, --agent, --user, --since.")
    return [] if call_id else (await _find(target, wanted, None))[::-1]


async def _find(target: AgentTarget, wanted: CallFilter, limit: int | None) -> list[CallInfo]:
    given = {name: value for name, value in wanted._asdict().items() if value not in (None, False)}
    return await target.client().calls(**given, limit=limit)


async def _act_on(
    target: AgentTarget, ids: list[str], act: Callable[[AsyncCall], Awaitable[AsyncCall]] | None, as_json: bool
) -> None:
    """Runs `act` on each call, prints the calls that it returns, and exits."""

    async def handle(call_id: str) -> CallInfo:
        call = target.client().get(call_id)
        if act is None:
            return await call.info()
        call = await act(call)
        try:
            return await call.info()
        except BrokerUnavailable as error:
            raise BrokerUnavailable(f"That went through, but call {call.id} can't be read now. {error}") from None

    outcomes: list[CallInfo | BaseException] = []
    for start in range(0, len(ids), _BATCH):
        outcomes += await asyncio.gather(*map(handle, ids[start : start + _BATCH]), return_exceptions=True)
    errors = [outcome for outcome in outcomes if isinstance(outcome, BaseException)]
    if len(ids) == len(errors) == 1:
        raise errors[0]
    _print_calls(sorted((each for each in outcomes if isinstance(each, CallInfo)), key=_oldest_first), as_json)
    for error in errors:
        complain(error)
    raise typer.Exit(int(bool(errors)))


def _awaits_retry(info: CallInfo, state: State | None) -> bool:
    """Skips dismissed calls. Cancelled ones were stopped on purpose, so retrying them takes `--state cancelled`."""
    is_dealt_with = info.retried_as or info.same_as or info.dismissed_by
    return info.error is not None and not is_dealt_with and (state is not None or info.state is not State.CANCELLED)


def _oldest_first(info: CallInfo) -> int:
    return info.created


def _furthest_from_running(info: CallInfo) -> tuple[bool, int]:
    """Running calls are cancelled last. Otherwise their slots would go to waiting calls that are cancelled next."""
    return info.state in (State.RUNNING, State.INPUT_REQUIRED), -info.created


async def _cancel(one: AsyncCall) -> AsyncCall:
    if not await one.cancel(by=operator_name()):
        raise ToolqError(f"Call {one.id} can't be cancelled: it is {await one.state()} already.")
    return one


@app.command("close-session")
@with_target
async def close_session(
    target: AgentTarget, name: str, agent: options.Agent = None, user: options.ForUser = None
) -> None:
    """End a session's processes once its calls have run. Its name may then be used afresh."""
    if not await target.client(agent, user).session(name).aclose():
        who = agent or ("The agent" if target.gateway else "A caller with no name")
        raise ToolqError(f"{who} has no session named {name!r}{f' for {user}' if user else ''}.")


async def _follow(find: Callable[[], Awaitable[AsyncCall]], *, wait: bool, as_json: bool, is_own: bool | None) -> None:
    """Prints a call's outcome, and exits.

    `is_own` is True if this command made the call, and then Ctrl-C cancels it. It is False if the call has an
    idempotency key, since others may share it, and None if the command only looked the call up.
    """
    report: dict[str, Any] = {"id": None, "state": State.FAILED, "result": None, "error": None}
    outcome: Result | None = None
    try:
        one = await find()
        report |= {"id": one.id, "state": None}
        try:
            report["state"] = await one.state()
            if wait or (is_own is None and report["state"].final):
                outcome = await (with_progress_bar(one) if sys.stderr.isatty() else one.result())
                report |= {"state": State.COMPLETED, "result": outcome.raw}
        except asyncio.CancelledError:
            if is_own:
                await one.cancel()
            raise
        except ToolqError as error:
            if error.code not in ("unknown_call", "broker_unavailable"):
                report["state"] = await one.state()
                if late := await one.late_result():
                    report["lateResult"] = late.raw
                    say(f"toolq: its worker came back later with this result:\n{late.text}")
                    error.args = (message := "The call was cut short, but its late result shows that the tool ran.",)
                    error.message = message
            raise
    except ToolqError as error:
        if not as_json:
            raise
        report |= {"id": report["id"] or error.call_id, "error": {"code": error.code, "message": error.message}}
        report["error"] |= {"mayHaveRun": error.may_have_run, "retryAfter": error.retry_after}
    if as_json:
        print_json(report)
    else:
        print_text(outcome.text if outcome else str(report["state" if is_own is None else "id"]))
    raise typer.Exit(int(bool(report["error"] or (outcome and outcome.is_error))))


async def _has_worker(link: Link, server: str) -> bool:
    _, replicas = await reports.read_reports(link, server)
    return any(replica.state is not ServerState.REMOVED for replica in replicas)


def error_of(info: CallInfo) -> str | None:
    return TOOL_ERROR if info.is_error else info.code


def _remark_on(info: CallInfo) -> str | None:
    """The call's error, and what has become of it since."""
    since = {"has a late result": info.has_late_result, "retried": info.retried_as, "dismissed": info.dismissed_by}
    return ", ".join(filter(None, [error_of(info), *filter(since.get, since)]))


def _print_calls(found: list[CallInfo], as_json: bool) -> None:
    if as_json:
        print_json({"calls": [info.to_json() for info in found]})
    elif found:
        heads = ("ID", "CREATED", "STATE", "TOOL", "AGENT", "ERROR", *["USER"] * any(info.user for info in found))
        rows = (
            (info.id, clock(info.created / 1000), info.state, info.tool, info.agent, _remark_on(info), info.user)
            for info in found
        )
        print_table(heads, (row[: len(heads)] for row in rows))
    else:
        say("No call matches.")
