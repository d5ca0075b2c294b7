"""`toolq audit`"""

import json
from typing import Annotated, Any

import typer

from toolq_broker.operate.audit import AuditFilter
from toolq_cli import options
from toolq_cli.output import clock, print_json, print_text, say
from toolq_cli.target import Target, with_target
from toolq_core.moments import moment
from toolq_core.results import TOOL_ERROR
from toolq_core.text import one_line

app = typer.Typer()


@app.command()
@with_target
async def audit(
    target: Target,
    agent: options.Agent = None,
    user: options.ForUser = None,
    server: options.Server = None,
    tool: options.ToolPattern = None,
    state: options.InState = None,
    code: options.Code = None,
    tool_errors: options.ToolErrors = False,
    call: Annotated[str | None, typer.Option(metavar="ID")] = None,
    kind: Annotated[str | None, typer.Option("--type", metavar="TYPE", help="Such as call or policy_changed.")] = None,
    since: options.Since = None,
    after: Annotated[str | None, typer.Option(metavar="CURSOR", help="Resume after an entry; 0 is the start.")] = None,
    follow: options.Follow = False,
    as_json: options.Json = False,
) -> None:
    """Print the audit trail, the oldest first.

    --json gives JSON Lines. A gap in the trail is reported whatever the filters are.
    """
    call = call and await target.whole_id(call, to_act=False)
    wanted = AuditFilter(agent, user, server, tool, state, code, tool_errors, call, kind, moment(since))
    async for entry in target.history.audit(wanted, lambda text: say(f"toolq: {text}"), after=after, follow=follow):
        if entry["type"] == "gap":
            say(f"toolq: {_describe_gap(entry)}")
            print_json(entry) if as_json else None
        else:
            print_json(entry) if as_json else print_text(one_line(f"{clock(entry['time'])} {_describe(entry)}"))


def _describe_gap(gap: dict[str, Any]) -> str:
    place = f"after {gap['after']}, up to {clock(gap['time'])},"
    if gap["missing"] is None:
        return f"Entries {place} may be missing: Redis lost the trail or was restored, or the history has pruned them."
    return f"{gap['missing']:,} entries {place} were trimmed unread. See retention.auditEntries."


def _describe(entry: dict[str, Any]) -> str:
    user = f"for {entry['user']}" if entry.get("user") else ""
    if entry["type"] == "call":
        shown = [entry.get(name) or "-" for name in ("id", "agent", "tool", "state")]
        shown.append(TOOL_ERROR if entry.get("isError") else entry.get("code") or "-")
        decided = f", decided by {entry['decidedBy']}" if "decidedBy" in entry else ""
        return f"{' '.join(shown)} {entry['runMs']} ms{user and ' ' + user}{decided}"
    acted_on = entry.get("tool") or entry.get("server") or entry.get("worker") or entry.get("secret")
    subject = filter(None, [entry.get("callId"), entry.get("agent"), acted_on, user])
    detail = json.dumps(entry["changes"], ensure_ascii=False) if "changes" in entry else entry.get("message")
    if entry["type"] == "tokens_changed":
        detail = "{added} added, {removed} removed, {remaining} now".format_map(entry)
    by = [f"by {entry['by']}"] if "by" in entry else []
    return " ".join([entry["type"], *subject, *by]) + (f": {detail}" if detail else "")
