"""Writes a tool's schemas as the Python with which a script calls it, with a type in the place of each value.

The result is valid Python, in which a server's text occurs only inside comments and string literals. It is a guide for
a model and no validator, so a rule that a type can't say is put in a comment or left out.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from toolq_core.schemas.reading import Schema, expand, resolve
from toolq_core.text import one_line

_SCALARS = {"string": "str", "integer": "int", "number": "float", "boolean": "bool", "null": "None"}
_NOTED = (
    *("default", "format", "pattern", "minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum", "multipleOf"),
    *("minLength", "maxLength", "minItems", "maxItems", "deprecated"),
)
_ANY_KEY = ("additionalProperties", "patternProperties")
_INDENT = "    "
_SHORTENED = "# This is shortened."


class _Detail(NamedTuple):
    depth: int  # of the lists and dicts that are spelled out
    items: int  # of one dict, one union or one Literal
    text: int  # the length of a comment


# Each is tried in turn, until the signature fits.
_DETAILS = (_Detail(8, 500, 1000), _Detail(5, 60, 160), _Detail(3, 40, 60), _Detail(2, 30, 0), _Detail(1, 12, 0))


class _TooLong(Exception):
    pass


def signature(name: str, definition: Mapping[str, Any], most_characters: int, advice: str = "") -> str:
    """`definition` is a mended one. If something had to be left out, a last comment says so, and gives the `advice`."""
    for detail in _DETAILS:
        writer = _Writer(detail, most_characters)
        try:
            text = "\n".join(writer.lines(name, definition))
        except _TooLong:
            continue
        text += f"\n{_SHORTENED} {advice}".rstrip() if writer.has_shortened else ""
        if len(text) <= most_characters:
            return text
    return f"reply = await call({_literal(name)}, dict)\n{_SHORTENED} {advice}".rstrip()


class _Writer:
    def __init__(self, detail: _Detail, most_characters: int) -> None:
        self.has_shortened = False
        self._detail = detail
        self._schemas_left = most_characters // 2  # references can make a small schema stand for a huge one
        self._root: Schema = {}

    def lines(self, name: str, definition: Mapping[str, Any]) -> Iterator[str]:
        if description := self._comment(definition.get("description", ""), max(200, 4 * self._detail.text)):
            yield f"# {description}"
        arguments = self._whole(definition["inputSchema"])
        yield f"reply = await call({_literal(name)}, {'{}' if arguments == 'dict' else arguments})"
        if "outputSchema" in definition:
            yield f'reply["structured"]: {self._whole(definition["outputSchema"])}'

    def _whole(self, root: Schema) -> str:
        self._root = root
        return self._type([root], 0, frozenset())

    def _type(self, schemas: list[Any], depth: int, around: frozenset[int]) -> str:
        """The type of a value that fits all the schemas. `around` has the ids of those that it lies inside."""
        choices = list(dict.fromkeys(self._choices(schemas, depth, around, frozenset())))
        if "Any" in choices or not choices:
            return "Any"
        return " | ".join(sorted(choices, key=lambda choice: choice == "None"))

    def _choices(
        self, schemas: list[Any], depth: int, around: frozenset[int], decided: frozenset[tuple[int, str]]
    ) -> Iterator[str]:
        parts = self._parts(schemas)
        if any(part.get("nullable") for part in parts):
            yield "None"
        unions = ((part, word) for part in parts for word in ("anyOf", "oneOf") if word in part)
        part, word = next((each for each in unions if (id(each[0]), each[1]) not in decided), ({}, ""))
        if word and len(decided) < self._detail.depth:
            for branch in self._some([each for each in part[word] if each is not False]):
                yield from self._choices([*schemas, branch], depth, around, decided | {(id(part), word)})
        elif (values := _values_of(parts)) is not None:
            yield from self._literals(values)
        else:
            self.has_shortened |= bool(word)
            for kind in _kinds_of(parts):
                yield self._container(kind, parts, depth, around) if kind in ("array", "object") else _SCALARS[kind]
            if not _kinds_of(parts):
                yield "Any"

    def _parts(self, schemas: list[Any]) -> list[Schema]:
        parts = expand(schemas, self._root, ["allOf"])
        self._schemas_left -= len(parts) or 1
        if self._schemas_left < 0:
            raise _TooLong
        return parts

    def _literals(self, values: list[Any]) -> Iterator[str]:
        shown = [_literal(value) for value in self._some(values) if value is not None]
        if shown:
            yield f"Literal[{', '.join(shown)}{', ...' if len(values) > self._detail.items else ''}]"
        if None in values:
            yield "None"

    def _container(self, kind: str, parts: list[Schema], depth: int, around: frozenset[int]) -> str:
        plain, inner = ("list", ("items", "prefixItems")) if kind == "array" else ("dict", ("properties", *_ANY_KEY))
        own = {id(part) for part in parts if any(word in part for word in inner)}
        if own and own <= around:  # it contains itself
            return plain
        if depth >= self._detail.depth:
            self.has_shortened |= bool(own)
            return plain
        return (self._list if kind == "array" else self._dict)(parts, depth + 1, around | own)

    def _list(self, parts: list[Schema], depth: int, around: frozenset[int]) -> str:
        items = [part[word] for part in parts for word in ("prefixItems", "items") if word in part]
        if in_order := next((each for each in items if isinstance(each, list)), None):
            return f"[{', '.join(self._type([each], depth, around) for each in self._some(in_order))}]"
        item = self._type(items, depth, around)
        return "list" if item == "Any" else f"list[{item}]"

    def _dict(self, parts: list[Schema], depth: int, around: frozenset[int]) -> str:
        fields: dict[str, list[Any]] = {}
        for part in parts:
            for name, schema in part.get("properties", {}).items():
                fields.setdefault(name, []).append(schema)
        required = dict.fromkeys(name for part in parts for name in part.get("required", ()))
        others = [part["additionalProperties"] for part in parts if part.get("additionalProperties")]
        others = others or [each for part in parts for each in part.get("patternProperties", {}).values()][:1]
        names = [*required, *(name for name in fields if name not in required and not _is_forbidden(fields[name]))]
        if not names:
            return f"dict[str, {self._type(others, depth, around)}]" if others else "dict"
        lines = [self._field(name, fields.get(name, []), name in required, depth, around) for name in self._some(names)]
        if len(names) > len(lines):
            lines.append(f"# and {len(names) - len(lines)} more")
        elif others and (other := self._type(others, depth, around)) != "Any":
            lines.append(f"**dict[str, {other}],")
        return "{\n" + _INDENT + "\n".join(lines).replace("\n", "\n" + _INDENT) + "\n}"

    def _field(self, name: str, schemas: list[Any], is_required: bool, depth: int, around: frozenset[int]) -> str:
        kind = self._type(schemas, depth, around)
        line = f"{_literal(name)}: {kind if is_required else f'NotRequired[{kind}]'},"
        if not (notes := self._notes(schemas)):
            return line
        return f"# {notes}\n{line}" if "\n" in line else f"{line}  # {notes}"

    def _notes(self, schemas: list[Any]) -> str:
        parts = self._parts(schemas)
        # An optional value's rules are in the one branch of its union that isn't null.
        branches = [each for part in parts for each in part.get("anyOf", ()) if each != {"type": "null"}]
        parts += branches if len(branches) == 1 and isinstance(branches[0], dict) else []
        parts += [each for part in parts if isinstance(each := resolve(part.get("$ref"), self._root), dict)]
        said = {word: part[word] for part in reversed(parts) for word in ("description", *_NOTED) if word in part}
        rules = ", ".join(f"{word}={_literal(said[word])}" for word in _NOTED if said.get(word) is not None)
        texts = (self._comment(text, self._detail.text) for text in (said.get("description", ""), rules))
        return " ".join(form.format(text) for form, text in zip(("{}", "({})"), texts, strict=True) if text)

    def _comment(self, text: str, length: int) -> str:
        self.has_shortened |= len(text) > length
        line = one_line(text, length) if length else ""
        return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in line)

    def _some(self, items: list[Any]) -> list[Any]:
        self.has_shortened |= len(items) > self._detail.items
        return items[: self._detail.items]


def _values_of(parts: list[Schema]) -> list[Any] | None:
    listed = ([part["const"]] if "const" in part else part.get("enum") for part in parts)
    return min((values for values in listed if values), key=len, default=None)


def _kinds_of(parts: list[Schema]) -> list[str]:
    """The JSON types that all the parts allow, or else the one that their keywords imply."""
    named = [[kinds] if isinstance(kinds, str) else kinds for part in parts if (kinds := part.get("type"))]
    if named:
        named = [[*kinds, "integer"] if "number" in kinds else kinds for kinds in named]
        common = [kind for kind in dict.fromkeys(named[0]) if all(kind in kinds for kinds in named)]
        return [kind for kind in common if kind != "integer" or "number" not in common]
    implied = {"object": ("properties", "required", *_ANY_KEY), "array": ("items", "prefixItems")}
    return [kind for kind, words in implied.items() if any(word in part for part in parts for word in words)]


def _is_forbidden(schemas: list[Any]) -> bool:
    return any(schema is False or schema == {"not": {}} for schema in schemas)


def _literal(value: Any) -> str:
    if isinstance(value, str) and value.isprintable():
        return json.dumps(value, ensure_ascii=False)
    return repr(value)
