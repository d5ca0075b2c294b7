"""Runs real Flower on the fleet's Celery app, with toolq's parts added."""

import asyncio
import gc
import logging
import signal
from typing import NoReturn

from kombu import Queue
from tornado.ioloop import IOLoop

from toolq_broker.backend.redis_backend import RedisBackend
from toolq_broker.celery.app import make_app
from toolq_broker.history.reader import HistoryReader
from toolq_broker.history.settings import HistoryUrl
from toolq_broker.operate.status import FleetStatus
from toolq_broker.redis.address import Address
from toolq_broker.redis.keys import QUEUE_PREFIX
from toolq_broker.redis.link import Link
from toolq_broker.redis.server import ping
from toolq_core.errors import UsageError
from toolq_core.loops import keep_running
from toolq_dashboard import own_pages, stock_pages
from toolq_dashboard.address import flower_url
from toolq_dashboard.event_buffer import EventBuffer
from toolq_dashboard.flower_internals.app import FlowerApp
from toolq_dashboard.handlers import Dashboard
from toolq_dashboard.outages import OutageWatch
from toolq_dashboard.overview import FleetReader
from toolq_dashboard.stragglers import add_missed_calls, settle_stragglers

log = logging.getLogger("toolq.flower")

_REFRESH_SECONDS = 2.0


def run_flower(address: Address, host: str, port: int, history_url: HistoryUrl | None) -> None:
    """Returns on SIGTERM or SIGINT. Flower's own FLOWER_* variables apply."""
    logging.getLogger("tornado.access").disabled = True
    flower, link = FlowerApp(make_app(address), host, port), Link(address, outage_timeout=2)
    IOLoop.current().run_sync(lambda: ping(link))
    if not link.celery:
        raise UsageError("Flower needs Celery's events, and Celery can't use a Cluster. Set TOOLQ_CELERY_URL.")
    backend, events, outage = RedisBackend(link), EventBuffer(flower.state.apply_event), OutageWatch(link)
    dashboard = Dashboard(backend, FleetReader(backend), HistoryReader(link, history_url), events, outage, flower.state)
    flower.divert_events(events.put, events.note_break)
    flower.add_routes([*own_pages.routes(dashboard), *stock_pages.routes(dashboard)])
    try:
        flower.listen()
    except OSError as error:
        raise UsageError(f"Flower can't listen on {host}:{port}: {error.strerror}. Choose another --port.") from None
    log.info("Flower is at %s", flower_url(host, port))
    for kind in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_event_loop().add_signal_handler(kind, flower.stop)
    IOLoop.current().add_callback(keep_running, "Following the fleet", _FleetFollower(flower, dashboard).run)
    IOLoop.current().add_callback(keep_running, "Watching for an outage", outage.run)
    gc.freeze()
    flower.run()


class _FleetFollower:
    """Samples the fleet and keeps Flower's workers and tasks current, even while nobody has a page open."""

    def __init__(self, flower: FlowerApp, dashboard: Dashboard) -> None:
        self._flower = flower
        self._reader = dashboard.reader
        self._events = dashboard.events
        self._link = dashboard.backend.link
        self._hosted: set[tuple[str, str]] = set()

    async def run(self) -> NoReturn:
        while True:
            self._flower.state.forget_departed_workers()
            status = await self._reader.sample()
            while gaps := self._events.gaps:
                self._events.has_lost_calls |= not await add_missed_calls(self._flower.state, self._link, gaps[0])
                gaps.popleft()
            await settle_stragglers(self._flower.state, self._link)
            await self._follow_workers(status)
            await asyncio.sleep(_REFRESH_SECONDS)

    async def _follow_workers(self, status: FleetStatus) -> None:
        """Has Flower inspect the workers again when their queues change. By itself, it does so only at its start."""
        self._flower.celery.conf.task_queues = [Queue(server.queue) for server in status.servers]
        hosted = {
            (replica.worker, QUEUE_PREFIX + server.name)
            for server in status.servers
            for replica in server.replicas
            if replica.state.is_ready
        }
        if hosted - self._flower.state.known_queues() or self._hosted - hosted:
            await self._flower.inspect_workers()
        self._hosted = hosted
