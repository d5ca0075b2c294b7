"""Several files merged into one config. A server with a problem is reported, and the rest load."""

import difflib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

from pydantic import BaseModel, ValidationError

from toolq_config import agents, claude_code, dialects, private_files, search_settings
from toolq_config.documents import ConfigError, read_document
from toolq_config.fleet_settings import FleetSettings
from toolq_config.misplaced import misplaced_guard
from toolq_config.sandbox_settings import SandboxSettings
from toolq_config.server_settings import ServerSettings
from toolq_config.urls import check_url, transport_of_url
from toolq_config.variables import has_placeholder, misspelt_user_secrets_in, refuse_user_secrets
from toolq_core.limits import Limits, Retention
from toolq_core.names import SCRIPTS_SERVER
from toolq_core.policy import Policy

_LONGEST_NAME = 128
_MOST_KEYS_LISTED = 8
_TAGS = ("count", "bounds", "block", "switch", "[key]")  # pydantic puts these in an error's path
_IDENTITY = ("command", "url", "python")
_OTHER_CLIENTS_KEYS = {"inputs", "mcp", "globalShortcut", "preferences"}
_CLIENT_FOLDERS = {".claude", ".codex", ".cursor", ".gemini", ".kiro", ".roo", ".vscode", ".windsurf", ".zed"}


class Problem(NamedTuple):
    server: str | None
    level: Literal["error", "warning"]
    message: str

    def __str__(self) -> str:
        return f"{self.server}: {self.message}" if self.server else self.message


@dataclass(frozen=True)
class ServerEntry:
    name: str
    folder: Path  # where its relative paths start
    enabled: bool
    transport: str
    settings: ServerSettings | None
    error: str | None = None  # why `settings` is None
    is_pinned: bool = False  # set even without settings, so that a typo in the entry can't unpin the server
    is_sandboxed: bool = False  # likewise, so that a typo can't leave the server running with no sandbox
    private_files: frozenset[Path] = frozenset()  # what its sandbox must hide


@dataclass(frozen=True)
class Config:
    paths: tuple[Path, ...]
    servers: dict[str, ServerEntry]
    fleet: FleetSettings
    policy: Policy  # without the pins, which live in Redis
    plugin_folder: Path
    skills_folder: Path
    history_folder: Path
    problems: list[Problem]

    @property
    def limits(self) -> Limits:
        return Limits(**dict(self.fleet.limits))

    @property
    def retention(self) -> Retention:
        return Retention(**dict(self.fleet.retention))

    @property
    def agent_layers(self) -> dict[str, tuple[str, ...]]:
        return agents.lineages(self.fleet.agents or {})

    @property
    def pinned(self) -> set[str]:
        return {name for name, entry in self.servers.items() if entry.is_pinned}

    @property
    def enabled(self) -> dict[str, ServerEntry]:
        return {name: entry for name, entry in self.servers.items() if entry.enabled}


@dataclass
class _Draft:
    source: Path
    entry: dict[str, Any] = field(default_factory=dict)
    error: str | None = None


