"""Opens a server's connections, with the fallbacks that it turns out to need."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

import anyio
from anyio.abc import TaskGroup

from toolq_config.launch import Launch
from toolq_core.errors import root_cause
from toolq_core.limits import Limits
from toolq_core.loops import keep_running
from toolq_worker.mcp.client import MODERN, DiedOnDiscover, McpConnection
from toolq_worker.mcp.interface import Connection, Dial
from toolq_worker.mcp.jsonrpc import Peer
from toolq_worker.mcp.loop_share import LoopShare
from toolq_worker.mcp.oauth import load_sdk
from toolq_worker.mcp.oauth.login import Login
from toolq_worker.mcp.transports import WrongEndpoint, load_transport
from toolq_worker.process.warden import Warden

if TYPE_CHECKING:
    from toolq_worker.mcp.oauth.bearer import Bearer

_LEGACY_CLOSE_SECONDS = 5.0
_OTHER_TRANSPORT = {"streamable-http": "sse", "sse": "streamable-http"}


class Dialer:
    """Makes a fresh peer and transport for each attempt, and remembers which fallbacks the server needed."""

    def __init__(
        self,
        launch: Launch,
        warden: Warden,
        limits: Callable[[], Limits],
        log: Callable[[str], None],
        login: Login | None,
    ) -> None:
        self.transport = launch.transport
        self._launch = launch
        self._warden = warden
        self._limits = limits
        self._log = log
        self._login = login
        self._share = LoopShare()
        self._initialize_first = False
        self._parent: Dialer | None = None

    def for_user(self, launch: Launch, log: Callable[[str], None], login: Login | None) -> "Dialer":
        """A dialer with one user's credentials. It shares only the fallbacks that have led to a connection."""
        dialer = Dialer(launch, self._warden, self._limits, log, login)
        dialer.transport, dialer._initialize_first, dialer._parent = self.transport, self._initialize_first, self
        return dialer

    async def __call__(self, use: Callable[[Connection], Awaitable[None]]) -> None:
        """Connects and runs `use`, trying once more if a fallback applies.

        A server that dies on `server/discover` gets `initialize` first. A URL that rejects Streamable HTTP gets SSE,
        and the other way round, unless the config names its transport. Raises `LoginRequired` if it lacks a login.
        """
        try:
            await self._dial(use)
            return
        except Exception as error:
            cause = root_cause(error)
            is_guessed = self._launch.settings.transport is None
            if isinstance(cause, DiedOnDiscover):
                self._initialize_first = True
            elif isinstance(cause, WrongEndpoint) and is_guessed and self.transport in _OTHER_TRANSPORT:
                self.transport = _OTHER_TRANSPORT[self.transport]
            else:
                raise
        try:
            await self._dial(use)
        except Exception as error:
            if isinstance(root_cause(error), WrongEndpoint):
                self.transport = self._launch.transport
            raise

    async def _dial(self, use: Callable[[Connection], Awaitable[None]], *, is_legacy: bool = False) -> None:
        peer = Peer(self._limits, self._log, self._share)
        open_transport = await load_transport(self.transport)
        bearer = await _open_bearer(self._login, peer) if self._login else None
        async with open_transport(self._launch, peer, self._warden, bearer), anyio.create_task_group() as tasks:
            over_http = self.transport == "streamable-http"
            connection = McpConnection(peer, over_http=over_http, questions=self._launch.settings.questions)
            if over_http and not is_legacy:
                # A session's state may be in the legacy connection, and then a new one can't take its place.
                on_end = peer.end if self._launch.settings.sessions else lambda _: None
                connection.legacy = _LegacyConnection(partial(self._dial, is_legacy=True), tasks, on_end).get
            try:
                initialize_first = is_legacy or self._initialize_first or self.transport == "sse"
                startup_seconds = self._launch.settings.startup_timeout_ms / 1000
                await connection.handshake(initialize_first=initialize_first, startup_seconds=startup_seconds)
                if parent := self._parent:
                    parent.transport, parent._initialize_first = self.transport, self._initialize_first  # noqa: SLF001
                tasks.start_soon(connection.listen)
                if bearer and not self._launch.user:  # a user's own login is read before each call
                    tasks.start_soon(keep_running, f"{self._launch.name}: watching a login", bearer.watch)
                await use(connection)
            finally:
                peer.drop("its connection was closed")
            tasks.cancel_scope.cancel()


async def _open_bearer(login: Login, peer: Peer) -> "Bearer":
    await load_sdk()
    from toolq_worker.mcp.oauth.bearer import Bearer

    return await Bearer.open(login, peer.end)


class _LegacyConnection:
    """A second connection, on a 2025 revision, to an HTTP server that also speaks the 2026 one.

    A tool written for 2025 can ask questions only on such a connection, so 2025 callers that take questions use it.
    """

    def __init__(self, dial: Dial, tasks: TaskGroup, on_end: Callable[[Exception], None]) -> None:
        self._dial = dial
        self._on_end = on_end
        self._tasks = tasks
        self._opening: asyncio.Future[Connection | None] | None = None

    async def get(self) -> Connection | None:
        """Returns the connection, opening it on first use. None if the server speaks only 2026, or is unreachable."""
        if self._opening is None:
            self._opening = asyncio.get_running_loop().create_future()
            self._tasks.start_soon(self._hold, self._opening)
        return await asyncio.shield(self._opening)

    async def _hold(self, opening: asyncio.Future[Connection | None]) -> None:
        async def use(connection: Connection) -> None:
            opening.set_result(None if connection.protocol == MODERN else connection)
            if connection.protocol != MODERN:
                self._on_end(await asyncio.shield(connection.ended))
                self._opening = None
                await anyio.sleep(_LEGACY_CLOSE_SECONDS)  # for the requests that are still under way

        try:
            with suppress(Exception):
                await self._dial(use)
        finally:
            if not opening.done():
                self._opening = None
                opening.set_result(None)
