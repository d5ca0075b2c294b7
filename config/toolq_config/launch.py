"""A server's settings with this machine's variables filled in: all that a worker needs to connect to it."""

import hashlib
import os
import re
import shutil
import sysconfig
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from dotenv import dotenv_values

from toolq_config.fixed_values import FixedValue
from toolq_config.loading import ServerEntry
from toolq_config.masking import SHORTEST_SECRET, secrets_of
from toolq_config.server_settings import ServerSettings
from toolq_config.urls import check_url, checked_headers, transport_of_url
from toolq_config.variables import UserTemplate, Variables, path_from, user_secrets_in
from toolq_core.fleet import UserNeeds
from toolq_core.text import Masker, one_line

_INHERITED = re.compile(
    r"PATH|HOME|USER|LOGNAME|SHELL|LANG|LANGUAGE|LC_\w+|TZ|TMPDIR|TEMP|TMP|(?i:(HTTPS?|ALL|NO)_PROXY)"
    r"|SSL_CERT_(FILE|DIR)|REQUESTS_CA_BUNDLE|CURL_CA_BUNDLE|NODE_EXTRA_CA_CERTS"
)
_USERS_REFRESH_MS = 300_000
_EXPANDED = ("command", "args", "env", "cwd", "sandbox", "url", "headers", "proxy", "tls", "oauth")


class LaunchError(Exception):
    """This server can't be started here. The others can."""


@dataclass(frozen=True)
class Launch:
    """How to start or reach one server. On a reload, the worker reconnects only if the new `Launch` differs."""

    name: str
    transport: str
    folder: Path
    settings: ServerSettings = field(repr=False)
    identity: str
    secrets: frozenset[str] = field(repr=False)
    user_needs: UserNeeds | None = None
    # By name, the entries of `env` or of `headers` that hold a user's secret. `settings` lacks them.
    templates: Mapping[str, UserTemplate] = field(default_factory=dict, repr=False)
    user: str | None = None  # whose credentials it has, with their secrets
    user_secrets: frozenset[str] = field(default=frozenset(), repr=False)
    fixed: Mapping[str, Mapping[str, FixedValue]] = field(default_factory=dict, repr=False)  # by tool and argument
    user_variables: Mapping[str, str] = field(default_factory=dict, repr=False)  # the user's secrets, by placeholder
    # To Python, 1 and true are equal, so without this a reload would miss such a change to an argument.
    tools_text: str = field(default="", repr=False)
    private_files: frozenset[Path] = frozenset()  # what its sandbox must hide

    def for_user(self, user: str, secrets: Mapping[str, str]) -> "Launch":
        """How to connect as a user who has these secrets. Raises `LaunchError` if one of them can't be sent."""
        is_remote = self.settings.url is not None
        for name, secret in secrets.items():
            if "\0" in secret or (is_remote and not (secret.isascii() and secret.isprintable())):
                fault = "must be one line of ASCII text" if is_remote else "must not hold a NUL character"
                raise LaunchError(f"the secret {name!r} {fault}")
        filled = {name: template.fill(secrets) for name, template in self.templates.items()}
        own = (
            {"headers": self.settings.headers | checked_headers(filled)}
            if is_remote
            else {"env": self.settings.env | filled}
        )
        settings = self.settings.model_copy(update=own)
        theirs = frozenset(secret for secret in secrets.values() if len(secret) >= SHORTEST_SECRET)
        hidden = self.secrets.union(theirs, secrets_of(settings, {}))
        named = {f"${{user:{name}}}": secret for name, secret in secrets.items()}
        return replace(
            self, settings=settings, secrets=hidden, templates={}, user=user, user_secrets=theirs, user_variables=named
        )

    def variables_of(self, tool: str, argument: str) -> Mapping[str, str]:
        """What the placeholders in a fixed argument stand for."""
        return {**self.fixed[tool][argument].variables, **self.user_variables}

    @cached_property
    def mask(self) -> Masker:
        """Hides this server's secrets in a text."""
        return Masker(self.secrets)

    @cached_property
    def user_mask(self) -> Masker:
        """Hides only its user's secrets and those in fixed arguments, for a text that other users will read."""
        return Masker(self.user_secrets | self._argument_secrets)

    @cached_property
    def result_mask(self) -> Masker:
        """Hides the secrets in fixed arguments, since servers often say their arguments back."""
        return Masker(self._argument_secrets)

    @cached_property
    def _argument_secrets(self) -> frozenset[str]:
        values = [value for arguments in self.fixed.values() for value in arguments.values()]
        names = user_secrets_in([value.shown for value in values])
        theirs = {self.user_variables.get(f"${{user:{name}}}") for name in names}
        return (self.user_secrets & theirs).union(*(value.secrets for value in values))

    def clean(self, text: str) -> str:
        """Masks the secrets in a text, and cuts it to one line, for Redis and the logs."""
        return one_line(self.mask(text), 1000)

    @property
    def environment(self) -> dict[str, str]:
        inherited = {name: value for name, value in os.environ.items() if _INHERITED.fullmatch(name)}
        return {name: value for name, value in (inherited | self.settings.env).items() if value is not None}

    @property
    def tools_refresh_ms(self) -> float:
        """A thousand users' connections would list the same tools all the time, so their default is longer."""
        is_default = "tools_refresh_ms" not in self.settings.model_fields_set
        return (
            _USERS_REFRESH_MS if self.user and is_default and not self.settings.pin else self.settings.tools_refresh_ms
        )

    @property
    def cwd(self) -> Path:
        return self.path(self.settings.cwd or ".")

    def path(self, written: str) -> Path:
        return path_from(self.folder, written)

    def program(self) -> str:
        """Finds the command's executable. A bare name is looked up on PATH, and then beside toolq's own command."""
        command = self.settings.command or ""
        if "/" in command:
            found = shutil.which(self.path(command)) or shutil.which(self.cwd / command)
        else:
            search = os.pathsep.join([self.environment.get("PATH", os.defpath), sysconfig.get_path("scripts")])
            found = shutil.which(command, path=search)
        if not found:
            advice = "put its arguments under `args`" if " " in command else "install it, or give its full path"
            raise LaunchError(f"the command {command!r} was not found, or isn't executable; {advice}")
        if not self.cwd.is_dir():
            raise LaunchError(f"its `cwd`, {self.cwd}, is not a folder")
        return str(Path(found).absolute())


