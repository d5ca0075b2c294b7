"""Everything that runs on the pool's event loop, wired together."""

import asyncio
import logging
from collections.abc import Callable, Collection
from contextlib import aclosing
from functools import partial

import anyio
from anyio.abc import TaskGroup

from toolq_broker.calls import control
from toolq_broker.catalog.listings import Listings
from toolq_broker.credentials.login_requests import LONGEST_WORK_SECONDS, REQUEST_COMMAND
from toolq_broker.credentials.vault import Vault, VaultEntry
from toolq_broker.delivery.lease import Leases
from toolq_broker.operate.refused_configs import keep_reporting
from toolq_broker.partitions import placement
from toolq_broker.redis.address import Address
from toolq_broker.redis.link import Link
from toolq_config.launch import Launch
from toolq_config.loading import Config
from toolq_config.watching import ConfigWatcher
from toolq_core.errors import UsageError
from toolq_core.loops import keep_running
from toolq_core.names import suggest
from toolq_worker.calls.dispatcher import Dispatcher
from toolq_worker.calls.partitions import Commands, Partitions
from toolq_worker.calls.policy import PolicyCache
from toolq_worker.mcp.oauth.desk import LoginDesk
from toolq_worker.mcp.oauth.login import Logins
from toolq_worker.plugins import Plugins
from toolq_worker.pools.host import ServerHost
from toolq_worker.pools.reporter import Reporter
from toolq_worker.process.warden import Warden

log = logging.getLogger("toolq.worker")

_SHUTDOWN_SECONDS = 8.0