def load(paths: Sequence[Path]) -> Config:
    drafts: dict[str, _Draft] = {}
    fleet: dict[str, Any] = {}
    settings, plugin_folder, skills_folder = FleetSettings(), Path.cwd(), Path.cwd()
    history_folder = Path.cwd()
    problems: list[Problem] = []
    for path in paths:
        document = read_document(path, settings.limits.config_bytes)
        if not isinstance(document, dict | list):
            raise ConfigError(f"{path} must hold a mapping, with its servers under `mcpServers`.")
        if isinstance(document, dict) and claude_code.is_claude_code(document, path):
            document = claude_code.for_this_folder(
                document, path, lambda text: problems.append(Problem(None, "warning", text))
            )
        names = _add_servers(document, path, drafts, problems)
        own = _fleet_keys(document, path, names, problems) if isinstance(document, dict) else {}
        _anchor_paths(own.get("jwt"), ("jwksFile", "caFile"), path)
        if isinstance(connect := own.get("connect"), dict):
            _anchor_paths(connect.get("signIn"), ("caFile",), path)
        if isinstance(search := own.get("search"), dict) and search_settings.is_folder(search.get("model")):
            _anchor_paths(search, ("model",), path)
        fleet = _merge(fleet, agents.add_earlier_patterns(fleet, own))
        plugin_folder = _folder_of(path) if "plugins" in own else plugin_folder
        skills_folder = _folder_of(path) if "skills" in own else skills_folder
        history_folder = _folder_of(path) if _has_url(own.get("history")) else history_folder
        try:
            refuse_user_secrets(own)
            settings = FleetSettings.model_validate(fleet)
        except ValidationError as error:
            faults = _describe(error, FleetSettings, "")
            raise ConfigError(f"{path}: {faults}{'' if faults.endswith('?') else '.'}") from None
        except ValueError as error:
            raise ConfigError(f"{path}: {error}.") from None
    try:
        # Built after the last file, because an agent may extend one that a later file defines.
        policy = agents.policy_of(settings)
    except ValueError as error:
        raise ConfigError(f"{error}.") from None
    servers = {name: _validate(name, draft, problems) for name, draft in drafts.items()}
    if sandboxed := [entry for entry in servers.values() if entry.is_sandboxed]:
        private = _private_files(paths, drafts.values(), settings.history.url, history_folder)
        servers |= {entry.name: replace(entry, private_files=private) for entry in sandboxed}
    if settings.scripts:
        if SCRIPTS_SERVER in servers:
            raise ConfigError(f"`scripts` adds a server named {SCRIPTS_SERVER!r}, and the config has one. Rename that.")
        servers[SCRIPTS_SERVER] = ServerEntry(
            SCRIPTS_SERVER, _folder_of(paths[0]), True, "python", settings.scripts.server
        )
    problems += [Problem(None, "warning", doubt) for doubt in agents.doubts(settings, policy, servers)]
    if not servers and not settings.plugins and not settings.skills:
        problems.append(Problem(None, "warning", "No server is configured. List them under `mcpServers`"))
    return Config(tuple(paths), servers, settings, policy, plugin_folder, skills_folder, history_folder, problems)


def _folder_of(path: Path) -> Path:
    # Don't resolve symlinks: Kubernetes points a config's symlink at a new folder with each change.
    folder = path.absolute().parent
    return folder.parent if folder.name in _CLIENT_FOLDERS else folder


def _private_files(
    paths: Sequence[Path], drafts: Iterable[_Draft], history_url: str | None, history_folder: Path
) -> frozenset[Path]:
    files = {path.absolute() for path in paths}
    files.update(private_files.dotenv_files(map(_folder_of, paths)))
    files.update(private_files.files_of_history(history_url, history_folder), private_files.files_of_redis())
    for draft in drafts:
        files.update(private_files.files_of_server(draft.entry, _folder_of(draft.source)))
    return frozenset(files)


def _add_servers(document: Any, path: Path, drafts: dict[str, _Draft], problems: list[Problem]) -> set[str]:
    def warn(server: str, message: str) -> None:
        problems.append(Problem(server, "warning", message))

    seen: dict[str, str] = {}
    for number, (name, written, dialect) in enumerate(dialects.server_entries(document, path), 1):
        place = f"server {number}" + ("" if isinstance(document, list) else f" (under `{dialect.wrapper}`)")
        if name in seen:
            raise ConfigError(f"{path}: {name!r} is a duplicate name, of {seen[name]} and {place}. Rename one.")
        seen[name] = place
        draft = drafts.setdefault(name, _Draft(path))
        try:
            if not isinstance(written, dict):
                raise ValueError("its settings must be a mapping")
            entry = dialects.translate(written, dialect, partial(warn, name))
        except ValueError as error:
            draft.error = str(error)
            entry = {
                key: written[key] for key in (*_IDENTITY, "sandbox") if isinstance(written, dict) and key in written
            }
        if dialects.switched_off(document, name):
            entry["enabled"] = False
        _extend(draft, name, entry, path)
    return set(seen)


