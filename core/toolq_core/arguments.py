"""Turns whatever a caller gave as arguments into the JSON object that is stored and sent."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import msgspec

from toolq_core.errors import InvalidArguments
from toolq_core.limits import Limits
from toolq_core.schemas.reading import Schema, has_parameters

# For reading arguments before the fleet's limits are known. Those apply when the call is submitted.
WIDEST_LIMITS = Limits(arguments_bytes=2**29, nesting=512)

_TEXT = (str, bytes, bytearray, memoryview)
_KINDS = {bool: "a boolean", int: "a number", float: "a number", list: "a list", tuple: "a list"}


class NotAnObject(InvalidArguments):
    """The arguments can't be read as a JSON object. Only a tool without parameters may run with them."""


class Arguments(msgspec.Struct, frozen=True, gc=False):
    json: bytes
    digest: str  # the same for any order of keys


def encode_arguments(given: object, limits: Limits, schema: Schema | None = None) -> Arguments:
    """Encodes the object that `read_object` makes of the arguments."""
    return encode_value(read_object(given, limits, schema), limits)


def read_object(given: object, limits: Limits, schema: Schema | None = None) -> dict[str, Any]:
    """Reads a mapping, a pydantic model, a dataclass or the like, or a JSON object as text or bytes.

    None, empty text and `[]` are `{}`. So is anything else if the tool's `schema` has no parameters. Otherwise it
    raises `NotAnObject`, since the tool would run on its defaults, and lose what the caller meant.
    """
    if isinstance(given, dict):
        return given
    try:
        return _as_object(given, limits)
    except NotAnObject:
        if schema is None or has_parameters(schema):
            raise
        return {}


def encode_value(value: object, limits: Limits) -> Arguments:
    """Encodes any JSON value as it is."""
    document = as_json(value, limits)
    try:
        canonical = _sorted_json(msgspec.json.decode(document))
    except ValueError as error:
        raise InvalidArguments(_not_json(error)) from None
    return Arguments(document, hashlib.sha256(canonical).hexdigest())


def as_json(value: object, limits: Limits) -> bytes:
    try:
        document = _json(value)
        limits.check_arguments(document)
        if b"null" in document:
            # msgspec writes NaN and infinity as null, silently changing the call. `json` raises instead.
            json.dumps(value, allow_nan=False, default=_builtins, skipkeys=True)
    except RecursionError:
        raise limits.too_deep("arguments") from None
    except (TypeError, ValueError) as error:
        raise InvalidArguments(_not_json(error)) from None
    return document


def code_in(arguments: bytes | None) -> str | None:
    """The code among a script's stored arguments."""
    try:
        code = read_object(arguments, WIDEST_LIMITS).get("code")
    except InvalidArguments:
        return None
    return code if isinstance(code, str) else None


def _as_object(given: object, limits: Limits) -> dict[str, Any]:
    try:
        value = given if given is None or isinstance(given, _TEXT) else _builtins(given)
        while isinstance(value, _TEXT):  # a model may have encoded its JSON twice
            text = (value.encode() if isinstance(value, str) else bytes(value)).removeprefix(b"\xef\xbb\xbf").strip()
            limits.check_arguments(text)
            value = msgspec.json.decode(text) if text else None
    except RecursionError:
        raise limits.too_deep("arguments") from None
    except (TypeError, ValueError) as error:
        raise NotAnObject(_not_json(error)) from None
    if isinstance(value, dict):
        return value
    if value in (None, [], ()):
        return {}
    kind = _KINDS.get(type(value), type(value).__name__)
    raise NotAnObject(f"The arguments are {kind}. Give one JSON object, with each argument under its name.")


def _builtins(value: Any) -> Any:
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        value = value._asdict()
    return None if isinstance(value, msgspec.Raw) else msgspec.to_builtins(value, enc_hook=_convert)


def _convert(value: Any) -> Any:
    """Converts what msgspec doesn't know. A pydantic model is known by its method, so that pydantic isn't imported."""
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(type(value), "model_dump"):
        return value.model_dump(mode="json", by_alias=True)
    raise TypeError(f"JSON has no form for {type(value).__name__!r}")


def _not_json(error: Exception) -> str:
    return f"The arguments aren't valid JSON: {error}. Give one JSON object."


_json = msgspec.json.Encoder(enc_hook=_convert).encode
_sorted_json = msgspec.json.Encoder(order="sorted").encode
