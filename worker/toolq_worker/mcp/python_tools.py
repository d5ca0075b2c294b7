"""Python functions as tools. They implement `Connection`, so a pool treats them like any MCP server."""

import asyncio
import inspect
import logging
import time
import traceback
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple, get_type_hints

import msgspec
import pydantic
import pydantic_core

from toolq_broker.redis.link import Link
from toolq_config.launch import Launch, LaunchError
from toolq_config.plugins import import_named
from toolq_config.tool_settings import ToolSettings
from toolq_core.errors import InvalidArguments, describe
from toolq_core.plugins import ToolMark
from toolq_core.results import text_block
from toolq_core.wakeup import Wakeup
from toolq_worker.mcp.interface import Connection, ServerRequest, Unsent
from toolq_worker.mcp.tool_threads import ToolThreads

log = logging.getLogger("toolq.tools")

OnThread = Callable[[Callable[[], Any]], Awaitable[Any]]


class PythonTool:
    def __init__(self, function: Callable[..., Any]) -> None:
        mark: ToolMark = getattr(function, "toolq_tool", ToolMark())
        self.name = mark.name or function.__name__
        self.declared = ToolSettings(risk=mark.risk, repeatable=mark.repeatable)
        self._function = function
        self._parameters = _parameters_model(self.name, function)
        self.definition = {
            "name": self.name,
            "description": mark.description or inspect.getdoc(function) or "",
            "inputSchema": self._parameters.model_json_schema(),
        }

    async def run(self, arguments: bytes, on_thread: OnThread, mask: Callable[[str], str]) -> dict[str, Any]:
        try:
            given = self._parameters.model_validate_json(arguments)
        except pydantic.ValidationError as error:
            fault = error.errors()[0]
            raise InvalidArguments(f"Argument `{'.'.join(map(str, fault['loc']))}`: {fault['msg']}.") from None
        fields = self._parameters.model_fields
        bound = partial(self._function, **{str(fields[name].alias): value for name, value in given})
        try:
            if inspect.iscoroutinefunction(self._function):
                value = await bound()
            else:
                value = await on_thread(bound)
            return _as_result(await value if inspect.isawaitable(value) else value)
        except Unsent:
            raise
        except (Exception, SystemExit) as error:
            if log.isEnabledFor(logging.DEBUG):
                log.debug("The tool %s raised\n%s", self.name, mask(traceback.format_exc()))
            return {"content": [text_block(f"{type(error).__name__}: {describe(error)}")], "isError": True}


def _parameters_model(name: str, function: Callable[..., Any]) -> type[pydantic.BaseModel]:
    hints = get_type_hints(function, include_extras=True)
    fields: dict[str, Any] = {}
    for index, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise TypeError(f"the tool {name} can't be given `{parameter}` by name")
        default = ... if parameter.default is parameter.empty else parameter.default
        # Use an alias, because a parameter called `schema` or `json` would clash with pydantic's own attributes.
        fields[f"p{index}"] = (hints.get(parameter.name, Any), pydantic.Field(default, alias=parameter.name))
    return pydantic.create_model(name, __config__=pydantic.ConfigDict(extra="forbid"), **fields)


def _as_result(value: object) -> dict[str, Any]:
    if value is None or isinstance(value, str):
        return {"content": [text_block("(no output)" if value is None else value)], "isError": False}
    plain = pydantic_core.to_jsonable_python(value, inf_nan_mode="null")
    return {
        "content": [text_block(msgspec.json.encode(plain).decode())],
        "structuredContent": plain if isinstance(plain, dict) else {"result": plain},
        "isError": False,
    }


