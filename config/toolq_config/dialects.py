"""Translates other MCP clients' config files into toolq's keys. The tables here hold the differences."""

import re
from collections.abc import Callable, Iterator, ValuesView
from dataclasses import dataclass
from pathlib import Path
from string import Template
from typing import Any

from toolq_config.claude_code import is_claude_code
from toolq_config.documents import ConfigError, JavaScript, Table
from toolq_config.oauth_dialects import translate_oauth

Entry = dict[str, Any]


@dataclass(frozen=True)
class Dialect:
    wrapper: str  # the top-level key that holds the servers
    timeout_key: str = "toolCallTimeoutMs"  # what its `timeout` means
    timeout_unit_ms: int | None = None  # if None, the unit is guessed from the value
    own_top_level_keys: frozenset[str] = frozenset()  # the client's keys that could be mistaken for toolq's
    bare_variables: bool = False  # whether `$NAME` is a variable anywhere in a value


STANDARD = Dialect("mcpServers")
GEMINI = Dialect(
    "mcpServers", timeout_unit_ms=1, own_top_level_keys=frozenset({"agents", "skills"}), bare_variables=True
)
CLAUDE_CODE = Dialect("mcpServers", own_top_level_keys=frozenset({"projects", "skills", "plugins"}))
CONTINUE = Dialect("mcpServers", own_top_level_keys=frozenset({"models", "rules", "prompts", "context"}))
GOOSE = Dialect("extensions", timeout_unit_ms=1000, own_top_level_keys=frozenset({"providers", "plugins", "skills"}))
_VS_CODE = Dialect("servers")
_OTHERS = (
    _VS_CODE,
    Dialect("context_servers", timeout_unit_ms=1000, own_top_level_keys=frozenset({"agent", "audio"})),  # Zed
    Dialect("mcp_servers", own_top_level_keys=frozenset({"agents", "skills", "plugins"})),  # Codex
    Dialect("mcp", "startupTimeoutMs", 1, frozenset({"agent", "plugin", "skills"})),  # OpenCode
)
WRAPPERS = {dialect.wrapper for dialect in (STANDARD, *_OTHERS)}

_GEMINI_KEYS = {"httpUrl", "trust", "authProviderType"}
_CONTINUE_VARIABLE = re.compile(r"\$\{\{\s*(secrets|inputs)\.(\w+)\s*\}\}")
_DEEPSEEK_CLIENT = "@deepseek-ai/dsh-mcp-client"
_SERVER_KEYS = {"command", "url", "serverUrl", "httpUrl", "python"}
_GOOSE_OWN_TYPES = ("builtin", "platform", "frontend", "inline_python")  # extensions that run inside Goose

_TRANSPORTS = {
    "local": "stdio",
    "http": "streamable-http",
    "streamablehttp": "streamable-http",
    "streamable_http": "streamable-http",
    "ws": "websocket",
    "remote": None,
}


def _seconds_to_ms(seconds: Any) -> float:
    return float(seconds) * 1000


def _names(listed: Any) -> list[Any]:
    if not isinstance(listed, list):
        raise TypeError
    return [each.get("name") if isinstance(each, dict) else each for each in listed]


# Maps another client's key to toolq's key, and to a function that converts the value.
ALIASES: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "type": ("transport", str),
    "transportType": ("transport", str),
    "serverUrl": ("url", str),
    "httpUrl": ("url", str),
    "disabled": ("enabled", lambda disabled: not _boolean(disabled)),
    "environment": ("env", dict),
    "cmd": ("command", lambda command: command),
    "uri": ("url", str),
    "envs": ("env", dict),
    "env_keys": ("env", lambda names: {name: f"${{{name}}}" for name in _names(names)}),
    "env_vars": ("passEnv", _names),
    "apiKey": ("headers", lambda key: {"Authorization": f"Bearer {key}"}),
    "connectionTimeout": ("startupTimeoutMs", float),
    "verifySsl": ("tls", lambda verify: {"verify": verify}),
    "caBundlePath": ("tls", lambda path: {"caFile": path}),
    "available_tools": ("includeTools", lambda names: names or None),
    "http_headers": ("headers", dict),
    "env_http_headers": ("headers", lambda names: {name: f"${{{each}:-}}" for name, each in names.items()}),
    "bearer_token_env_var": ("headers", lambda name: {"Authorization": f"Bearer ${{{name}}}"}),
    "tool_timeout_sec": ("toolCallTimeoutMs", _seconds_to_ms),
    "startup_timeout_sec": ("startupTimeoutMs", _seconds_to_ms),
    "startup_timeout_ms": ("startupTimeoutMs", float),
    "enabled_tools": ("includeTools", lambda names: names),
    "disabled_tools": ("excludeTools", lambda names: names),
    "disabledTools": ("excludeTools", lambda names: names),
}

