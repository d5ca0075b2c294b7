"""Turns a server's own tool definitions into the tools that a worker offers."""

import asyncio
import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import anyio
import msgspec

from toolq_broker.calls.record import encode_summary
from toolq_broker.catalog.reports import ToolList
from toolq_config.launch import Launch
from toolq_config.tool_settings import ToolSettings, mismatches, renamed_tools
from toolq_core import risk
from toolq_core.apps import app_uri, is_visible_to
from toolq_core.errors import ServerError, TooLarge
from toolq_core.fleet import ValidationMode
from toolq_core.limits import Limits
from toolq_core.names import public_name
from toolq_core.schemas.reading import types_of
from toolq_core.text import Masker
from toolq_core.tools import Tool
from toolq_core.validation.argument_check import ArgumentCheck, compile_fault
from toolq_worker.pools.reshaped_tools import reshape

_MOST_PROBLEMS = 20
_PROSE = ("description", "title", "default")
# The Python SDK rejects a whole tool list that nests about twice as deep as this.
_DEFINITION_LIMITS = Limits(nesting=100, result_bytes=2**40)


class ToolEntry:
    def __init__(self, tool: Tool, timeout_ms: float, validation: ValidationMode = "off") -> None:
        self.check = ArgumentCheck(tool, validation)
        self.tool = tool
        self.timeout_ms = timeout_ms
        # None unless a call's arguments must be completed.
        self.reshaping = tool.reshaping if tool.reshaping and tool.reshaping.digest else None

    @cached_property
    def summary(self) -> str:
        """As a call's record has it."""
        return encode_summary(self.tool.summary)


@dataclass(frozen=True, eq=False)
class ToolTable:
    by_name: dict[str, ToolEntry]
    published: ToolList
    problems: tuple[str, ...]


class ToolSource(NamedTuple):
    """What a table is built from. The work is done on threads, as thousands of tools would hold up other calls."""

    definitions: list[Any]
    declared: Mapping[str, ToolSettings]
    transport: str
    fingerprint: bytes  # the same in whatever order the server gives its tools

    @staticmethod
    async def of(listed: list[Any], declared: Mapping[str, ToolSettings], transport: str, mask: Masker) -> "ToolSource":
        """`mask` hides a user's secrets, since one user's list goes into everyone's catalog."""

        def read() -> ToolSource:
            definitions = listed
            if mask.has_secrets and mask(text := msgspec.json.encode(listed).decode()) != text:
                definitions = _masked(listed, mask)
            encoded = sorted(msgspec.json.encode(definition, order="sorted") for definition in definitions)
            whole = b"\n".join([repr((transport, declared)).encode(), *encoded])
            return ToolSource(definitions, declared, transport, hashlib.sha256(whole).digest())

        return await anyio.to_thread.run_sync(read)


class ToolTables:
    """The tables that a pool's connections use. Those that list the same tools share one."""

    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self._built: WeakValueDictionary[bytes, ToolTable] = WeakValueDictionary()
        self._building: WeakValueDictionary[bytes, asyncio.Lock] = WeakValueDictionary()

    async def build(self, source: ToolSource) -> ToolTable:
        async with self._building.setdefault(source.fingerprint, asyncio.Lock()):
            if not (table := self._built.get(source.fingerprint)):
                table = await anyio.to_thread.run_sync(_build_table, self._launch, source)
                self._built[source.fingerprint] = table
            return table


def _masked(value: Any, mask: Masker, *, is_prose: bool = False) -> Any:
    """Names and constraints stay as they are, because calls must match them."""
    if isinstance(value, dict):
        return {key: _masked(inner, mask, is_prose=key in _PROSE) for key, inner in value.items()}
    if isinstance(value, list):
        return [_masked(inner, mask, is_prose=is_prose) for inner in value]
    return mask(value) if is_prose and isinstance(value, str) else value


