"""What Flower remembers of tasks and workers."""

import time
from typing import Any, NamedTuple

from celery import states
from celery.events.state import State as CeleryState
from tornado.options import options

from toolq_broker.redis.keys import QUEUE_PREFIX

Event = dict[str, Any]

_OPEN_STATES = {states.RECEIVED, states.STARTED, states.RETRY}


class OpenTask(NamedTuple):
    id: str
    state: str
    last_event_at: float


class FlowerState:
    def __init__(self, flower: Any) -> None:
        self._flower = flower
        self._state = flower.events.state
        self._totals: dict[str, dict[str, int]] = {}

    def apply_event(self, event: Event) -> None:
        kind, worker = event["type"], event["hostname"]
        if kind == "toolq-totals":
            self._totals[worker] = event["totals"]
        elif not kind.startswith("task-"):
            self._state.event(event)
        # A worker sends events again if Redis was slow to answer, and Flower would count them twice.
        elif getattr(self._state.tasks.data.get(event["uuid"]), kind.removeprefix("task-"), 0) != event["timestamp"]:
            self._state.event(event)
            task = self._state.tasks.data[event["uuid"]]
            task.received = task.received or event["timestamp"] - (task.runtime or 0)  # if its start was missed

    def count_as_workers_do(self) -> None:
        """Replaces Flower's counts of each worker's events, which may be a sample, with the worker's own totals."""
        for worker, totals in self._totals.items():
            dict.update(self._state.counter[worker], totals)

    def has_task(self, task_id: str) -> bool:
        return task_id in self._state.tasks.data

    def add_task(self, task_id: str, worker: str, **fields: object) -> OpenTask:
        """Adds a task that Flower had no event for. This is no sign that its worker is alive."""
        state = self._state
        event = {"type": "task-received", "uuid": task_id, "hostname": worker, "clock": self._flower.capp.clock.value}
        evicted = state._eviction_candidate(task_id)
        CeleryState.event(state, event | {"local_received": 0} | fields)
        state._index_task(state.tasks.data[task_id], evicted)
        return OpenTask(task_id, states.RECEIVED, 0)

    def open_tasks(self) -> list[OpenTask]:
        """Returns toolq's unfinished tasks. Other Celery apps may send events to the same Redis, and are skipped."""
        return [
            OpenTask(task.uuid, task.state, getattr(task, "local_received", 0))
            for task in self._state.tasks.data.values()
            if task.state in _OPEN_STATES and (task.routing_key or "").startswith(QUEUE_PREFIX)
        ]

    def amend_task(self, seen: OpenTask, kind: str, at: float, **fields: object) -> None:
        """Changes a task's state, unless an event for it has arrived since `seen` was read.

        This updates the task directly, because Flower would take a real event as a sign that the task's worker is
        alive.
        """
        if (task := self._state.tasks.data.get(seen.id)) and getattr(task, "local_received", 0) == seen.last_event_at:
            task.event(kind, at, fields=fields)
            self._state.search_engine.upsert(task)

    def known_queues(self) -> set[tuple[str, str]]:
        workers = self._flower.workers.items()
        return {(worker, queue["name"]) for worker, about in workers for queue in about.get("active_queues", ())}

    def forget_departed_workers(self) -> None:
        """Drops workers that are long gone. A restarted worker has a new name, so Flower's records would pile up."""
        self._flower.purge_offline_worker_metrics()
        long_ago = time.time() - options.purge_offline_workers
        for name, worker in list(self._state.workers.items()):
            if not worker.alive and max(worker.heartbeats, default=getattr(worker, "timestamp", 0)) < long_ago:
                self._state.counter.pop(name, None)
                self._flower.workers.pop(name, None)
                self._totals.pop(name, None)
