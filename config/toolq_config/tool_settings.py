"""The entries of a server's `tools`, and whether they match what the server lists."""

import json
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, model_validator

from toolq_config.values import Block, Milliseconds, Text
from toolq_config.variables import check_fixed_text, plain_text
from toolq_core.names import suggest
from toolq_core.reshaping import map_text
from toolq_core.risk import Risk
from toolq_core.schemas.reading import argument_names


def _as_json(values: dict[str, Any]) -> dict[str, Any]:
    try:
        plain: dict[str, Any] = json.loads(json.dumps(values, allow_nan=False, ensure_ascii=False).encode())
    except (TypeError, ValueError):
        raise ValueError("should hold only values that JSON has; put a date in quotes") from None
    return plain


Arguments = Annotated[dict[str, Any], AfterValidator(_as_json)]


class ToolSettings(Block):
    risk: Risk | None = None
    repeatable: bool | None = None
    """Whether a call may be sent again when its outcome is unknown. It overrides the tool's hints."""
    tool_call_timeout_ms: Milliseconds | None = None
    new_name: Annotated[Text, Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")] | None = Field(default=None, alias="as")
    """The name to offer it under, after `mcp__SERVER__`. Its old name can't be called."""
    description: Text | None = None
    """What agents read in place of the server's description."""
    fixed: Annotated[Arguments, AfterValidator(lambda values: map_text(values, check_fixed_text))] = {}
    """Arguments that no caller can set. A text may have `${VARIABLE}`, `${agent}`, `${user}` and `${user:NAME}`."""
    secrets: list[str] = []
    """The fixed arguments whose values must be masked in results, whatever their names and values look like."""
    defaults: Annotated[Arguments, AfterValidator(lambda values: map_text(values, plain_text))] = {}
    """Values for the arguments that a call leaves out."""

    @model_validator(mode="after")
    def _is_coherent(self) -> Self:
        if both := sorted(self.fixed.keys() & self.defaults.keys()):
            raise ValueError(f"{both[0]!r} is under both `fixed` and `defaults`; remove one of the two")
        for name in self.secrets:
            if not isinstance(self.fixed.get(name), str):
                raise ValueError(f"`secrets` names {name!r}, which needs a text under `fixed`; put a number in quotes")
        return self

    @property
    def reshapes(self) -> bool:
        return bool(self.new_name or self.description is not None or self.fixed or self.defaults)


def renamed_tools(tools: Mapping[str, ToolSettings]) -> dict[str, str]:
    """Maps each new name to the server's own. Raises ValueError if two tools would share one."""
    renamed: dict[str, str] = {}
    for name, own in tools.items():
        if own.new_name and (other := renamed.setdefault(own.new_name, name)) != name:
            raise ValueError(f"`tools` offers both {other!r} and {name!r} as {own.new_name!r}; rename one")
    return renamed


def mismatches(tools: Mapping[str, ToolSettings], schemas: Mapping[str, object]) -> Iterator[str]:
    """Yields a warning for each setting that matches no tool or argument. `schemas` has the server's, by tool."""
    renamed = renamed_tools(tools)
    for name, own in tools.items():
        if name not in schemas:
            advice = suggest(name, schemas)
            if renamed.get(name, name) != name:
                advice = f" Put its settings under the server's own name, {renamed[name]!r}."
            yield f"`tools` names {name!r}, which the server doesn't list{advice and '.'}{advice}"
            continue
        known = argument_names(schemas[name])
        for key, values in (("fixed", own.fixed), ("defaults", own.defaults)):
            for argument in (each for each in values if each not in known):
                advice = suggest(argument, sorted(known))
                yield f"`tools.{name}.{key}` names {argument!r}, which isn't among that tool's arguments.{advice}"
