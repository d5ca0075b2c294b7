"""How a server's `tools` has changed one tool, and what that does to a call's arguments."""

import hashlib
import re
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import msgspec

from toolq_core.errors import Denied, InvalidArguments
from toolq_core.names import folded
from toolq_core.schemas.reading import argument_names

AGENT, USER = "${agent}", "${user}"

_ESCAPE = "$${"
_PLACEHOLDER = re.compile(r"\$\$\{|\$\{[^}]*\}")


class Reshaping(msgspec.Struct, frozen=True, dict=True, rename="camel", omit_defaults=True):
    """It goes to Redis with its tool, so a fixed value has placeholders in place of its variables and secrets."""

    original: dict[str, Any]  # the definition as the server listed it
    fixed: dict[str, Any] = {}
    defaults: dict[str, Any] = {}
    hidden: tuple[str, ...] = ()  # the fixed arguments whose whole values only a worker knows

    @cached_property
    def digest(self) -> str | None:
        """Tells whether two workers do the same to a call's arguments. None if they do nothing."""
        if not self.fixed and not self.defaults:
            return None
        return hashlib.sha256(canonical([self.fixed, self.defaults])).hexdigest()[:12]

    def apply(self, given: Mapping[str, Any], agent: str | None, user: str | None) -> dict[str, Any]:
        """Adds the defaults and the fixed values to a caller's arguments. The `hidden` ones keep their placeholders."""
        fixed = {name: self.fixed_value(name, agent, user, {}) for name in self.fixed}
        for name, value in given.items():
            if self._sets_fixed(name) and not (name in fixed and canonical(value) == canonical(fixed[name])):
                raise InvalidArguments(f"The argument {name[:200]!r} is fixed, so no call can set it. Leave it out.")
        return self.with_defaults(given) | fixed

    def without_fixed(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in arguments.items() if name not in self.fixed}

    def with_defaults(self, given: Mapping[str, Any]) -> dict[str, Any]:
        # They are copied, since a hook may edit a call's arguments in place.
        return {**given, **{name: map_text(value, str) for name, value in self.defaults.items() if name not in given}}

    def fixed_value(self, name: str, agent: str | None, user: str | None, variables: Mapping[str, str]) -> Any:
        """Fills in all placeholders in one pass, so that no name or secret is ever taken for one."""
        values = {**variables, _ESCAPE: "${", AGENT: agent, USER: user}

        def fill(found: re.Match[str]) -> str:
            value = values.get(found[0], found[0])
            if value is None or (not value and found[0] in (AGENT, USER)):
                who = found[0][2:-1]
                raise Denied(f"This tool acts for the call's {who}, and the call names none. Give it one.")
            return value

        return map_text(self.fixed[name], lambda text: _PLACEHOLDER.sub(fill, text))

    def _sets_fixed(self, name: str) -> bool:
        return name in self.fixed or (folded(name) in self._folded_fixed and name not in self._declared)

    @cached_property
    def _folded_fixed(self) -> set[str]:
        return set(map(folded, self.fixed))

    @cached_property
    def _declared(self) -> set[str]:
        return argument_names(self.original.get("inputSchema"))


def map_text(value: Any, change: Callable[[str], str]) -> Any:
    """Copies a JSON value, with each of its strings changed. Keys stay as they are."""
    if isinstance(value, dict):
        return {key: map_text(inner, change) for key, inner in value.items()}
    if isinstance(value, list):
        return [map_text(inner, change) for inner in value]
    return change(value) if isinstance(value, str) else value


def canonical(value: object) -> bytes:
    """JSON by which to compare values. To Python's `==`, 1 and true are the same."""
    return msgspec.json.encode(value, order="sorted")
