"""One of an agent's `rules`, as the registry publishes it."""

from functools import cached_property
from typing import Literal

import msgspec

from toolq_core.schemas.reading import Schema

Consequence = Literal["deny", "requireApproval"]


class Rule(msgspec.Struct, frozen=True, dict=True, omit_defaults=True):
    """It applies to a call of one of its `tools` whose arguments match `when`, and don't match `unless`."""

    source: str  # its place in the config, such as agents.support.rules.0
    tools: tuple[str, ...]
    then: Consequence
    when: Schema | None = None
    unless: Schema | None = None
    reason: str | None = None

    @cached_property
    def conditions_json(self) -> bytes:
        """The same for rules that can share their compiled conditions, as those of agents that extend one do."""
        return msgspec.json.encode([self.when, self.unless])