def _build_table(launch: Launch, source: ToolSource) -> ToolTable:
    settings, (definitions, declared, transport, _) = launch.settings, source
    tools: dict[str, ToolEntry] = {}
    problems: list[str] = []
    unchecked: list[str] = []
    seen: dict[str, object] = {}  # each tool's schema
    renamed = {new: old for new, old in renamed_tools(settings.tools).items() if settings.offers(old)}
    for index, definition in enumerate(definitions):
        name = definition.get("name") if isinstance(definition, dict) else None
        if not isinstance(name, str) or not name:
            problems.append(f"tool number {index + 1} is left out: it has no name")
            continue
        if name in seen:
            raise ServerError(f"its tool list names {name[:200]!r} twice")
        seen[name] = definition.get("inputSchema")
        if not settings.offers(name):
            continue
        if fault := _fault(definition) or _clash(name, renamed):
            problems.append(f"the tool {name[:200]!r} is left out: {fault}")
            continue
        own = [given for given in (settings.tools.get(name), declared.get(name)) if given]
        entry = _build_entry(launch, transport, definition, own)
        if fault := entry.tool.original.header_fault:
            # MCP makes a client drop such a tool only over Streamable HTTP. Elsewhere, no header is sent.
            if transport == "streamable-http":
                problems.append(f"the tool {name[:200]!r} is left out: {fault}")
                continue
            if entry.tool.header_fault:
                problems.append(f"the tool {name[:200]!r} is left out at the gateway: {fault}")
        if settings.validation != "off" and (fault := compile_fault(entry.tool.original.input_schema)):
            unchecked.append(f"the tool {name[:200]!r} runs unchecked, since its schema doesn't compile: {fault}")
        tools[entry.tool.name] = entry
    problems[:0] = mismatches(settings.tools, seen)  # first, so that a long list doesn't cut them off
    offered = [entry.tool for entry in tools.values()]
    return ToolTable(tools, ToolList.of(offered), _first_few([*problems, *_lost_to_apps(offered), *unchecked]))


def _lost_to_apps(tools: list[Tool]) -> Iterator[str]:
    """An MCP App has its server's names built into its page."""
    if any(app_uri(tool.definition) for tool in tools):
        for tool in tools:
            if tool.short_name != tool.remote_name and is_visible_to(tool.definition, "app"):
                yield f"the tool {tool.remote_name!r} is renamed, so the server's MCP Apps can't call it"


def _clash(name: str, renamed: Mapping[str, str]) -> str | None:
    """A name that the config has given stays the config's, or a server could take it over, and escape `fixed`."""
    if name in renamed and name not in renamed.values():
        return f"`tools` gives its name to {renamed[name]!r}. Rename it too, or exclude it"
    return None


def _first_few(problems: list[str]) -> tuple[str, ...]:
    if len(problems) <= _MOST_PROBLEMS:
        return tuple(problems)
    return *problems[: _MOST_PROBLEMS - 1], f"its tools have {len(problems) - _MOST_PROBLEMS + 1:,} more problems"


def _build_entry(launch: Launch, transport: str, definition: dict[str, Any], own: list[ToolSettings]) -> ToolEntry:
    settings = launch.settings
    hinted = settings.trust_hints and risk.hinted_repeatable(definition)
    tool = Tool(
        public_name(launch.name, definition["name"]),
        launch.name,
        transport,
        *risk.classify(definition, _first(*(given.risk for given in own))),
        repeatable=_first(*(given.repeatable for given in own), settings.repeatable, hinted),
        definition=definition,
        max_output_bytes=settings.max_output_bytes,
    )
    timeout_ms = _first(*(given.tool_call_timeout_ms for given in own), settings.tool_call_timeout_ms)
    return ToolEntry(reshape(tool, launch), timeout_ms, settings.validation)


def _first(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)


def _fault(definition: dict[str, Any]) -> str | None:
    """Says what is wrong with a definition that can't be mended without a guess at its meaning."""
    schema = definition.get("inputSchema")
    if schema is None or schema is True or schema == []:  # each says nothing of the arguments
        schema = {}
    if not isinstance(schema, dict):
        return "its `inputSchema` isn't an object"
    if "object" not in types_of({"type": schema.get("type") or "object"}):
        return "its `inputSchema` doesn't describe an object"
    if not isinstance(definition.get("description") or "", str):
        return "its `description` isn't text"
    try:
        _DEFINITION_LIMITS.check_result(msgspec.json.encode(definition))
    except (TooLarge, RecursionError):
        return f"its definition nests over {_DEFINITION_LIMITS.nesting} levels"
    return None
