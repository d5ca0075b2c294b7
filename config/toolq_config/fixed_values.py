"""A tool's fixed argument, split into what may be published and what only the worker knows."""

from dataclasses import dataclass, field
from typing import Any

from toolq_config.masking import is_secret_argument, secrets_in_argument
from toolq_config.variables import Variables


@dataclass
class FixedValue:
    shown: Any = None  # with a placeholder for each variable and secret
    variables: dict[str, str] = field(default_factory=dict, repr=False)  # by placeholder
    secrets: set[str] = field(default_factory=set, repr=False)  # what is masked even in a result

    @classmethod
    def read(cls, argument: str, written: Any, variables: Variables, *, is_secret: bool) -> "FixedValue":
        value = cls()
        value.shown = value._split(written, variables, is_secret=is_secret or is_secret_argument(argument))
        return value

    def _split(self, written: Any, variables: Variables, *, is_secret: bool) -> Any:
        match written:
            case dict():
                return {
                    key: self._split(inner, variables, is_secret=is_secret or is_secret_argument(key))
                    for key, inner in written.items()
                }
            case list():
                return [self._split(inner, variables, is_secret=is_secret) for inner in written]
            case str():
                return self._split_text(written, variables, is_secret=is_secret)
        return written

    def _split_text(self, written: str, variables: Variables, *, is_secret: bool) -> str:
        shown, values = variables.set_apart(written)
        is_literal = "${" not in shown.replace("$${", "")
        if is_literal and (is_secret or any(secrets_in_argument("", written, is_secret=False))):
            shown = f"${{secret:{len(self.variables) + 1}}}"
            values = {shown: variables.expand(written)}
        self.variables |= values
        for placeholder, value in values.items():
            self.secrets.update(secrets_in_argument("" if is_literal else placeholder, value, is_secret=is_secret))
        return shown
