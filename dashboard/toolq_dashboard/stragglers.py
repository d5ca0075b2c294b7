"""Corrects Flower's tasks from Redis, where events for them never came.

A task's last event is missing if its worker was killed, and the call's record says how it really ended. All of its
events are missing if it ran while Flower was cut off, and then the audit trail has it.
"""

import random
import time
from contextlib import aclosing

from toolq_broker.calls import records
from toolq_broker.celery.messages import TASK_NAME
from toolq_broker.history.story import info_of
from toolq_broker.operate import audit
from toolq_broker.redis.keys import QUEUE_PREFIX
from toolq_broker.redis.link import Link
from toolq_broker.redis.server import read_time
from toolq_core.backend import Json
from toolq_core.calls import CallInfo, State
from toolq_core.results import TOOL_ERROR
from toolq_dashboard.flower_internals.state import FlowerState, OpenTask

_QUIET_SECONDS = 1.0
_MOST_AT_ONCE = 500
_MARGIN_SECONDS = 3  # a call ends a little before its event is sent
_MOST_ENTRIES_READ = 20_000
_NOT_SHOWN = "(not shown)"


async def settle_stragglers(state: FlowerState, link: Link) -> None:
    quiet_since = time.time() - _QUIET_SECONDS
    quiet = [task for task in state.open_tasks() if task.last_event_at < quiet_since]
    # Choose at random, so that many long-running calls can't keep the others from being checked.
    chosen = random.sample(quiet, min(len(quiet), _MOST_AT_ONCE))
    infos = {info.id: info for info in await records.read_infos(link, (task.id for task in chosen))}
    for task in chosen:
        _settle(state, task, infos.get(task.id))


async def add_missed_calls(state: FlowerState, link: Link, since: float) -> bool:
    """Adds the calls that have ended since a time on the monotonic clock. Returns False if they were too many."""
    now = await read_time(link)
    start, count = now - (time.monotonic() - since) - _MARGIN_SECONDS, 0
    async with aclosing(audit.read(link, since=start)) as entries:
        async for entry in entries:
            if entry["time"] > now + 1:
                break
            if (count := count + 1) > _MOST_ENTRIES_READ:
                return False
            if entry["type"] == "call" and "worker" in entry and not state.has_task(entry["id"]):
                _add(state, entry)
    return True


def _add(state: FlowerState, entry: Json) -> None:
    info = info_of(entry)
    started = (info.started or info.finished or info.created) / 1000
    name = info.tool if "remoteToolName" in entry else TASK_NAME  # as a worker names it
    shown = {"name": name, "args": _NOT_SHOWN, "kwargs": "{}", "routing_key": QUEUE_PREFIX + info.server}
    _settle(state, state.add_task(info.id, entry["worker"], timestamp=started, started=started, **shown), info)


def _settle(state: FlowerState, task: OpenTask, info: CallInfo | None) -> None:
    ended = info.finished / 1000 if info and info.finished else time.time()
    if info is None:
        state.amend_task(task, "unknown", ended, exception="its record is no longer kept")
    elif info.state is State.COMPLETED:
        result = f"{TOOL_ERROR}: {_NOT_SHOWN}" if info.is_error else _NOT_SHOWN
        runtime = ended - (info.started or ended * 1000) / 1000
        state.amend_task(task, "succeeded", ended, runtime=runtime, result=result)
    elif info.state is State.CANCELLED:
        state.amend_task(task, "revoked", ended)
    elif info.state.final:
        state.amend_task(task, "failed", ended, exception=info.code)
    elif info.state is State.QUEUED and task.state != "RETRY":
        state.amend_task(task, "retried", ended, exception="returned to its queue")
    elif info.state is State.WAITING and task.state != "RETRY":
        state.amend_task(task, "retried", ended, exception="waits for its steps")
