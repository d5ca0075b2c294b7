"""Takes a partition's calls in batches, for each server as many as it has free slots, and receives hand-overs."""

import asyncio
from collections.abc import Callable
from typing import NoReturn

from toolq_broker.calls.record import read_record
from toolq_broker.celery.inlets import Bridge
from toolq_broker.delivery import deliveries
from toolq_broker.delivery.deliveries import Capacity
from toolq_broker.delivery.lease import Lease
from toolq_core.calls import State
from toolq_core.wakeup import Wakeup
from toolq_worker.calls.dispatcher import Dispatcher
from toolq_worker.calls.policy import PolicyCache

# Listing more calls than this every few seconds would be most of the cost of holding them.
_COMPARED_BY_COUNT = 1000


class Intake:
    watch_queue: Callable[[str, int], None]  # the subscriber's, which needs the intake to exist first

    def __init__(self, lease: Lease, policies: PolicyCache, dispatcher: Dispatcher) -> None:
        self._wakeup = Wakeup()
        self._link = lease.link
        self._lease = lease
        self._policies = policies
        self._dispatcher = dispatcher
        self.servers: set[str] = set()
        self._maybe_waiting: set[str] = set()
        self.bridge = Bridge(lease.link, dispatcher.admission_to)
        self._with_messages: set[str] = set()
        self._timers: set[str] = set()
        self._reconciled_connects = 0
        self._reconcile_due = False
        self._may_have_missed = False  # whether messages may have been lost since it last reconciled
        self._is_resting = False

    def consume(self, server: str, is_on: bool) -> None:
        """Starts or stops taking a server's calls."""
        (self.servers.add if is_on else self.servers.discard)(server)
        self.notice(server)

    def notice(self, server: str) -> None:
        """The server's queue may have calls, or the server may have room for some."""
        if server in self.servers:
            self._maybe_waiting.add(server)
            self._wakeup.set()

    def slot_freed(self) -> None:
        if self._maybe_waiting or not self._is_resting:  # a take that is under way may yet report a backlog
            self._wakeup.set()

    def receive(self, message: bytes) -> None:
        """Accepts a hand-over. If the worker has lost its free slot since it stood by, the call goes to the queue."""
        delivery = deliveries.handed_over(self._link, self._dispatcher.name, message)
        if not delivery or self._dispatcher.has(delivery.id):
            return  # a take overtook the message, or Redis lost the first submission
        capacity = self._dispatcher.capacity(delivery.record.server) if delivery.record.server in self.servers else None
        has_slot = capacity and capacity.slots and delivery.record.user not in capacity.full_users
        if capacity and has_slot and capacity.free_sessions is None and not capacity.rate:
            self._dispatcher.accept(delivery)
        else:
            self._dispatcher.decline(delivery)

    def resubscribed(self) -> None:
        self._may_have_missed = True
        self.recheck(reconcile=True)

    def recheck(self, *, reconcile: bool = False) -> None:
        self._maybe_waiting.update(self.servers)
        self._reconcile_due |= reconcile
        self._wakeup.set()

    async def run(self) -> NoReturn:
        while True:
            self._is_resting = True
            await self._wakeup.wait()
            self._is_resting = False
            if self._reconcile_due or self._reconciled_connects != self._link.connects:
                await self._reconcile()
            adopted, self._with_messages = self._with_messages, set()
            if adopted:
                await asyncio.gather(*map(self._adopt, adopted))
            self._maybe_waiting &= self.servers
            takes = [
                self._take(server, capacity, server in adopted)
                for server in self._maybe_waiting
                if (capacity := self._dispatcher.capacity(server)) is not None
            ]
            if takes:
                await (takes[0] if len(takes) == 1 else asyncio.gather(*takes))

    async def _adopt(self, server: str) -> None:
        """Celery's messages are adopted even with no slot free, or a quiet agent's would wait behind the rest."""
        if await self.bridge.adopt_some(server, self._link):
            self._with_messages.add(server)
        self.notice(server)

    async def _take(self, server: str, capacity: Capacity, has_adopted: bool) -> None:
        self._maybe_waiting.discard(server)
        dispatcher, stamp = self._dispatcher, self._policies.current.stamp
        taken = await deliveries.take(
            self._link, self._lease.id, dispatcher.name, server, capacity, stamp, has_adopted=has_adopted
        )
        if taken is None:
            self._policies.wakeup.set()  # this worker's copy is out of date
            return
        for delivery in taken.deliveries:
            dispatcher.accept(delivery)
        if taken.has_messages:
            self._with_messages.add(server)
        if taken.again_after is not None and server not in self._timers:
            self._timers.add(server)
            asyncio.get_running_loop().call_later(taken.again_after, self._on_timer, server)
        if taken.again_after is not None and capacity.user_slots:
            self._maybe_waiting.add(server)  # so that a user's next call is taken as soon as they have room
        if taken.waiting and not capacity.slots:
            dispatcher.backlog_seen(server, taken.waiting)
            self._maybe_waiting.add(server)
        if taken.has_messages or (taken.waiting and (capacity.slots or taken.deliveries)):
            self.notice(server)
        else:
            self.watch_queue(server, taken.occupied)

    def _on_timer(self, server: str) -> None:
        self._timers.remove(server)
        self.notice(server)

    async def _reconcile(self) -> None:
        """Compares the calls that this worker has with those under its lease, in case a reply or a message was lost."""
        is_routine = not self._may_have_missed and self._reconciled_connects == self._link.connects
        self._reconcile_due, self._may_have_missed, self._reconciled_connects = False, False, self._link.connects
        lease = self._lease.id
        if is_routine and (held := len(self._dispatcher)) >= _COMPARED_BY_COUNT:
            held = len(self._dispatcher.holding(lease)) if self._link.partition is not None else held
            if held == await self._lease.count_calls(lease):
                return
        here = set(self._dispatcher.holding(lease))
        there = await self._lease.call_ids(lease)
        # A hand-over may have arrived meanwhile. One that arrives later still will have its claim refused.
        missing = there.difference(self._dispatcher.holding(lease))
        await asyncio.gather(*(self._lease.disown(lease, call_id) for call_id in missing))
        # Stop only cancelled calls. One that left the lease for another reason may yet give a useful result.
        for call_id in here - there:
            if (record := await read_record(self._link, call_id)) and record.state is State.CANCELLED:
                self._dispatcher.abort(call_id)
