"""What a pool needs from a connection to a server, and the ways in which a request can fall short."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Protocol

from toolq_broker.wakeup import Wakeup
from toolq_config.models import ToolSettings
from toolq_core.errors import ToolqError
from toolq_core.tools import Tool

OnProgress = Callable[[float, float | None, str | None], None]


class Unsent(Exception):
    """The tool didn't run, so the call may go again. `refusal` is its error, should that keep happening."""

    def __init__(self, cause: str, refusal: ToolqError | None = None) -> None:
        super().__init__(cause)
        self.refusal = refusal


class Lost(Exception):
    """The request may have reached the server, and no answer will come."""


class Renew(Exception):
    """The connection has ended through no fault of the server's, and another should be made at once."""


class Connection(Protocol):
    protocol: str | None
    pid: int | None
    declared: Mapping[str, ToolSettings]  # what a native tool's decorator says about it
    tools_changed: Wakeup
    ended: asyncio.Future[Exception]

    @property
    def heard_at(self) -> float:
        """When the server last sent anything, on the monotonic clock."""

    async def list_tools(self) -> list[Any]:
        """Every page, or an error."""

    async def call(self, tool: Tool, arguments: bytes, on_progress: OnProgress) -> bytes:
        """The result, as JSON. Cancelling it tells the server. Raises `Unsent`, `Lost` or a `ToolqError`."""

    async def probe(self) -> None:
        """Returns when the server has shown that it is alive."""


# Makes a fresh connection, hands it to its argument, and closes it when that is done.
Dial = Callable[[Callable[[Connection], Awaitable[None]]], Awaitable[None]]
