"""`toolq show`"""

import json
import shlex
from collections.abc import Iterator
from typing import TYPE_CHECKING

import typer

from toolq_cli import options
from toolq_cli.output import clock, print_json, print_table, print_text, remark_on, say
from toolq_cli.target import Target, with_target
from toolq_core.calls import CallInfo
from toolq_core.results import TOOL_ERROR
from toolq_core.text import one_line, readable_code, readable_json

if TYPE_CHECKING:
    from toolq_broker.history.story import CallStory

app = typer.Typer()


@app.command()
@with_target
async def show(target: Target, call_id: options.CallId, as_json: options.Json = False) -> None:
    """Show all about one call, at any time. The start of its id is enough."""
    story = await target.history.show(call_id.strip())
    if as_json:
        print_json(story.to_json())
    else:
        print_text("\n".join([*_facts(story), *_timeline(story), *_payloads(story)]))
        if story.steps:
            print_text("\nSteps:")
            print_table(("ID", "CREATED", "STATE", "TOOL", "ERROR"), map(_step_row, story.steps))
        if story.actions:
            print_text("".join(f"\ntoolq {action} {shlex.quote(story.info.id)}" for action in story.actions))
    for warning in story.warnings:
        say(f"toolq: {warning}")


def _facts(story: "CallStory") -> Iterator[str]:
    info = story.info
    facts = {
        "Call": info.id,
        "State": info.state + (f", with a {TOOL_ERROR}: the tool reported its own failure" if info.is_error else ""),
        "Error": info.code and f"{info.code}: {story.error_text}",
        "Tool": info.tool,
        "Server": info.server,
        "Agent": info.agent,
        "User": info.user,
        "Step of": info.parent,
        "Attempts": info.attempt,
        "Held until": info.held_until and clock(info.held_until / 1000),
        "Why held": info.held_reason,
        "Decided by": info.decided_by,
        "Retry of": info.retry_of,
        "Retried as": info.retried_as,
        "Same as": info.same_as,
        "Dismissed by": info.dismissed_by,
    }
    return (f"{name:13}{one_line(str(value))}" for name, value in facts.items() if value)


def _timeline(story: "CallStory") -> Iterator[str]:
    yield ""
    for each in story.timeline:
        by = each.by and f"{'on' if each.event in ('started', 'cut_short') else 'by'} {each.by}"
        event = " ".join(filter(None, [each.event.removeprefix("call_").replace("_", " "), by]))
        words = one_line(f"{event}: {each.note}" if each.note else event)
        yield f"{clock(each.time / 1000)}.{each.time % 1000:03}  {words}"


def _payloads(story: "CallStory") -> Iterator[str]:
    payloads = {"Arguments": story.arguments, "Result": story.result, "Late result": story.late_result}
    if story.code is not None:
        del payloads["Arguments"]
        yield from ("", "Script:", readable_code(story.code))
    for name, value in payloads.items():
        if isinstance(value, str):
            yield from ("", f"{name}, cut short:", readable_json(one_line(value, 5000)))
        elif value is not None:
            yield from ("", f"{name}:", readable_json(json.dumps(value, indent=2)))


def _step_row(step: CallInfo) -> tuple[object, ...]:
    return step.id, clock(step.created / 1000), step.state, step.tool, remark_on(step)