# Other clients' files may have these keys with another meaning or unit.
_ONLY_IN = {"cmd": GOOSE, "uri": GOOSE, "envs": GOOSE, "apiKey": CONTINUE, "connectionTimeout": CONTINUE}

# Safe to ignore: these keys control another client's prompts, interface or login, and none of them hides a tool.
IGNORED = {
    *("alwaysAllow", "autoApprove", "default_tools_approval_mode", "required", "trust"),
    *("description", "dev", "gallery", "icon", "name", "settings", "source", "version", "watchPaths"),
    *("authProviderType", "targetAudience", "targetServiceAccount"),
    *("bundled", "display_name", "faviconUrl", "serverName"),
}
_IGNORED_FOR_A_TOOL = {"approval_mode", "output_token_limit"}  # Codex's


def server_entries(document: Any, path: Path) -> Iterator[tuple[str, Any, Dialect]]:
    """Each server in a file, by name, as it was written."""
    if isinstance(document, list):
        yield from _deepseek_entries(document)
        return
    for dialect in dialects_of(document, path):
        table = document[dialect.wrapper] if dialect.wrapper else document
        if dialect.wrapper == "mcp" and isinstance(table, dict) and _holds_servers(table.get("servers")):
            table, dialect = table["servers"], _VS_CODE  # its settings.json, and not OpenCode's file
        if table is None:
            continue
        if isinstance(table, list):
            yield from ((name, entry, dialect) for name, entry in _named_entries(table, dialect, path))
            continue
        if not isinstance(table, dict):
            raise ConfigError(f"{path}: `{dialect.wrapper}` must map each server's name to its settings.")
        for name, entry in table.items():
            if dialect is GOOSE and _runs_inside_goose(entry):
                continue
            if not dialect.wrapper and _is_fleet_block(name, entry):
                continue
            if not (isinstance(entry, str) or is_comment(name, entry)) and (dialect.wrapper or _is_server(entry)):
                refuse_repeated(table, name, path)
                yield name, entry, dialect


def dialects_of(document: Entry, path: Path) -> list[Dialect]:
    found = [dialect for dialect in (STANDARD, *_OTHERS) if dialect.wrapper in document]
    if STANDARD in found and _is_gemini(document, path):
        return [GEMINI]
    if STANDARD in found and is_claude_code(document, path):
        return [CLAUDE_CODE]
    if found == [STANDARD] and isinstance(document["mcpServers"], list):
        return [CONTINUE]
    return found or [GOOSE if _is_goose(document.get("extensions")) else Dialect("")]


def _holds_servers(table: object) -> bool:
    return isinstance(table, dict) and not _is_server(table) and any(map(_is_server, table.values()))


def _is_fleet_block(name: str, block: object) -> bool:
    """Three of toolq's own blocks have a `url`, so in a file with no `mcpServers` they look like servers."""
    if name not in ("connect", "flower") or not isinstance(block, dict):
        return name == "history" and is_history(block)
    is_endpoint = str(block.get("url")).rstrip("/").endswith(("/mcp", "/sse"))
    return not is_endpoint and not block.keys() & {"type", "transport", "command", "headers", "oauth"}


def is_history(block: object) -> bool:
    """Whether a top-level `history` is toolq's, and neither Codex's nor a server in a file that lists only servers."""
    if not isinstance(block, dict) or str(block.get("url")).lower().startswith(("http", "ws")):
        return False
    return bool(block) and block.keys() <= {"url", "keepMs", "maxBytes"}


def is_vs_codes_sandbox(block: object) -> bool:
    return isinstance(block, dict) and ("filesystem" in block or isinstance(block.get("network"), dict))


def is_comment(key: str, value: object) -> bool:
    return key.startswith(("_", "$", "//", "#", "x-")) and not _is_server(value)


def refuse_repeated(table: object, name: str, path: Path) -> None:
    if isinstance(table, Table) and name in table.repeated:
        lines = " and ".join(f"line {line}" for line in table.lines_of(name))
        raise ConfigError(f"{path}: {name!r} is a duplicate name, on {lines}. Rename or remove one.")


