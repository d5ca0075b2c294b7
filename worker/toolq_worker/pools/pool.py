"""One server in one worker: its shared connections, its sessions, and the calls that it has room for."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from importlib.metadata import version
from typing import Any, NoReturn, Protocol

import anyio
from anyio.abc import TaskGroup

from toolq_broker.catalog.listings import Listings
from toolq_broker.catalog.reports import ToolList
from toolq_broker.credentials.vault import VaultEntry
from toolq_broker.delivery.deliveries import Capacity, SessionSlot
from toolq_broker.redis.link import Link
from toolq_config.launch import Launch
from toolq_core.errors import ServerUnavailable
from toolq_core.fleet import Replica, ServerState
from toolq_core.limits import Limits
from toolq_core.loops import keep_running
from toolq_core.wakeup import Wakeup
from toolq_worker.mcp.dialer import Dialer
from toolq_worker.mcp.interface import Dial
from toolq_worker.mcp.oauth.login import Logins
from toolq_worker.mcp.python_tools import Toolbox, dial_python
from toolq_worker.mcp.tool_threads import ToolThreads
from toolq_worker.pools.connector import Connector
from toolq_worker.pools.pooled_connection import PooledConnection
from toolq_worker.pools.reporter import Reporter
from toolq_worker.pools.session_connections import SessionConnection, SessionConnections
from toolq_worker.pools.shared_connections import SharedConnections
from toolq_worker.pools.tool_table import ToolTables
from toolq_worker.process.warden import Warden

_FORWARDED = ("resources", "prompts", "completions")
_WATCHED_RECHECK_SECONDS = 10.0
_STOPPED = "its worker stopped, or the server's config changed"
_VERSION = version("toolq")


class StartupFailure(ServerUnavailable):
    """A server with `failOnStartupError` didn't start."""


class PoolOwner(Protocol):
    """What a pool needs from its worker."""

    name: str
    limits: Limits
    link: Link
    warden: Warden
    logins: Logins
    reporter: Reporter
    listings: Listings

    def pool_changed(self, server: str) -> None: ...


