"""Finds the rules that speak of tools or arguments which don't exist."""

from collections.abc import Collection, Iterator, Mapping, Sequence

from toolq_core.names import first_few, suggest
from toolq_core.policy import Patterns, Policy, Rule, could_match
from toolq_core.rules.judging import conditions_of
from toolq_core.rules.matching import Reach, shape_of
from toolq_core.schemas.reading import IN_PLACE, Schema, children, expand
from toolq_core.tools import Tool


def rule_mismatches(policy: Policy, listed: Mapping[str, Sequence[Tool]], unlisted: Collection[str]) -> Iterator[str]:
    """Yields the warnings. `listed` has each server's tools, and `unlisted` names those whose tools aren't known."""
    rules = {rule.source: rule for own in (policy.agents or {}).values() for rule in own.rules}
    for rule in rules.values():
        matched: dict[str, Tool] = {}
        is_all_known = True
        for pattern in rule.tools:
            patterns = Patterns([pattern])
            nearby = [tool for server, tools in listed.items() if could_match(pattern, server) for tool in tools]
            found = {tool.name: tool for tool in nearby if patterns.first_for(tool)}
            matched |= found
            if any(could_match(pattern, server) for server in unlisted):
                is_all_known = False
            elif not found:
                advice = suggest(pattern, (tool.name for tool in nearby))
                yield f"{rule.source}.tools: `{pattern}` matches no tool.{advice}"
        yield from _missing_arguments(rule, list(matched.values()), is_all_known)


def _missing_arguments(rule: Rule, tools: list[Tool], is_all_known: bool) -> Iterator[str]:
    """An argument that only some of the tools lack is a mistake only if the rule then applies to all their calls."""
    reach, lacking = conditions_of(rule).reach, dict[str, list[str]]()
    for tool in tools:
        schema = tool.original.input_schema
        for path in _undeclared(reach, [schema], schema, ""):
            lacking.setdefault(path, []).append(tool.name)
    always = expand([rule.unless, shape_of(rule.when)], {}, ["allOf"])
    needed = {name for part in always for name in part.get("required", ())}
    for path, names in lacking.items():
        if path in needed or (is_all_known and len(names) == len(tools)):
            yield f"{rule.source}: `{path}` isn't among the arguments of {first_few(names, 3)}."


def _undeclared(reach: Reach, schemas: list[Schema], root: Schema, path: str) -> Iterator[str]:
    parts = expand(schemas, root, IN_PLACE)
    tables = [part["properties"] for part in parts if isinstance(part.get("properties"), dict)]
    for name, inner in reach.named.items() if tables else ():  # a schema without `properties` may take any
        inner_path = f"{path}.{name}" if path else name
        if declared := [table[name] for table in tables if name in table]:
            yield from _undeclared(inner, declared, root, inner_path)
        else:
            yield inner_path
    if reach.items:
        items = [each for part in parts for each in children(part, ["items", "prefixItems"])]
        yield from _undeclared(reach.items, items, root, f"{path}[]")