def resolve(entry: ServerEntry) -> Launch:
    written = entry.settings
    if written is None:
        raise LaunchError(entry.error)
    variables = Variables(os.environ, entry.folder)
    from_file = _read_env_file(env_file(entry))
    variables.environment = from_file | variables.environment
    given = {key: getattr(written, key) for key in _EXPANDED}
    table = "headers" if written.url else "env"
    templates = {name: variables.template(text) for name, text in given[table].items() if any(user_secrets_in(text))}
    given[table] = {name: text for name, text in given[table].items() if name not in templates}
    expanded = _expand(given, variables)
    fixed = {
        tool: {
            name: FixedValue.read(name, value, variables, is_secret=name in own.secrets)
            for name, value in own.fixed.items()
        }
        for tool, own in written.tools.items()
    }
    if variables.missing:
        raise LaunchError(f"set the variable {' and '.join(sorted(variables.missing))} in the worker's environment")
    passed = {name: os.environ[name] for name in written.pass_env if name in os.environ}
    expanded["env"] = passed | from_file | expanded["env"]
    try:
        expanded["headers"] = checked_headers(expanded["headers"])
        if expanded["sandbox"]:
            expanded["sandbox"].check_expanded()
        if expanded["url"] is not None:
            checked_headers({name: "-".join(template.texts) for name, template in templates.items()})
            check_url(expanded["url"], written.transport)
    except ValueError as error:
        raise LaunchError(error) from None
    settings = written.model_copy(update=expanded)
    target = (written.command, written.args, written.url, written.python)
    return Launch(
        entry.name,
        settings.transport or (transport_of_url(settings.url) if settings.url else entry.transport),
        entry.folder,
        settings,
        identity=hashlib.sha256(repr(target).encode()).hexdigest()[:8],
        secrets=frozenset(secrets_of(settings, variables.used)).union(
            *(value.secrets for arguments in fixed.values() for value in arguments.values())
        ),
        user_needs=written.user_needs,
        templates=templates,
        fixed=fixed,
        tools_text=repr(written.tools),
        private_files=entry.private_files,
    )


def env_file(entry: ServerEntry) -> Path | None:
    if not entry.settings or not entry.settings.env_file:
        return None
    return path_from(entry.folder, Variables(os.environ, entry.folder).expand(entry.settings.env_file))


def _read_env_file(path: Path | None) -> dict[str, str]:
    if path is None:
        return {}
    try:
        with path.open(encoding="utf-8-sig") as file:
            return {name: value for name, value in dotenv_values(stream=file).items() if value is not None}
    except (OSError, UnicodeDecodeError) as error:
        reason = error.strerror if isinstance(error, OSError) else "it isn't UTF-8 text"
        raise LaunchError(f"can't read its `envFile`, {path}: {reason}") from None


def _expand(value: Any, variables: Variables) -> Any:
    match value:
        case str():
            return variables.expand(value)
        case list():
            return [_expand(inner, variables) for inner in value]
        case dict():
            return {key: _expand(inner, variables) for key, inner in value.items()}
        case None | int():
            return value
    return value.model_copy(update=_expand(dict(value), variables))
