"""Results and errors, in the form that the caller's revision can read."""

import msgspec
from mcp_types import SERVER_INFO_META_KEY
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from toolq_core.errors import LoginRequired, ToolqError
from toolq_core.results import Result, cut, text_block
from toolq_core.schemas.definitions import mend_item
from toolq_gateway.exchange import Json
from toolq_gateway.revisions import STRUCTURED_CONTENT_SINCE, readable_block

_IDENTIFIED_BY = {"resources/list": "uri", "resources/templates/list": "uriTemplate", "prompts/list": "name"}


def without_upstream_fields(raw: Json) -> Json:
    """Drops the server's name and the 2026 `resultType` tag, which describe the worker's exchange with the server."""
    result = dict(raw)
    if result.get("resultType") == "complete":
        del result["resultType"]
    if isinstance(meta := result.pop("_meta", None), dict) and meta.keys() - {SERVER_INFO_META_KEY}:
        result["_meta"] = {name: value for name, value in meta.items() if name != SERVER_INFO_META_KEY}
    return result


def tool_result(outcome: Result, revision: str, *, max_output_bytes: int | None) -> Json:
    result = without_upstream_fields(outcome.raw)
    if "resultType" in result:
        return result
    result["content"] = blocks = [readable_block(block, revision) for block in outcome.content]
    if not isinstance(result.get("isError", False), bool):
        result["isError"] = outcome.is_error
    if revision not in MODERN_PROTOCOL_VERSIONS and outcome.structured is None:
        result.pop("structuredContent", None)  # before 2026, it can't be null
    if revision < STRUCTURED_CONTENT_SINCE and outcome.structured is not None and not blocks:
        blocks.append(text_block(msgspec.json.encode(outcome.structured).decode()))
    if revision not in MODERN_PROTOCOL_VERSIONS and not isinstance(outcome.structured, dict | None):
        result["structuredContent"] = {"result": outcome.structured}
    return cut_text(result, max_output_bytes)


def cut_text(result: Json, max_bytes: int | None) -> Json:
    if max_bytes is None:
        return result
    texts = "\n".join(str(block.get("text", "")) for block in result["content"] if block["type"] == "text")
    if (shorter := cut(texts, max_bytes)) == texts:
        return result
    return result | {"content": [text_block(shorter), *(each for each in result["content"] if each["type"] != "text")]}


def readable_list(items: list[Json], method: str) -> list[Json]:
    """Mends resources, templates or prompts, because a client rejects the whole list for one malformed field."""
    return [mend_item(item) for item in items if isinstance(item.get(_IDENTIFIED_BY[method]), str)]


def readable_contents(result: Json) -> Json:
    """Mends the result of reading a resource."""
    if not isinstance(contents := result.get("contents"), list):
        return result
    return result | {"contents": [mend_item(each) for each in contents if isinstance(each, dict)]}


def error_fields(error: ToolqError) -> Json:
    return {
        "code": error.code,
        "message": error.message,
        "callId": error.call_id,
        "mayHaveRun": error.may_have_run,
        "retryAfter": error.retry_after,
        **({"loginUrl": error.login_url} if isinstance(error, LoginRequired) and error.is_url_for_models else {}),
    }


def error_result(error: ToolqError) -> Json:
    """Reports an error as a tool result. A model gets to read a result, and may never see a protocol error."""
    warning = " It may have run: check its effects before you call it again." if error.may_have_run else ""
    return {
        "content": [text_block(f"{error.code}: {error.message.removesuffix(' The tool may have run.')}{warning}")],
        "isError": True,
        "_meta": {"toolq/error": error_fields(error)},
    }
