"""A server's shared connections in one worker. Each has a supervisor, and their number follows the backlog."""

import math
import time
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import NoReturn

import anyio
from anyio.abc import TaskGroup

from toolq_config.server_settings import ServerSettings
from toolq_core.fleet import ServerState
from toolq_worker.mcp.interface import NoLongerNeeded
from toolq_worker.pools.pooled_connection import PooledConnection
from toolq_worker.pools.supervisor import Supervisor

# `await connect(serve)` opens a pooled connection, runs `serve(pooled)`, and then closes the connection.
Connect = Callable[[Callable[[PooledConnection], Awaitable[None]]], Awaitable[None]]


class SharedConnections:
    def __init__(
        self,
        settings: ServerSettings,
        connect: Connect,
        on_connect: Callable[[PooledConnection], None],
        on_change: Callable[[], None],
    ) -> None:
        self.supervisors: list[Supervisor] = []
        self.reconnects = 0
        self._settings = settings
        self._bounds = settings.connection_bounds
        self._connect = connect
        self._on_connect = on_connect
        self._on_change = on_change
        self._connections: list[PooledConnection] = []
        self._tasks: TaskGroup | None = None  # None until `start`

    def __iter__(self) -> Iterator[PooledConnection]:
        return iter(self._connections)

    def __len__(self) -> int:
        return len(self._connections)

    @property
    def state(self) -> ServerState:
        if_none = ServerState.IDLE if self._tasks else ServerState.CONNECTING
        return min((each.state for each in self.supervisors), key=lambda state: state.rank, default=if_none)

    @property
    def free_slots(self) -> int:
        concurrency = self._settings.concurrency
        return sum(max(0, concurrency - pooled.busy) for pooled in self._connections if pooled.is_open)

    @property
    def may_grow(self) -> bool:
        """Whether to allow another connection. Not while one is starting or failing, as a new one would fare alike."""
        return (
            self._tasks is not None
            and len(self.supervisors) < self._bounds.max
            and all(each.state is ServerState.CONNECTED for each in self.supervisors)
        )

    def start(self, tasks: TaskGroup) -> None:
        """Opens `min` connections, and at least one, which is needed to list the tools."""
        self._tasks = tasks
        self._add(max(1, self._bounds.min))

    def grow(self, waiting: int) -> None:
        if self.may_grow and not self.free_slots:
            self._add(min(math.ceil(waiting / self._settings.concurrency), self._bounds.max - len(self.supervisors)))

    def restart(self) -> None:
        for supervisor in self.supervisors:
            supervisor.restart()
        self._add(0 if self.supervisors else 1)

    def pick(self, tool: str) -> PooledConnection | None:
        """Returns the least busy connection with a free slot, preferring those that have the tool."""
        concurrency = self._settings.concurrency
        free = [pooled for pooled in self._connections if pooled.is_open and pooled.busy < concurrency]
        if len(free) > 1:
            return min(free, key=lambda pooled: (tool not in pooled.tools.by_name, pooled.busy))
        return free[0] if free else None

    def _add(self, count: int) -> None:
        reconnect, retry_ms = self._settings.reconnect, self._settings.retry_disabled_after_ms
        for _ in range(count):
            if self._tasks:
                supervisor = Supervisor(self._attempt, reconnect, retry_ms, self._on_change, self._has_spare)
                self.supervisors.append(supervisor)
                self._tasks.start_soon(self._supervise, supervisor)

    def _has_spare(self) -> bool:
        """Whether the pool can do without a connection that has failed."""
        return len(self.supervisors) > self._bounds.min and any(pooled.is_open for pooled in self._connections)

    async def _supervise(self, supervisor: Supervisor) -> None:
        await supervisor.run()
        self.supervisors.remove(supervisor)
        self._add(self._bounds.min - len(self.supervisors))  # another may have failed while this one closed
        self._on_change()

    async def _attempt(self, connected: Callable[[], bool]) -> None:
        async def serve(pooled: PooledConnection) -> None:
            self._connections.append(pooled)
            try:
                pooled.on_status = partial(self._on_status, pooled)
                self._on_connect(pooled)
                self._compare_tools(pooled)
                self.reconnects += connected()
                async with anyio.create_task_group() as tasks:
                    if self._bounds.min < self._bounds.max:
                        tasks.start_soon(self._close_when_idle, pooled)
                    await pooled.serve()
            finally:
                self._connections.remove(pooled)
                self._on_change()

        await self._connect(serve)

    def _on_status(self, pooled: PooledConnection) -> None:
        self._compare_tools(pooled)
        self._on_change()

    def _compare_tools(self, pooled: PooledConnection) -> None:
        """Has the connections whose tools differ from this one's list them again, since theirs may be out of date."""
        for other in self._connections:
            if other.tools.published.digest != pooled.tools.published.digest:
                other.doubt_tools()

    async def _close_when_idle(self, pooled: PooledConnection) -> NoReturn:
        idle_seconds = self._bounds.idle_ms / 1000
        while True:
            left = pooled.idle_since + idle_seconds - time.monotonic()
            if left <= 0 and pooled.is_open and sum(each.is_open for each in self._connections) > self._bounds.min:
                await pooled.retire()
                raise NoLongerNeeded
            await anyio.sleep(left if 0 < left < idle_seconds else idle_seconds)
