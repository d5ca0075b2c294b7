"""Rewrites a tool's input schema for callers, once the config has fixed some arguments and given others a default.

The result takes whatever the server's schema takes with those arguments added. Where JSON Schema can't say exactly
that, it takes more, which is safe: a worker checks the complete arguments against the server's own schema.
"""

from collections.abc import Mapping
from itertools import count
from typing import Any

from toolq_core.schemas.headers import HEADER_KEYWORD
from toolq_core.schemas.mending import mend
from toolq_core.schemas.reading import COMBINERS, IN_PLACE, Schema, expand, names_in, resolve, rewrite, walk

_DEFINITIONS = ("$defs", "definitions")
_DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")
_ABOUT_ANY_ARGUMENT = (
    *_DEPENDENCIES,
    *("additionalProperties", "patternProperties", "unevaluatedProperties"),
    *("maxProperties", "minProperties", "propertyNames"),
)
_ONLY_AT_THE_ROOT = ("$id", "$schema", *_DEFINITIONS)
_NOTES = {"title", "description", "$comment"}
# References that fan out are copied for each use, which could take exponential time and room.
_MOST_INLINED = 256


def narrow(schema: Schema, fixed: Mapping[str, Any], defaults: Mapping[str, Any]) -> Schema:
    """Takes the fixed arguments out of the schema, and makes those with a default optional.

    A fixed value that isn't known in advance is None.
    """
    root = mend(schema)
    narrowed = _Narrowing(root, fixed, defaults).of(root, ())
    return _without_unused_definitions(_with_references_kept(narrowed, root))


