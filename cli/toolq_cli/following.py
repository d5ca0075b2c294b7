"""Waits for one call on the command line: says if it is held, shows its progress, and prints its outcome."""

import asyncio
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import typer

from toolq import AsyncCall, Result, State, ToolqError
from toolq_cli.output import print_json, print_text, say
from toolq_cli.progress_bar import with_progress_bar

_POLL_SECONDS = 0.5


async def follow(find: Callable[[], Awaitable[AsyncCall]], *, wait: bool, as_json: bool, is_own: bool | None) -> None:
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
                with _telling_if_held(one):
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


def say_how_to_approve(call_id: str, reason: str | None = None) -> None:
    say(f"toolq: the call needs approval: `toolq approve {call_id}`" + (f". {reason}" if reason else ""))


@contextmanager
def _telling_if_held(call: AsyncCall) -> Iterator[None]:
    """Watches the call until it leaves the queue, since only a worker can tell whether a rule holds it."""

    async def watch() -> None:
        with suppress(ToolqError):  # whoever waits for the result reports it
            while True:
                await asyncio.sleep(_POLL_SECONDS)
                if (info := await call.info()).state is not State.QUEUED:
                    break
            if info.state is State.HELD and info.held_reason:
                say_how_to_approve(call.id, info.held_reason)

    watching = asyncio.create_task(watch())
    try:
        yield
    finally:
        watching.cancel()
