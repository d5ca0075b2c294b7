"""Checks a call's arguments against its tool's schema, as strictly as the server's `validate` says."""

import hashlib
import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import anyio
import jsonschema_rs
import msgspec

from toolq_core.errors import InvalidArguments
from toolq_core.fleet import ValidationMode
from toolq_core.schemas.reading import Schema
from toolq_core.schemas.standard import standardize
from toolq_core.text import one_line
from toolq_core.tools import Tool
from toolq_core.validation.conversion import Conversion, TooCostly, validators_by_id

# No `$ref` is fetched. Values stay out of the messages, which reach Flower and the logs.
_OPTIONS: dict[str, Any] = {"validate_formats": False, "offline": True, "mask": "the value"}
_MOST_REMEMBERED = 50_000
# What the meta-schema can't vouch for: references, ids, patterns and an unusual `$schema`.
_NEEDS_COMPILING = re.compile(
    rb'"pattern|"\$(?!schema":"(http://json-schema\.org/draft-07/schema#|https://json-schema\.org/draft/2020-12/schema)")'
)

# By each schema's digest, since every connection lists the same tools again and again.
_compile_faults: dict[bytes, str | None] = {}


def compile_fault(schema: Schema) -> str | None:
    """Says why a schema doesn't compile. The validator isn't kept, because most tools are never called."""
    text = msgspec.json.encode(schema)
    if not _NEEDS_COMPILING.search(text) and _fits_meta_schema(schema):  # about 15 times as fast as compiling
        return None
    digest = hashlib.sha256(text).digest()[:16]
    if (fault := _compile_faults.get(digest, "")) != "":
        return fault
    try:
        jsonschema_rs.validator_for(schema, **_OPTIONS)
        fault = None
    except Exception as error:
        fault = _describe(error)
    if len(_compile_faults) >= _MOST_REMEMBERED:
        _compile_faults.clear()
    _compile_faults[digest] = fault
    return fault


def _fits_meta_schema(schema: Schema) -> bool:
    try:
        return jsonschema_rs.meta.is_valid(schema)
    except Exception:
        return False


class _Lenient(NamedTuple):
    schema: Schema
    parts: dict[int, jsonschema_rs.Validator]
    whole: jsonschema_rs.Validator  # unlike the strict validator, it knows `nullable`


class ArgumentCheck:
    def __init__(self, tool: Tool, validation: ValidationMode) -> None:
        self._tool = tool
        self._validation = validation

    def passes(self, arguments: dict[str, Any]) -> bool:
        """Whether the arguments may go to the server as they are. If not, `convert` has the last word."""
        return self._strict is None or self._strict.is_valid(arguments)

    async def fit(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Adds the config's defaults, and converts the arguments if they need it."""
        reshaping = self._tool.reshaping
        for _ in range(2 if reshaping else 1):  # converting may drop a null, whose default may need converting too
            if not self.passes(arguments := reshaping.with_defaults(arguments) if reshaping else arguments):
                arguments = await self.convert(arguments)
        return arguments

    async def convert(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Returns arguments that didn't pass in a form that fits, or raises `InvalidArguments`."""
        if self._validation == "strict":
            converted, faults = self._convert(arguments)
        else:  # on a thread, because converting large arguments would hold up other servers' calls
            converted, faults = await anyio.to_thread.run_sync(self._convert, arguments, abandon_on_cancel=True)
        if faults is not None:
            raise InvalidArguments(f"{self.describe(faults)} See the tool's input schema.")
        return converted

    def faults(self, arguments: dict[str, Any]) -> list[jsonschema_rs.ValidationError]:
        """All that `convert` would refuse the arguments for. It blocks while it converts them."""
        return [] if self.passes(arguments) else list(self._convert(arguments)[1] or ())

    def describe(self, faults: Iterable[jsonschema_rs.ValidationError]) -> str:
        return f"The arguments don't fit {self._tool.name}: {'; '.join(map(_describe, islice(faults, 3)))}."

    def _convert(
        self, arguments: dict[str, Any]
    ) -> tuple[dict[str, Any], Iterator[jsonschema_rs.ValidationError] | None]:
        """The arguments as far as they can be converted, and their faults unless they then fit."""
        strict = self._strict
        assert strict
        if self._validation == "strict" or not (lenient := self._lenient):
            return arguments, strict.iter_errors(arguments)
        try:
            converted: dict[str, Any] = Conversion(lenient.schema, lenient.parts).convert(arguments, [lenient.schema])
        # The validator raises ValueError for a very deep value, and has no entry for a part that it can't compile.
        except (TooCostly, RecursionError, ValueError, KeyError):
            return arguments, lenient.whole.iter_errors(arguments)
        fits = lenient.whole.is_valid(converted) or strict.is_valid(converted)
        return converted, None if fits else lenient.whole.iter_errors(converted)

    @cached_property
    def _strict(self) -> jsonschema_rs.Validator | None:
        """The compiled schema. None, so nothing is checked, if it can't be compiled or refers to another document."""
        if self._validation == "off":
            return None
        try:
            return jsonschema_rs.validator_for(self._tool.original.input_schema, **_OPTIONS)
        except Exception:
            return None

    @cached_property
    def _lenient(self) -> _Lenient | None:
        assert self._strict
        schema, is_exact = standardize(self._tool.original.input_schema)
        try:
            parts = validators_by_id(schema, jsonschema_rs.validator_map_for(schema, **_OPTIONS))
            return _Lenient(schema, parts, parts[id(schema)] if is_exact else self._strict)
        except Exception:
            return None


def _describe(error: Exception) -> str:
    field = ".".join(map(str, getattr(error, "instance_path", ())))
    message = getattr(error, "message", None) or repr(error)
    return one_line(f"`{field}`: {message}" if field else message, 300)