class _Narrowing:
    def __init__(self, root: Schema, fixed: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
        self._root = root
        self._fixed = fixed
        self._defaults = defaults
        self._supplied = {*fixed, *defaults}
        self._inlined = 0

    def of(self, schema: Any, inside: tuple[int, ...]) -> Any:
        """Narrows a schema that is about the arguments as a whole. `inside` has the ids of those that led to it."""
        if not isinstance(schema, dict) or (inside and not self._is_affected(schema)):
            return schema
        if id(schema) in inside:
            return {}
        own, inside = dict(schema), (*inside, id(schema))
        self._narrow_properties(own)
        self._narrow_dependencies(own, inside)
        self._narrow_conditions(own, inside)
        self._narrow_combiners(own, inside)
        return self._with_reference_inlined(own, inside)

    def _is_affected(self, schema: object) -> bool:
        return any(
            not self._supplied.isdisjoint(names_in(part)) or not part.keys().isdisjoint(_ABOUT_ANY_ARGUMENT)
            for part in expand([schema], self._root, IN_PLACE)
        )

    def _narrow_properties(self, own: Schema) -> None:
        if "properties" in own:
            kept = {name: each for name, each in own["properties"].items() if name not in self._fixed}
            for name in kept.keys() & self._defaults.keys():
                if kept[name] is not False:
                    kept[name] = (kept[name] if kept[name] is not True else {}) | {"default": self._defaults[name]}
            own["properties"] = kept
        _set_or_drop(own, "required", self._left_to_callers(own.get("required", ())))
        _set_or_drop(own, "minProperties", max(0, own.get("minProperties", 0) - len(self._supplied)))
        if isinstance(own.get("default"), dict):
            own["default"] = self._without_fixed(own["default"])
        if "examples" in own:
            own["examples"] = [self._without_fixed(each) for each in own["examples"]]

    def _narrow_dependencies(self, own: Schema, inside: tuple[int, ...]) -> None:
        for keyword in _DEPENDENCIES:
            kept = {}
            for name, needs in own.get(keyword, {}).items():
                needs = self._left_to_callers(needs) if isinstance(needs, list) else self.of(needs, inside)
                if name not in self._supplied:
                    kept[name] = needs
                elif isinstance(needs, list):  # the argument is always there, so what depends on it always holds
                    _set_or_drop(own, "required", list(dict.fromkeys([*own.get("required", ()), *needs])))
                else:
                    own["allOf"] = [*own.get("allOf", ()), needs]
            _set_or_drop(own, keyword, kept)

    def _narrow_conditions(self, own: Schema, inside: tuple[int, ...]) -> None:
        """A condition that speaks of a supplied argument would mean something else without it."""
        if self._is_affected(own.get("not")):
            del own["not"]
        if self._is_affected(own.get("if")):
            branches = [own.pop(keyword, {}) for keyword in ("then", "else")]
            condition = own.pop("if")
            either = branches[1:] if self._is_ruled_out(condition) else branches
            own["allOf"] = [*own.get("allOf", ()), {"anyOf": either}]
        for keyword in own.keys() & {"then", "else"}:
            own[keyword] = self.of(own[keyword], inside)

    def _narrow_combiners(self, own: Schema, inside: tuple[int, ...]) -> None:
        # The fixed argument may be all that told the branches apart, so several may fit now.
        if any(map(self._is_affected, own.get("oneOf", ()))):
            if "anyOf" in own:
                own["allOf"] = [*own.get("allOf", ()), {"anyOf": own["anyOf"]}]
            own["anyOf"] = own.pop("oneOf")
        if "anyOf" in own:
            own["anyOf"] = [each for each in own["anyOf"] if not self._is_ruled_out(each)] or own["anyOf"]
        for keyword in own.keys() & set(COMBINERS):
            own[keyword] = [self.of(each, inside) for each in own[keyword]]

    def _is_ruled_out(self, schema: object) -> bool:
        """Whether a fixed value is plainly not one that the schema takes."""
        for part in expand([schema], self._root, ["allOf"]):
            for name, value in self._fixed.items():
                if isinstance(each := part.get("properties", {}).get(name), dict) and isinstance(value, str):
                    taken = [each["const"]] if "const" in each else each.get("enum", [value])
                    # Only text is compared, since a worker may convert "5" to fit 5.
                    if all(isinstance(one, str) for one in taken) and value not in taken:
                        return True
        return False

    def _with_reference_inlined(self, own: Schema, inside: tuple[int, ...]) -> Schema:
        """The target is copied, because an argument's own schema may refer to it too, and must keep all of it."""
        if not self._is_affected(target := resolve(own.get("$ref"), self._root)):
            return own
        del own["$ref"]
        self._inlined += 1
        if self._inlined > _MOST_INLINED:
            return own
        inner: Schema = self.of(target, inside)
        if own.keys() <= {*_NOTES, *_ONLY_AT_THE_ROOT, "type"}:
            return {key: value for key, value in inner.items() if key not in _ONLY_AT_THE_ROOT} | own
        return own | {"allOf": [*own.get("allOf", ()), inner]}

    def _left_to_callers(self, names: list[str]) -> list[str]:
        return [name for name in names if name not in self._supplied]

    def _without_fixed(self, example: object) -> object:
        if not isinstance(example, dict):
            return example
        return {name: value for name, value in example.items() if name not in self._fixed}


def _set_or_drop(schema: Schema, keyword: str, value: object) -> None:
    if value:
        schema[keyword] = value
    else:
        schema.pop(keyword, None)


def _with_references_kept(narrowed: Schema, root: Schema) -> Schema:
    """Gives a copy of its former target to each reference whose target has changed or gone.

    zod writes a repeated schema as `#/properties/first`, and a recursive tool refers to `#`.
    """
    keyword = next((each for each in _DEFINITIONS if each in root), "$defs")
    free_names = (name for number in count(1) if (name := f"Part{number}") not in root.get(keyword, {}))
    names: dict[str, str] = {}
    waiting: list[tuple[str, Any]] = []

    def repoint(part: Schema) -> None:
        reference = part.get("$ref")
        if (target := resolve(reference, root)) is not None and resolve(reference, narrowed) != target:
            if str(reference) not in names:
                names[str(reference)] = name = next(free_names)
                waiting.append((name, target))
            part["$ref"] = f"#/{keyword}/{names[str(reference)]}"

    def copy(part: Schema) -> None:
        for key in (HEADER_KEYWORD, *_ONLY_AT_THE_ROOT):
            part.pop(key, None)
        repoint(part)

    kept: Schema = rewrite(narrowed, repoint)
    while waiting:
        name, target = waiting.pop()
        kept[keyword] = kept.get(keyword, {}) | {name: rewrite(target, copy)}
    return kept


def _without_unused_definitions(schema: Schema) -> Schema:
    """What only a fixed argument referred to would still tell a model of it."""
    parts = list(walk(schema))
    is_plain = all(resolve(part["$ref"], schema) is not None for part in parts if "$ref" in part)
    if not is_plain or any("$dynamicRef" in part for part in parts):  # any definition may be the one that is meant
        return schema
    bare = {key: value for key, value in schema.items() if key not in _DEFINITIONS}
    used: set[int] = set()
    waiting = [bare]
    while waiting:
        for part in walk(waiting.pop()):
            target = resolve("/".join(part.get("$ref", "").split("/")[:3]), schema)
            if target is not None and id(target) not in used:
                used.add(id(target))
                waiting += [target] if isinstance(target, dict) else []
    for keyword in _DEFINITIONS:
        _set_or_drop(bare, keyword, {name: each for name, each in schema.get(keyword, {}).items() if id(each) in used})
    return bare
