"""Commands that list, cancel and retry all the calls that match some filters."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Annotated

import typer

from toolq import AsyncCall, CallInfo, State, ToolqError
from toolq_broker.operate.actions import call_to_retry, late_result_warning
from toolq_cli import options
from toolq_cli.output import clock, complain, confirm_on_a_terminal, print_json, print_table, remark_on, say
from toolq_cli.target import AgentTarget, with_target
from toolq_core.calls import CallFilter
from toolq_core.errors import BrokerUnavailable, UsageError
from toolq_core.moments import moment
from toolq_core.names import RUN_SCRIPT, operator_name

app = typer.Typer()

OptionalId = Annotated[str | None, typer.Argument(metavar="[ID]")]

_BATCH = 500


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
    parent: Annotated[str | None, typer.Option(metavar="ID", help="Only the steps of this script.")] = None,
    since: options.Since = None,
    limit: Annotated[int, typer.Option(min=1)] = 100,
    as_json: options.Json = False,
) -> None:
    """List calls, the newest first: those that Redis has, and those in the history."""
    parent = parent and await target.whole_id(parent, to_act=False)
    wanted = CallFilter(state, server, agent, moment(since), user, tool, key, code, tool_errors, parent)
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
        info = await call_to_retry(one.id, lambda each: target.client().get(each).info())
        if warning := late_result_warning(info):
            late = await target.client().get(info.id).late_result()
            say(f"toolq: {warning} The result:\n{late.text if late else ''}")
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


def _furthest_from_running(info: CallInfo) -> tuple[bool, bool, int]:
    """Running calls are cancelled last. Otherwise their slots would go to waiting calls that are cancelled next.

    Scripts are first, since one whose step is cancelled may go on to make others.
    """
    return info.tool != RUN_SCRIPT, info.state in (State.RUNNING, State.INPUT_REQUIRED), -info.created


async def _cancel(one: AsyncCall) -> AsyncCall:
    if not await one.cancel(by=operator_name()):
        raise ToolqError(f"Call {one.id} can't be cancelled: it is {await one.state()} already.")
    return one


def _print_calls(found: list[CallInfo], as_json: bool) -> None:
    if as_json:
        print_json({"calls": [info.to_json() for info in found]})
    elif found:
        heads = ("ID", "CREATED", "STATE", "TOOL", "AGENT", "ERROR", *["USER"] * any(info.user for info in found))
        rows = (
            (info.id, clock(info.created / 1000), info.state, info.tool, info.agent, remark_on(info), info.user)
            for info in found
        )
        print_table(heads, (row[: len(heads)] for row in rows))
    else:
        say("No call matches.")
