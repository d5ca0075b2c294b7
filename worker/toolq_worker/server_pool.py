"""One server's supervised connections in one worker, and the credit that their free slots give."""

import asyncio
import math
import time
from collections.abc import Callable
from functools import partial
from typing import NoReturn, Protocol

import anyio

from toolq_broker.catalog import ToolList
from toolq_broker.wakeup import Wakeup
from toolq_config.launch import Launch
from toolq_core.errors import ServerUnavailable
from toolq_core.fleet import Replica, ServerState
from toolq_core.limits import Limits
from toolq_core.text import Masker, one_line
from toolq_worker.connection import Connection, Dial, Lost
from toolq_worker.line import Line
from toolq_worker.mcp_connection import Dialer
from toolq_worker.native import Toolbox, dial_native
from toolq_worker.supervisor import Supervisor
from toolq_worker.warden import Warden

_FORWARDED = ("resources", "prompts", "completions")
_WATCHED_RECHECK_SECONDS = 10.0


class StartupFailure(ServerUnavailable):
    """A server with `failOnStartupError` didn't start."""


class Surroundings(Protocol):
    """What a pool needs from its worker."""

    name: str
    limits: Limits
    warden: Warden

    def pool_changed(self, server: str) -> None: ...

    def server_said(self, server: str, line: str) -> None: ...

    def server_announced(self, server: str, method: str, uri: str | None) -> None: ...

    async def watched_resources(self, server: str) -> frozenset[str]: ...


