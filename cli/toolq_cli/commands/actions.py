"""Commands with which an operator steers the fleet. The broker package performs and audits each action."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Annotated

import msgspec
import typer

from toolq_broker.catalog import pins
from toolq_broker.operate.actions import (
    Accept,
    Action,
    Approve,
    Decision,
    Deny,
    Dismiss,
    Pause,
    Receipt,
    Restart,
    Resume,
    checked_held,
    other_arguments,
    require_held,
)
from toolq_broker.operate.status import require_server
from toolq_cli import options
from toolq_cli.output import confirm_on_a_terminal, print_json, print_text, say
from toolq_cli.target import AgentTarget, Target, with_target
from toolq_core.calls import CallInfo
from toolq_core.diffs import mark_words
from toolq_core.errors import UnknownCall, UsageError
from toolq_core.names import operator_name
from toolq_core.text import readable_code, readable_json

app = typer.Typer()

Yes = Annotated[bool, typer.Option("--yes", "-y", help="Don't ask first. Only a terminal is asked.")]


async def _perform(action: Action, target: Target, by: str | None, *, question: str | None = None) -> Receipt:
    if question:
        confirm_on_a_terminal(question)
    receipt = await action.perform(target.backend, operator_name(by))
    say(receipt.message)
    return receipt


class _OnRedis:
    """A held call, for an operator."""

    def __init__(self, target: Target, call_id: str) -> None:
        self._target = target
        self._id = call_id

    async def info(self) -> CallInfo:
        return await self._target.backend.info(self._id)

    async def read(self) -> tuple[CallInfo, bytes]:
        return await require_held(self._target.link, self._id), await self._target.backend.arguments(self._id) or b"{}"

    async def script(self) -> str | None:
        return await self._target.backend.script(self._id)

    async def decide(self, decision: Decision, by: str | None) -> None:
        await _perform(decision, self._target, by)


class _AtGateway:
    """A held call, for an approver. Its handle binds the decision to the arguments that it has given."""

    def __init__(self, target: AgentTarget, call_id: str) -> None:
        self._call = target.client().get(call_id)

    async def info(self) -> CallInfo:
        return await self._call.info()

    async def read(self) -> tuple[CallInfo, bytes]:
        arguments = await self._call.arguments()
        return checked_held(await self.info()), msgspec.json.encode(arguments)

    async def script(self) -> str | None:
        return await self._call.script()

    async def decide(self, decision: Decision, by: str | None) -> None:
        if by is not None:
            say("toolq: --by is ignored. A gateway takes the approver's name from the token.")
        is_approval = isinstance(decision, Approve)
        if not await (self._call.approve if is_approval else self._call.deny)(reason=decision.reason):
            raise other_arguments(checked_held(await self.info()).id)
        say("Approved." if is_approval else "Denied.")


def _decision_command(decision: type[Decision]) -> Callable[..., None]:
    @with_target
    async def command(
        target: AgentTarget,
        call_id: options.CallId,
        reason: Annotated[str | None, typer.Option(help="For the audit trail. A denial's reaches the agent.")] = None,
        by: options.By = None,
        yes: Yes = False,
        dry_run: options.DryRun = False,
        as_json: options.Json = False,
    ) -> None:
        call_id = await target.whole_id(call_id, to_act=True)
        kind = _AtGateway if target.gateway else _OnRedis
        info, arguments = await (held := kind(target, call_id)).read()
        shown = readable_json(msgspec.json.format(arguments).decode())
        caller = (info.agent or "A caller with no name") + (f", for {info.user}," if info.user else "")
        tell, script = say if as_json else print_text, await held.script() if info.parent else None
        if script is not None:  # it comes first, so that a long one doesn't push the arguments off the screen
            tell(f"This call is a step of the script {info.parent}:\n{readable_code(script)}\n")
        tell(f"{caller} calls {info.tool} with\n{shown}")
        if info.held_reason:
            tell(f"Why it is held: {info.held_reason}")
        if not dry_run:
            if not yes:
                confirm_on_a_terminal(f"{decision.__name__} it?")
            await held.decide(decision(call_id, reason, info.held_digest), by)
        if as_json:
            with suppress(UnknownCall):
                info = await held.info()
            print_json(info.to_json() | {"arguments": msgspec.json.decode(arguments), "script": script})

    return command


app.command("approve", help="Show a held call's arguments, and let it run with exactly those.")(
    _decision_command(Approve)
)
app.command("deny", help="Refuse a held call.")(_decision_command(Deny))


@app.command()
@with_target
async def dismiss(
    target: Target,
    call_id: options.CallId,
    reason: Annotated[str | None, typer.Option(help="For the audit trail.")] = None,
    by: options.By = None,
) -> None:
    """Say that an interrupted call has been dealt with, and needs no retry."""
    await _perform(Dismiss(await target.whole_id(call_id, to_act=True), reason), target, by)


@app.command()
@with_target
async def accept(
    target: Target,
    server: options.ServerName,
    by: options.By = None,
    yes: Yes = False,
    dry_run: options.DryRun = False,
    as_json: options.Json = False,
) -> None:
    """Show how a pinned server's tools differ from the accepted ones, and accept them."""
    await require_server(target.link, server)
    review = await pins.review(target.link, server)
    for change in () if as_json else review.changes:
        print_text("\n".join([f"{change.kind}: {change.name}", *_with_changed_words(change.diff)]))
    is_published = await pins.is_published(target.link, review)
    if not review.changes:
        unpublished = "" if is_published else " No registry has published that yet. See `toolq status`."
        say(f"The tools of {server} are the accepted ones.{unpublished}")
    elif not dry_run:
        action = Accept(server, review.accepted, review.digest)
        receipt = await _perform(action, target, by, question=None if yes else "Accept these changes?")
        is_published = receipt.is_in_force
    if as_json:
        changes = [change._asdict() for change in review.changes]
        is_accepted = bool(changes) and not dry_run
        print_json({"server": server, "accepted": is_accepted, "published": is_published, "changes": changes})


def _with_changed_words(diff: list[str]) -> Iterator[str]:
    """Under a line of which only a part has changed, it adds a line that quotes those words."""
    for line in mark_words(diff):
        yield "".join(stretch.text for stretch in line)
        if changed := [stretch.text for stretch in line if stretch.is_changed and stretch.text.strip()]:
            yield f"? {'removed' if line[0].text == '-' else 'added'}: {' … '.join(changed)}"


@app.command()
@with_target
async def restart(target: Target, server: options.ServerName, by: options.By = None) -> None:
    """Give a server a fresh connection on every worker, once its calls in flight have finished."""
    await _perform(Restart(server), target, by)


def _pause_command(action: type[Pause | Resume]) -> Callable[..., None]:
    @with_target
    async def command(
        target: Target,
        server: Annotated[str | None, typer.Argument(metavar="[SERVER]")] = None,
        agent: options.Agent = None,
        by: options.By = None,
    ) -> None:
        if bool(server) == bool(agent):
            raise UsageError("Give either a server's name, or --agent NAME.")
        await _perform(action("server" if server else "agent", server or agent or ""), target, by)

    return command


app.command("pause", help="Start no call of a server or an agent, until `toolq resume`.")(_pause_command(Pause))
app.command("resume", help="Let a paused server's or agent's calls run again.")(_pause_command(Resume))