def switched_off(document: Any, name: str) -> bool:
    """Whether one of Gemini's or Claude Code's lists disables this server."""
    match document:
        case {"disabledMcpServers": list(disabled)} if name in disabled:
            return True
        case {"mcp": {"allowed": list(allowed)}} if allowed and name not in allowed:
            return True
        case {"mcp": {"excluded": list(excluded)}}:
            return name in excluded
    return False


def translate(written: Entry, dialect: Dialect, warn: Callable[[str], None]) -> Entry:
    """Rewrites one server's entry in toolq's keys. Raises ValueError, naming the key, if a value is unusable."""
    if "uses" in written:
        raise ValueError("`uses` names a block on Continue's hub, which toolq can't fetch; write the server out")
    entry: Entry = {}
    for key, value in _flatten(_read_javascript(written)).items():
        is_alias = key in ALIASES and _ONLY_IN.get(key, dialect) is dialect
        if is_alias and value is not None:
            _put(entry, *_alias(key, value))
        elif key not in IGNORED and not is_alias and not is_comment(key, value):
            _put(entry, key, value)
    if "httpUrl" in written:
        entry.setdefault("transport", "http")
    if isinstance(entry.get("transport"), str):
        transport = entry["transport"].strip().lower()
        entry["transport"] = _TRANSPORTS.get(transport, transport)
    if isinstance(entry.get("tools"), list):
        names = entry.pop("tools")
        entry["includeTools"] = None if "*" in names else names
    elif isinstance(entry.get("tools"), dict):
        _refuse_repeated_tools(written.get("tools"))
        entry["tools"] = {name: _without_ignored(own) for name, own in entry["tools"].items()}
    if dialect is _VS_CODE and is_vs_codes_sandbox(entry.get("sandbox")):
        del entry["sandbox"]
        warn("its `sandbox` is VS Code's, and is ignored; toolq's has `read`, `write` and `network`")
    translate_oauth(entry, warn)
    if (timeout := entry.pop("timeout", None)) is not None and dialect.timeout_key not in entry:
        entry[dialect.timeout_key] = _timeout_ms(timeout, dialect, warn)
    return _brace_variables(entry, dialect)


def _refuse_repeated_tools(table: object) -> None:
    """The second entry would silently replace the first, and with it what that one fixes."""
    if isinstance(table, Table) and table.repeated:
        raise ValueError(f"`tools` has {table.repeated[0]!r} twice in one mapping; remove one")
    for inner in table.values() if isinstance(table, dict) else ():
        _refuse_repeated_tools(inner)


def _without_ignored(tool: object) -> object:
    if not isinstance(tool, dict):
        return tool
    return {key: value for key, value in tool.items() if key not in _IGNORED_FOR_A_TOOL}


def _is_server(entry: object) -> bool:
    return isinstance(entry, dict) and not _SERVER_KEYS.isdisjoint(entry)


def _is_gemini(document: Entry, path: Path) -> bool:
    match document:
        case {"mcp": {"allowed": list()} | {"excluded": list()} | {"serverCommand": str()}}:
            return True
        case {"mcpServers": dict(servers)}:
            keys = {key for entry in servers.values() if isinstance(entry, dict) for key in entry}
            return path.parent.name == ".gemini" or not _GEMINI_KEYS.isdisjoint(keys)
    return False


def _is_goose(extensions: object) -> bool:
    entries = extensions.values() if isinstance(extensions, dict) else extensions
    return isinstance(entries, list | ValuesView) and any(
        isinstance(entry, dict) and not {"cmd", "uri", "type"}.isdisjoint(entry) for entry in entries
    )


def _runs_inside_goose(entry: object) -> bool:
    return isinstance(entry, dict) and entry.get("type") in _GOOSE_OWN_TYPES


def _named_entries(items: list[Any], dialect: Dialect, path: Path) -> Iterator[tuple[str, Entry]]:
    """The servers of a list in which each has its own `name`, as Continue writes them."""
    for number, entry in enumerate(items, 1):
        if not isinstance(entry, dict) or not (name := entry.get("name") or entry.get("uses")):
            advice = "must map each server's name to its settings, or list servers that each have a `name`"
            raise ConfigError(f"{path}: `{dialect.wrapper}` {advice}. Entry {number} has none.")
        if not _runs_inside_goose(entry):
            yield str(name), entry


