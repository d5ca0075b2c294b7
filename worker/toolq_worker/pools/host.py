"""The servers that one worker hosts, and how they follow the config."""

import asyncio
import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import partial

from anyio.abc import TaskGroup
from msgspec.structs import replace

from toolq_broker.catalog.reports import ToolList
from toolq_broker.credentials.vault import VaultEntry
from toolq_config.launch import Launch, LaunchError, resolve
from toolq_config.loading import ServerEntry
from toolq_core.errors import UsageError
from toolq_core.fleet import Replica, ServerState
from toolq_core.scope import Scope, Undo
from toolq_core.text import one_line
from toolq_worker.mcp.python_tools import Toolbox
from toolq_worker.mcp.tool_threads import ToolThreads
from toolq_worker.pools.pool import PoolOwner, ServerPool, StartupFailure
from toolq_worker.pools.reporter import Reporter
from toolq_worker.pools.succession import start_in_turn
from toolq_worker.pools.users.per_user_pool import PerUserPool

log = logging.getLogger("toolq.worker")

# How long a removed server is reported as removed: long enough for a restarting registry to see it.
_REMOVAL_NOTICE_SECONDS = 60


@dataclass
class _Registration:
    toolbox: Toolbox | None
    pool: ServerPool  # a restart replaces it


class ServerHost:
    def __init__(self, worker: PoolOwner, reporter: Reporter, tasks: TaskGroup) -> None:
        self.pools: dict[str, ServerPool] = {}
        self.at_startup = True
        self._worker = worker
        self._reporter = reporter
        self._tasks = tasks
        self._configured: dict[str, tuple[Launch, Scope]] = {}
        self._registered: dict[str, _Registration] = {}
        self._threads: dict[str, ToolThreads] = {}
        self._unclosed: list[ServerPool] = []
        self._removals: dict[str, asyncio.TimerHandle] = {}

    def register(self, scope: Scope, launch: Launch, toolbox: Toolbox | None = None) -> Undo:
        """Starts a pool for a server, which retires when `scope` closes.

        If the server has an older pool, `start_in_turn` decides when the new one connects. Until then, new calls wait
        in the queue.
        """
        registration = self._registered[launch.name] = _Registration(toolbox, self._start(launch, toolbox))
        return scope.on_close(lambda: registration.pool.retire())

    async def apply(self, entries: Mapping[str, ServerEntry]) -> dict[str, str]:
        """Starts, replaces and retires pools to match the config. A server whose settings are unchanged runs on.

        So does one whose new settings have a problem, unless they ask for a sandbox that it lacks. It returns those
        problems, by the server's name.
        """
        kept: dict[str, str] = {}
        for name in self._configured.keys() - entries.keys():
            await self._configured.pop(name)[1].aclose()
        for name, entry in entries.items():
            running, scope = self._configured.get(name, (None, None))
            try:
                launch = resolve(entry)
                if launch.user_needs:
                    _ = self._worker.logins.vault.keyring  # raises without a key
            except (LaunchError, UsageError) as error:
                if running and entry.is_sandboxed and not running.settings.sandbox:
                    await self._configured.pop(name)[1].aclose()
                    running = None
                self._handle_bad_entry(entry, one_line(str(error)), is_running=running is not None)
                kept |= {name: one_line(str(error))} if running else {}
                continue
            if launch != running:
                if scope:
                    await scope.aclose()
                self._configured[name] = (launch, scope := Scope())
                self.register(scope, launch)
        return kept

    def keep_only(self, names: Collection[str]) -> None:
        """Reports every server that isn't in `names` as removed, so the fleet knows that it isn't just restarting."""
        for name in self._reporter.sources.keys() - names - self._removals.keys():
            self.pools.pop(name, None)
            self._registered.pop(name, None)
            self._report(name, Replica(name, self._worker.name, ServerState.REMOVED))
            self._removals[name] = asyncio.get_running_loop().call_later(_REMOVAL_NOTICE_SECONDS, self._forget, name)

    def restart(self, name: str) -> None:
        """Replaces the server's pool with a fresh one, just as a change of its config would."""
        if not (registration := self._registered.get(name)):
            return
        old = registration.pool
        if old.is_taking:
            registration.pool = self._start(old.launch, registration.toolbox)
            registration.pool.continue_from(old)
        old.retire("the server was restarted")

    def recheck_watched(self, name: str) -> None:
        if pool := self.pools.get(name):
            pool.watched_changed.set()

    def wake_session(self, connection_id: str) -> None:
        for pool in self._unclosed:
            if pool.sessions and (session := pool.sessions.open.get(connection_id)):
                session.wakeup.set()

    def credential_changed(self, entry: VaultEntry) -> None:
        for pool in self._unclosed:
            pool.credential_changed(entry)

    def drain_all(self) -> None:
        for pool in self._unclosed:
            pool.drain() if pool.sessions else pool.retire()

    async def sessions_closed(self) -> None:
        for pool in list(self._unclosed):
            if pool.sessions:
                await pool.sessions.all_closed()

    def retire_all(self) -> None:
        for pool in self._unclosed:
            pool.retire()

    async def all_closed(self, name: str | None = None) -> None:
        """Waits until one server's pools have closed, or by default every server's."""
        while pool := next((pool for pool in self._unclosed if name in (None, pool.launch.name)), None):
            await pool.closed.wait()

    def _start(self, launch: Launch, toolbox: Toolbox | None) -> ServerPool:
        name = launch.name
        threads = self._threads.setdefault(name, ToolThreads(partial(self._worker.pool_changed, name)))
        older = [pool for pool in self._unclosed if pool.launch.name == name]
        pool = self.pools[name] = (
            PerUserPool(launch, launch.user_needs, self._worker, threads)
            if launch.user_needs
            else ServerPool(launch, self._worker, toolbox, threads, at_startup=self.at_startup)
        )
        self._unclosed.append(pool)
        self._tasks.start_soon(self._run, pool, older)
        self._report(name, pool)
        return pool

    async def _run(self, pool: ServerPool, older: list[ServerPool]) -> None:
        try:
            await pool.run(partial(start_in_turn, pool, older))
        finally:
            self._unclosed.remove(pool)

    def _handle_bad_entry(self, entry: ServerEntry, error: str, *, is_running: bool) -> None:
        if is_running:
            log.error("%s: its running config stays, because the new one has a problem: %s", entry.name, error)
        elif self.at_startup and entry.settings and entry.settings.fail_on_startup_error:
            raise StartupFailure(f"Server {entry.name!r} didn't start: {error}")
        else:
            name, worker = entry.name, self._worker.name
            report = Replica(name, worker, ServerState.DISABLED, transport=entry.transport, last_error=error)
            self._report(name, replace(report, is_sandboxed=entry.is_sandboxed))

    def _report(self, name: str, source: ServerPool | Replica) -> None:
        if removal := self._removals.pop(name, None):
            removal.cancel()
        self._reporter.sources[name] = partial(_report_of, source)
        self._reporter.changed(name)

    def _forget(self, name: str) -> None:
        del self._removals[name], self._reporter.sources[name]
        self._reporter.changed(name)


def _report_of(source: ServerPool | Replica) -> tuple[Replica, ToolList | None]:
    return (source, None) if isinstance(source, Replica) else source.report()