class ServerPool:
    def __init__(self, launch: Launch, worker: Surroundings, toolbox: Toolbox | None, *, at_startup: bool) -> None:
        settings = launch.settings
        self.launch = launch
        self.mask = Masker(launch.secrets)
        self.closed = asyncio.Event()
        self.watched_changed = Wakeup()
        # Calls that were in flight when a connection died go again one at a time, so that the one which
        # kills the server doesn't use up the attempts of the others.
        self.suspects = asyncio.Lock()
        self._worker = worker
        self._must_start = at_startup and settings.fail_on_startup_error
        self._dial: Dial = (
            partial(dial_native, launch, toolbox)
            if launch.transport == "python"
            else Dialer(launch, worker.warden, lambda: worker.limits, self._log)
        )
        self._supervisors = [
            Supervisor(self._attempt, settings.reconnect, settings.retry_disabled_after_ms, self._on_supervisor_change)
            for _ in range(settings.connections)
        ]
        self._lines: list[Line] = []
        self._latest: Line | None = None  # the one that listed its tools last
        self._paused_until = 0.0
        self._restarting = 0
        self._retiring = asyncio.Event()

    @property
    def slots(self) -> int:
        return len(self._lines) * self.launch.settings.concurrency

    @property
    def credit(self) -> int:
        if self._retiring.is_set() or time.monotonic() < self._paused_until:
            return 0
        concurrency = self.launch.settings.concurrency
        return sum(max(0, concurrency - line.busy) for line in self._lines if line.is_open)

    def pick(self, tool: str) -> Line | None:
        """The least busy line with a free slot, and one that has the tool if any does."""
        concurrency = self.launch.settings.concurrency
        free = [line for line in self._lines if line.is_open and line.busy < concurrency]
        if self._retiring.is_set() or not free:
            return None
        return free[0] if len(free) == 1 else min(free, key=lambda line: (tool not in line.offers.by_name, line.busy))

    def has(self, tool: str) -> bool:
        return any(tool in line.offers.by_name for line in self._lines)

    def pause(self, seconds: float) -> None:
        self._paused_until = max(self._paused_until, time.monotonic() + seconds)
        asyncio.get_running_loop().call_later(seconds + 0.01, self._worker.pool_changed, self.launch.name)

    def retire(self) -> None:
        """Takes no more calls, and closes once those in flight have finished."""
        self._retiring.set()
        self._worker.pool_changed(self.launch.name)

    async def restart(self) -> None:
        self._restarting += 1
        self._worker.pool_changed(self.launch.name)
        await self._retire_lines()
        self._restarting -= 1
        for supervisor in self._supervisors:
            supervisor.restart()

    async def run(self, predecessor: "ServerPool | None") -> None:
        try:
            if predecessor:
                await predecessor.closed.wait()
            async with anyio.create_task_group() as tasks:
                for supervisor in self._supervisors if not self._retiring.is_set() else ():
                    tasks.start_soon(supervisor.run)
                tasks.start_soon(self._follow_watched)
                await self._retiring.wait()
                await self._retire_lines()
                tasks.cancel_scope.cancel()
        finally:
            self.closed.set()

    def report(self) -> tuple[Replica, ToolList | None]:
        best = min(self._supervisors, key=lambda supervisor: supervisor.state.rank)
        latest = self._latest
        offers = latest.offers if latest else None
        problems = (*latest.offers.problems, *filter(None, [latest.list_error])) if latest else ()
        error = next(filter(None, (supervisor.last_error for supervisor in (best, *self._supervisors))), None)
        return Replica(
            self.launch.name,
            self._worker.name,
            ServerState.DRAINING if self._retiring.is_set() or self._restarting else best.state,
            transport=self._transport,
            identity=self.launch.identity,
            digest=offers.published.digest if offers else None,
            tools=len(offers.by_name) if offers else 0,
            protocol=latest.connection.protocol if latest else None,
            connections=len(self._lines),
            slots=self.slots,
            pids=tuple(line.connection.pid for line in self._lines if line.connection.pid),
            attempt=best.failures,
            next_retry=best.next_retry,
            last_error=error and self.clean(error),
            problems=tuple(map(self.clean, problems)),
            capabilities=tuple(kind for kind in _FORWARDED if latest and kind in latest.connection.capabilities),
            instructions=latest.connection.instructions if latest else None,
            terms=self.launch.settings.terms,
        ), offers.published if offers else None

    def clean(self, text: str) -> str:
        """What came from or about the server, made fit for Redis and the logs."""
        return one_line(self.mask(text), 1000)

    @property
    def _transport(self) -> str:
        return getattr(self._dial, "transport", self.launch.transport)

    async def _attempt(self, connected: Callable[[], None]) -> None:
        async def use(connection: Connection) -> None:
            relay = partial(self._worker.server_announced, self.launch.name)
            line = Line(connection, self.launch, self._transport, self._on_line_change, relay)
            await line.sync_tools()
            starting.deadline = math.inf
            self._lines.append(line)
            self._latest, self._must_start = line, False
            try:
                connected()
                self.watched_changed.set()
                await line.serve()
            finally:
                self._lines.remove(line)
                self._worker.pool_changed(self.launch.name)

        seconds = self.launch.settings.startup_timeout_ms / 1000
        with anyio.move_on_after(seconds) as starting:
            await self._dial(use)
        raise Lost(f"it didn't start and list its tools within {seconds:g} s; see startupTimeoutMs")

    async def _follow_watched(self) -> NoReturn:
        while True:
            await self.watched_changed.wait(_WATCHED_RECHECK_SECONDS)
            if lines := [line for line in self._lines if "resources" in line.connection.capabilities]:
                uris = await self._worker.watched_resources(self.launch.name)
                with anyio.move_on_after(_WATCHED_RECHECK_SECONDS):
                    await asyncio.gather(*(line.connection.watch(uris) for line in lines))

    async def _retire_lines(self) -> None:
        await asyncio.gather(*(line.retire() for line in self._lines))

    def _on_line_change(self, line: Line) -> None:
        self._latest = line
        self._worker.pool_changed(self.launch.name)

    def _on_supervisor_change(self) -> None:
        errors = [supervisor.last_error for supervisor in self._supervisors if supervisor.last_error]
        if self._must_start and errors:
            raise StartupFailure(f"Server {self.launch.name!r} didn't start: {self.clean(errors[0])}")
        if all(supervisor.state is ServerState.DISABLED for supervisor in self._supervisors):
            self._latest = None
        self._worker.pool_changed(self.launch.name)

    def _log(self, text: str) -> None:
        self._worker.server_said(self.launch.name, self.mask(text))
