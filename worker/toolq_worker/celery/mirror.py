"""Shows Celery what the pool's loop does: its queues, its active requests, and its events.

Celery's worker state isn't safe across threads, so it is brought up to date on Celery's own thread, in batches.
A short call only gets its events. Past the fleet's rate of events, a successful call doesn't even get those.
"""

import time
from collections import OrderedDict, deque
from typing import Any

import msgspec
from celery import bootsteps
from celery.worker import state
from celery.worker.request import Request
from kombu import Message

from toolq_broker.celery.messages import TASK_NAME
from toolq_broker.redis.keys import QUEUE_PREFIX
from toolq_core.calls import State
from toolq_core.results import TOOL_ERROR
from toolq_worker.calls.dispatcher import Dispatcher
from toolq_worker.calls.job import Job
from toolq_worker.celery.pool import LoopThread

_TICK_SECONDS = 0.1
_EVENTS_PER_MESSAGE = 600
_MESSAGES_KEPT_OFFLINE = 16
_EVENTS_PER_CALL = 3
_REPORT_SECONDS = 1.0
_TOTALS_SECONDS = 2.0
_HIDDEN = "(not shown)"


class ActiveRequest:
    """A running call in `celery inspect` and Flower. Celery's own request is large, and is made only when asked for."""

    # Celery sets `eventer` whenever it has reconnected.
    __slots__ = ("__weakref__", "_consumer", "_job", "eventer", "id", "name")

    def __init__(self, job: Job, consumer: Any) -> None:
        self.id, self.name = job.delivery.id, _name(job)
        self._job = job
        self._consumer = consumer

    def __getattr__(self, name: str) -> Any:
        job, consumer = self._job, self._consumer
        message = Message(delivery_info={"exchange": "", "routing_key": QUEUE_PREFIX + job.delivery.record.server})
        shown = {"argsrepr": job.shown_arguments or _HIDDEN, "kwargsrepr": "{}"}
        headers = {"id": self.id, "task": TASK_NAME, "shadow": self.name, **shown}
        request: Any = Request(
            message, app=consumer.app, hostname=consumer.hostname, body=((), {}, {}), headers=headers, decoded=True
        )
        request.time_start, request.worker_pid = job.started_at, consumer.pid
        return getattr(request, name)

    def terminate(self, pool: Any, signal: object = None) -> None:
        pool.thread.submit(pool.thread.runtime.revoke([self.id], terminate=True))


class _Allowance:
    """A token bucket: how many more calls this worker may send events for. It saves, or owes, a second's worth."""

    def __init__(self) -> None:
        self._calls = self._most = 0.0
        self._filled_at = 0.0

    def refill(self, events_per_second: float) -> None:
        now, rate = time.monotonic(), events_per_second / _EVENTS_PER_CALL
        self._most = max(rate, 1)
        self._calls = min(self._most, self._calls + rate * (now - self._filled_at))
        self._filled_at = now

    def spend(self, *, on_credit: bool = False) -> bool:
        if self._calls < 1 and not on_credit:
            return False
        self._calls = max(self._calls - 1, -self._most)
        return True


