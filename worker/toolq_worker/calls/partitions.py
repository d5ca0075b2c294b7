"""All that a worker runs for each partition that has one of its servers. A plain Redis has only the home."""

import itertools
from collections.abc import Callable, Mapping
from functools import partial
from typing import NoReturn

import anyio
from anyio.abc import TaskGroup
from msgspec.structs import replace

from toolq_broker.catalog import reports
from toolq_broker.celery.inlets import InletWatcher
from toolq_broker.delivery import inbox
from toolq_broker.delivery.lease import Leases
from toolq_broker.maintenance.janitor import Janitor
from toolq_broker.partitions import copies
from toolq_broker.redis.link import Link
from toolq_core.fleet import Replica
from toolq_core.loops import keep_running
from toolq_core.wakeup import Wakeup
from toolq_worker.calls.dispatcher import Dispatcher
from toolq_worker.calls.intake import Intake
from toolq_worker.calls.policy import PolicyCache

_SWEEP_SECONDS = 1.0
_STAND_IN_SECONDS = 2.0
_TRACKING_CHECK_SECONDS = 1.0
_UNTRACKED_POLL_SECONDS = 0.1
_BEATS_PER_RECONCILIATION = 5

Commands = Mapping[str, Callable[[str], None]]


class Partition:
    """Each has its own connections and loops, so one whose shard is down holds up no other."""

    def __init__(self, link: Link, owner: "Partitions") -> None:
        self.link, self._owner = link, owner
        if link.partition is not None:
            link.before_use = partial(copies.catch_up, link)
        self._lease = owner.leases.of(link)
        self.intake = Intake(self._lease, owner.policies, owner.dispatcher)
        self.janitor = Janitor(link, _SWEEP_SECONDS)
        self._subscriber = inbox.subscriber(
            link,
            owner.leases.inbox,
            {**owner.commands, "take": self.intake.notice, "recheck": lambda _: self.intake.recheck()},
            on_handover=self.intake.receive,
            on_publication=owner.policies.wakeup.set,
            on_queue_write=self.intake.notice,
            on_connect=self._on_subscribed,
        )
        self.intake.watch_queue = partial(inbox.watch_queue, self._subscriber, link)
        self._reports: dict[str, Replica | None] = {}
        self._reports_changed = Wakeup()

    def note_report(self, server: str, report: Replica | None) -> None:
        """A partition's scripts need their own copy, to know what the worker can take."""
        if self.link.partition is not None:
            self._reports[server] = report and replace(report, digest=None)
            self._reports_changed.set()

    async def run(self) -> None:
        await keep_running("Opening a lease", self._open_lease)
        loops = {
            "Renewing the lease": self._keep_lease,
            "Listening to Redis": self._subscriber.run,
            "Taking calls": self.intake.run,
            "Polling the queues": self._poll_while_untracked,
            "Reporting to a partition": self._copy_reports,
        }
        if self.link.partition is not None:
            loops["Standing in for the registry"] = self._stand_in
        if (celery := self.link.celery) and celery is not self.link:
            watcher = InletWatcher(celery, self.intake.bridge, self.intake.servers)
            loops |= {"Adopting Celery's messages": watcher.run, "Listening for messages": watcher.subscriber.run}
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self.janitor.run)
            for activity, loop in loops.items():
                tasks.start_soon(keep_running, activity, loop)

    async def _open_lease(self) -> None:
        if not self._lease.id:
            await self._lease.renew()

    async def _keep_lease(self) -> None:
        for beat in itertools.count(1):
            await anyio.sleep(self._owner.leases.renew_every)
            is_new = await self._lease.renew()
            self._owner.on_heartbeat()
            self._reports_changed.set()
            if is_new or beat % _BEATS_PER_RECONCILIATION == 0:
                self._owner.dispatcher.fetch_answers()  # in case the notice of an answer was lost
                self.intake.recheck(reconcile=True)

    async def _copy_reports(self) -> NoReturn:
        """Under a new lease, or after a reconnect to a Redis that may have lost writes, each is sent again."""
        sent: dict[str, object] = {}
        while True:
            for server, report in list(self._reports.items()):
                if sent.get(server) == (version := (report, self._lease.id, self.link.connects)):
                    continue
                if report:
                    await reports.announce(self.link, self._lease.id, report, None)
                else:
                    await reports.withdraw(self.link, self._lease.id, server)
                sent[server] = version
                self.intake.notice(server)
            await self._reports_changed.wait()

    async def _stand_in(self) -> NoReturn:
        while True:
            await anyio.sleep(_STAND_IN_SECONDS)
            await copies.stand_in(self.link)

    async def _poll_while_untracked(self) -> NoReturn:
        """Some Redis servers refuse client tracking. Then nothing reports a write to a queue, so the worker polls."""
        while True:
            await anyio.sleep(_TRACKING_CHECK_SECONDS if self._subscriber.tracking else _UNTRACKED_POLL_SECONDS)
            if not self._subscriber.tracking:
                self.intake.recheck()

    def _on_subscribed(self) -> None:
        self._owner.policies.wakeup.set()
        self.intake.resubscribed()


class Partitions:
    def __init__(
        self,
        tasks: TaskGroup,
        leases: Leases,
        policies: PolicyCache,
        dispatcher: Dispatcher,
        commands: Commands,
        on_heartbeat: Callable[[], None],
    ) -> None:
        self.leases, self.policies, self.dispatcher = leases, policies, dispatcher
        self.commands, self.on_heartbeat = commands, on_heartbeat
        self._tasks = tasks
        self._by_link: dict[Link, Partition] = {}
        self._by_server: dict[str, Partition] = {}
        self._stopped: set[str] = set()  # the servers whose consumers were cancelled through Celery
        self._join(leases.home.link)

    def note_report(self, link: Link, server: str, report: Replica | None) -> None:
        """Starts taking a server's calls from its partition, or with no report stops that."""
        partition = self._by_server[server] = self._join(link)
        partition.note_report(server, report)
        partition.intake.consume(server, bool(report) and server not in self._stopped)

    def consume(self, server: str, is_on: bool) -> None:
        (self._stopped.discard if is_on else self._stopped.add)(server)
        if partition := self._by_server.get(server):
            partition.intake.consume(server, is_on)

    def notice(self, server: str) -> None:
        if partition := self._by_server.get(server):
            partition.intake.notice(server)

    def notice_outbox(self, server: str) -> None:
        self._by_server[server].janitor.outbox_waiting.set()

    def slot_freed(self, server: str) -> None:
        self._by_server[server].intake.slot_freed()

    def recheck(self) -> None:
        for partition in self._by_link.values():
            partition.intake.recheck()

    def _join(self, link: Link) -> Partition:
        if link not in self._by_link:
            self._by_link[link] = Partition(link, self)
            self._tasks.start_soon(self._by_link[link].run)
        return self._by_link[link]
