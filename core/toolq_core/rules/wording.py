"""Puts a condition into words, for the model that was denied and the person who approves."""

import json
from collections.abc import Iterator
from typing import Any

from toolq_core.policy import Rule
from toolq_core.rules.matching import constrains, guarded
from toolq_core.schemas.reading import Schema, children

_TYPES = {"null": "null", "array": "a list", "integer": "an integer", "object": "an object"}
_PHRASES = {
    "const": "equal to {}",
    "enum": "one of {}",
    "minimum": "at least {}",
    "exclusiveMinimum": "above {}",
    "maximum": "at most {}",
    "exclusiveMaximum": "below {}",
    "multipleOf": "a multiple of {}",
    "minLength": "of at least {} characters",
    "maxLength": "of at most {} characters",
    "pattern": "matched by the pattern {}",
    "format": "in the format {}",
    "minItems": "of at least {} items",
    "maxItems": "of at most {} items",
    "minProperties": "of at least {} keys",
    "maxProperties": "of at most {} keys",
}


def describe_rule(rule: Rule) -> str:
    """Such as: needs approval unless `amount` is a number, at most 50."""
    conditions = [f"when {_describe(rule.when, '')}"] if rule.when else []
    conditions += [f"unless {_describe(guarded(rule.unless), '')}"] if rule.unless else []
    return f"{'is denied' if rule.then == 'deny' else 'needs approval'} {', '.join(conditions)}"


def _describe(part: Schema, path: str) -> str:
    return " and ".join(dict.fromkeys(_clauses(part, path))) or f"{_subject(path)} is anything"


def _subject(path: str) -> str:
    return f"`{path}`" if path else "the set of arguments"


def _clauses(part: Schema, path: str) -> Iterator[str]:
    if phrases := list(_phrases(part, path)):
        yield f"{_subject(path)} is {', '.join(phrases)}"
    yield from _on_properties(part, path)
    yield from _on_items(part, path)
    for branch in part.get("allOf", ()):
        yield from _clauses(branch, path)
    if branches := part.get("anyOf"):
        yield "either " + " or ".join(f"({_describe(branch, path)})" for branch in branches)
    match part.get("not"):
        case {"required": [name], **others} if not others:
            yield f"`{_path_to(name, path)}` is absent"
        case dict(negated):
            yield f"not ({_describe(negated, path)})"
    if "if" in part:
        steps = (f"{word} ({_describe(part[word], path)})" for word in ("if", "then", "else") if word in part)
        yield " ".join(steps)


def _phrases(part: Schema, path: str) -> Iterator[str]:
    if path and (types := part.get("type")):
        yield " or ".join(_TYPES.get(kind, f"a {kind}") for kind in ([types] if isinstance(types, str) else types))
    yield from (phrase.format(_literal(part[keyword])) for keyword, phrase in _PHRASES.items() if keyword in part)
    if part.get("uniqueItems"):
        yield "without repeats"


def _on_properties(part: Schema, path: str) -> Iterator[str]:
    properties = part.get("properties", {})
    for name, inner in properties.items():
        if constrains(inner):
            yield from _clauses(inner, _path_to(name, path))
        elif inner is False:
            yield f"`{_path_to(name, path)}` is absent"
    for name in part.get("required", ()):
        if not constrains(properties.get(name)):
            yield f"`{_path_to(name, path)}` is given"
    if part.get("additionalProperties") is False:
        yield f"{_subject(path)} has no keys but {_literal(list(properties))}"
    for inner in children(part, ["additionalProperties"]):
        yield f"for each other key ({_describe(inner, _path_to('*', path))})"
    if part.get("propertyNames") is False:
        yield f"{_subject(path)} is empty"
    for inner in children(part, ["propertyNames"]):
        yield f"for each key of {_subject(path)} ({_describe(inner, 'key')})"


def _on_items(part: Schema, path: str) -> Iterator[str]:
    first_items = part.get("prefixItems", ())
    for index, inner in enumerate(first_items):
        if constrains(inner):
            yield from _clauses(inner, f"{path}[{index}]")
    if part.get("items") is False:
        yield f"`{path}` has at most {len(first_items)} items"
    for keyword, which in (("items", "each further" if first_items else "each"), ("contains", "some")):
        for inner in children(part, [keyword]):
            yield f"for {which} item ({_describe(inner, f'{path}[]')})"


def _path_to(name: str, path: str) -> str:
    return f"{path}.{name}" if path else name


def _literal(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
