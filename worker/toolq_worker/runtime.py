"""Everything that runs on the pool's event loop, wired together."""

import asyncio
import itertools
import logging
from collections import deque
from collections.abc import Callable, Collection
from contextlib import aclosing
from functools import partial
from typing import NoReturn

import anyio
from anyio.abc import TaskGroup
from msgspec.structs import replace

from toolq_broker import calls
from toolq_broker.address import Address
from toolq_broker.deliveries import Delivery, Seat, Wish
from toolq_broker.intake import Intake
from toolq_broker.janitor import Janitor
from toolq_broker.lease import RENEW_EVERY, Lease
from toolq_broker.link import Link
from toolq_broker.subscriber import Subscriber
from toolq_config.loading import Config
from toolq_config.watching import ConfigWatcher
from toolq_core.calls import State, current_call
from toolq_core.errors import BrokerUnavailable, ToolqError, UsageError
from toolq_core.limits import QueueTerms
from toolq_core.names import suggest
from toolq_worker.connection import Unsent
from toolq_worker.job import Job
from toolq_worker.line import Line
from toolq_worker.pipeline import Run, Step
from toolq_worker.plugins import Plugins
from toolq_worker.reporter import Reporter
from toolq_worker.rules import RuleBook
from toolq_worker.server_pool import ServerPool
from toolq_worker.servers import Servers
from toolq_worker.sessions import Session
from toolq_worker.warden import Warden

log = logging.getLogger("toolq.worker")

_SWEEP_SECONDS = 1.0
_UNTRACKED_POLL_SECONDS = 0.1
_BEATS_PER_RECONCILIATION = 5
_PARTING_SECONDS = 8.0
_UNSEEN_JOBS = 50_000


def _log_end(job: Job) -> None:
    level = logging.INFO if job.state in (State.FAILED, State.INTERRUPTED) else logging.DEBUG
    if log.isEnabledFor(level):
        why = job.error.code if job.error else job.abandoned
        log.log(level, "%s: %s%s", job.delivery.tool, job.state or "no longer this worker's", f", {why}" if why else "")


