"""A tool's result: kept as the server sent it, and rendered as text for a model."""

import re
from functools import cached_property
from itertools import islice
from typing import Any

import msgspec

from toolq_core.calls import ToolSummary
from toolq_core.errors import ServerError

# What stands for a result with `isError` where others have an error's code, as in OpenTelemetry's conventions for MCP.
TOOL_ERROR = "tool_error"


class Result:
    """What a tool answered.

    A tool that reports its own failure still gives a result, so check `is_error`. The client makes these objects.

    Example:
        result = fleet.call("mcp__time__get_current_time", {"timezone": "UTC"})
        print("failed:" if result.is_error else "ok:", result.text)

    Args:
        raw: The MCP result, which must have a `content` array.
        facts: The tool's summary. `text` takes the tool's name and its output limit from it.
        call_id: The id of the call.

    Attributes:
        raw: The whole MCP result as the server sent it, after any hooks. One that came without a `content` array has
            been given one text block.
        call_id: The id of the call. None for the `skill` tool, which answers without making a call.
        summary: The tool's summary.
    """

    def __init__(self, raw: dict[str, Any], facts: ToolSummary, call_id: str | None = None) -> None:
        self.raw = raw
        self.call_id = call_id
        self.summary = facts

    @property
    def content(self) -> list[Any]:
        """The MCP content blocks, such as `{"type": "text", "text": "..."}`, in a new list."""
        return list(self.raw["content"])

    @property
    def structured(self) -> Any:
        """The result's `structuredContent`, or None if it has none."""
        return self.raw.get("structuredContent")

    @property
    def is_error(self) -> bool:
        """Whether the tool reported a failure. If so, `text` usually says what went wrong."""
        return self.raw.get("isError") is True

    @cached_property
    def text(self) -> str:
        """The result as text for a model. It is never empty.

        It joins the text blocks and embedded text, and puts a note such as `[image: image/png, content discarded]` in
        place of any other block. A resource's note is followed by its URI. If that gives nothing, it is the structured
        content as JSON, or a note that there is no text. It is cut at the server's `maxOutputBytes`; `raw` stays whole.
        """
        text = "\n".join(filter(None, map(render_block, self.raw["content"])))
        if not text and self.structured is not None:
            text = msgspec.json.encode(self.structured).decode()
        text = text or f"({self.summary.renamed_to or self.summary.remote_tool_name} returned no text content)"
        return cut(text, self.summary.max_output_bytes)

    def __repr__(self) -> str:
        return f"<Result {'error ' if self.is_error else ''}{self.text[:60]!r}>"


class _Outline(msgspec.Struct, rename="camel"):
    content: msgspec.Raw = msgspec.Raw()
    result_type: Any = None
    is_error: Any = None


_decode_outline = msgspec.json.Decoder(_Outline | None).decode


def is_input_required(document: bytes) -> bool:
    if b'"input_required"' not in document or not document.lstrip().startswith(b"{"):
        return False
    return bool((_decode_outline(document) or _Outline()).result_type == "input_required")


def normalize(document: bytes) -> tuple[bytes, bool]:
    """Returns the result with a `content` array, and whether it has `isError`. One that had the array is unchanged."""
    try:
        outline = _decode_outline(document) or _Outline()
        has_content = bytes(memoryview(outline.content)[:1]) == b"["
        result = {} if has_content else msgspec.json.decode(document) or {}
    except msgspec.ValidationError as error:
        raise ServerError(f"The server's result can't be read: {error}.") from None
    if outline.result_type not in (None, "complete"):
        raise ServerError(
            f"The server answered with a result of type {str(outline.result_type)[:40]!r}, which needs "
            "a capability that toolq didn't declare."
        )
    if has_content:
        return document, outline.is_error is True
    text = msgspec.json.encode(result["toolResult"]).decode() if "toolResult" in result else "(no output)"
    return msgspec.json.encode(result | {"content": [text_block(text)]}), outline.is_error is True


class _Blocks(msgspec.Struct):
    content: msgspec.Raw = msgspec.Raw()  # of a tool's result
    messages: msgspec.Raw = msgspec.Raw()  # of a prompt


# Inside a JSON string every quote is escaped, so this finds only keys.
_URI_FIELD = re.compile(rb'"uri"\s*:\s*("(?:[^"\\]++|\\.)*+")')
_MOST_LINKS = 10_000


def linked_uris(document: bytes) -> list[str]:
    """The URIs of the resources that a tool's result or a prompt links to or embeds.

    It searches the blocks' JSON, because decoding millions of small blocks would take too much memory.
    """
    if b'"resource' not in document:
        return []
    try:
        blocks = msgspec.json.decode(document, type=_Blocks)
        fields = islice(_URI_FIELD.finditer(memoryview(blocks.content or blocks.messages)), _MOST_LINKS)
        return [msgspec.json.decode(field[1]) for field in fields]
    except (ValueError, RecursionError):
        return []


def text_block(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def render_block(block: object) -> str | None:
    match block:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": "text"}:
            return None
        case {"type": "image" | "audio" as kind, **rest}:
            return f"[{kind}: {rest.get('mimeType') or 'unknown'}, content discarded]"
        case {"type": "resource" | "resource_link", "resource": {"text": str(text)}} if text:
            return text
        case {"type": "resource_link", "uri": str(uri)} | {"type": "resource", "resource": {"uri": str(uri)}}:
            return f"[resource: content discarded] {uri}"
        case {"type": "resource" | "resource_link"}:
            return "[resource: content discarded]"
        case {"type": str(kind)}:
            return f"[unsupported content type: {kind}]"
        case _:
            return "[unsupported content type: unknown]"


def cut(text: str, max_bytes: int | None) -> str:
    if max_bytes is None or len(encoded := text.encode()) <= max_bytes:
        return text
    kept = encoded[:max_bytes].decode(errors="ignore")
    return f"{kept}\n[truncated: {len(encoded) - len(kept.encode())} more bytes]"
