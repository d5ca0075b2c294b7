"""What a pool needs from a connection to a server, and the ways in which a request can fail."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Protocol

import msgspec

from toolq_config.launch import Launch
from toolq_config.tool_settings import ToolSettings
from toolq_core.calls import CallContext, State
from toolq_core.errors import LoginRequired, ToolqError
from toolq_core.tools import Tool
from toolq_core.wakeup import Wakeup
from toolq_worker.mcp.conversation import Conversation


class ServerRequest(msgspec.Struct, frozen=True):
    method: str
    tool: Tool  # as its server lists it
    arguments: bytes  # for a method other than tools/call, its params
    context: CallContext
    conversation: Conversation


class Unsent(Exception):
    """The tool didn't run, so the call can be requeued. If the server keeps refusing, it fails with `refusal`."""

    def __init__(self, cause: str, refusal: ToolqError | None = None) -> None:
        super().__init__(cause)
        self.refusal = refusal


class Unreachable(Unsent):
    """No connection could be made, or no token could be had."""


class IssuerDown(Unreachable):
    """A login's token can't be refreshed for now. The server itself may be well."""


class NeedsLogin(LoginRequired):
    """`await until_changed()` returns when the login is no longer as it was when this was raised."""

    def __init__(self, message: str, until_changed: Callable[[], Awaitable[object]]) -> None:
        super().__init__(message)
        self.until_changed = until_changed


def refused_secret(launch: Launch) -> LoginRequired:
    """The error for an HTTP 401 on a user's own connection."""
    return LoginRequired(
        f"Server {launch.name!r} answered HTTP 401 to the credentials of user {launch.user!r}. They must set new ones."
    )


class Lost(Exception):
    """The request may have reached the server, and no answer will come."""


class Suspended(BaseException):
    """The call has saved a checkpoint and gone back to Redis, where it waits for its steps.

    Like a cancellation, it is no `Exception`, so that a hook doesn't take it for a failure.
    """

    def __init__(self, state: State | None) -> None:
        self.state = state

    async def recorded(self) -> State | None:
        return self.state


class ReconnectNow(Exception):
    """The connection has ended through no fault of the server's, and another should be made at once."""


class NoLongerNeeded(Exception):
    """The connection has been idle, and its pool can do without it."""


class Connection(Protocol):
    protocol: str | None
    pid: int | None
    declared: Mapping[str, ToolSettings]  # what a Python tool's decorator says about it
    capabilities: dict[str, Any]
    instructions: str | None
    tools_changed: Wakeup
    tools_ttl_ms: float | None  # how long the latest tool list stays fresh, if the server said so
    on_change: Callable[[str, str | None], None]  # a notification's method, and the URI that it names
    ended: asyncio.Future[Exception]

    @property
    def answered_at(self) -> float:
        """When the server last served a request, on the monotonic clock. Errors and notifications don't count."""

    async def list_tools(self) -> list[Any]:
        """Returns the tool definitions from all pages. It raises rather than return a partial list."""

    async def watch(self, uris: frozenset[str]) -> None:
        """Subscribes to updates of these resources, and unsubscribes from all others."""

    async def call(self, request: ServerRequest) -> bytes:
        """Returns the result as JSON, or raises `Unsent`, `Lost` or a `ToolqError`. Cancelling it tells the server."""

    async def probe(self) -> None:
        """Returns when the server has shown that it still serves this connection, and raises if it refuses."""


# `await dial(use)` opens a connection, runs `use(connection)`, and then closes the connection.
Dial = Callable[[Callable[[Connection], Awaitable[None]]], Awaitable[None]]
