"""The registry's process."""

import asyncio
import signal
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from functools import partial
from pathlib import Path

import anyio
from anyio.abc import TaskGroup

from toolq_broker.catalog import reports
from toolq_broker.celery.inlets import Admission
from toolq_broker.celery.revocations import follow_revocations
from toolq_broker.history.keeper import HistoryKeeper
from toolq_broker.maintenance.janitor import Janitor
from toolq_broker.maintenance.queues import QueueKeeper
from toolq_broker.operate.refused_configs import keep_reporting
from toolq_broker.partitions import placement
from toolq_broker.redis.address import Address
from toolq_broker.redis.link import Link
from toolq_config.history import history_of
from toolq_config.loading import Config
from toolq_config.watching import ConfigWatcher
from toolq_core.fleet import Manifest
from toolq_core.limits import QueueLimits
from toolq_core.loops import keep_running
from toolq_core.names import process_name
from toolq_registry.conditions import ConditionWatch
from toolq_registry.publisher import Publisher
from toolq_registry.search.service import SearchService
from toolq_registry.skills.publisher import SkillPublisher
from toolq_registry.webhooks.service import Webhooks

_SWEEP_SECONDS = 0.25
_PLACEMENTS_SECONDS = 1.0


async def run_registry(config: Config, address: Address, default_history: Path | None = None) -> None:
    """Returns on SIGTERM or SIGINT. `default_history` is a SQLite file, for a config that names no history."""
    async with aclosing(Link(address)) as link, anyio.create_task_group() as tasks:
        watcher, publisher = ConfigWatcher(config), Publisher(link, config)
        history = HistoryKeeper(link, publisher.id, history_of(config, default_history))
        webhooks, conditions = Webhooks(link, publisher, config), ConditionWatch(link, publisher.id)
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGHUP, watcher.reload)
        for kind in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(kind, tasks.cancel_scope.cancel)
        await placement.settle_count(link, config.fleet.partitions)

        skills, search = SkillPublisher(link, publisher, tasks), SearchService(link, publisher)

        async def apply(changed: Config) -> None:
            settings = history_of(changed, default_history)  # this and the next may refuse the config, so they go first
            webhooks.configure(changed)
            history.settings = settings
            publisher.config = changed
            publisher.wakeup.set()
            search.configure(changed)
            await skills.configure(changed)

        async def watch_conditions(manifest: Manifest) -> bool:
            await conditions.step(manifest, publisher.replicas)
            return False

        tasks.start_soon(publisher.run)
        tasks.start_soon(skills.run)
        tasks.start_soon(keep_running, "Running the embedding model", search.run)
        tasks.start_soon(_keep_history, publisher, history)
        tasks.start_soon(keep_running, "Sending webhooks", webhooks.run)
        tasks.start_soon(keep_running, "Watching the servers", _repeat_as_leader, publisher, watch_conditions)
        tasks.start_soon(keep_running, "Listening for reports", reports.listen, link, publisher.wakeup.set)
        tasks.start_soon(keep_running, "Reloading the config", watcher.run, apply)
        report = partial(keep_reporting, link, "registry", process_name(), lambda: watcher.refusal)
        tasks.start_soon(keep_running, "Reporting on the config", report)
        if link.celery:
            tasks.start_soon(keep_running, "Following Celery's revocations", follow_revocations, link, link.celery)
        keeper = QueueKeeper(link, partial(_admission_to, publisher))
        tasks.start_soon(keep_running, "Tending the queues", _repeat_as_leader, publisher, keeper.adopt_messages)
        closing = keeper.fail_calls_of_closed_servers
        tasks.start_soon(keep_running, "Failing the calls of closed servers", _repeat_as_leader, publisher, closing)
        tasks.start_soon(keep_running, "Following the partitions", _keep_janitors, link, tasks, set[Link]())


def _admission_to(publisher: Publisher, server: str) -> Admission:
    manifest, entry = publisher.manifest, publisher.config.servers.get(server)
    if published := manifest.queue_limits_of(server):
        return Admission(published, manifest.limits, manifest.policy)
    # If in doubt, keep a call's session. A worker can ignore one that it doesn't need, but can't bring one back.
    queue_limits = entry.settings.queue_limits if entry and entry.settings else QueueLimits(has_sessions=True)
    return Admission(queue_limits, manifest.limits, manifest.policy)


async def _repeat_as_leader(publisher: Publisher, step: Callable[[Manifest], Awaitable[bool]]) -> None:
    while True:
        has_more = publisher.is_leading and publisher.has_published and await step(publisher.manifest)
        await anyio.sleep(0 if has_more else _SWEEP_SECONDS)


async def _keep_history(publisher: Publisher, history: HistoryKeeper) -> None:
    try:
        await keep_running("Keeping the history", _repeat_as_leader, publisher, lambda _: history.step())
    finally:
        await history.finish()


async def _keep_janitors(link: Link, tasks: TaskGroup, started: set[Link]) -> None:
    while True:
        for partition in set(await placement.in_use(link)) - started:
            started.add(partition)
            tasks.start_soon(Janitor(partition, _SWEEP_SECONDS).run)
        await anyio.sleep(_PLACEMENTS_SECONDS)
