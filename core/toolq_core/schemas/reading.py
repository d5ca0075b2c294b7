"""Finds the parts of a JSON Schema. Servers write invalid ones too, so nothing here relies on a keyword's form."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

# The keywords of any draft whose value is one schema, a list of them, or an object of them. `items` has two forms.
HOLDS_ONE = frozenset(
    {"additionalItems", "additionalProperties", "contains", "contentSchema", "else", "if", "items", "not"}
    | {"propertyNames", "then", "unevaluatedItems", "unevaluatedProperties"}
)
HOLDS_LIST = frozenset({"allOf", "anyOf", "items", "oneOf", "prefixItems"})
HOLDS_NAMED = frozenset({"$defs", "definitions", "dependencies", "dependentSchemas", "patternProperties", "properties"})
HOLDS_SCHEMAS = HOLDS_ONE | HOLDS_LIST | HOLDS_NAMED
COMBINERS = ("allOf", "anyOf", "oneOf")
# The keywords whose schemas are about the same value as the schema that has them.
IN_PLACE = (*COMBINERS, "if", "then", "else", "not", "dependencies", "dependentSchemas")

TYPES_OF_VALUE: dict[type, set[str]] = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    str: {"string"},
    list: {"array"},
    dict: {"object"},
}

_GIVE_PARAMETERS = ("properties", "patternProperties", "additionalProperties", "required", "$ref", "if", *COMBINERS)


def children(schema: Schema, keywords: Iterable[str] = HOLDS_SCHEMAS) -> Iterator[Schema]:
    """Yields the schemas directly under these keywords, except for `true` and `false`."""
    for keyword, value in schema.items():
        if keyword in keywords:
            if isinstance(value, dict):
                value = value.values() if keyword in HOLDS_NAMED else [value]
            elif not isinstance(value, list):
                continue
            yield from (each for each in value if isinstance(each, dict))


def walk(schema: Schema) -> Iterator[Schema]:
    """Yields the schema and every schema inside it. It doesn't follow `$ref`."""
    waiting = [schema]
    while waiting:
        yield (part := waiting.pop())
        waiting += children(part)


def rewrite(schema: Any, change: Callable[[Schema], None]) -> Any:
    """Returns a copy in which `change` has edited each schema, the outer ones first."""
    if not isinstance(schema, dict):
        return schema
    change(copy := dict(schema))
    for keyword in HOLDS_SCHEMAS.intersection(copy):
        value = copy[keyword]
        if isinstance(value, list):
            copy[keyword] = [rewrite(each, change) for each in value]
        elif keyword in HOLDS_NAMED and isinstance(value, dict):
            copy[keyword] = {name: rewrite(each, change) for name, each in value.items()}
        else:
            copy[keyword] = rewrite(value, change)
    return copy


def resolve(reference: object, root: Schema) -> Any:
    """Returns what a reference such as `#/$defs/User` points to, or None."""
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    found: Any = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(found, list):
            found = {str(index): each for index, each in enumerate(found)}
        found = found.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(found, dict) else None
    return found


def expand(schemas: Iterable[object], root: Schema, keywords: Iterable[str] = COMBINERS) -> list[Schema]:
    """Returns the schemas, and once each all that they reach through `$ref` and these keywords."""
    found: dict[int, Schema] = {}
    waiting = list(schemas)
    while waiting:
        if isinstance(schema := waiting.pop(0), dict) and id(schema) not in found:
            found[id(schema)] = schema
            waiting += [*children(schema, keywords), resolve(schema.get("$ref"), root)]
    return list(found.values())


def names_in(schema: Schema) -> set[str]:
    """The properties that the schema itself describes or requires."""
    listed = (schema.get(keyword) for keyword in ("properties", "required"))
    return {name for names in listed if isinstance(names, dict | list) for name in names if isinstance(name, str)}


def argument_names(root: Any) -> set[str]:
    """The arguments that a tool's input schema names, also through `$ref`, `allOf` and the like."""
    return {name for part in expand([root], root, IN_PLACE) for name in names_in(part)}


def types_of(schema: Schema) -> set[str]:
    """The types that the schema itself names, by `enum` or by `type`."""
    if isinstance(schema.get("enum"), list):
        return {kind for value in schema["enum"] for kind in TYPES_OF_VALUE[type(value)]}
    declared = schema.get("type") or []
    return {str(kind).lower() for kind in (declared if isinstance(declared, list) else [declared])}


def has_parameters(schema: Schema) -> bool:
    """Whether a tool's input schema speaks of any argument. `{"type": "object"}` doesn't."""
    return any(schema.get(keyword) for keyword in _GIVE_PARAMETERS)
