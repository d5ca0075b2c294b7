"""The calls in one worker: how many more it asks for, where each runs, and the recording of its end."""

import asyncio
import logging
from collections import Counter, deque
from collections.abc import Callable, Collection
from functools import partial
from typing import cast

import anyio
from msgspec.structs import replace

from toolq_broker.celery.inlets import Admission
from toolq_broker.delivery.deliveries import Capacity, Delivery, SessionSlot
from toolq_broker.delivery.lease import Leases
from toolq_broker.redis.link import BULK_BYTES
from toolq_core.calls import State, current_call
from toolq_core.errors import BrokerUnavailable, LoginRequired, ToolqError
from toolq_core.limits import Limits, QueueLimits
from toolq_worker.calls.job import Job, Recording
from toolq_worker.calls.pipeline import Pipeline
from toolq_worker.calls.policy import PolicyCache
from toolq_worker.calls.user_calls import admit
from toolq_worker.mcp.interface import Unsent
from toolq_worker.plugins import Plugins
from toolq_worker.pools.pool import ServerPool
from toolq_worker.pools.pooled_connection import PooledConnection
from toolq_worker.pools.session_connections import SessionConnection
from toolq_worker.pools.users.accounts import Account
from toolq_worker.pools.users.per_user_pool import PerUserPool

log = logging.getLogger("toolq.worker")

_MOST_UNSEEN = 50_000


