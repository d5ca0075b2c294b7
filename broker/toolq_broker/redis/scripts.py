"""Builds the scripts that Redis runs from this package's Lua files, and traces their errors back to those files.

A script's file defines `run(request)` and opens with its contract, in which `?` marks an optional field. Redis has no
`require`, so the file's `-- needs:` line names the lib/ files to put in front of it, whose locals it can then use.
"""

import hashlib
import re
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache
from importlib.resources import files
from typing import NamedTuple

import msgspec

from toolq_broker.redis import keys
from toolq_core.limits import Retention

_NEEDS = re.compile(r"^-- needs: (.+)$", re.MULTILINE)
_TOP_LEVEL_LOCAL = re.compile(r"^local (function )?(\w+(?:, \w+)*)($)?", re.MULTILINE)
_TOP_LEVEL_FUNCTION = re.compile(r"^local function (\w+)\(.*?^end$", re.MULTILINE | re.DOTALL)
_KEY = re.compile(r"(?<![\w.])key\.([a-z_]+)")
_COMMENT = re.compile(r"-- .*")
_VARIABLE = re.compile(r"(?<![\w.:'])\w+")
_LINE_IN_ERROR = re.compile(r"@?user_script:(\d+)")

# These add new data. Every other script must run on a full Redis, because ending calls is what frees its memory.
_STOPPED_BY_FULL_REDIS = {"calls/submit", "catalog/stage", "backup/load_call", "backup/load_key", "backup/load_entry"}


class Script(NamedTuple):
    source: str
    sha: str
    line_counts: dict[str, int]  # of the files in `source`, in order

    def locate(self, error: str) -> str:
        """Rewrites each `user_script:906` in an error from Redis as a place like `calls/lib/record.lua:12`."""
        places = [f"{path}:{line}" for path, count in self.line_counts.items() for line in range(1, count + 1)]
        by_number = {str(number): place for number, place in enumerate(places, 1)}
        return _LINE_IN_ERROR.sub(lambda found: by_number.get(found[1], found[0]), error)


@cache
def build(name: str, prefix: str, tag: str = "") -> Script:
    parts: dict[str, str] = {}
    for path in ("redis/lib/prelude", name, "redis/lib/batch"):
        _gather(path, parts)
    body = "\n".join(_scoped(_without_unused(list(parts.values()))))
    # A constant costs a run less than a table of keys would.
    names = vars(keys.Keys(prefix, tag))
    body = _KEY.sub(lambda found: repr(str(names[found[1]])), body)
    header = [  # .luacheckrc reads the names from these lines
        "" if name in _STOPPED_BY_FULL_REDIS else "#!lua flags=allow-oom",
        f"local FORMAT = {keys.FORMAT}",
        f"local PRIORITY_SEPARATOR = '{keys.PRIORITY_SEPARATOR}'",
        f"local PUBLISH = '{'SPUBLISH' if tag else 'PUBLISH'}'",
        f"local SCRIPT = '{name}'",
        f"local BUCKETS_MS = {{{', '.join(map(str, keys.BUCKETS_MS))}}}",
        f"local DEFAULT_RETENTION = {_table(msgspec.structs.asdict(Retention()))}",
    ]
    source = "\n".join([*header, body])
    line_counts = {"(header)": len(header)} | {f"{path}.lua": text.count("\n") + 1 for path, text in parts.items()}
    return Script(source, hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest(), line_counts)


def encode(value: object, name_of: Callable[[keys.Key], str] = str) -> bytes:
    """A script's one argument, which is its list of requests, or a part of one. Give it bytes through `as_text`."""
    try:
        return msgspec.msgpack.encode(value, enc_hook=name_of)
    except UnicodeEncodeError:  # half a surrogate pair in one request mustn't fail its batch
        return msgspec.msgpack.encode(_without_surrogates(value), enc_hook=name_of)


def as_text(value: bytes) -> msgspec.Raw:
    """Redis's MessagePack has no type for bytes, and its text may hold any."""
    return msgspec.Raw(b"\xdb%b%b" % (len(value).to_bytes(4), value))


def _without_surrogates(value: object) -> object:
    match value:
        case keys.Key():
            return value
        case str():
            return value.encode(errors="replace").decode()
        case list():
            return list(map(_without_surrogates, value))
        case dict():
            return {name: _without_surrogates(each) for name, each in value.items()}
        case msgspec.Struct():
            return _without_surrogates(msgspec.to_builtins(value))
    return value


def _gather(path: str, parts: dict[str, str]) -> None:
    if path not in parts:
        text = files("toolq_broker").joinpath(f"{path}.lua").read_text(encoding="utf-8")
        for needed in " ".join(_NEEDS.findall(text)).split():
            _gather(needed, parts)
        parts[path] = text


def _without_unused(texts: list[str]) -> list[str]:
    """Blanks the functions that nothing calls, since Lua makes every function anew in each run."""
    uses = Counter(_VARIABLE.findall(_COMMENT.sub("", "\n".join(texts))))

    def blank_if_unused(function: re.Match[str]) -> str:
        return function[0] if uses[function[1]] > 1 else "\n" * function[0].count("\n")

    shorter = [_TOP_LEVEL_FUNCTION.sub(blank_if_unused, text) for text in texts]
    return texts if shorter == texts else _without_unused(shorter)


def _scoped(texts: list[str]) -> Iterator[str]:
    """Puts each file in a block, and declares before it the locals that later files use. Lua allows only 200."""
    variables = [set(_VARIABLE.findall(_COMMENT.sub("", text))) for text in texts]
    for number, text in enumerate(texts):
        wanted, shared = set().union(*variables[number + 1 :]), []
        for found in reversed(list(_TOP_LEVEL_LOCAL.finditer(text))):
            function, names, line_end = found.groups()
            if wanted.intersection(names.split(", ")):
                shared.append(names)
                assignment = "" if line_end is not None else (function or "") + names
                text = text[: found.start()] + assignment + text[found.end() :]
        yield f"{'local ' * bool(shared)}{', '.join(shared)} do {text} end"


def _table(values: dict[str, object]) -> str:
    return "{" + ", ".join(f"{name} = {value!r}" for name, value in values.items()) + "}"
