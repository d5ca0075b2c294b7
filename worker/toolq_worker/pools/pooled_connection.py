"""One live connection in a pool: its tools, its calls in flight, and its health."""

import asyncio
import math
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

import anyio

from toolq_config.launch import Launch
from toolq_core.errors import describe, root_cause
from toolq_worker.mcp.interface import Connection, Lost
from toolq_worker.mcp.rate_limits import asked_wait
from toolq_worker.pools.health import HealthWatch
from toolq_worker.pools.rest import Rest
from toolq_worker.pools.tool_table import ToolSource, ToolTable, ToolTables

_RETRY_SECONDS = 5.0
_SHORTEST_TTL_MS = 1000
_TTL_PER_LISTING = 10  # however short its `ttlMs`, a server spends at most a tenth of its time on listing
_TOOLS_CHANGED = "notifications/tools/list_changed"


class PooledConnection:
    tools: ToolTable

    def __init__(
        self,
        connection: Connection,
        launch: Launch,
        transport: str,
        tables: ToolTables,
        on_change: Callable[["PooledConnection"], None],
        relay: Callable[[str, str | None], None],
    ) -> None:
        self.connection = connection
        self.busy = 0  # calls in flight
        self.idle_since = time.monotonic()  # infinite while it has calls
        self.list_error: str | None = None
        self.listing_seconds = 0.0  # the quickest listing so far, as others may have waited behind a call
        self.on_status: Callable[[], None] = lambda: None  # its health or its tools have changed
        self.rest = Rest(lambda: self.on_status())
        self.mask, self.clean = launch.mask, launch.clean
        self.launch = launch
        self._tables = tables
        self._doubted_at = -math.inf
        self._transport = transport
        self._on_change = on_change
        self._relay = relay
        self._has_announced_tools = False
        connection.on_change = self._on_notification
        self._retired = False
        self._fingerprint = b""  # of what `tools` was built from
        self._health = HealthWatch(connection, launch.settings.health_check, self, lambda: self.on_status())
        self._idle = asyncio.Event()
        self._idle.set()

    @property
    def is_open(self) -> bool:
        """Whether it can take a call now."""
        return not (self._retired or self._health.is_in_doubt or self.rest.overdue or self.connection.ended.done())

    @property
    def instructions(self) -> str | None:
        """The server's own, for every caller to read."""
        return self.connection.instructions and self.launch.user_mask(self.connection.instructions)

    @property
    def is_over(self) -> bool:
        """Whether it will never take a call again. One whose health is in doubt is neither open nor over."""
        return self._retired or self.connection.ended.done()

    def occupy(self) -> None:
        self.busy += 1
        self.idle_since = math.inf
        self._idle.clear()

    def vacate(self) -> None:
        self.busy -= 1
        if not self.busy:
            self.idle_since = time.monotonic()
            self._idle.set()

    async def until_idle(self) -> None:
        """Returns when no call is in flight."""
        await self._idle.wait()

    async def retire(self) -> None:
        """Takes no more calls, and waits for those in flight."""
        self._retired = True
        await self._idle.wait()

    async def sync_tools(self, *, confirm: bool = False) -> None:
        """Lists the tools, and builds their table if they have changed.

        With `confirm`, a change counts only if a second listing shows one too. During a rolling deployment, old and
        new copies of a server take turns to answer, and the fleet's tools would otherwise flap between them.
        """
        for _ in range(2 if confirm else 1):
            started_at = time.monotonic()
            definitions = await self.connection.list_tools()
            self.listing_seconds = min(self.listing_seconds or math.inf, time.monotonic() - started_at)
            source = await ToolSource.of(definitions, self.connection.declared, self._transport, self.launch.user_mask)
            if source.fingerprint == self._fingerprint:
                return
        self.tools, self._fingerprint = await self._tables.build(source), source.fingerprint

    def doubt_tools(self) -> None:
        """Has the tools listed again soon, but only once in each period of refreshing.

        If a list differs each time, as one with a timestamp does, two connections would doubt each other without end.
        """
        period = min(self._refresh_seconds, self.launch.settings.tools_refresh_ms / 1000)
        if time.monotonic() - self._doubted_at > period:
            self._doubted_at = time.monotonic()
            self.connection.tools_changed.set()

    async def serve(self) -> None:
        """Watches the tools and the health until the connection ends. Then it waits for its calls, and raises why."""
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._follow_changes)
            tasks.start_soon(self._health.run)
            cause = await asyncio.shield(self.connection.ended)
            tasks.cancel_scope.cancel()
        await self.retire()
        raise cause

    @property
    def _refresh_seconds(self) -> float:
        refresh_ms, ttl_ms = self.launch.tools_refresh_ms, self.connection.tools_ttl_ms or math.inf
        return min(refresh_ms, max(ttl_ms, _SHORTEST_TTL_MS, _TTL_PER_LISTING * self.listing_seconds * 1000)) / 1000

    async def _follow_changes(self) -> NoReturn:
        """Lists the tools again when they change, and regularly in case they have changed unannounced.

        A burst of notifications during one listing causes just one more.
        """
        wait = self._refresh_seconds
        while True:
            await self.connection.tools_changed.wait(wait)
            before, error_before = self.tools, self.list_error
            async with self.rest.check():
                is_announced, self._has_announced_tools = self._has_announced_tools, False
                try:
                    await self._refresh_tools(is_announced=is_announced)
                    self.list_error, wait = None, self._refresh_seconds
                except Exception as error:
                    self.list_error = f"its last good tool list is kept, because a new one failed: {describe(error)}"
                    wait = max(min(_RETRY_SECONDS, self._refresh_seconds), asked_wait(root_cause(error)))
            if self.tools is not before or self.list_error != error_before:
                self._on_change(self)
                self.on_status()
            # Clients learn of a changed list from the new generation. If nothing changed, relay the notification.
            if is_announced and self.tools.published.digest == before.published.digest:
                self._relay(_TOOLS_CHANGED, None)

    async def _refresh_tools(self, *, is_announced: bool) -> None:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._limit_listing)
            if self.busy and not is_announced:
                # A single-threaded server answers this when its call has ended, and only then is it asked for more.
                with suppress(Exception):
                    await self.connection.probe()
            await self.sync_tools(confirm=not is_announced)
            tasks.cancel_scope.cancel()

    async def _limit_listing(self) -> NoReturn:
        """Raises `Lost` when a listing has taken too long, apart from the time that it may have waited for a call."""
        seconds = self.launch.settings.startup_timeout_ms / 1000
        answered_at = self.connection.answered_at
        await anyio.sleep(seconds)
        if self.busy and self.connection.answered_at == answered_at:
            await self._idle.wait()
            await anyio.sleep(seconds)
        raise Lost(f"it didn't list its tools within {seconds:g} s; see startupTimeoutMs")

    def _on_notification(self, method: str, uri: str | None) -> None:
        if method == _TOOLS_CHANGED:
            self._has_announced_tools = True
        else:
            self._relay(method, uri)
