"""Reads a rule's condition from the config, and refuses one that would let through what its author didn't mean.

JSON Schema ignores what it doesn't understand: `maximun`, a `maximum` on the string "5000", and a property that is
missing. So a condition may use only the keywords below, and each constraint needs its value's `type` and `required`.
"""

import math
from collections.abc import Iterator
from typing import Any

from toolq_core.names import suggest
from toolq_core.rules.matching import check_compiles, constrains, pattern_bytes
from toolq_core.schemas.reading import TYPES_OF_VALUE, Schema, children, expand, resolve, rewrite, walk

_MOST_PARTS = 500
_KEYWORDS_OF_TYPE = {
    "number": ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    "string": ("minLength", "maxLength", "pattern", "format"),
    "array": ("items", "prefixItems", "contains", "minItems", "maxItems", "uniqueItems"),
    "object": ("properties", "required", "additionalProperties", "propertyNames", "minProperties", "maxProperties"),
}
_TYPE_OF_KEYWORD = {keyword: kind for kind, keywords in _KEYWORDS_OF_TYPE.items() for keyword in keywords}
_BRANCHES = ("allOf", "anyOf", "not", "if", "then", "else")
_NOTES = ("title", "description", "$comment")
_DEFINITIONS = ("$defs", "definitions")
_KEYWORDS = (*_TYPE_OF_KEYWORD, *_BRANCHES, *_NOTES, *_DEFINITIONS, "type", "enum", "const", "$ref", "$schema")
_DRAFT = "https://json-schema.org/draft/2020-12/schema"


def read_condition(written: Schema) -> Schema:
    """Returns the condition as plain JSON, without references and notes. Raises ValueError if it is unsafe."""
    root = _as_json(written)
    for part in walk(root):
        _check_keywords(part)
    condition = _without_references(root)
    for part in walk(condition):
        if isinstance(pattern := part.get("pattern"), str):
            pattern_bytes(pattern)
    check_compiles(condition)
    if not condition.keys() - {"type"}:
        raise ValueError("constrains no argument. To deny or hold every call, use `deny` or `requireApproval`")
    _check_value(condition, [{"type": "object"}], "")
    return condition


def _as_json(value: Any) -> Any:
    match value:
        case dict():
            return {key: _as_json(inner) for key, inner in value.items()}
        case list():
            return list(map(_as_json, value))
        case float() if math.isfinite(value):
            return float(value)
        case str():
            return str(value)
        case int() | None:
            return value
    raise ValueError(f"{value} is no JSON value")


def _check_keywords(part: Schema) -> None:
    if "oneOf" in part:
        raise ValueError("a mistyped value can make `oneOf` hold, by failing a second branch. Use `anyOf`")
    for keyword in part:
        if keyword not in _KEYWORDS:
            advice = suggest(keyword, _KEYWORDS) or " An argument's name goes under `properties`."
            raise ValueError(f"`{keyword[:80]}` is not a keyword that a condition may use.{advice}")
    if part.get("$schema", _DRAFT) != _DRAFT:
        raise ValueError(f"`$schema` can only be {_DRAFT}")
    if part.get("format") == "regex":
        raise ValueError("`format: regex` would have workers compile what callers send")
    if ("if" in part) != ("then" in part or "else" in part):
        raise ValueError("`if` needs `then` or `else`, and they need `if`. A rule's own `then` goes beside `tools`")


def _without_references(root: Schema) -> Schema:
    parts = 0

    def inline(part: Schema) -> None:
        nonlocal parts
        if (parts := parts + 1) > _MOST_PARTS:
            raise RecursionError
        for keyword in (*_NOTES, *_DEFINITIONS, "$schema"):
            part.pop(keyword, None)
        if "$ref" in part:
            if not isinstance(target := resolve(part.pop("$ref"), root), dict):
                raise ValueError("a `$ref` must point to a schema in the same condition, as #/$defs/amount does")
            if not isinstance(others := part.get("allOf", []), list):
                raise ValueError("`allOf` must be a list")
            part["allOf"] = [*others, target]
        _check_keywords(part)  # a reference may lead to what wasn't taken for a schema, such as a `const`

    try:
        return dict(rewrite(root, inline))
    except RecursionError:
        raise ValueError(f"has over {_MOST_PARTS} parts, or a `$ref` that leads back to itself") from None


