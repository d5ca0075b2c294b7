"""Opens connections to one server under one set of credentials, and lists their tools."""

import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import NamedTuple

import anyio

from toolq_config.launch import Launch
from toolq_worker.mcp.interface import Connection, Dial, Lost
from toolq_worker.pools.pooled_connection import PooledConnection
from toolq_worker.pools.tool_table import ToolTables


class Credentials(NamedTuple):
    user: str
    secrets: dict[str, str]
    login: str | None  # its id, which a refresh of its tokens keeps


@dataclass(frozen=True)
class Connector:
    launch: Launch
    dial: Dial
    tables: ToolTables

    @property
    def transport(self) -> str:
        return getattr(self.dial, "transport", self.launch.transport)

    async def connect(
        self,
        serve: Callable[[PooledConnection], Awaitable[None]],
        on_change: Callable[[PooledConnection], None] = lambda pooled: None,
        relay: Callable[[str, str | None], None] = lambda method, uri: None,
    ) -> None:
        """Opens a connection, runs `serve`, and closes it. By default, the fleet hears of none of its changes."""

        async def use(connection: Connection) -> None:
            pooled = PooledConnection(connection, self.launch, self.transport, self.tables, on_change, relay)
            await pooled.sync_tools()
            starting.deadline = math.inf
            await serve(pooled)

        seconds = self.launch.settings.startup_timeout_ms / 1000
        with anyio.move_on_after(seconds) as starting:
            await self.dial(use)
        if starting.cancelled_caught:
            raise Lost(f"it didn't start and list its tools within {seconds:g} s; see startupTimeoutMs")
