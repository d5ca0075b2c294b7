"""The server `scripts` as a `Connection`, so that a pool treats it like any other."""

import asyncio
import sys
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from typing import Any

import anyio
import msgspec
from pydantic_monty import AsyncMonty

from toolq_broker.backend.redis_backend import RedisBackend
from toolq_broker.credentials.keyring import Keyring
from toolq_broker.delivery.checkpoints import Checkpoints
from toolq_broker.redis.link import Link
from toolq_config.script_settings import ScriptSettings
from toolq_config.tool_settings import ToolSettings
from toolq_core.calls import TOOLS_CALL
from toolq_core.errors import InvalidArguments
from toolq_core.wakeup import Wakeup
from toolq_worker.mcp.interface import Connection, ServerRequest
from toolq_worker.scripts.definition import definition
from toolq_worker.scripts.execution import Execution

_NEVER_SECONDS = 366 * 86_400  # the sandbox's CPU clock wants a limit on wall time, and an execution has its own


class ScriptConnection:
    protocol: str | None = None
    pid: int | None = None
    tools_ttl_ms: float | None = None

    def __init__(self, settings: ScriptSettings, sandboxes: AsyncMonty, fleet: RedisBackend, keyring: Keyring) -> None:
        self.capabilities: dict[str, Any] = {}
        self.instructions: str | None = None
        self.tools_changed = Wakeup()
        self.on_change: Callable[[str, str | None], None] = lambda method, uri: None
        self.ended: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()
        # A script goes on after a crash, but a second call would repeat its steps.
        self.declared: Mapping[str, ToolSettings] = {"run": ToolSettings(risk=settings.risk, repeatable=False)}
        self._settings = settings
        self._sandboxes = sandboxes
        self._fleet = fleet
        self._keyring = keyring

    @property
    def answered_at(self) -> float:
        return time.monotonic()

    async def list_tools(self) -> list[Any]:
        return [definition(self._settings)]

    async def watch(self, uris: frozenset[str]) -> None:
        pass

    async def call(self, request: ServerRequest) -> bytes:
        if request.method != TOOLS_CALL:
            raise InvalidArguments(f"Scripts have no {request.method}.")
        delivery, scope = request.conversation.delivery, request.conversation.scope
        code = msgspec.json.decode(request.arguments)["code"]
        # The execution keeps the call's clock, which stands still while the script waits.
        timeout, scope.deadline = scope.deadline - anyio.current_time(), float("inf")
        try:
            execution = Execution(self._settings, self._fleet, Checkpoints(delivery, self._keyring), timeout)
            return msgspec.json.encode(await execution.run(self._sandboxes, code))
        finally:
            scope.deadline = anyio.current_time() + timeout  # for the hooks that follow

    async def probe(self) -> None:
        pass


@asynccontextmanager
async def open_connection(settings: ScriptSettings, link: Link, keyring: Keyring) -> AsyncIterator[Connection]:
    fleet = RedisBackend(link)
    sandboxes = AsyncMonty(
        min_processes=0,
        max_processes=settings.concurrency,
        execution_clock="cpu" if sys.platform == "linux" else "wall",
        request_timeout=_NEVER_SECONDS,
    )
    await sandboxes.__aenter__()
    try:
        yield ScriptConnection(settings, sandboxes, fleet, keyring)
    finally:
        with anyio.CancelScope(shield=True):
            await fleet.listener.aclose()  # the link is the worker's
            await sandboxes.__aexit__(None, None, None)
