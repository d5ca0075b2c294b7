"""Evaluates a rule's conditions, so that a value which they can't judge never counts in a call's favour."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from itertools import accumulate
from typing import Any

import jsonschema_rs

from toolq_core.computing import compute
from toolq_core.names import folded
from toolq_core.schemas.reading import IN_PLACE, Schema, children, expand, names_in, rewrite
from toolq_core.text import one_line

_PATTERN_SIZES = [1 << power for power in range(8, 21)]
# A pattern takes time in proportion to its compiled bytes times the text's length, and that is the unit of work here.
# The most work takes a few tenths of a second at worst, and the most that is done on the event loop a millisecond.
_MOST_WORK, _MOST_WORK_ON_LOOP = 2**30, 2**22
_WORK_OF_A_CHECK = 4096
_WORK_OF_A_CHOICE = 64
_FORMAT_BYTES = 1024


class Unevaluable(Exception):
    """A condition can't be evaluated on these arguments. The message says why, and quotes no value."""


def constrains(part: object) -> bool:
    """`true` and `{}` allow any value. `false` forbids a property, whatever its type."""
    return isinstance(part, dict) and bool(part)


def check_compiles(condition: Schema) -> None:
    try:
        _compile(condition)
    except ValueError as error:
        place = ".".join(map(str, getattr(error, "instance_path", ())))
        raise ValueError(f"`{place}`: {one_line(getattr(error, 'message', str(error)), 200)}") from None


def _compile(schema: Schema, size_limit: int = _PATTERN_SIZES[-1]) -> jsonschema_rs.Validator:
    # This engine never backtracks.
    options = jsonschema_rs.RegexOptions(size_limit=size_limit)
    return jsonschema_rs.validator_for(
        schema, validate_formats=True, ignore_unknown_formats=False, offline=True, pattern_options=options
    )


@lru_cache(maxsize=1024)
def pattern_bytes(pattern: str) -> int:
    """The size of the compiled pattern, rounded up. The engine tells only whether it is within a limit."""
    for size in _PATTERN_SIZES:
        with suppress(ValueError):
            _compile({"pattern": pattern}, size)
            return size
    raise ValueError(
        f"the pattern {pattern!r:.80} is invalid or too large, or has a lookaround or a backreference, which could "
        "stall a worker. Put a pattern under `not` in place of `(?!…)`"
    )


def guarded(condition: Schema) -> Schema:
    """Makes each negation demand the values that it looks at.

    `not: {…force is true…}` holds for `"force": "true"` too, and a server may well take that for true.
    """

    def guard(part: Schema) -> None:
        if shapes := [shape for negated in children(part, ["not", "if"]) if (shape := shape_of(negated))]:
            part["allOf"] = [*part.get("allOf", ()), *shapes]

    return dict(rewrite(condition, guard))


def shape_of(part: Any) -> Schema:
    """A schema that holds if each value that `part` constrains is there, and has the type that `part` expects."""
    if not constrains(part):
        return {}
    shape = {"type": part["type"]} if "type" in part else {}
    if properties := part.get("properties"):
        shape["properties"] = {name: shape_of(inner) for name, inner in properties.items()}
        shape["required"] = [name for name, inner in properties.items() if constrains(inner)]
    if first_items := part.get("prefixItems"):
        shape["prefixItems"] = list(map(shape_of, first_items))
        shape["minItems"] = max((index + 1 for index, inner in enumerate(first_items) if constrains(inner)), default=0)
    shape |= {name: inner for name in ("items", "additionalProperties") if (inner := shape_of(part.get(name)))}
    others = [shape_of(branch) for branch in children(part, IN_PLACE)]
    others += [{"items": inner} for each in children(part, ["contains"]) if (inner := shape_of(each))]
    return shape | ({"allOf": list(filter(None, others))} if any(others) else {})


class Reach:
    """What some schemas look at in one value, and in the values inside it."""

    def __init__(self, schemas: Iterable[object]) -> None:
        parts = expand(schemas, {}, IN_PLACE)
        by_name: dict[str, list[object]] = defaultdict(list)
        for part in parts:
            for name in names_in(part):
                by_name[name].append(part.get("properties", {}).get(name))
        self.named = {name: Reach(inner) for name, inner in by_name.items()}
        self.items = _reach_under(parts, "items", "prefixItems", "contains")
        self.unnamed = _reach_under(parts, "additionalProperties")
        self._keys = _reach_under(parts, "propertyNames")
        self._folded = {folded(name): name for name in self.named}
        self._work = _WORK_OF_A_CHECK * len(parts)
        self._work += _WORK_OF_A_CHOICE * sum(len(part.get("enum", ())) for part in parts)
        self._work_per_item = _WORK_OF_A_CHECK * sum("uniqueItems" in part for part in parts)
        self._work_per_character = sum(pattern_bytes(part["pattern"]) for part in parts if "pattern" in part)
        self._work_per_character += _FORMAT_BYTES * sum("format" in part for part in parts)

    def work_on(self, value: object) -> Iterator[int]:
        """Yields it in steps, so that the caller can stop early. Raises if a key could pass for a named one."""
        yield self._work
        if isinstance(value, str):
            yield self._work_per_character * len(value)
        elif isinstance(value, list):
            yield self._work_per_item * len(value)
            yield from _work_on_each(self.items, value)
        elif isinstance(value, dict):
            yield _WORK_OF_A_CHECK * len(value)
            for key, inner in value.items():
                if key in self.named:
                    yield from self.named[key].work_on(inner)
                elif name := self._folded.get(folded(key)):
                    raise Unevaluable(f"an argument is another spelling of `{name}`")
            yield from _work_on_each(self.unnamed, value.values())
            yield from _work_on_each(self._keys, value)


def _reach_under(parts: list[Schema], *keywords: str) -> Reach | None:
    schemas = [inner for part in parts for inner in children(part, keywords)]
    return Reach(schemas) if schemas else None


def _work_on_each(reach: Reach | None, values: Iterable[object]) -> Iterator[int]:
    return (work for value in values for work in reach.work_on(value)) if reach else iter(())


class Conditions:
    """A rule's `when` and `unless`, compiled."""

    def __init__(self, when: Schema | None, unless: Schema | None) -> None:
        self.reach = Reach([when, unless])
        self._unless = None if unless is None else _compile(guarded(unless))
        self._when = None if when is None else (_compile(shape_of(when)), _compile(when))

    async def apply_to(self, arguments: dict[str, Any]) -> bool:
        """Whether the arguments match `when`, and don't match `unless`. Raises `Unevaluable` if that is unknown."""
        if self._takes_at_most(_MOST_WORK_ON_LOOP, arguments):
            return self._match(arguments)
        return await compute(partial(self._match_large, arguments))

    def _takes_at_most(self, most_work: int, arguments: dict[str, Any]) -> bool:
        return all(work <= most_work for work in accumulate(self.reach.work_on(arguments)))

    def _match_large(self, arguments: dict[str, Any]) -> bool:
        if not self._takes_at_most(_MOST_WORK, arguments):
            raise Unevaluable("the values that it looks at are too large")
        return self._match(arguments)

    def _match(self, arguments: dict[str, Any]) -> bool:
        if self._unless and self._unless.is_valid(arguments):
            return False
        if not self._when:
            return True
        shape, when = self._when
        if not shape.is_valid(arguments):
            raise Unevaluable("an argument that it names is missing, or has another type")
        return when.is_valid(arguments)