class Runtime:
    """Made, and run, on the pool's loop."""

    _tasks: TaskGroup
    _calls: asyncio.TaskGroup  # starting a task in anyio's takes a tenth of a call's CPU
    _servers: Servers
    _plugins: Plugins

    def __init__(self, config: Config, address: Address, warden: Warden, name: str, only: Collection[str]) -> None:
        self.name = name
        self.warden = warden
        self.limits = config.limits
        # Celery's thread reads these two.
        self.queues: frozenset[str] = frozenset()
        self.unseen_jobs: deque[Job] = deque(maxlen=_UNSEEN_JOBS)
        self._config = config
        self._only = only
        self._link = Link(address)
        self._lease = Lease(self._link)
        self.intake = Intake(self._link, self._lease, self)
        self.watcher = ConfigWatcher(config)
        self.rules = RuleBook(self._link, self._hosts, self._on_new_rules)
        self._reporter = Reporter(self._link, self._lease, name)
        self._janitor = Janitor(self._link, _SWEEP_SECONDS)
        self._jobs: dict[Job, None] = {}
        self._jobs_by_id: dict[str, Job] = {}
        self._no_jobs = asyncio.Event()
        self._stopping = asyncio.Event()
        self._grace = anyio.CancelScope()

    async def run(self, ready: Callable[[], object]) -> None:
        async with aclosing(self._link), aclosing(self._lease), anyio.create_task_group() as self._tasks:
            await self._lease.renew()
            self._servers = Servers(self, self._reporter, self._tasks)
            self._plugins = Plugins(self._servers, self._hosts, self._on_plugins_settled)
            self._tasks.start_soon(self._own_calls)
            try:
                await self._serve(ready)
                await self._drain()
            finally:
                with anyio.move_on_after(_PARTING_SECONDS, shield=True):
                    await self._plugins.aclose()
                    await self._lease.resign()
            self._tasks.cancel_scope.cancel()

    @property
    def slots(self) -> int:
        return sum(pool.slots for pool in list(self._servers.pools.values()))

    @property
    def workers_in_fleet(self) -> int:
        return self._lease.workers

    def stop(self) -> None:
        """Drains. Asked a second time, it stops waiting for the running calls."""
        if self._stopping.is_set():
            self._grace.cancel()
        self._stopping.set()

    def accept(self, delivery: Delivery) -> None:
        job = self._jobs_by_id[delivery.id] = Job(delivery)
        self._jobs[job] = None
        self.unseen_jobs.append(job)
        pool = self._servers.pools.get(delivery.server)
        if seat := delivery.seat:
            session = (
                pool.sessions.find_or_open(self._link, seat, may_open=pool.is_taking)
                if pool and pool.sessions
                else None
            )
            self._calls.create_task(self._work_in_session(job, seat, pool, session))
        elif pool and pool.is_taking and not self._plugins.is_swapping and (line := pool.lines.pick(delivery.tool)):
            line.occupy()
            self._calls.create_task(self._work(job, self._run_of(job, pool, line), line))
        else:
            self._calls.create_task(self._record(job, delivery.release))

    async def revoke(self, call_ids: Collection[str], *, terminate: bool) -> None:
        await asyncio.gather(*(calls.cancel(self._link, each, spare_running=not terminate) for each in call_ids))

    # What the intake and the pools need.

    @property
    def policy_stamp(self) -> str:
        return self.rules.current.stamp

    def policy_is_stale(self) -> None:
        self.rules.wakeup.set()

    def wish(self, server: str) -> Wish | None:
        pool = self._servers.pools.get(server)
        if pool is None or self._plugins.is_swapping:
            return None
        rules = self.rules.current
        wish = pool.wish if rules.cover(server, must_be_pinned=pool.launch.settings.pin) else None
        # While other workers keep sessions for this server, as in a rollout, their calls are left to them.
        return wish._replace(room=0) if wish and wish.room is None and server in rules.policy.stateful else wish

    def backlog_seen(self, server: str, waiting: int) -> None:
        if (pool := self._servers.pools.get(server)) and pool.is_taking:
            pool.lines.grow(waiting)

    def terms(self, server: str) -> QueueTerms:
        pool = self._servers.pools.get(server)
        terms = pool.launch.settings.terms if pool else QueueTerms()
        return replace(terms, has_sessions=True) if server in self.rules.current.policy.stateful else terms

    def holding(self, lease: str) -> Collection[str]:
        return [job.delivery.id for job in self._jobs if job.delivery.lease == lease]

    def abort(self, call_id: str) -> None:
        if job := self._jobs_by_id.get(call_id):
            job.abandon("it was cancelled")

    def pool_changed(self, server: str) -> None:
        self._reporter.changed(server)
        self.intake.notice(server)

    def server_said(self, server: str, line: str) -> None:
        self._reporter.said(server, line)

    def server_announced(self, server: str, method: str, uri: str | None) -> None:
        self._reporter.announced(server, method, uri)

    async def watched_resources(self, server: str) -> frozenset[str]:
        return frozenset(map(bytes.decode, await self._link.command("ZRANGE", self._link.keys.watched + server, 0, -1)))

    async def _serve(self, ready: Callable[[], object]) -> None:
        keys = self._link.keys
        channels: dict[str, Callable[[bytes], None]] = {
            keys.inbox_channel + self._lease.inbox: self._on_inbox,
            keys.catalog_channel: self.rules.wakeup.set,
        }
        subscriber = Subscriber(
            self._link.address, channels, on_connect=self._on_subscribed, on_queue_write=self.intake.notice
        )
        self.intake.await_write = subscriber.await_write
        self._tasks.start_soon(self._keep_lease)
        for part in (subscriber, self.intake, self.rules, self._reporter, self._janitor):
            self._tasks.start_soon(part.run)
        await self._apply(self._config)
        for name in set(self._only) - self._reporter.sources.keys():
            raise UsageError(f"The config has no enabled server named {name!r}.{suggest(name, self._config.enabled)}")
        self._servers.at_startup = False
        ready()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self.watcher.run, self._reload)
            tasks.start_soon(self._plugins.follow_services)
            tasks.start_soon(self._poll_while_untracked, subscriber)
            await self._stopping.wait()
            tasks.cancel_scope.cancel()

    async def _own_calls(self) -> None:
        async with asyncio.TaskGroup() as self._calls:
            await anyio.sleep_forever()

    async def _drain(self) -> None:
        log.info("Draining; calls in flight: %d", len(self._jobs))
        self._servers.drain_all()
        self._grace.deadline = anyio.current_time() + self._config.fleet.drain_timeout_ms / 1000
        with self._grace:
            await self._servers.sessions_closed()
            await self._jobs_are_done()
        self._servers.retire_all()
        for job in self._jobs:
            job.abandon("its worker stopped before the server answered")
        with anyio.move_on_after(_PARTING_SECONDS):
            await self._jobs_are_done()
            await self._servers.all_closed()
            await self._reporter.flush()

    async def _jobs_are_done(self) -> None:
        while self._jobs:
            self._no_jobs.clear()
            await self._no_jobs.wait()

    def _run_of(self, job: Job, pool: ServerPool, line: Line) -> Run:
        return Run(job, pool, line, self._plugins.hooks, self.rules.current, self._lease, self.limits)

    async def _work_in_session(self, job: Job, seat: Seat, pool: ServerPool | None, session: Session | None) -> None:
        current_call.set(job.delivery.id)
        step: Step = job.delivery.release
        if pool is None or session is None:
            cause = "its worker no longer has its connection"
            await self._link.run("end_session", id=seat.session, opening=seat.opening, cause=cause)
            return await self._record(job, step)
        try:
            async with session.turn() as line:
                if not self._plugins.is_swapping:
                    step = await self._run_of(job, pool, line).work()
        except Unsent:
            pass
        except ToolqError as error:
            job.error, step = error, partial(job.delivery.fail, error, None)
        if seat.is_unused and not job.started_at:
            # It was refused or held, and its session has no state that is worth a process.
            await session.end("no call reached it")
        return await self._record(job, step)

    async def _work(self, job: Job, run: Run, line: Line) -> None:
        current_call.set(job.delivery.id)
        try:
            step = await run.work()
        finally:
            # Now, so that the next take shares a round trip with this call's end.
            line.vacate()
            self.intake.wakeup.set()
        await self._record(job, step)

    async def _record(self, job: Job, step: Step) -> None:
        delivery = job.delivery
        try:
            job.state = await step()
            _log_end(job)
        except BrokerUnavailable as error:
            log.error("The end of call %s was not recorded: %s", delivery.id, error)
        finally:
            job.end()
            del self._jobs[job]
            if self._jobs_by_id.get(delivery.id) is job:
                del self._jobs_by_id[delivery.id]
            if not self._jobs:
                self._no_jobs.set()
        if delivery.has_sequel:
            self._janitor.sequels_waiting.set()

    async def _keep_lease(self) -> None:
        for beat in itertools.count(1):
            await anyio.sleep(RENEW_EVERY)
            is_new = await self._lease.renew()
            self._reporter.check()
            for call_id in self._jobs_by_id if beat % _BEATS_PER_RECONCILIATION == 0 else ():
                self._fetch_answers(call_id)  # in case word of an answer was lost
            if is_new or beat % _BEATS_PER_RECONCILIATION == 0:
                self.intake.recheck(reconcile=True)

    async def _poll_while_untracked(self, subscriber: Subscriber) -> NoReturn:
        while True:
            await anyio.sleep(RENEW_EVERY if subscriber.tracking else _UNTRACKED_POLL_SECONDS)
            if not subscriber.tracking:
                self.intake.recheck()

    def _on_subscribed(self) -> None:
        self.rules.wakeup.set()
        self.intake.recheck(reconcile=True)

    def _on_new_rules(self) -> None:
        rules = self.rules.current
        if rules.stamp and rules.policy.agents is None and self._config.fleet.agents is not None:
            log.warning("This config's `agents` isn't in force: only the registry's is, and that has none")
        self.intake.recheck()

    def _on_inbox(self, message: bytes) -> None:
        command, _, subject = message.decode(errors="replace").partition("\n")
        handlers = {"cancel": self.abort, "take": self.intake.notice, "restart": self._servers.restart}
        handlers |= {"answer": self._fetch_answers, "watch": self._servers.recheck_watched}
        handlers |= {"session": self._servers.wake_session}
        if handler := handlers.get(command):
            handler(subject)

    def _fetch_answers(self, call_id: str) -> None:
        if (job := self._jobs_by_id.get(call_id)) and job.conversation and job.conversation.is_asking:
            self._tasks.start_soon(job.conversation.fetch_answers)

    def _hosts(self, server: str) -> bool:
        return not self._only or server in self._only

    async def _apply(self, config: Config) -> None:
        await self._plugins.apply_beside(config.enabled, config.fleet.plugins, config.plugin_folder)
        for problem in config.problems:
            is_new = config is self._config or problem not in self._config.problems
            if is_new and problem.level == "warning" and (problem.server is None or self._hosts(problem.server)):
                log.warning("%s", problem)
        self._config, self.limits = config, config.limits
        await self._servers.apply({name: entry for name, entry in config.enabled.items() if self._hosts(name)})
        self._on_plugins_settled()

    async def _reload(self, config: Config) -> None:
        try:
            await self._apply(config)
        except UsageError as error:
            log.error("The config was not reloaded, and the running one stays: %s", error)

    def _on_plugins_settled(self) -> None:
        self._servers.keep_only({*filter(self._hosts, self._config.enabled), *self._plugins.servers})
        self.queues = frozenset(self._servers.pools)
        self.intake.recheck()
