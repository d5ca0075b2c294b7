"""What each revision of MCP lacks, and how to say the same without it.

A client rejects a whole message for one content block or form field of a type that it doesn't know, so those are
rewritten. Every revision allows keys that it doesn't define, so newer keys stay. Revisions are dates, and compare as
text.
"""

from typing import Any, cast

import msgspec

from toolq_core.results import render_block, text_block
from toolq_core.schemas.definitions import mend_item
from toolq_gateway.exchange import Json

BATCHING = ("2024-11-05", "2025-03-26")
# Later clients name their revision in a header of each request.
LAST_WITHOUT_HEADER = "2025-03-26"
STRUCTURED_CONTENT_SINCE = "2025-06-18"
EMPTY_EVENTS_SINCE = "2025-11-25"

_BLOCKS_SINCE = {"text": "", "image": "", "resource": "", "audio": "2025-03-26", "resource_link": "2025-06-18"}
_RICH_QUESTIONS_SINCE = "2025-11-25"
_PLAIN_SAMPLING_BLOCKS = ("text", "image", "audio")


def readable_block(block: object, revision: str) -> Any:
    """Returns the content block, mended, if the revision has its type, and otherwise a text block that describes it."""
    match block:
        case {"type": str(kind)} if kind in _BLOCKS_SINCE and _BLOCKS_SINCE[kind] <= revision:
            mended = mend_item(cast(Json, block))
            return {"text": ""} | mended if kind == "text" and "text" not in mended else mended
    return text_block(render_block(block) or "")


def readable_prompt(result: Json, revision: str) -> Json:
    if not isinstance(messages := result.get("messages"), list):
        return result
    return result | {
        "messages": [_with_content(each, readable_block(block, revision)) for each, block in _blocks(messages)]
    }


def readable_question(question: Json, revision: str) -> Json | None:
    """Returns a server's question as a client of this revision can read it, or None if there is no such form."""
    if revision >= _RICH_QUESTIONS_SINCE:
        return question
    match question:
        case {"method": "sampling/createMessage", "params": {"messages": list(messages)} as params}:
            plain = [_with_content(each, _sampling_block(block, revision)) for each, block in _blocks(messages)]
            return question | {"params": {**params, "messages": plain}}
        case {"method": "elicitation/create", "params": {"requestedSchema": {"properties": dict()} as form} as params}:
            plain_form = _plain_form(dict(form))
            return plain_form and question | {"params": {**params, "requestedSchema": plain_form}}
    return question


def _blocks(messages: list[Any]) -> list[tuple[Json, object]]:
    """Pairs each block with its message. A message that has a list of blocks appears once for each."""
    contents = ((message, message.get("content")) for message in messages if isinstance(message, dict))
    return [(each, block) for each, content in contents for block in (content if type(content) is list else [content])]


def _with_content(message: Json, block: object) -> Json:
    return message | {"content": block}


def _sampling_block(block: object, revision: str) -> Any:
    if isinstance(block, dict) and block.get("type") in _PLAIN_SAMPLING_BLOCKS:
        return readable_block(block, revision)
    return text_block(msgspec.json.encode(block).decode())  # an earlier use of a tool, or its result


def _plain_form(form: Json) -> Json | None:
    """Leaves out the fields that take several choices, or returns None if one of them is required."""
    required, fields = form.get("required"), {}
    for name, field in form["properties"].items():
        match field:
            case {"type": "array"} if isinstance(required, list) and name in required:
                return None
            case {"type": "array"}:
                pass
            case {"oneOf": list(choices), **rest} if all(isinstance(one, dict) and "const" in one for one in choices):
                titles = [str(one.get("title", one["const"])) for one in choices]
                fields[name] = rest | {"enum": [one["const"] for one in choices], "enumNames": titles}
            case _:
                fields[name] = field
    return form | {"properties": fields}
