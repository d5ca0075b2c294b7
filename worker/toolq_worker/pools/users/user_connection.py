"""One user's connection to a server, and the calls that wait for a slot on it."""

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import anyio

from toolq_core.errors import LoginRequired, root_cause
from toolq_worker.mcp.interface import ReconnectNow
from toolq_worker.pools.connector import Credentials
from toolq_worker.pools.pooled_connection import PooledConnection
from toolq_worker.pools.users.accounts import Account, MustWait

log = logging.getLogger("toolq.worker")

# After this long, a call that waits behind others goes back to Redis, since another worker may have room for it.
_LONGEST_WAIT_SECONDS = 5.0
_HEAD_START_SECONDS = 0.1  # of the other workers


class UserConnection:
    """It exists from when a call wants it, is opened when there is room, and is replaced rather than reconnected."""

    def __init__(
        self,
        account: Account,
        on_tools: Callable[[Credentials, PooledConnection], None],
        on_close: Callable[["UserConnection"], None],
    ) -> None:
        self.account = account
        self.pooled: PooledConnection | None = None
        self.calls = 0  # that have a slot, or wait for one
        self.wanted_since = self.idle_since = time.monotonic()
        self.connected_at = math.inf
        self.is_closing = False
        self._on_tools = on_tools
        self._on_close = on_close
        self._concurrency = account.connector.launch.settings.concurrency
        self._waiting: deque[asyncio.Future[PooledConnection | Exception]] = deque()
        self._is_starting = False
        self._scope = anyio.CancelScope()
        self._closing = asyncio.Event()

    async def run(self) -> None:
        """Opens the connection, and returns when it has closed and its process has ended."""
        self._is_starting = True
        try:
            with self._scope:
                await self.account.connector.connect(self._serve, self._tools_changed)
        except Exception as error:
            self._fail(root_cause(error))

    def close(self, refusal: LoginRequired | None = None) -> None:
        """Lets the calls in flight finish. Those that wait go back to Redis, or fail with the refusal."""
        if self.is_closing:
            return
        self.is_closing = True
        self._closing.set()
        if not self.pooled:
            self._scope.cancel()
        while self._waiting:
            if not (waiter := self._waiting.popleft()).done():
                waiter.set_result(refusal or MustWait("its user's connection closed"))
        self._on_close(self)

    async def occupy(self) -> PooledConnection:
        """Waits for a slot. Raises `MustWait` or `LoginRequired` if the call won't get one here."""
        if self.pooled:
            self.pooled.rest.end()
        waiter: asyncio.Future[PooledConnection | Exception] = asyncio.get_running_loop().create_future()
        self._waiting.append(waiter)
        self._give_slots()
        try:
            while not waiter.done():
                await asyncio.wait([waiter], timeout=_LONGEST_WAIT_SECONDS)
                if not waiter.done() and not self._is_starting:
                    cause = "its user's connection was busy" if self.pooled else "the worker was at its users.max"
                    raise MustWait(cause, _HEAD_START_SECONDS)
        except BaseException:
            with suppress(ValueError):
                self._waiting.remove(waiter)
            if waiter.done() and isinstance(waiter.result(), PooledConnection):
                self.vacate()
            raise
        if isinstance(outcome := waiter.result(), Exception):
            raise outcome
        return outcome

    def vacate(self) -> None:
        if self.pooled:
            self.pooled.vacate()
            self._give_slots()

    def rest(self) -> None:
        """Puts off its probes and its listings until its next call."""
        if self.pooled:
            self.pooled.rest.begin()

    async def _serve(self, pooled: PooledConnection) -> None:
        async def watch() -> None:
            try:
                await pooled.serve()
            except Exception as error:
                self._fail(root_cause(error))

        self.pooled, self.connected_at, self._is_starting = pooled, time.monotonic(), False
        self.account.is_refused = False
        pooled.on_status = self._give_slots
        pooled.connection.ended.add_done_callback(lambda ended: self._fail(ended.result()))
        self._tools_changed(pooled)
        self._give_slots()
        if not self.calls:
            self.rest()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(watch)
            await self._closing.wait()
            await pooled.retire()
            tasks.cancel_scope.cancel()

    def _tools_changed(self, pooled: PooledConnection) -> None:
        if not self.is_closing:
            self._on_tools(self.account.credentials, pooled)

    def _give_slots(self) -> None:
        while self._waiting and (pooled := self.pooled) and pooled.is_open and pooled.busy < self._concurrency:
            pooled.occupy()
            self._waiting.popleft().set_result(pooled)

    def _fail(self, error: BaseException) -> None:
        if self.is_closing:
            return
        account = self.account
        if isinstance(error, LoginRequired):
            account.is_refused = True
            self.close(LoginRequired(account.connector.launch.clean(error.message)))
            return
        if not isinstance(error, ReconnectNow):
            cause = account.note_failure(error, lasted=time.monotonic() - self.connected_at)
            log.warning("%s: the connection of user %r failed: %s", account.connector.launch.name, account.user, cause)
        self.close()