def _check_value(part: Any, outer: list[Schema], path: str) -> None:
    """Checks a schema of the value at `path`. The `outer` ones are known to hold for that value too."""
    if not constrains(part):
        return
    known = expand([part, *outer], {}, ["allOf"])
    _check_types(part, _types_under(known), f"`{path}`" if path else "the arguments")
    for keyword in _BRANCHES:
        branches = part.get(keyword, [])
        for branch in branches if isinstance(branches, list) else [branches]:
            if not constrains(branch):
                raise ValueError(f"a part of `{keyword}` constrains nothing")
            _check_value(branch, known, path)
    for inner, known_of_inner, inner_path in _inner_values(part, known, path):
        _check_value(inner, known_of_inner, inner_path)
    for inner in children(part, ["propertyNames"]):
        _check_value(inner, [{"type": "string"}], f"{path} (its keys)".lstrip())


def _inner_values(part: Schema, known: list[Schema], path: str) -> Iterator[tuple[Any, list[Schema], str]]:
    required = {name for each in known for name in each.get("required", ())}
    for name, inner in part.get("properties", {}).items():
        inner_path = f"{path}.{name}".removeprefix(".")
        if constrains(inner) and name not in required:
            raise ValueError(f"a call without `{inner_path}` would slip past. Add `required: [{name}]`")
        yield inner, [each["properties"][name] for each in known if name in each.get("properties", ())], inner_path
    for index, inner in enumerate(part.get("prefixItems", ())):
        if constrains(inner) and all(each.get("minItems", 0) <= index for each in known):
            raise ValueError(f"a call without `{path}[{index}]` would slip past. Add `minItems: {index + 1}`")
        yield inner, [], f"{path}[{index}]"
    of_all_items = [each["items"] for each in known if "items" in each and "prefixItems" not in each]
    for inner in children(part, ["items", "contains"]):
        yield inner, of_all_items, f"{path}[]"
    for inner in children(part, ["additionalProperties"]):
        yield inner, [], f"{path}.*".removeprefix(".")


def _types_under(known: list[Schema]) -> set[str] | None:
    """The types that a value which matches all these schemas can have, or None if they don't say."""
    declared = [[each["type"]] if isinstance(each["type"], str) else each["type"] for each in known if "type" in each]
    kinds = [{"number" if kind == "integer" else kind for kind in each} for each in declared]
    return set.intersection(*kinds) if kinds else None


def _check_types(part: Schema, types: set[str] | None, subject: str) -> None:
    if types is None:
        if part.keys() - {"allOf", "anyOf"}:  # otherwise each branch gives its own
            kind = next((_TYPE_OF_KEYWORD[keyword] for keyword in part if keyword in _TYPE_OF_KEYWORD), None)
            advice = f"`type: {kind}`" if kind else "its `type`"
            raise ValueError(f"a value of another type would slip past as {subject}. Add {advice}")
        return
    if not types:
        raise ValueError(f"no value has all the types that it gives {subject}")
    for keyword in part:
        if (kind := _TYPE_OF_KEYWORD.get(keyword)) and types - {"null"} != {kind}:
            raise ValueError(f"`{keyword}` holds only for `type: {kind}`, which isn't the one type of {subject}")
    for value in [*part.get("enum", ()), *([part["const"]] if "const" in part else [])]:
        if not TYPES_OF_VALUE[type(value)] & types:
            raise ValueError(f"{value!r:.80} doesn't have the `type` of {subject}, so it can never match")
