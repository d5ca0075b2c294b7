"""Finds a script's mistakes before its first step, while they still cost nothing.

It raises no false alarm: what it can't be sure of is left to the step, which is checked like any call.
"""

import inspect
import logging
import sys
from collections.abc import Iterator
from subprocess import CalledProcessError
from typing import Any

import anyio
import jsonschema_rs
import msgspec

from toolq_broker.backend.live_catalog import LiveCatalog
from toolq_broker.catalog.reports import read_reports
from toolq_core.errors import BrokerUnavailable, Denied, UnknownTool
from toolq_core.fleet import ServerState, ValidationMode
from toolq_core.fleet_catalog import FleetCatalog
from toolq_core.names import RUN_SCRIPT, suggest
from toolq_core.skill_catalog import SKILL_TOOL
from toolq_core.tools import Tool
from toolq_core.validation.argument_check import ArgumentCheck
from toolq_worker.scripts import source
from toolq_worker.scripts.functions import FUNCTIONS
from toolq_worker.scripts.reports import ScriptFailure
from toolq_worker.scripts.source import UNKNOWN, Reading, WrittenCall

log = logging.getLogger(__name__)

MOST_CODE_BYTES = 100_000

_LONGEST_READ_HERE = 4000  # characters, which take a few milliseconds
_MOST_MISTAKES = 5
_MOST_SECONDS = 5.0
_ONE_AT_A_TIME = anyio.CapacityLimiter(1)
_SIGNATURES = {name: inspect.signature(function) for name, function in FUNCTIONS.items()}
_UNKNOWN_IN_JSON = msgspec.json.encode(UNKNOWN)
# Whether the schemas under these apply depends on other values, which may be unknown.
_CONDITIONAL = {"then", "else", "dependencies", "dependentSchemas", "unevaluatedItems", "unevaluatedProperties"}
# These look at a dict's keys or a list's length, and not at the values inside.
_OF_THE_OUTLINE = {"required", "additionalProperties", "minItems", "maxItems", "minProperties", "maxProperties"}


def check_size(code: str) -> None:
    if len(code) > MOST_CODE_BYTES or len(code.encode()) > MOST_CODE_BYTES:
        raise ScriptFailure(f"A script may be {MOST_CODE_BYTES:,} bytes long. Have it fetch its data with a call.")


async def check(code: str, agent: str | None, catalog: LiveCatalog) -> None:
    """Raises `ScriptFailure`. The sandbox must have compiled the code, which rules out bad syntax and deep nesting."""
    checker = _Checker(agent, catalog)
    with anyio.move_on_after(_MOST_SECONDS):
        await checker.run(code)
    if mistakes := sorted(checker.mistakes)[:_MOST_MISTAKES]:
        (line, first), *others = mistakes
        raise ScriptFailure("\n".join([first, *(f"Line {at}: {mistake}" for at, mistake in others)]), line)


