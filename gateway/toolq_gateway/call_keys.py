"""Makes an idempotency key of the id that Claude Code or Codex sends with each tool call."""

import hashlib
import re

import msgspec

from toolq_core.tools import Tool
from toolq_gateway.exchange import Json

# Some models count their calls, as in `list_dir:0`, and start again each turn. Such an id would get an old result.
_ends_at_random = re.compile(r"([A-Za-z0-9]{16}|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12})\Z").search
_LONGEST_ENDING = 36


def key_from_call_id(meta: Json, tool: Tool, arguments: object) -> str | None:
    """Returns None if the request has no id that names just this call, or if the tool can safely run again."""
    match meta:
        case {"claudecode/toolUseId": str(call_id)}:
            scope = "claudecode"
        case {"callId": str(call_id), "threadId": str(thread_id)}:
            scope = f"codex {thread_id}"
        case _:
            return None
    if tool.repeatable or not _ends_at_random(call_id[-_LONGEST_ENDING:]):
        return None
    # The caller didn't choose this key, and couldn't act on a `key_conflict`. So other arguments make another key.
    named = msgspec.json.encode([scope, call_id, tool.name, arguments or {}], order="sorted")
    return f"call id {hashlib.sha256(named).hexdigest()}"