def _extend(draft: _Draft, name: str, entry: dict[str, Any], path: Path) -> None:
    before, after = ({key: given[key] for key in _IDENTITY if key in given} for given in (draft.entry, entry))
    if before and after and before != after:
        raise ConfigError(
            f"{name!r} is a duplicate name: {draft.source} and {path} give it different commands or URLs. Rename one."
        )
    if after and not before:
        draft.source = path
    _anchor_paths(entry, ("cwd", "envFile"), path)
    _anchor_paths(entry.get("tls"), ("caFile", "certFile", "keyFile"), path)
    _anchor_paths(entry.get("oauth"), ("privateKeyFile",), path)
    _anchor_paths(entry.get("sandbox"), ("read", "write"), path)
    draft.entry = _merge(draft.entry, entry)


def _anchor_paths(table: Any, keys: Iterable[str], path: Path) -> None:
    """Makes the relative paths among these settings start at the folder of the file that has them."""

    def anchored(value: object) -> object:
        is_relative = isinstance(value, str) and not value.startswith(("$", "{", "~"))
        return str(_folder_of(path) / str(value)) if is_relative else value

    for key in table.keys() & keys if isinstance(table, dict) else ():
        value = table[key]
        table[key] = [each and anchored(each) for each in value] if isinstance(value, list) else anchored(value)


def _fleet_keys(document: dict[str, Any], path: Path, servers: set[str], problems: list[Problem]) -> dict[str, Any]:
    found = dialects.dialects_of(document, path)
    theirs = {key for dialect in found for key in dialect.own_top_level_keys} | _OTHER_CLIENTS_KEYS
    # Another client's settings file is full of keys that are none of toolq's business.
    is_foreign = any(dialect.own_top_level_keys for dialect in found)
    ours = _keys_of(FleetSettings)
    own: dict[str, Any] = {}
    for key, value in document.items():
        if key == "agents" and agents.are_ours(value):
            # Keep it even if it is empty or in another client's file: with no `agents`, everything is allowed.
            dialects.refuse_repeated(document, key, path)
            own[key] = agents.checked(value or {}, path)
            continue
        # Only toolq's `skills` and `plugins` are lists of mappings. Keep those, since a plugin may guard calls.
        is_theirs = key in theirs and not (key in ours and _lists_mappings(value))
        is_theirs |= key == "history" and (is_foreign or path.suffix == ".toml") and not dialects.is_history(value)
        is_theirs |= key == "search" and (is_foreign or path.suffix == ".toml") and not search_settings.is_ours(value)
        if dialects.is_comment(key, None) or is_theirs or (key in servers and not found[0].wrapper):
            continue
        if key in ours or key in dialects.WRAPPERS:
            dialects.refuse_repeated(document, key, path)
            own |= {key: value} if key in ours and value is not None else {}
        elif key == "sandbox" and not is_foreign and _is_our_sandbox(value):
            raise ConfigError(f"{path}: `sandbox` is a setting of one server. Put it under each that should have it.")
        elif mistake := misplaced_guard(key, value):
            raise ConfigError(f"{path}: {mistake}.")
        elif meant := _nearest(key, [*ours, "mcpServers"], cutoff=0.8):
            raise ConfigError(f"{path}: `{key}` is not a setting. Did you mean `{meant}`?")
        elif not is_foreign:
            problems.append(Problem(None, "warning", _unknown_key(key, [*ours, "mcpServers"]) + "; it is ignored"))
    return own


def _has_url(block: object) -> bool:
    return isinstance(block, dict) and "url" in block


def _is_our_sandbox(block: object) -> bool:
    if not isinstance(block, dict) or dialects.is_vs_codes_sandbox(block):
        return False
    return not block.keys().isdisjoint(_keys_of(SandboxSettings))


def _lists_mappings(value: object) -> bool:
    return isinstance(value, list) and any(isinstance(each, dict) for each in value)


