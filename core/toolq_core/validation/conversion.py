"""Converts arguments that don't fit their schema, as servers built on pydantic or zod would: `"5"` becomes 5."""

import math
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from typing import Any

import jsonschema_rs
import msgspec

from toolq_core.limits import MIB
from toolq_core.schemas.reading import TYPES_OF_VALUE, Schema, children, expand, resolve, types_of

_MOST_CPU_SECONDS = 2.0  # unions inside unions can take exponential time
_MOST_FILLED_BYTES = 8 * MIB  # of defaults, which a long list of `{}` would multiply
_MOST_DIGITS = 4000  # Python refuses to write a much longer integer
_NUMBER = re.compile(r"[+-]?([0-9]++\.?[0-9]*+|\.[0-9]++)([eE][+-]?[0-9]{1,2})?")
_BOOLEANS = {
    **dict.fromkeys(("true", "t", "yes", "y", "on", "1"), True),
    **dict.fromkeys(("false", "f", "no", "n", "off", "0"), False),
}


class TooCostly(Exception):
    """The conversion was given up."""


class Conversion:
    """One call's conversion. A value changes only if it doesn't fit, and exactly one reading of it does."""

    def __init__(self, root: Schema, validators: Mapping[int, jsonschema_rs.Validator]) -> None:
        """`root` is a standardized schema, and `validators` has one for each schema in it, by `id()`."""
        self._root = root
        self._validators = validators
        self._deadline = time.thread_time() + _MOST_CPU_SECONDS
        self._filled_bytes = 0

    def convert(self, value: Any, schemas: list[Any]) -> Any:
        """Returns the value in the form that fits all the schemas.

        If there is none, it converts what it can, so that the error names only the faults that remain.
        """
        self._check_cost()
        if self._fits(value, schemas):
            return value
        parts = self._parts(schemas)
        forms = [form for reading in _readings(value) for form in self._forms(reading, parts, frozenset())]
        # Compared as JSON, because in Python `True == 1`.
        fitting = {msgspec.json.encode(form, order="sorted"): form for form in forms if self._fits(form, schemas)}
        if fitting:
            return fitting.popitem()[1] if len(fitting) == 1 else value
        types = {kind for each in expand(schemas, self._root) for kind in types_of(each)}
        closest = (form for form in forms if "string" not in types and types & TYPES_OF_VALUE[type(form)])
        return forms[0] if isinstance(value, dict | list) else next(closest, value)

    def _check_cost(self) -> None:
        if time.thread_time() > self._deadline or self._filled_bytes > _MOST_FILLED_BYTES:
            raise TooCostly

    def _fits(self, value: Any, schemas: list[Any]) -> bool:
        return all(each if isinstance(each, bool) else self._validators[id(each)].is_valid(value) for each in schemas)

    def _parts(self, schemas: list[Any]) -> list[Schema]:
        return expand(schemas, self._root, ["allOf"])

    def _forms(self, value: Any, parts: list[Schema], decided: frozenset[tuple[int, str]]) -> Iterator[Any]:
        """Yields the value with its contents converted, and then again for each alternative of the parts' unions."""
        if isinstance(value, dict):
            value = self._object(value, parts)
        elif isinstance(value, list):
            value = [self.convert(item, _item_schemas(index, parts)) for index, item in enumerate(value)]
        yield value
        if not isinstance(value, dict | list) or self._fits(value, parts):
            return
        self._check_cost()
        for part in parts:
            for keyword in ("anyOf", "oneOf", "if"):
                if keyword in part and (id(part), keyword) not in decided:
                    for branch in self._branches(value, part, keyword):
                        yield from self._forms(value, self._parts([*parts, branch]), decided | {(id(part), keyword)})
                    return

    def _branches(self, value: Any, schema: Schema, keyword: str) -> list[Any]:
        if keyword == "if":
            return [schema.get("then" if self._fits(value, [schema["if"]]) else "else")]
        return list(children(schema, [keyword]))

    def _object(self, given: dict[str, Any], parts: list[Schema]) -> dict[str, Any]:
        value = dict(given)
        # zod lists a field that has a default as required.
        for name in (name for part in parts for name in part.get("required", ()) if name not in value):
            if len(defaults := self._defaults(_property_schemas(name, parts))) == 1:
                value[name] = defaults[0]
                self._filled_bytes += len(msgspec.json.encode(defaults[0]))
        for name, item in list(value.items()):
            schemas = _property_schemas(name, parts)
            if item is None and not self._fits(None, schemas) and self._defaults(schemas) == [None]:
                del value[name]  # the schema says that leaving it out means null
            else:
                value[name] = self.convert(item, schemas)
        return value

    def _defaults(self, schemas: list[Any]) -> list[Any]:
        """The different defaults that the schemas give. One beside a `$ref` hides the one behind it."""
        own = [each for each in schemas if isinstance(each, dict) and "default" in each]
        found = [each["default"] for each in own or self._parts(schemas) if "default" in each]
        return list({msgspec.json.encode(default): default for default in found}.values())


def validators_by_id(root: Schema, compiled: jsonschema_rs.ValidatorMap) -> dict[int, jsonschema_rs.Validator]:
    pointers = compiled.keys()
    return {id(resolve(pointer.replace("%", "%25"), root)): compiled[pointer] for pointer in pointers}


def _readings(value: Any) -> Iterator[Any]:
    """Yields all that a value may stand for, whatever its schema."""
    if isinstance(value, dict | list):
        yield value
    elif type(value) in (int, float) and value in (0, 1):
        yield bool(value)
    elif isinstance(value, str):
        text = value.strip()
        if text.lower() in _BOOLEANS:
            yield _BOOLEANS[text.lower()]
        if len(text) <= _MOST_DIGITS and _NUMBER.fullmatch(text):
            yield from _numbers(Decimal(text))
        if text == "null" or text.startswith(("[", "{")):
            with suppress(ValueError):
                yield msgspec.json.decode(text)


def _numbers(exact: Decimal) -> Iterator[float]:
    if exact == exact.to_integral_value():
        yield int(exact)
    # A float can't hold the fraction of a very large or very small number, which would then pass for an integer.
    elif math.isfinite(rounded := float(exact)) and not rounded.is_integer():
        yield rounded


def _item_schemas(index: int, parts: list[Schema]) -> list[Any]:
    return [
        part["prefixItems"][index] if index < len(part.get("prefixItems", ())) else part.get("items", True)
        for part in parts
    ]


def _property_schemas(name: str, parts: list[Schema]) -> list[Any]:
    schemas = []
    for part in parts:
        own = [each for pattern, each in part.get("patternProperties", {}).items() if _matcher(pattern).is_valid(name)]
        own += [part["properties"][name]] if name in part.get("properties", ()) else []
        schemas += own or [part.get("additionalProperties", True)]
    return schemas


@lru_cache(maxsize=256)
def _matcher(pattern: str) -> jsonschema_rs.Validator:
    # Not `re`: a schema's patterns aren't quite Python's, and the validator limits their backtracking.
    return jsonschema_rs.validator_for({"pattern": pattern})