class Runtime:
    """It must be made on the pool's event loop, as well as run there."""

    dispatcher: Dispatcher
    partitions: Partitions
    _tasks: TaskGroup
    _servers: ServerHost
    _plugins: Plugins

    def __init__(self, config: Config, address: Address, warden: Warden, name: str, only: Collection[str]) -> None:
        self.name = name
        self.warden = warden
        self.limits = config.limits
        self.queues: frozenset[str] = frozenset()  # Celery's thread reads it
        self._config = config
        self._only = only
        self.link = Link(address)
        self.listings = Listings(self.link)
        self._leases = Leases(self.link, config.fleet.lease_ms / 1000, warden.set_last_task)
        self.logins = Logins(Vault(self.link), self._leases.inbox)
        self.watcher = ConfigWatcher(config)
        self.policies = PolicyCache(self.link, self._hosts, self._on_new_policy)
        self.reporter = Reporter(self._leases.home, name, lambda *report: self.partitions.note_report(*report))
        self._stopping = asyncio.Event()
        self._first_heartbeat = anyio.CancelScope()
        self._grace = anyio.CancelScope()

    async def run(self, ready: Callable[[], object]) -> None:
        async with aclosing(self.link), aclosing(self._leases), anyio.create_task_group() as self._tasks:
            with self._first_heartbeat:  # an upgrade may hold it up for as long as an old worker lives
                await self._leases.home.renew()
                await placement.settle_count(self.link, self._config.fleet.partitions)
            if self._first_heartbeat.cancelled_caught:
                return
            self._servers = ServerHost(self, self.reporter, self._tasks)
            self._plugins = Plugins(self._servers, self._hosts, self._on_plugins_settled)
            self.dispatcher = Dispatcher(
                self.name,
                self._servers.pools,
                self._plugins,
                self.policies,
                self._leases,
                on_free_slot=lambda server: self.partitions.slot_freed(server),
                on_outbox=lambda server: self.partitions.notice_outbox(server),
            )
            commands: Commands = {
                "cancel": self.dispatcher.abort,
                "answer": self.dispatcher.fetch_answers,
                "restart": self._servers.restart,
                "watch": self._servers.recheck_watched,
                "session": self._servers.wake_session,
                REQUEST_COMMAND: LoginDesk(self.logins, self._launch_for_logins, self._tasks).notice,
                "credential": self._credential_changed,
            }
            self.partitions = Partitions(
                self._tasks, self._leases, self.policies, self.dispatcher, commands, self.reporter.check
            )
            try:
                await self._serve(ready)
                await self._drain()
            finally:
                await self.logins.stop(LONGEST_WORK_SECONDS)
                with anyio.move_on_after(_SHUTDOWN_SECONDS, shield=True):
                    await self._plugins.aclose()
                    await self._leases.resign()
            self._tasks.cancel_scope.cancel()

    @property
    def has_celery(self) -> bool:
        return self.link.celery is not None

    @property
    def slots(self) -> int:
        return sum(pool.slots for pool in list(self._servers.pools.values()))

    @property
    def workers_in_fleet(self) -> int:
        return self._leases.home.workers

    def stop(self) -> None:
        """Starts draining. If it is called a second time, it stops waiting for the running calls."""
        self._first_heartbeat.cancel()
        if self._stopping.is_set():
            self._grace.cancel()
        self._stopping.set()

    async def revoke(self, call_ids: Collection[str], *, terminate: bool) -> None:
        await asyncio.gather(*(control.cancel(self.link, each, spare_running=not terminate) for each in call_ids))

    def pool_changed(self, server: str) -> None:
        self.reporter.changed(server)
        self.partitions.notice(server)

    async def _serve(self, ready: Callable[[], object]) -> None:
        self._tasks.start_soon(self.dispatcher.run)
        loops = {"Reading the policy": self.policies.run, "Reporting on the servers": self.reporter.run}
        for activity, loop in loops.items():
            self._tasks.start_soon(keep_running, activity, loop)
        await self._apply(self._config)
        for name in set(self._only) - self.reporter.sources.keys():
            raise UsageError(f"The config has no enabled server named {name!r}.{suggest(name, self._config.enabled)}")
        self._servers.at_startup = False
        ready()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(keep_running, "Reloading the config", self.watcher.run, self._apply)
            report = partial(keep_reporting, self.link, "worker", self.name, lambda: self.watcher.refusal)
            tasks.start_soon(keep_running, "Reporting on the config", report)
            tasks.start_soon(keep_running, "Following the plugins", self._plugins.follow_services)
            await self._stopping.wait()
            tasks.cancel_scope.cancel()

    async def _drain(self) -> None:
        log.info("Draining; calls in flight: %d", len(self.dispatcher))
        self._servers.drain_all()
        self._grace.deadline = anyio.current_time() + self._config.fleet.drain_timeout_ms / 1000
        with self._grace:
            await self._servers.sessions_closed()
            await self.dispatcher.all_done()
        self._servers.retire_all()
        self.dispatcher.abandon_all("its worker stopped before the server answered")
        with anyio.move_on_after(_SHUTDOWN_SECONDS):
            await self.dispatcher.all_done()
            await self._servers.all_closed()
            await self.reporter.flush()

    def _on_new_policy(self) -> None:
        snapshot = self.policies.current
        if snapshot.stamp and snapshot.policy.agents is None and self._config.fleet.agents is not None:
            log.warning("This config's `agents` isn't in force: only the registry's is, and that has none")
        self.partitions.recheck()

    def _hosts(self, server: str) -> bool:
        return not self._only or server in self._only

    def _credential_changed(self, field: str) -> None:
        if entry := VaultEntry.named(field):
            self.logins.notice_change(entry)
            self._servers.credential_changed(entry)

    def _launch_for_logins(self, server: str) -> Launch | None:
        pool = None if self._stopping.is_set() else self._servers.pools.get(server)
        return pool.launch if pool else None

    async def _apply(self, config: Config) -> str | None:
        """Returns why some servers keep their running settings, if any do."""
        await self._plugins.apply_beside(config.enabled, config.fleet.plugins, config.plugin_folder)
        for problem in config.problems:
            is_new = config is self._config or problem not in self._config.problems
            if is_new and problem.level == "warning" and (problem.server is None or self._hosts(problem.server)):
                log.warning("%s", problem)
        self._config, self.limits, self.dispatcher.limits = config, config.limits, config.limits
        self._leases.life = config.fleet.lease_ms / 1000
        kept = await self._servers.apply({name: entry for name, entry in config.enabled.items() if self._hosts(name)})
        self._on_plugins_settled()
        return "; ".join(f"the server {name} keeps its running settings: {why}" for name, why in kept.items()) or None

    def _on_plugins_settled(self) -> None:
        self._servers.keep_only({*filter(self._hosts, self._config.enabled), *self._plugins.servers})
        self.queues = frozenset(self._servers.pools)
        self.partitions.recheck()