def _validate(name: str, draft: _Draft, problems: list[Problem]) -> ServerEntry:
    entry, error, settings = dict(draft.entry), draft.error, None
    known = _keys_of(ServerSettings)
    is_sandboxed = entry.get("sandbox", False) is not False
    for key in [key for key in entry if key not in known]:
        value = entry.pop(key)
        if (key, value) == ("login", "user") or (isinstance(value, dict) and value.get("login") == "user"):
            # If it were ignored, all users would share one account.
            error = error or f"`{key}` is not a setting; for each user's own login, write `oauth: {{login: user}}`"
        elif value is not False and (_nearest(key, ["sandbox"], cutoff=0.7) or _is_our_sandbox(value)):
            # If it were ignored, the server would run with no sandbox.
            error, is_sandboxed = error or f"`{key}` is not a setting; did you mean `sandbox`?", True
        elif mistake := misplaced_guard(key, value):
            error = error or mistake
        else:
            problems.append(Problem(name, "warning", _unknown_key(key, [*known, "timeout"]) + "; it is ignored"))
    for found in misspelt_user_secrets_in([entry.get("env"), entry.get("headers")]):
        problems.append(Problem(name, "warning", f"`{found}` is sent as it is; a user's secret is `${{user:NAME}}`"))
    if not 0 < len(name) <= _LONGEST_NAME or not name.isprintable():
        error = f"a server's name must be printable text of 1 to {_LONGEST_NAME} characters"
    try:
        if not error:
            settings = ServerSettings.model_validate(entry)
            if settings.url and not has_placeholder(settings.url):
                check_url(settings.url, settings.transport)
    except ValidationError as invalid:
        error = _describe(invalid, ServerSettings, f"mcpServers.{name}")
    except ValueError as invalid:
        error, settings = str(invalid), None
    problems += [Problem(name, "warning", doubt) for doubt in (settings.doubts() if settings else ())]
    enabled = settings.enabled if settings else entry.get("enabled") is not False
    is_pinned = settings.pin if settings else bool(entry.get("pin"))
    if error:
        problems.append(Problem(name, "error" if enabled else "warning", error))
    return ServerEntry(
        name, _folder_of(draft.source), enabled, _transport(entry), settings, error, is_pinned, is_sandboxed
    )


def _transport(entry: Mapping[str, Any]) -> str:
    if entry.get("transport"):
        return str(entry["transport"])
    if entry.get("url") is not None:
        return transport_of_url(str(entry["url"]))
    return "python" if "python" in entry else "stdio"


def _merge(earlier: dict[str, Any], later: dict[str, Any]) -> dict[str, Any]:
    merged = dict(earlier)
    for key, value in later.items():
        both_tables = isinstance(merged.get(key), dict) and isinstance(value, dict)
        merged[key] = _merge(merged[key], value) if both_tables else value
    return merged


def _keys_of(model: type[BaseModel]) -> list[str]:
    return [info.alias or name for name, info in model.model_fields.items()]


def _nearest(key: str, known: Iterable[str], cutoff: float) -> str | None:
    by_lower = {name.lower(): name for name in known}
    return next((by_lower[near] for near in difflib.get_close_matches(key.lower()[:80], by_lower, 1, cutoff)), None)


def _unknown_key(key: str, known: Iterable[str]) -> str:
    meant = _nearest(key, known, cutoff=0.6)
    return f"`{key}` is not a setting" + (f" (did you mean `{meant}`?)" if meant else "")


def _blocks_in(annotation: object) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for inner in get_args(annotation):
        yield from _blocks_in(inner)


def _keys_at(model: type[BaseModel], path: Sequence[str | int]) -> list[str]:
    """The keys of the block at this path. A step that is no setting is an index, or a name that the config chose."""
    for step in path:
        annotations = (info.annotation for name, info in model.model_fields.items() if (info.alias or name) == step)
        model = next(_blocks_in(next(annotations, None)), model)
    return _keys_of(model)


def _describe(error: ValidationError, model: type[BaseModel], root: str) -> str:
    """Lists the validation errors, each with its key's path. Values are left out, since they may be secrets."""
    faults = []
    for fault in error.errors()[:5]:
        steps = (str(step) for step in fault["loc"] if step not in _TAGS)
        path = ".".join(filter(None, [root, *steps]))
        message = fault["msg"].removeprefix("Value error, ").replace("Input should", "should").removesuffix(".")
        if fault["type"] == "extra_forbidden":
            key, known = str(fault["loc"][-1]), _keys_at(model, fault["loc"][:-1])
            message = _unknown_key(key, known)
            if len(known) <= _MOST_KEYS_LISTED and not _nearest(key, known, cutoff=0.8):
                message = f"`{key}` is not a setting (this block has {', '.join(f'`{each}`' for each in known)})"
        elif fault["type"] == "model_type":
            message = "should be a mapping"
        faults.append(f"{path}: {message}")
    return "; ".join(faults)
