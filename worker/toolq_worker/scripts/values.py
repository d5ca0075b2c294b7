"""A script's values as JSON."""

import sys
from decimal import Decimal

import msgspec
from pydantic_monty import MontyClassProxy


class TooBig(Exception):
    pass


def encode(value: object, most_bytes: int) -> bytes:
    """Raises `TooBig`, or `TypeError` if JSON has no such value."""
    try:
        _least_bytes(value, most_bytes, {})
        document = _encoder.encode(value)
    except RecursionError:
        raise TypeError("it is nested too deeply") from None
    except (ValueError, OverflowError) as error:
        raise TypeError(error) from None
    if len(document) > most_bytes:
        raise TooBig
    return document


def encode_result(value: object, most_bytes: int) -> bytes:
    """The steps can't be run again for a better last line, so exceptions and keys of any type are given as text."""
    try:
        return encode(value, most_bytes)
    except TypeError as error:
        try:
            _least_bytes(value, most_bytes, {})
            return encode(_with_text(value), most_bytes)
        except RecursionError:
            raise error from None


def _with_text(value: object) -> object:
    if isinstance(value, BaseException):
        return f"{type(value).__name__}: {value}"
    if isinstance(value, MontyClassProxy):
        return _with_text(value.attributes)
    if isinstance(value, list | tuple | set | frozenset):
        return [_with_text(item) for item in value]
    if not isinstance(value, dict):
        return value
    keyed = {_as_key(key): _with_text(item) for key, item in value.items()}
    if len(keyed) < len(value):
        raise TypeError("two keys of a dict are the same as text")
    return keyed


def _as_key(key: object) -> str:
    plain = msgspec.json.decode(document := encode(_with_text(key), sys.maxsize))
    return plain if isinstance(plain, str) else document.decode()


def _least_bytes(value: object, most: int, known: dict[int, int]) -> int:
    """A list may hold another twice, so a few bytes in the sandbox can be terabytes of JSON. This finds out cheaply."""
    if isinstance(value, str | bytes):
        return len(value) + 2
    if isinstance(value, int):
        return value.bit_length() // 4 + 1
    if isinstance(value, Decimal | BaseException):
        return len(str(value))
    if id(value) in known:
        return known[id(value)]
    if isinstance(value, MontyClassProxy):
        parts = [*value.attributes, *value.attributes.values()]
    elif isinstance(value, dict):
        parts = [*value, *value.values()]
    elif isinstance(value, list | tuple | set | frozenset):
        parts = [*value]
    else:
        return 1
    total = 2
    for part in parts:
        if (total := total + _least_bytes(part, most, known)) > most:
            raise TooBig
    known[id(value)] = total
    return total


def _plain(value: object) -> object:
    if isinstance(value, MontyClassProxy):
        return value.attributes
    raise TypeError(f"JSON has no {type(value).__name__}")


_encoder = msgspec.json.Encoder(enc_hook=_plain, decimal_format="number")