class _Checker:
    def __init__(self, agent: str | None, catalog: LiveCatalog) -> None:
        self.mistakes: set[tuple[int, str]] = set()
        self._agent = agent
        self._catalog = catalog
        self._may_catch_errors = False
        self._has_rechecked = False
        self._checks: dict[str, ArgumentCheck] = {}
        self._modes: dict[str, ValidationMode] = {}

    async def run(self, code: str) -> None:
        reading = await _read(code)
        self._may_catch_errors = reading.may_catch_errors
        self.mistakes.update(reading.mistakes)
        for call in reading.calls:
            if len(self.mistakes) >= _MOST_MISTAKES:
                return
            try:
                if mistake := await self._mistake_in(call):
                    self.mistakes.add((call.line, mistake))
            except BrokerUnavailable:  # the script waits that out at its step
                return

    async def _mistake_in(self, call: WrittenCall) -> str | None:
        try:
            given = _SIGNATURES[call.function].bind(*call.positional, **call.named).arguments
        except TypeError:
            given = {}
        name, arguments = given.get("name"), given.get("arguments")
        if not isinstance(name, str) or not (isinstance(arguments, dict | None) or arguments == UNKNOWN):
            return f"{call.function}() takes a tool's name, and a dict of its arguments."
        if name in (UNKNOWN, SKILL_TOOL, RUN_SCRIPT):
            return None
        current = await self._catalog.fresh()
        if not current.find(self._agent, name) and not self._has_rechecked:
            current, self._has_rechecked = await self._catalog.fresh(recheck=True), True
        if tool := current.find(self._agent, name):
            return None if arguments == UNKNOWN else await self._misfit(tool, arguments or {})
        expects_errors = self._may_catch_errors or call.function == "try_call"
        return await anyio.to_thread.run_sync(self._why_missing, current, name, expects_errors, limiter=_ONE_AT_A_TIME)

    def _why_missing(self, current: FleetCatalog, name: str, expects_errors: bool) -> str | None:
        """A hidden tool gets the same words as one that doesn't exist. A script may be written to handle a denial."""
        if current.find_unlisted(self._agent, name):
            return None
        refusal = current.refusal(self._agent, name)
        if not isinstance(refusal, UnknownTool) and (expects_errors or not isinstance(refusal, Denied)):
            return None
        nearest = suggest(name, (tool.name for tool in current.tools_of(self._agent, for_models=True)))
        return f"No tool is named {name[:200]!r}, or it is denied to this agent.{nearest}"

    async def _misfit(self, tool: Tool, arguments: dict[str, Any]) -> str | None:
        if tool.name not in self._checks:
            as_offered = msgspec.structs.replace(tool, reshaping=None)
            self._checks[tool.name] = ArgumentCheck(as_offered, await self._mode_of(tool.server))
        if tool.reshaping:
            arguments = tool.reshaping.without_fixed(arguments)
            arguments = arguments if UNKNOWN in arguments else tool.reshaping.with_defaults(arguments)
        check = self._checks[tool.name]
        faults = await anyio.to_thread.run_sync(_certain_faults, check, arguments, limiter=_ONE_AT_A_TIME)
        return check.describe(faults) if faults else None

    async def _mode_of(self, server: str) -> ValidationMode:
        """The most lenient `validate` of its workers. Where each user has their own connection, schemas may differ."""
        if server not in self._modes:
            _, replicas = await read_reports(self._catalog.link, server)
            modes = {each.validation for each in replicas if each.state is not ServerState.REMOVED}
            is_unsure = not modes or "off" in modes or server in self._catalog.manifest.user_needs
            self._modes[server] = "off" if is_unsure else "lenient" if "lenient" in modes else "strict"
        return self._modes[server]


async def _read(code: str) -> Reading:
    """Python's parser holds the interpreter's lock, so on a thread it would stall all of the worker's calls too."""
    if len(code) <= _LONGEST_READ_HERE:
        return source.read(code, FUNCTIONS)
    try:
        done = await anyio.run_process([sys.executable, "-I", "-S", source.__file__, *FUNCTIONS], input=code.encode())
    except (OSError, CalledProcessError) as error:
        log.warning("A script couldn't be checked ahead of its steps: %s", error)
        return Reading([], [], False)
    return msgspec.json.decode(done.stdout, type=Reading)


def _certain_faults(check: ArgumentCheck, arguments: dict[str, Any]) -> list[jsonschema_rs.ValidationError]:
    """The faults that no values in the place of the unknown ones would mend."""
    faults = check.faults(arguments)
    if _is_known(arguments):
        return faults
    # Another branch of a union might convert or fill in what lies inside it.
    doubted = [
        each.instance_path for each in faults if each.kind.name in ("anyOf", "oneOf") and not _is_known(each.instance)
    ]
    return [
        each
        for each in faults
        if _stands_anyway(each) and not any(path in doubted for path in _paths_to(each.instance_path))
    ]


def _stands_anyway(fault: jsonschema_rs.ValidationError) -> bool:
    value, kind = fault.instance, fault.kind.name
    if not _CONDITIONAL.isdisjoint(fault.evaluation_path) or value == UNKNOWN:
        return False
    has_more_keys = isinstance(value, dict) and UNKNOWN in value
    return _is_known(value) or kind == "type" or (kind in _OF_THE_OUTLINE and not has_more_keys)


def _paths_to(path: list[str | int]) -> Iterator[list[str | int]]:
    return (path[:length] for length in range(len(path) + 1))


def _is_known(value: object) -> bool:
    return _UNKNOWN_IN_JSON not in msgspec.json.encode(value)
