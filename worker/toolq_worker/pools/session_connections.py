"""A stateful server's connections in one worker, one per session. Redis routes and orders each session's calls."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import anyio
from anyio.abc import TaskGroup

from toolq_broker.delivery.deliveries import SessionSlot
from toolq_broker.redis.link import Link
from toolq_config.server_settings import SessionSettings
from toolq_core.errors import BrokerUnavailable, LoginRequired, ServerUnavailable, describe, root_cause
from toolq_core.loops import keep_running
from toolq_core.wakeup import Wakeup
from toolq_worker.mcp.interface import Unsent
from toolq_worker.pools.connector import Connector, Credentials
from toolq_worker.pools.pooled_connection import PooledConnection

log = logging.getLogger("toolq.worker")

_RECHECK_SECONDS = 5.0


class SessionConnection:
    """One session's private connection. It never reconnects, because a new one wouldn't have the session's state.

    It connects when its first call uses it, since that call's user may decide with which credentials.
    """

    def __init__(self, link: Link, slot: SessionSlot, idle_seconds: float) -> None:
        self.wakeup = Wakeup()
        self.pooled: PooledConnection | None = None
        self.credentials: Credentials | None = None  # its user's, if it opened with theirs
        self._link = link
        self._slot = slot
        self._idle_seconds = idle_seconds
        self._connector: asyncio.Future[Connector] = asyncio.get_running_loop().create_future()
        self._scope = anyio.CancelScope()
        self._cause = "its worker stopped"
        self._lacks_login = False
        self._settled = asyncio.Event()  # set when connecting has succeeded or failed
        self._end_reported = asyncio.Event()
        self._lock = asyncio.Lock()

    async def run(self) -> None:
        try:
            with self._scope:
                await (await asyncio.shield(self._connector)).connect(self._serve)
        except Exception as error:
            self._cause = self._connector.result().launch.clean(describe(error))
            self._lacks_login = isinstance(root_cause(error), LoginRequired)
        self._settled.set()
        await self._report_end()

    async def end(self, cause: str) -> None:
        """Waits for the call in flight, tells Redis that the session has ended, and closes the connection."""
        self._cause = cause
        if self.pooled:
            await self.pooled.retire()
        await self._report_end()
        self._scope.cancel()

    async def end_unless_opened_with(self, credentials: Credentials | None) -> None:
        if credentials != self.credentials:
            await self.end("its user's credentials changed")

    @asynccontextmanager
    async def use(self, connector: Connector, credentials: Credentials | None) -> AsyncIterator[PooledConnection]:
        if not self._connector.done():
            self._connector.set_result(connector)
            self.credentials = credentials
        await self.end_unless_opened_with(credentials)
        await self._settled.wait()
        if self.pooled is None and self._lacks_login:
            raise LoginRequired(self._cause)
        if self.pooled is None and not self._scope.cancel_called:
            raise ServerUnavailable(f"The server didn't start for this session: {self._cause}. See `toolq logs`.")
        async with self._lock:  # the previous call may have been cancelled, and still be cleaning up
            while self.pooled and not self.pooled.is_open and not self.pooled.is_over:  # noqa: ASYNC110
                await anyio.sleep(0.05)  # a health probe is overdue; the server will soon answer or be dropped
            if self.pooled is None or self.pooled.is_over:
                await self._end_reported.wait()
                raise Unsent("its session ended")
            self.pooled.occupy()
            try:
                yield self.pooled
            finally:
                self.pooled.vacate()

    async def _report_end(self) -> None:
        try:
            await self._slot.report(self._link, self._cause)
        except BrokerUnavailable as error:  # it is reported again when the session's next call comes here
            log.error("The end of a session was not recorded: %s", error)
        self._end_reported.set()

    async def _serve(self, pooled: PooledConnection) -> None:
        async def watch_connection() -> None:
            try:
                await pooled.serve()
            except Exception as error:
                self._cause = pooled.clean(describe(error))
            await self.end(self._cause)

        self.pooled = pooled
        self._settled.set()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(watch_connection)
            await keep_running("Checking on a session", self._until_closed_or_idle, pooled)
            await self.end("it was closed")

    async def _until_closed_or_idle(self, pooled: PooledConnection) -> None:
        while True:
            left = pooled.idle_since + self._idle_seconds - time.monotonic()
            await self.wakeup.wait(min(left if left > 0 else math.inf, self._idle_seconds, _RECHECK_SECONDS))
            is_idle = time.monotonic() - pooled.idle_since >= self._idle_seconds
            cause = f"it was idle for {self._idle_seconds:g} s" if is_idle else None
            if await self._slot.report(self._link, cause, if_idle=True):
                return


class SessionConnections:
    def __init__(self, settings: SessionSettings, on_change: Callable[[], None]) -> None:
        self.open: dict[str, SessionConnection] = {}  # by connection id
        self.tasks: TaskGroup | None = None  # the pool sets this when it starts
        self._settings = settings
        self._on_change = on_change
        self._one_closed = Wakeup()

    @property
    def free_sessions(self) -> int:
        return max(0, self._settings.max - len(self.open))

    def find_or_open(self, link: Link, slot: SessionSlot, *, may_open: bool) -> SessionConnection | None:
        """Returns the session's connection, opening one if no call has been sent in the session yet.

        Returns None if it has none here and may not get one, as when its state was lost or the pool is draining.
        """
        if slot.connection_id not in self.open and slot.is_unused and may_open and self.tasks:
            self.open[slot.connection_id] = SessionConnection(link, slot, self._settings.idle_ms / 1000)
            self.tasks.start_soon(self._run, slot.connection_id)
            self._on_change()
        return self.open.get(slot.connection_id)

    def of_user(self, user: str) -> list[SessionConnection]:
        """Those that opened with this user's own credentials."""
        return [each for each in self.open.values() if each.credentials and each.credentials.user == user]

    async def all_closed(self) -> None:
        while self.open:
            await self._one_closed.wait()

    async def end_all(self, cause: str) -> None:
        await asyncio.gather(*(session.end(cause) for session in self.open.values()))

    async def _run(self, connection_id: str) -> None:
        try:
            await self.open[connection_id].run()
        finally:
            del self.open[connection_id]
            self._one_closed.set()
            self._on_change()