class Toolbox:
    """The functions of one `python:` entry or one plugin."""

    def __init__(self) -> None:
        self.tools: dict[str, PythonTool] = {}
        self.watchers: list[Wakeup] = []

    def add(self, function: Callable[..., Any]) -> Callable[[], None]:
        """Adds a function as a tool, and returns a function that removes it."""
        tool = PythonTool(function)
        if tool.name in self.tools:
            raise ValueError(f"two tools are named {tool.name!r}")
        self._change(self.tools | {tool.name: tool})
        return lambda: self._change({name: other for name, other in self.tools.items() if other is not tool})

    def _change(self, tools: dict[str, PythonTool]) -> None:
        self.tools = tools
        for watcher in self.watchers:
            watcher.set()


class OwnConnection(NamedTuple):
    """What `python:` names in place of functions, if the server makes its own `Connection`."""

    open: Callable[[Launch, Link], AbstractAsyncContextManager[Connection]]
    definitions: Callable[[Launch], list[Any]]  # without connecting


def _load_toolbox(launch: Launch) -> Toolbox | OwnConnection:
    found = import_named(launch.settings.python or "", launch.folder)
    if isinstance(found, OwnConnection):
        return found
    functions: Iterable[Any] = [found] if callable(found) else found
    if isinstance(found, ModuleType) or not isinstance(functions, Iterable):
        functions = [member for _, member in inspect.getmembers(found) if hasattr(member, "toolq_tool")]
    toolbox = Toolbox()
    for function in dict.fromkeys(functions):
        toolbox.add(function)
    if not toolbox.tools:
        raise LaunchError(f"{launch.settings.python} has no function marked with @toolq.tool")
    return toolbox


def definitions_of(launch: Launch) -> list[Any]:
    """Imports a server's functions, and returns their definitions."""
    if isinstance(loaded := _load_toolbox(launch), OwnConnection):
        return loaded.definitions(launch)
    return [tool.definition for tool in loaded.tools.values()]


class PythonConnection:
    protocol: str | None = None
    pid: int | None = None
    tools_ttl_ms: float | None = None

    def __init__(self, toolbox: Toolbox, on_thread: OnThread) -> None:
        self.capabilities: dict[str, Any] = {}
        self.instructions: str | None = None
        self.tools_changed = Wakeup()
        self.on_change: Callable[[str, str | None], None] = lambda method, uri: None
        self.ended: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()
        self.declared: Mapping[str, ToolSettings] = {}
        self._toolbox = toolbox
        self._tools: dict[str, PythonTool] = {}
        self._on_thread = on_thread

    @property
    def answered_at(self) -> float:
        return time.monotonic()

    async def list_tools(self) -> list[Any]:
        self._tools = self._toolbox.tools
        self.declared = {name: tool.declared for name, tool in self._tools.items()}
        return [tool.definition for tool in self._tools.values()]

    async def watch(self, uris: frozenset[str]) -> None:
        pass

    async def call(self, request: ServerRequest) -> bytes:
        if request.tool.remote_name not in self._tools:
            raise InvalidArguments(f"Python tools have no {request.method}.")
        tool = self._tools[request.tool.remote_name]
        return msgspec.json.encode(await tool.run(request.arguments, self._on_thread, request.conversation.mask))

    async def probe(self) -> None:
        pass


async def dial_python(
    launch: Launch,
    link: Link,
    toolbox: Toolbox | None,
    threads: ToolThreads,
    use: Callable[[Connection], Awaitable[None]],
) -> None:
    limit = launch.settings.concurrency * launch.settings.connection_bounds.max
    # An import can hang too. It may take one more thread, so that the tools stay listed when all of theirs are hung.
    loaded = await threads.run(partial(_load_toolbox, launch), limit + 1) if toolbox is None else toolbox
    if isinstance(loaded, OwnConnection):
        async with loaded.open(launch, link) as own:
            return await use(own)
    toolbox = loaded
    connection = PythonConnection(toolbox, partial(threads.run, limit=limit))
    toolbox.watchers.append(connection.tools_changed)
    try:
        await use(connection)
    finally:
        toolbox.watchers.remove(connection.tools_changed)