class Mirror(bootsteps.StartStopStep):
    requires = ("celery.worker.consumer.tasks:Tasks", "celery.worker.consumer.events:Events")

    def __init__(self, parent: Any, **options: Any) -> None:
        super().__init__(parent, **options)
        self._consumer = parent
        self._thread: LoopThread = parent.pool.thread
        self._queues: frozenset[str] = frozenset()
        self._waiting: list[Job] = []
        self._active: dict[Job, ActiveRequest] = {}
        self._ended: deque[Job] = deque()  # the active ones that have ended since the last tick
        self._unreported = OrderedDict[Job, None]()  # the active ones whose start wasn't sent, the oldest first
        self._allowance = _Allowance()
        self._left_out = 0
        self._reported_at = self._totals_at = 0.0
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
        if self._thread.stopped.is_set() and parent.event_dispatcher:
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
        runtime, dispatcher = self._thread.runtime, self._consumer.event_dispatcher
        reported, unreported = self._update_requests()
        for job in reported:
            _send_end(dispatcher.send, job)
        self._allowance.refill(runtime.policies.current.policy.flower_events_per_second / runtime.workers_in_fleet)
        self._send_sample(dispatcher.send, unreported)
        if self._left_out and time.monotonic() >= self._reported_at + _REPORT_SECONDS:
            dispatcher.send("toolq-sampled", left_out=self._left_out)
            self._left_out, self._reported_at = 0, time.monotonic()
        if time.monotonic() >= self._totals_at + _TOTALS_SECONDS or self._thread.stopped.is_set():
            dispatcher.send("toolq-totals", totals=_totals(runtime.dispatcher))
            self._totals_at = time.monotonic()
        dispatcher.flush()

    def _update_requests(self) -> tuple[list[Job], list[Job]]:
        """The jobs that have ended: those whose start was sent, and the others."""
        reported: list[Job] = []
        unreported: list[Job] = []
        while self._ended:
            if request := self._active.pop(job := self._ended.popleft(), None):
                state.task_ready(request)
                (unreported if job in self._unreported else reported).append(job)
                self._unreported.pop(job, None)
        unseen, ripe = self._thread.runtime.dispatcher.unseen, time.time() - _TICK_SECONDS
        jobs, self._waiting = self._waiting + [unseen.popleft() for _ in range(len(unseen))], []
        for job in jobs:
            if job.ended_at:
                # A call that was held or handed back before its claim hasn't become a task.
                if job.started_at or (job.state and job.state.final):
                    unreported.append(job)
                    state.total_count[_name(job)] += 1
                    state.all_total_count[0] += 1
            elif job.started_at and job.started_at <= ripe:
                state.task_accepted(self._active.setdefault(job, ActiveRequest(job, self._consumer)))
                self._unreported[job] = None
                job.join_when_ended(self._ended)
            else:
                self._waiting.append(job)
        return reported, unreported

    def _send_sample(self, send: Any, ended: list[Job]) -> None:
        """Sends every failure. While the allowance lasts, running calls follow, and then successes."""
        successes = []
        for job in ended:
            if job.state is State.COMPLETED and not job.is_error and not job.delivery.record.attempt:
                successes.append(job)
            else:
                self._allowance.spend(on_credit=True)
                _send_start(send, job)
                _send_end(send, job)
        while self._unreported and self._allowance.spend():
            _send_start(send, self._unreported.popitem(last=False)[0])
        while successes and self._allowance.spend():
            _send_start(send, job := successes.pop())
            _send_end(send, job)
        self._left_out += len(successes)


def _totals(calls: Dispatcher) -> dict[str, int]:
    """For Flower's page of workers, under its names. A count of events would miss those left out or lost."""
    return {
        "task-received": sum(calls.ends[each] for each in State if each.final),
        "task-succeeded": calls.ends[State.COMPLETED],
        "task-failed": calls.ends[State.FAILED] + calls.ends[State.INTERRUPTED],
        "tool-errors": calls.tool_errors,
    }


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
        args=job.shown_arguments or _HIDDEN,
        routing_key=QUEUE_PREFIX + delivery.record.server,
        kwargs="{}",
        retries=delivery.record.attempt,
        **msgspec.json.decode(delivery.record.lineage) if delivery.record.lineage else {},
    )
    if job.started_at:
        send("task-started", uuid=delivery.id, timestamp=job.started_at)


def _send_end(send: Any, job: Job) -> None:
    assert job.ended_at
    kind: str
    fields: dict[str, Any]
    if job.state is State.COMPLETED and job.is_error and job.delivery.record.raise_on_error:
        kind, fields = "task-failed", {"exception": TOOL_ERROR, "traceback": None}
    elif job.state is State.COMPLETED:
        runtime = job.ended_at - (job.started_at or job.ended_at)
        result = (f"{TOOL_ERROR}: " if job.is_error else "") + (job.shown_result or _HIDDEN)
        kind, fields = "task-succeeded", {"result": result, "runtime": runtime}
    elif job.state is State.CANCELLED:
        kind, fields = "task-revoked", {"terminated": bool(job.started_at), "signum": None, "expired": False}
    elif job.state and job.state.final:
        kind, fields = (
            "task-failed",
            {"exception": job.error.code if job.error else job.state.value, "traceback": None},
        )
    else:
        why = "waits for its steps" if job.state is State.WAITING else "returned to its queue"
        kind, fields = "task-retried", {"exception": why, "traceback": None}
    # The name is repeated for a Flower that missed the task's start, or has forgotten it.
    send(kind, uuid=job.delivery.id, name=_name(job), timestamp=job.ended_at, **fields)
