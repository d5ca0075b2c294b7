"""Shows Celery what the pool's loop does: its queues, its active requests, and its events.

Celery's worker state isn't safe across threads, so it is brought up to date on Celery's own thread, in batches.
A call that ends between two ticks costs its events and nothing else.
"""

from collections import deque
from typing import TYPE_CHECKING, Any

import msgspec
from celery import bootsteps
from celery.worker import state
from celery.worker.request import Request

from toolq_broker.celery.transport import CallMessage
from toolq_broker.keys import QUEUE_PREFIX
from toolq_broker.messages import TASK_NAME
from toolq_core.calls import State
from toolq_worker.celery.pool import LoopThread
from toolq_worker.job import Job

if TYPE_CHECKING:
    _Request = Any
else:
    _Request = Request

_TICK_SECONDS = 0.1
_EVENTS_PER_MESSAGE = 600
_MESSAGES_KEPT_OFFLINE = 16
_HIDDEN = "(not shown)"


class CallRequest(_Request):  # type: ignore[misc]
    """A running call in `celery inspect` and Flower, without its arguments. It writes no result."""

    def __init__(self, job: Job, consumer: Any) -> None:
        message = CallMessage(job.delivery)
        message.delivery_info = {"exchange": "", "routing_key": QUEUE_PREFIX + job.delivery.server}
        headers = {
            "id": job.delivery.id,
            "task": TASK_NAME,
            "shadow": _name(job),
            "argsrepr": _HIDDEN,
            "kwargsrepr": "{}",
        }
        super().__init__(
            message, app=consumer.app, hostname=consumer.hostname, body=((), {}, {}), headers=headers, decoded=True
        )
        self.time_start, self.worker_pid = job.started_at, consumer.pid

    def terminate(self, pool: Any, signal: object = None) -> None:
        pool.thread.submit(pool.thread.runtime.revoke([self.id], terminate=True))


class Mirror(bootsteps.StartStopStep):
    requires = ("celery.worker.consumer.tasks:Tasks", "celery.worker.consumer.events:Events")

    def __init__(self, parent: Any, **options: Any) -> None:
        super().__init__(parent, **options)
        self._consumer = parent
        self._thread: LoopThread = parent.pool.thread
        self._queues: frozenset[str] = frozenset()
        self._waiting: list[Job] = []
        self._active: dict[Job, CallRequest] = {}
        self._timer: Any = None

    def start(self, parent: Any) -> None:
        dispatcher = parent.event_dispatcher
        # By default the buffer is flushed on every tick of the hub, and grows without bound during an outage.
        dispatcher.on_send_buffered = None
        dispatcher._outbound_buffer = deque(dispatcher._outbound_buffer, maxlen=_MESSAGES_KEPT_OFFLINE)
        dispatcher.buffer_limit = _EVENTS_PER_MESSAGE
        self._timer = parent.timer.call_repeatedly(_TICK_SECONDS, self._tick)

    def stop(self, parent: Any) -> None:
        if self._timer:
            self._timer.cancel()
        if not self._thread.is_alive() and parent.event_dispatcher:
            self._mirror_jobs()

    def _tick(self) -> None:
        consumer, queues = self._consumer, self._thread.runtime.queues
        for server in queues - self._queues:
            consumer.add_task_queue(QUEUE_PREFIX + server)
        for server in self._queues - queues:
            consumer.cancel_task_queue(QUEUE_PREFIX + server)
        self._queues = queues
        self._mirror_jobs()

    def _mirror_jobs(self) -> None:
        unseen = self._thread.runtime.unseen_jobs
        jobs, self._waiting = self._waiting + [unseen.popleft() for _ in range(len(unseen))], []
        ended = [job for job in self._active if job.ended_at]
        for job in ended:
            state.task_ready(self._active.pop(job))
        started = []
        for job in jobs:
            if job.ended_at:
                if job.started_at or (job.state and job.state.final):
                    started.append(job)
                    ended.append(job)
                    state.total_count[_name(job)] += 1
                    state.all_total_count[0] += 1
            elif job.started_at:
                started.append(job)
                state.task_accepted(self._active.setdefault(job, CallRequest(job, self._consumer)))
            else:
                self._waiting.append(job)
        dispatcher = self._consumer.event_dispatcher
        for job in started:
            _send_start(dispatcher.send, job)
        for job in ended:
            _send_end(dispatcher.send, job)
        dispatcher.flush()


def _name(job: Job) -> str:
    """Flower makes a metric's label of each name, so only catalogued ones are used."""
    return job.tool.name if job.tool else TASK_NAME


def _send_start(send: Any, job: Job) -> None:
    delivery = job.delivery
    send(
        "task-received",
        uuid=delivery.id,
        timestamp=job.received_at,
        name=_name(job),
        args=_HIDDEN,
        kwargs="{}",
        retries=delivery.earlier_attempts,
        **msgspec.json.decode(delivery.lineage) if delivery.lineage else {},
    )
    if job.started_at:
        send("task-started", uuid=delivery.id, timestamp=job.started_at)


def _send_end(send: Any, job: Job) -> None:
    assert job.ended_at
    kind: str
    fields: dict[str, Any]
    if job.state is State.COMPLETED:
        kind, fields = (
            "task-succeeded",
            {"result": _HIDDEN, "runtime": job.ended_at - (job.started_at or job.ended_at)},
        )
    elif job.state is State.CANCELLED:
        kind, fields = "task-revoked", {"terminated": bool(job.started_at), "signum": None, "expired": False}
    elif job.state and job.state.final:
        kind, fields = (
            "task-failed",
            {"exception": job.error.code if job.error else job.state.value, "traceback": None},
        )
    else:
        kind, fields = "task-retried", {"exception": "returned to its queue", "traceback": None}
    send(kind, uuid=job.delivery.id, timestamp=job.ended_at, **fields)
