"""Placeholders in a server's settings. They are expanded by the process that needs their values."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from toolq_core.names import SECRET_NAME, SECRET_NAME_RULE
from toolq_core.reshaping import AGENT, USER

_PLACEHOLDER = re.compile(
    r"""
    (?P<escaped> \$\$\{ )
    | \$\{ user: (?P<user> [^}]* ) \}
    | \$\{ input: (?P<input> [^}]+ ) \}
    | \$\{ (?:env:)? (?P<name> [A-Za-z_]\w* | / ) (?: :- (?P<default> [^}]* ) )? \}
    | \{ env: (?P<braced> \w+ ) \}
    | (?P<other> (?: \$\{ (?:config|command|workspaceFolder): | \{file: ) [^}]* \} )
    """,
    re.VERBOSE,
)
_NEARLY_USER_SECRET = re.compile(r"(?<!\$)\$\{(?!user:) *(?i:users?) *[:.] *[A-Za-z_][\w.-]* *\}")
_NEARLY_PLACEHOLDER = re.compile(r"\$(?:[A-Z_][A-Z0-9_]*|agent|user)|\{+ *(?:agent|user) *\}+")
_NEVER_SECRET = {"HOME", "PWD", "PATH", "USER", "TMPDIR", "LANG"}


def has_placeholder(text: str) -> bool:
    return bool(_PLACEHOLDER.search(text))


def is_nearly_a_placeholder(value: object) -> bool:
    """Whether a whole value is the likes of `$TOKEN` or `{{user}}`."""
    return isinstance(value, str) and bool(_NEARLY_PLACEHOLDER.fullmatch(value))


def user_secrets_in(value: object) -> Iterator[str]:
    """Yields the NAME of each `${user:NAME}`, at any depth of a setting. Raises ValueError for a malformed one."""
    match value:
        case dict():
            yield from user_secrets_in([*value, *value.values()])
        case list():
            for inner in value:
                yield from user_secrets_in(inner)
        case str() if "${user:" in value:
            for found in _PLACEHOLDER.finditer(value):
                if found["user"] is None and "${user:" in found[0]:
                    raise ValueError("`${user:NAME}` can't be inside another placeholder")
                if found["user"] is not None and not SECRET_NAME.fullmatch(found["user"]):
                    raise ValueError(f"the NAME in `${{user:NAME}}` must be {SECRET_NAME_RULE}, with no default")
                if found["user"]:
                    yield found["user"]


def misspelt_user_secrets_in(tables: list[object]) -> list[str]:
    """Finds in these mappings' values the likes of `${USER:token}`, which is no placeholder."""
    texts = (text for table in tables if isinstance(table, dict) for text in table.values() if isinstance(text, str))
    return [found[0] for text in texts if (found := _NEARLY_USER_SECRET.search(text))]


def refuse_user_secrets(settings: Mapping[str, object]) -> None:
    """Raises ValueError if one of these settings, which are the same for all users, names a user's secret."""
    for key, value in settings.items():
        if any(user_secrets_in(value)):
            raise ValueError(
                f"`{key}` can't have `${{user:NAME}}`; only the values of a server's `headers` and `env` can, "
                "and a tool's `fixed`"
            )


def check_fixed_text(text: str) -> str:
    """Raises ValueError for a misspelt placeholder, which would otherwise be sent in place of a user's name."""
    if "${" in _PLACEHOLDER.sub("", text):
        raise ValueError("`${` must start `${VARIABLE}`, `${agent}`, `${user}` or `${user:NAME}`; `$${` escapes it")
    if re.search(r"(?<!\$)\$\{(agent|user):-", text):
        raise ValueError("`${agent}` and `${user}` take no default")
    return text


def plain_text(text: str) -> str:
    """Reads a text that every agent is shown. Raises ValueError if it has a placeholder."""
    if not all(found["escaped"] for found in _PLACEHOLDER.finditer(text)):
        raise ValueError("a default is shown to agents as it is, so only a `fixed` value can have a placeholder")
    return text.replace("$${", "${")


def path_from(folder: Path, written: str) -> Path:
    """Resolves a path against `folder`, expanding `~`. Unlike `Path.expanduser`, it accepts an unknown `~name`."""
    return folder / os.path.expanduser(written)  # noqa: PTH111


class UserTemplate(NamedTuple):
    """A text whose variables are expanded, and whose user's secrets are still to come.

    The two are kept apart, so nothing in a variable's or a secret's value is ever taken for a placeholder.
    """

    texts: tuple[str, ...]  # what comes before each secret, and after the last
    names: tuple[str, ...]

    def fill(self, secrets: Mapping[str, str]) -> str:
        return self.texts[0] + "".join(
            secrets[name] + text for name, text in zip(self.names, self.texts[1:], strict=True)
        )


class Variables:
    def __init__(self, environment: Mapping[str, str], folder: Path) -> None:
        self.missing: set[str] = set()
        self.used: dict[str, str] = {}
        self.environment = dict(environment)
        self._editors = {
            "workspaceFolder": str(folder),
            "workspaceFolderBasename": folder.name,
            "userHome": str(Path.home()),
            "pathSeparator": "/",
            "/": "/",
        }

    def expand(self, text: str) -> str:
        return _PLACEHOLDER.sub(self._value, text)

    def template(self, text: str) -> UserTemplate:
        secrets = [found for found in _PLACEHOLDER.finditer(text) if found["user"]]
        starts, ends = [0, *(found.end() for found in secrets)], [*(found.start() for found in secrets), len(text)]
        texts = (self.expand(text[start:end]) for start, end in zip(starts, ends, strict=True))
        return UserTemplate(tuple(texts), tuple(found["user"] for found in secrets))

    def set_apart(self, text: str) -> tuple[str, dict[str, str]]:
        """Returns a fixed value's text with each variable as a bare `${NAME}`, and their values by those placeholders.

        What depends on the call stays as it is written.
        """
        values: dict[str, str] = {}

        def bare(found: re.Match[str]) -> str:
            if found["escaped"] or found["user"] or found[0] in (AGENT, USER):
                return found[0]
            name = found[0].removeprefix("$")[1:-1].partition(":-")[0]  # its default may be a secret too
            values[f"${{{name}}}"] = self._value(found)
            return f"${{{name}}}"

        return _PLACEHOLDER.sub(bare, text), values

    def _value(self, found: re.Match[str]) -> str:
        if found["escaped"]:
            return "${"
        if found["user"] is not None:  # no environment stands in for a user
            self.missing.add(found[0])
            return ""
        name = found["name"] or found["braced"] or found["other"]
        name = name or "TOOLQ_INPUT_" + re.sub(r"\W", "_", found["input"]).upper()
        if name in self._editors:
            return self._editors[name]
        value = self.environment.get(name)
        if not value and found["default"] is not None:
            return found["default"]
        if value is None:
            self.missing.add(name)
        elif name not in _NEVER_SECRET:
            self.used[name] = value
        return value or ""
