"""Lists a server's tools once, outside any fleet, for `toolq check --connect`."""

import math
from typing import Any

import anyio

from toolq_config.launch import Launch
from toolq_core.limits import Limits
from toolq_worker.mcp.dialer import Dialer
from toolq_worker.mcp.interface import Connection, Lost
from toolq_worker.mcp.python_tools import definitions_of
from toolq_worker.process.warden import Warden


async def list_tools_once(launch: Launch, limits: Limits) -> list[Any]:
    """Starts or reaches the server, with no stored login, and returns its definitions. It calls no tool."""
    if launch.transport == "python":
        return definitions_of(launch)
    definitions: list[Any] = []

    async def use(connection: Connection) -> None:
        definitions.extend(await connection.list_tools())
        starting.deadline = math.inf

    seconds = launch.settings.startup_timeout_ms / 1000
    with Warden() as warden, anyio.move_on_after(seconds) as starting:
        await Dialer(launch, warden, lambda: limits, lambda line: None, None)(use)
    if starting.cancelled_caught:
        raise Lost(f"it didn't start and list its tools within {seconds:g} s; see startupTimeoutMs")
    return definitions
