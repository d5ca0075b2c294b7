"""Recovery, deadlines, retention, repairs and the outbox. The registry and every worker run it at the same time."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from typing import TYPE_CHECKING, NoReturn

from anyio import create_task_group, to_thread

from toolq_broker.calls import control
from toolq_broker.calls.record import Record, read_payload, read_record
from toolq_broker.calls.records import read_life_ms, read_outcome
from toolq_broker.redis.link import BULK_BYTES, Link
from toolq_broker.redis.replication import Needs
from toolq_broker.storage.usage import tidy
from toolq_core.errors import BrokerUnavailable, ToolqError, describe
from toolq_core.loops import keep_running
from toolq_core.wakeup import Wakeup

if TYPE_CHECKING:
    from celery import Celery

log = logging.getLogger("toolq")

_SENT_AT_ONCE = 64
_OTHER_PARTITION_SECONDS = 5.0
_IN_TURN_SECONDS = 0.1


class Janitor:
    def __init__(self, link: Link, interval: float) -> None:
        self.outbox_waiting = Wakeup()
        self._link = link
        self._interval = interval
        self._app: Celery | None = None
        self._sending = asyncio.Lock()

    async def run(self) -> None:
        async with create_task_group() as tasks:
            tasks.start_soon(keep_running, "Sweeping", self._sweep)
            tasks.start_soon(keep_running, "Mending", self._repeat, lambda: self._link.run("maintenance/mend"))
            tasks.start_soon(keep_running, "Tidying the storage", self._repeat, lambda: tidy(self._link))
            tasks.start_soon(keep_running, "Emptying the outbox", self._empty_outbox)

    async def _sweep(self) -> NoReturn:
        while True:
            more, has_outbox = await self._link.run("maintenance/sweep")
            if has_outbox:
                self.outbox_waiting.set()
            if not more:
                await asyncio.sleep(self._interval)

    async def _repeat(self, step: Callable[[], Awaitable[object]]) -> NoReturn:
        while True:
            if not await step():
                await asyncio.sleep(self._interval)

    async def _empty_outbox(self) -> NoReturn:
        async with asyncio.TaskGroup() as telling:
            while True:
                await self.outbox_waiting.wait()
                while ids := await self._link.run("maintenance/take_outbox", count=_SENT_AT_ONCE):
                    await asyncio.gather(*(self._send_or_leave(call_id.decode(), telling) for call_id in ids))

    async def _send_or_leave(self, call_id: str, telling: asyncio.TaskGroup) -> None:
        try:
            record = await self._read(call_id)
            if record and not await self._send(call_id, record):
                return
            if not record or not (record.kept_steps or record.is_kept):
                await self._link.run("maintenance/outbox_sent", id=call_id)
                return
            if record.is_unpublished or record.has_payload("continuation"):
                await self._link.run("maintenance/outbox_sent", id=call_id, stays=1)
            # Its relatives may be on a shard that is down, which mustn't hold up the rest of the outbox.
            await asyncio.wait([telling.create_task(self._tell_relatives(call_id, record))], timeout=_IN_TURN_SECONDS)
        except BrokerUnavailable as error:
            log.warning("What follows call %s was not sent, and will be tried again: %s", call_id, error)

    async def _read(self, call_id: str) -> Record | None:
        try:
            return await read_record(self._link, call_id)
        except BrokerUnavailable:
            raise
        except ToolqError:  # its record is damaged
            return None

    async def _tell_relatives(self, call_id: str, record: Record) -> None:
        """Lets go of an ended call's steps, or wakes its parent. The call stays in the outbox if its parent is open."""
        link = self._link
        try:
            async with asyncio.timeout(_OTHER_PARTITION_SECONDS):
                await control.let_go_of_steps(link, call_id, record.created, map(int, record.kept_steps.split()))
                is_kept = record.is_kept and await control.wake(link, record.parent or "")
            await link.run("maintenance/outbox_sent", id=call_id, is_kept=is_kept or None)
        except (TimeoutError, ToolqError) as error:
            cause = str(error) or "their partition doesn't answer"
            log.warning("The parent or the steps of call %s will be told of its end later: %s", call_id, cause)

    async def _send(self, call_id: str, record: Record) -> bool:
        """Sends what Lua couldn't: an outcome to Celery's waiters, and the next step of a workflow."""
        link = self._link
        if not (record.is_bridged or record.is_unpublished or record.has_payload("continuation")):
            return True
        if not (celery := link.celery) or (record.is_bridged and not link.address.celery):
            raise BrokerUnavailable("It came from Celery, and this process has no TOOLQ_CELERY_URL.")
        # Large outcomes go one at a time, for the sake of memory, and so do continuations, for that of Celery's app.
        is_plain = record.outcome_bytes < BULK_BYTES and not record.has_payload("continuation")
        async with nullcontext() if is_plain else self._sending:
            if not (outcome := await read_outcome(link, call_id)):
                return True
            celery, name = celery.for_size(len(outcome)), link.keys.outcome + call_id
            if record.is_bridged:
                life_ms = await read_life_ms(link, record.info(call_id))
                await celery.command("PSETEX", name, life_ms, pieces=[outcome], needs=Needs.HEALTHY)
            if record.is_bridged or record.is_unpublished:
                await celery.command("PUBLISH", name, pieces=[outcome])
            if continuation := await read_payload(link, call_id, record, "continuation"):
                if not await to_thread.run_sync(self._continue, call_id, continuation, outcome, abandon_on_cancel=True):
                    return False
                if record.is_bridged:  # otherwise a failover that lost the next step would also put this one back
                    await celery.confirm()
        return True

    def _continue(self, call_id: str, continuation: bytes, outcome: bytes) -> bool:
        # Import Celery only now, so that a registry doesn't load it unless the fleet runs workflows.
        from toolq_broker.celery import app, workflows

        self._app = self._app or app.make_app(self._link.address)
        try:
            workflows.send(self._app, call_id, continuation, outcome)
        except workflows.REDIS_TROUBLE as error:
            log.warning("The step after call %s was not sent, and will be tried again: %s", call_id, describe(error))
            return False
        except Exception as error:
            log.warning("The workflow after call %s is malformed, and ends there: %r", call_id, error)
        return True