def _deepseek_entries(items: list[Any]) -> Iterator[tuple[str, Any, Dialect]]:
    for item in items:
        match item:
            case {"insert": list(inserted)}:
                yield from _deepseek_entries(inserted)
            case {"name": name, "config": dict(config)} if name == _DEEPSEEK_CLIENT:
                entry = {"disabled": item.get("disabled"), **config}
                yield str(entry.pop("serverName", item.get("id", ""))), entry, STANDARD


def _flatten(entry: Entry) -> Entry:
    """Flattens other clients' nesting: Cline's `transport`, Continue's `requestOptions`, any `command`."""
    flat = dict(entry)
    for key in ("transport", "requestOptions"):
        if isinstance(flat.get(key), dict):
            flat |= flat.pop(key)
    match flat.get("command"):
        case {"path": program}:
            flat |= flat["command"] | {"command": program}
            del flat["path"]
        case [program, *args] if isinstance(later := flat.get("args", []), list):
            flat |= {"command": program, "args": [*args, *later]}
    return flat


def _alias(key: str, value: object) -> tuple[str, Any]:
    ours, convert = ALIASES[key]
    try:
        return ours, convert(value)
    except (TypeError, ValueError, AttributeError):
        raise ValueError(f"`{key}` has the wrong kind of value") from None


def _put(entry: Entry, key: str, value: Any) -> None:
    if value is None and key in ("args", "env", "headers", "tools"):
        return
    both_tables = isinstance(entry.get(key), dict) and isinstance(value, dict)
    entry[key] = entry[key] | value if both_tables else value


def _boolean(value: object) -> bool:
    if str(value).lower() not in ("true", "false", "yes", "no", "1", "0"):
        raise ValueError
    return str(value).lower() in ("true", "yes", "1")


def _timeout_ms(written: Any, dialect: Dialect, warn: Callable[[str], None]) -> float:
    try:
        timeout = float(written)
    except (TypeError, ValueError):
        raise ValueError("`timeout` must be a number") from None
    if dialect.timeout_unit_ms:
        return timeout * dialect.timeout_unit_ms
    if 1000 <= timeout <= 3600:
        warn(
            f"`timeout: {timeout:g}` is seconds to some clients and milliseconds to others; it is read as "
            "seconds. Say which with `toolCallTimeoutMs`"
        )
    return timeout * 1000 if timeout <= 3600 else timeout


def _map_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: _map_text(inner, change) for key, inner in value.items()}
    if isinstance(value, list):
        return [_map_text(inner, change) for inner in value]
    return change(value) if isinstance(value, str) else value


def _read_javascript(entry: Entry) -> Entry:
    def read(text: str) -> str:
        if not isinstance(text, JavaScript):
            return text
        if text.strip() == "process.cwd()":
            return str(Path.cwd())
        if variable := re.fullmatch(r"process\.env\.(\w+)", text.strip()):
            return f"${{{variable[1]}}}"
        raise ValueError("toolq evaluates no `!!js` but `process.env.NAME` and `process.cwd()`; write the value out")

    return dict(_map_text(entry, read))


def _from_continue(found: re.Match[str]) -> str:
    return f"${{{'input:' if found[1] == 'inputs' else ''}{found[2]}}}"


def _brace_variables(entry: Entry, dialect: Dialect) -> Entry:
    """Rewrites `$NAME` as `${NAME}` where it is meant as a variable.

    Gemini expands `$NAME` anywhere. In other files a `$` may be part of a password, so it counts only as a whole
    value under `env` or `headers`, with or without `Bearer ` in front.
    """
    if dialect is CONTINUE:
        entry = _map_text(entry, lambda text: _CONTINUE_VARIABLE.sub(_from_continue, text))
    if dialect is GOOSE and isinstance(own := entry.get("env"), dict):  # Goose looks in the server's own variables too
        remote = {key: entry[key] for key in ("url", "headers") if key in entry}
        entry |= _map_text(remote, lambda text: Template(text).safe_substitute(own))
    if dialect.bare_variables:
        return dict(_map_text(entry, lambda text: re.sub(r"\$([A-Za-z_]\w*)", r"${\1}", text)))
    whole = re.compile(r"^(Bearer )?\$([A-Z_][A-Z0-9_]*)$")
    tables = {key: entry[key] for key in ("env", "headers") if key in entry}
    return entry | dict(_map_text(tables, lambda text: whole.sub(r"\1${\2}", text)))
