"""Checks a call's arguments against its tool's schema, as strictly as the server's `validate` says."""

import hashlib
import re
from functools import cached_property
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
        assert self._strict
        if self._validation == "strict":
            raise self._refusal(self._strict, arguments)
        # On a thread, because converting large arguments would hold up other servers' calls.
        return await anyio.to_thread.run_sync(self._convert, self._strict, arguments, abandon_on_cancel=True)

    def _convert(self, strict: jsonschema_rs.Validator, arguments: dict[str, Any]) -> dict[str, Any]:
        if not (lenient := self._lenient):
            raise self._refusal(strict, arguments)
        try:
            converted: dict[str, Any] = Conversion(lenient.schema, lenient.parts).convert(arguments, [lenient.schema])
        # The validator raises ValueError for a very deep value, and has no entry for a part that it can't compile.
        except (TooCostly, RecursionError, ValueError, KeyError):
            raise self._refusal(lenient.whole, arguments) from None
        if not lenient.whole.is_valid(converted) and not strict.is_valid(converted):
            raise self._refusal(lenient.whole, converted)
        return converted

    def _refusal(self, validator: jsonschema_rs.Validator, arguments: dict[str, Any]) -> InvalidArguments:
        faults = "; ".join(
            _describe(fault) for fault, _ in zip(validator.iter_errors(arguments), range(3), strict=False)
        )
        return InvalidArguments(
            f"The arguments don't fit {self._tool.name}: {faults}. See its schema in `toolq tools --json`."
        )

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
