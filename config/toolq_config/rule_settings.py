"""One of an agent's `rules`."""

from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from toolq_config.values import Block, Pattern, Text
from toolq_config.variables import has_placeholder
from toolq_core.policy import Consequence, Rule
from toolq_core.text import one_line


class RuleSettings(Block):
    """Denies or holds some calls, by their arguments. It needs `when`, `unless` or both."""

    tools: Annotated[list[Pattern], Field(min_length=1)]
    """Patterns, as in `deny`."""
    when: dict[str, Any] | None = None
    """A JSON Schema. The rule applies to arguments that match it, or that lack what it needs to tell."""
    unless: dict[str, Any] | None = None
    """A JSON Schema. Arguments that match it pass the rule."""
    then: Consequence
    reason: Annotated[Text, Field(max_length=300)] | None = None
    """A sentence for the model that is denied, or for the person who approves."""

    @field_validator("when", "unless")
    @classmethod
    def _is_safe(cls, written: dict[str, Any] | None) -> dict[str, Any]:
        from toolq_core.rules.conditions import read_condition  # late, as most configs need no validator

        condition = read_condition(written or {})
        if has_placeholder(repr(condition)):
            raise ValueError("variables aren't expanded in a condition, so write the value itself")
        return condition

    @model_validator(mode="after")
    def _has_a_condition(self) -> Self:
        if not self.when and not self.unless:
            raise ValueError("needs `when` or `unless`. To deny or hold every call, use `deny` or `requireApproval`")
        return self

    def as_rule(self, source: str) -> Rule:
        return Rule(source, tuple(self.tools), self.then, self.when, self.unless, one_line(self.reason or "") or None)
