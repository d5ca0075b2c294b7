"""The list of calls, and the page for each. They read Redis and the history, so Flower needn't have heard of a call."""

from collections.abc import Mapping
from contextlib import suppress

import msgspec

from toolq_broker.catalog.manifests import read_manifest
from toolq_broker.history.reader import HistoryReader
from toolq_broker.redis.link import Link
from toolq_core.backend import Json
from toolq_core.calls import CallFilter, State, ToolSummary, tool_pattern
from toolq_core.errors import BrokerUnavailable, UsageError
from toolq_core.moments import moment
from toolq_core.results import Result
from toolq_core.text import readable_json
from toolq_dashboard.excerpts import document, excerpt, script
from toolq_dashboard.pending import describe_call

_PAGE = 50
_NO_NAME = "-"  # as an agent or a user


async def list_calls(history: HistoryReader, query: Mapping[str, str]) -> Json:
    """The query has the options of `toolq calls`, and `before` for a later page."""
    page = await history.find(_filter_of(query), _PAGE, query.get("before"))
    return {"items": list(map(describe_call, page.calls)), "next": page.next, "warnings": page.warnings}


async def show_call(history: HistoryReader, link: Link, id_or_prefix: str) -> Json:
    story, shown = await history.show(id_or_prefix.strip()), None
    with suppress(BrokerUnavailable):  # the story says so, and without the policy no payload is shown
        shown = (await read_manifest(link)).policy.flower
    return describe_call(story.info) | {
        "timeline": story.timeline,
        "attempts": story.attempts,
        "steps": list(map(describe_call, story.steps)),
        "script": script(story.code) if shown and shown.arguments else None,
        "actions": story.actions,
        "isInRedis": story.is_in_redis,
        "warnings": story.warnings,
        "shown": shown,
        "arguments": _as_document(story.arguments) if shown and shown.arguments else None,
        "result": _as_result(story.result) if shown and shown.results else None,
        "lateResult": _as_result(story.late_result) if shown and shown.results else None,
    }


def _filter_of(query: Mapping[str, str]) -> CallFilter:
    if "state" in query and query["state"] not in set(State):
        raise UsageError(f"No state is named {query['state']!r}. The states are {', '.join(State)}.")
    if query.get("tool-errors", "on") not in ("on", "true", "1", ""):
        raise UsageError("To see only tool errors, give tool-errors=on. To see all calls, leave it out.")
    return CallFilter(
        state=State(query["state"]) if "state" in query else None,
        server=query.get("server"),
        agent="" if query.get("agent") == _NO_NAME else query.get("agent"),
        user="" if query.get("user") == _NO_NAME else query.get("user"),
        since=moment(query.get("since")),
        tool=tool_pattern(query.get("tool")),
        key=query.get("key"),
        code=query.get("code"),
        parent=query.get("parent"),
        tool_errors="tool-errors" in query,
    )


def _as_document(payload: object) -> Json | None:
    if isinstance(payload, str):  # the history has only its start
        return excerpt(readable_json(payload)) | {"isCut": True}
    return None if payload is None else document(msgspec.json.encode(payload))


def _as_result(payload: object) -> Json | None:
    has_content = isinstance(payload, dict) and isinstance(payload.get("content"), list)
    text = Result(payload, ToolSummary("The tool")).text if isinstance(payload, dict) and has_content else None
    return None if payload is None else {"text": text and excerpt(text), "json": _as_document(payload)}