class Dispatcher:
    _tasks: asyncio.TaskGroup  # asyncio's, since starting a task in anyio's costs a tenth of a call's CPU
    _owner: asyncio.Task[object]

    def __init__(
        self,
        name: str,
        pools: dict[str, ServerPool],
        plugins: Plugins,
        policies: PolicyCache,
        leases: Leases,
        *,
        on_free_slot: Callable[[str], None],
        on_outbox: Callable[[str], None],
    ) -> None:
        self.name = name
        self.limits = Limits()
        self.unseen: deque[Job] = deque(maxlen=_MOST_UNSEEN)  # jobs that Celery's thread has yet to mirror
        self.ends = Counter[State | None]()  # the states that it has left its calls in
        self.tool_errors = 0
        self._pools = pools
        self._plugins = plugins
        self._policies = policies
        self._leases = leases
        self._on_free_slot = on_free_slot
        self._on_outbox = on_outbox
        self._open: dict[Job, None] = {}
        self._by_id: dict[str, Job] = {}  # the latest, if a call has come back while its earlier job ends
        self._none_open = asyncio.Event()

    def __len__(self) -> int:
        return len(self._open)

    async def run(self) -> None:
        """Owns the calls' tasks."""
        self._owner = cast(asyncio.Task[object], asyncio.current_task())
        async with asyncio.TaskGroup() as self._tasks:
            await anyio.sleep_forever()

    def accept(self, delivery: Delivery) -> None:
        if (earlier := self._by_id.get(delivery.id)) and not delivery.follows(earlier.delivery):
            return  # a failover undid the first delivery, and Redis would take the two jobs' claims for one
        job, pool = self._open_job(delivery), self._pools.get(delivery.record.server)
        if pool and delivery.session and (session := pool.session_for(delivery.link, delivery.session)):
            self._tasks.create_task(self._work_in_session(job, delivery.session, pool, session))
        elif delivery.session:
            self._tasks.create_task(self._disown_session(job, delivery.session))
        elif isinstance(pool, PerUserPool):
            pool.user_slots.take(delivery.record.user)
            self._tasks.create_task(self._work_for_user(job, pool))
        elif (
            pool
            and pool.is_taking
            and not self._plugins.is_swapping
            and (pooled := pool.shared.pick(delivery.record.tool))
        ):
            pooled.occupy()
            self._tasks.create_task(self._work(job, self._pipeline_for(job, pool, pooled), pooled))
        else:
            self._tasks.create_task(self._record(job, delivery.release))

    def abandon_all(self, cause: str) -> None:
        for job in self._open:
            job.abandon(cause)

    async def all_done(self) -> None:
        while self._open:
            self._none_open.clear()
            await self._none_open.wait()

    def fetch_answers(self, call_id: str | None = None) -> None:
        """Reads the answers to one call's open questions, or by default to every call's."""
        for job in self._open if call_id is None else filter(None, [self._by_id.get(call_id)]):
            if job.conversation and job.conversation.is_asking:
                self._tasks.create_task(job.conversation.fetch_answers())

    # What the intake needs.

    def capacity(self, server: str) -> Capacity | None:
        """What could start right now. None means that nothing could, however many calls wait."""
        pool, snapshot = self._pools.get(server), self._policies.current
        if not pool or self._plugins.is_swapping:
            return None
        # Until a user has connected there is nothing to pin, and the calls must be taken to be told so.
        if not snapshot.covers(server, must_be_pinned=pool.launch.settings.pin and not pool.launch.user_needs):
            return None
        capacity = pool.capacity
        if capacity and capacity.free_sessions is None and not pool.sessions and server in snapshot.policy.stateful:
            return capacity._replace(free_sessions=0)  # in a rollout, leave sessions to the workers that keep them
        return capacity

    def decline(self, delivery: Delivery) -> None:
        self._tasks.create_task(self._record(self._open_job(delivery), delivery.release))

    def backlog_seen(self, server: str, waiting: int) -> None:
        if pool := self._pools.get(server):
            pool.backlog_seen(waiting)

    def admission_to(self, server: str) -> Admission:
        limits = pool.launch.settings.queue_limits if (pool := self._pools.get(server)) else QueueLimits()
        policy = self._policies.current.policy
        return Admission(
            replace(limits, has_sessions=True) if server in policy.stateful else limits, self.limits, policy
        )

    def has(self, call_id: str) -> bool:
        return call_id in self._by_id

    def holding(self, lease: str) -> Collection[str]:
        return [job.delivery.id for job in self._open if job.delivery.record.lease == lease]

    def abort(self, call_id: str) -> None:
        if job := self._by_id.get(call_id):
            job.abandon("it was cancelled")

    def _open_job(self, delivery: Delivery) -> Job:
        job = self._by_id[delivery.id] = Job(delivery, self._owner)
        self._open[job] = None
        self.unseen.append(job)
        return job

    def _pipeline_for(
        self, job: Job, pool: ServerPool, pooled: PooledConnection, account: Account | None = None
    ) -> Pipeline:
        lease = self._leases.of(job.delivery.link)
        return Pipeline(job, pool, pooled, self._plugins.hooks, self._policies.current, lease, self.limits, account)

    async def _work(self, job: Job, pipeline: Pipeline, pooled: PooledConnection) -> None:
        current_call.set(job.delivery.id)
        try:
            recording = await pipeline.work()
        finally:
            if job.result_bytes < BULK_BYTES:
                self._vacate(job, pooled)  # now, so that the next take shares a round trip with this call's end
            elif task := asyncio.current_task():
                # Large results use another connection. Holding the slot until one is stored keeps them from piling up.
                task.add_done_callback(lambda _: self._vacate(job, pooled))
        await self._record(job, recording)

    def _vacate(self, job: Job, pooled: PooledConnection) -> None:
        pooled.vacate()
        self._on_free_slot(job.delivery.record.server)

    async def _work_for_user(self, job: Job, pool: PerUserPool) -> None:
        async def proceed(account: Account) -> Recording:
            connection, pooled = await pool.occupy(account)
            try:
                return await self._run_if_covered(job, pool, pooled, connection.account)
            finally:
                pool.vacate(connection)

        def free_slot(_: object = None) -> None:
            pool.user_slots.give_back(job.delivery.record.user)
            self._on_free_slot(pool.launch.name)

        current_call.set(job.delivery.id)
        recording = await admit(job, pool, self._policies.current, proceed)
        if job.result_bytes >= BULK_BYTES and (task := asyncio.current_task()):
            task.add_done_callback(free_slot)
        else:
            free_slot()
        await self._record(job, recording)

    async def _work_in_session(self, job: Job, slot: SessionSlot, pool: ServerPool, session: SessionConnection) -> None:
        async def proceed(account: Account | None) -> Recording:
            connector, credentials = (account.connector, account.credentials) if account else (pool.connector, None)
            try:
                async with session.use(connector, credentials) as pooled:
                    return await self._run_if_covered(job, pool, pooled, account)
            except Unsent:
                return job.delivery.release
            except ToolqError as error:
                job.error = error
                return partial(job.delivery.fail, error, None)

        current_call.set(job.delivery.id)
        is_per_user = isinstance(pool, PerUserPool)
        recording = await (
            admit(job, pool, self._policies.current, proceed) if isinstance(pool, PerUserPool) else proceed(None)
        )
        if slot.is_unused and not job.started_at:
            # The call was refused or held before it reached the server, so the session has no state to keep.
            await session.end("no call reached it")
        await self._record(job, recording)
        if is_per_user and isinstance(job.error, LoginRequired) and not job.started_at:
            await session.end("its user's credentials were removed")

    async def _run_if_covered(
        self, job: Job, pool: ServerPool, pooled: PooledConnection, account: Account | None
    ) -> Recording:
        """For a call that has waited for its connection, during which the hooks or the policy may have changed."""
        job.admitting, launch = None, pool.launch
        is_covered = self._policies.current.covers(launch.name, must_be_pinned=launch.settings.pin)
        if self._plugins.is_swapping or not is_covered or job.abandoned:
            return job.delivery.release
        return await self._pipeline_for(job, pool, pooled, account).work()

    async def _disown_session(self, job: Job, slot: SessionSlot) -> None:
        async def recording() -> State | None:
            await slot.report(job.delivery.link, "its worker no longer has its connection")
            return await job.delivery.release()

        await self._record(job, recording)

    async def _record(self, job: Job, recording: Recording) -> None:
        delivery = job.delivery
        record = delivery.record
        has_relatives = record.kept_steps or (record.is_kept and delivery.link.partition is not None)
        has_outbox = record.is_bridged or has_relatives or record.has_payload("continuation")
        try:
            job.state = await recording()
            self.ends[job.state] += 1
            self.tool_errors += job.is_error and job.state is State.COMPLETED
            _log_end(job)
        except BrokerUnavailable as error:
            log.error("The end of call %s was not recorded: %s", delivery.id, error)
        finally:
            job.end()
            del self._open[job]
            if self._by_id.get(delivery.id) is job:
                del self._by_id[delivery.id]
            if not self._open:
                self._none_open.set()
        if has_outbox or job.result_bytes >= BULK_BYTES:
            self._on_outbox(delivery.record.server)


def _log_end(job: Job) -> None:
    level = logging.INFO if job.state in (State.FAILED, State.INTERRUPTED) else logging.DEBUG
    if log.isEnabledFor(level):
        why = job.error.code if job.error else job.abandoned
        log.log(
            level,
            "%s: %s%s",
            job.delivery.record.tool,
            job.state or "no longer this worker's",
            f", {why}" if why else "",
        )