class ServerPool:
    def __init__(
        self, launch: Launch, worker: PoolOwner, toolbox: Toolbox | None, threads: ToolThreads, *, at_startup: bool
    ) -> None:
        settings = launch.settings
        self.launch = launch
        self.closed = asyncio.Event()
        self.watched_changed = Wakeup()
        # Calls that were in flight when a connection died go again one at a time, so that the one which
        # kills the server doesn't use up the attempts of the others.
        self.suspects = asyncio.Lock()
        self._worker = worker
        self._threads = threads
        self._changed = partial(worker.pool_changed, launch.name)
        self._must_start = at_startup and settings.fail_on_startup_error
        dial: Dial = (
            partial(dial_python, launch, worker.link, toolbox, threads)
            if launch.transport == "python"
            else Dialer(launch, worker.warden, lambda: worker.limits, self._log, worker.logins.of(launch))
        )
        self.connector = Connector(launch, dial, ToolTables(launch))
        self.shared = SharedConnections(settings, self._connect_shared, self._on_connect, self._on_shared_change)
        self.sessions: SessionConnections | None = None
        if settings.sessions:
            self.sessions = SessionConnections(settings.sessions, self._changed)
        self._latest: PooledConnection | None = None  # the shared connection that listed its tools last
        self._paused_until = 0.0
        self._is_restart = False
        self._has_started = False
        self._call_seen: asyncio.Event | None = None  # only while `wait_for_call` waits
        self._retirement_cause = _STOPPED
        self._is_draining = False
        self._retiring = asyncio.Event()

    @property
    def slots(self) -> int:
        return len(self.shared) * self.launch.settings.concurrency

    @property
    def is_taking(self) -> bool:
        """Whether it takes new calls and sessions. Calls of sessions that are open already are taken regardless."""
        return not self._is_draining

    @property
    def has_calls(self) -> bool:
        """Whether any call is in flight, in a session or not."""
        in_sessions = [session.pooled for session in self.sessions.open.values()] if self.sessions else []
        return any(pooled and pooled.busy for pooled in (*self.shared, *in_sessions))

    @property
    def capacity(self) -> Capacity | None:
        """What the pool could start now, or None if it has no reason to ask Redis for calls."""
        if time.monotonic() < self._paused_until:
            return None
        if self._call_seen:
            return Capacity(0)
        is_taking, sessions = self.is_taking, self.sessions
        slots = self.shared.free_slots if is_taking else 0
        # A hung thread fills a slot. Once all are filled, calls are taken again, so that they fail with the cause.
        if (hung := self._threads.hung) and hung < self.slots:
            slots = max(0, slots - hung)
        free_sessions = sessions.free_sessions if sessions and is_taking and self.shared.state.is_ready else 0
        if slots or free_sessions or (sessions and sessions.open) or (is_taking and self.shared.may_grow):
            return Capacity(slots, free_sessions if sessions else None, self.launch.settings.fleet_rate)
        return None

    def backlog_seen(self, waiting: int) -> None:
        """Hears how many calls wait in the queue, after it has asked with no free slot."""
        if self._call_seen:
            self._call_seen.set()
        elif self.is_taking:
            self.shared.grow(waiting)

    async def wait_for_call(self) -> None:
        """Returns when a call is waiting in the queue. It is for a pool that hasn't started."""
        self._call_seen = asyncio.Event()
        self._changed()
        try:
            await self._call_seen.wait()
        finally:
            self._call_seen = None

    def session_for(self, link: Link, slot: SessionSlot) -> SessionConnection | None:
        return self.sessions.find_or_open(link, slot, may_open=self.is_taking) if self.sessions else None

    def has(self, tool: str) -> bool:
        return any(tool in pooled.tools.by_name for pooled in self.shared)

    def pause(self, seconds: float) -> None:
        self._paused_until = max(self._paused_until, time.monotonic() + seconds)
        asyncio.get_running_loop().call_later(seconds + 0.01, self._changed)

    def credential_changed(self, entry: VaultEntry) -> None:
        """Hears that a login or a secret was stored or removed, for any server."""

    def drain(self) -> None:
        """Takes nothing new, and goes on serving its open sessions."""
        self._is_draining = True
        self._changed()

    def retire(self, cause: str = _STOPPED) -> None:
        """Takes no more calls, and closes once those in flight have finished. Its sessions are told the cause."""
        if not self._retiring.is_set():
            self._retirement_cause = cause
        self._retiring.set()
        self.drain()

    def continue_from(self, restarted: "ServerPool") -> None:
        """Takes over the report of a pool with the same config, so that the server's tools stay listed."""
        self._is_restart, self._latest = True, restarted._latest  # noqa: SLF001
        self.shared.reconnects = restarted.shared.reconnects + len(restarted.shared)

    async def run(self, start_in_turn: Callable[[Callable[[], None]], Coroutine[Any, Any, None]]) -> None:
        """Serves until it has retired. `start_in_turn` is given a function that makes it connect."""

        def start() -> None:
            if not self._retiring.is_set():
                if self.sessions:
                    self.sessions.tasks = tasks
                self._has_started = True
                self._open_connections(tasks)

        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(start_in_turn, start)
                await self._retiring.wait()
                ending = [self.sessions.end_all(self._retirement_cause)] if self.sessions else []
                await asyncio.gather(self._close_connections(), *ending)
                tasks.cancel_scope.cancel()
        finally:
            self.closed.set()

    def report(self) -> tuple[Replica, ToolList | None]:
        supervisors = sorted(self.shared.supervisors, key=lambda supervisor: supervisor.state.rank)
        latest, settings = self._latest, self.launch.settings
        tools = latest.tools if latest else None
        problems = (*latest.tools.problems, *filter(None, [latest.list_error])) if latest else ()
        problems += tuple(filter(None, [self._threads.problem]))
        is_draining = self._is_draining or (self._is_restart and not self._has_started)
        error = next(filter(None, (supervisor.last_error for supervisor in supervisors)), None)
        return Replica(
            self.launch.name,
            self._worker.name,
            ServerState.DRAINING if is_draining else self.shared.state,
            version=_VERSION,
            transport=self.connector.transport,
            identity=self.launch.identity,
            digest=tools.published.digest if tools else None,
            tools=len(tools.by_name) if tools else 0,
            protocol=latest.connection.protocol if latest else None,
            connections=len(self.shared),
            sessions=len(self.sessions.open) if self.sessions else 0,
            max_sessions=settings.sessions.max if settings.sessions else 0,
            slots=self.slots,
            pids=tuple(pooled.connection.pid for pooled in self.shared if pooled.connection.pid),
            attempt=supervisors[0].failures if supervisors else 0,
            reconnects=self.shared.reconnects,
            next_retry=supervisors[0].next_retry if supervisors else None,
            last_error=error and self.launch.clean(error),
            problems=tuple(map(latest.clean if latest else self.launch.clean, problems)),
            capabilities=tuple(kind for kind in _FORWARDED if latest and kind in latest.connection.capabilities),
            instructions=latest.instructions if latest else None,
            queue_limits=settings.queue_limits,
            is_pinned=settings.pin,
            is_sandboxed=bool(settings.sandbox),
            validation=settings.validation,
            user_needs=self.launch.user_needs,
        ), tools.published if tools else None

    def _open_connections(self, tasks: TaskGroup) -> None:
        self.shared.start(tasks)
        tasks.start_soon(keep_running, f"{self.launch.name}: watching resources", self._follow_watched)

    async def _close_connections(self) -> None:
        await asyncio.gather(*(pooled.retire() for pooled in self.shared))

    async def _connect_shared(self, serve: Callable[[PooledConnection], Awaitable[None]]) -> None:
        relay = partial(self._worker.reporter.announced, self.launch.name)
        await self.connector.connect(serve, self._on_connection_change, relay)

    async def _follow_watched(self) -> NoReturn:
        while True:
            await self.watched_changed.wait(_WATCHED_RECHECK_SECONDS)
            if shared := [pooled for pooled in self.shared if "resources" in pooled.connection.capabilities]:
                uris = await self._worker.reporter.watched_resources(self.launch.name)
                with anyio.move_on_after(_WATCHED_RECHECK_SECONDS):
                    await asyncio.gather(*(pooled.connection.watch(uris) for pooled in shared))

    def _on_connect(self, pooled: PooledConnection) -> None:
        self._latest, self._must_start = pooled, False
        self.watched_changed.set()

    def _on_connection_change(self, pooled: PooledConnection) -> None:
        self._latest = pooled
        self._changed()

    def _on_shared_change(self) -> None:
        errors = [supervisor.last_error for supervisor in self.shared.supervisors if supervisor.last_error]
        # A login is made through a running worker, so the lack of one doesn't stop it.
        if self._must_start and errors and self.shared.state is not ServerState.LOGIN_REQUIRED:
            raise StartupFailure(f"Server {self.launch.name!r} didn't start: {self.launch.clean(errors[0])}")
        if self.shared.state.is_closed:
            self._latest = None
        self._changed()

    def _log(self, text: str) -> None:
        self._worker.reporter.logged(self.launch.name, self.launch.mask(text))
