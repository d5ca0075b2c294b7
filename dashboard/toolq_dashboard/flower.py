"""Real Flower, on the fleet's Celery app. All use of Flower's private parts is here."""

import asyncio
import logging
import os
import signal
from typing import Any
from urllib.parse import urlsplit

from flower import command, urls
from flower.app import Flower
from kombu import Queue
from tornado.httputil import HTTPServerRequest
from tornado.ioloop import IOLoop, PeriodicCallback
from tornado.options import options
from tornado.web import ErrorHandler

from toolq_broker.address import Address
from toolq_broker.celery.app import make_app
from toolq_broker.keys import QUEUE_PREFIX
from toolq_broker.link import Link
from toolq_broker.status import read_status
from toolq_core.errors import BrokerUnavailable, UsageError
from toolq_core.network import is_loopback

log = logging.getLogger("toolq.flower")

_REFRESH_MS = 2000


def run_flower(address: Address, host: str, port: int) -> None:
    """Returns on SIGTERM or SIGINT. Flower's own FLOWER_* variables apply."""
    logging.getLogger("tornado.access").disabled = True
    command.apply_env_options()
    options.address, options.port = host, port
    if not is_loopback(host) and not (options.basic_auth or options.auth):
        raise UsageError(f"Flower needs a login to listen on {host}. Set FLOWER_BASIC_AUTH=USER:PASSWORD.")
    has_login = bool(options.basic_auth or options.auth)
    if not has_login:
        # Flower's own buttons, such as Terminate, use its API.
        os.environ.setdefault("FLOWER_UNAUTHENTICATED_API", "true")
    command.extract_settings()

    io_loop, link = IOLoop.current(), Link(address, patience=2)
    io_loop.run_sync(lambda: _first_contact(link))
    flower = (Flower if has_login else _LocalFlower)(
        capp=make_app(address), options=options, io_loop=io_loop, **urls.settings
    )
    try:
        flower.start_http_server()
    except OSError as error:
        raise UsageError(f"Flower can't listen on {host}:{port}: {error.strerror}. Choose another --port.") from None
    log.info("Flower is at http://%s:%d", host, port)
    for kind in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_event_loop().add_signal_handler(kind, flower.stop)
    follower = _FleetFollower(flower, link)
    io_loop.add_callback(follower.refresh)
    PeriodicCallback(follower.refresh, _REFRESH_MS).start()
    flower.start()


class _LocalFlower(Flower):  # type: ignore[misc]
    """Without a login Flower checks no origin, so any web page could use its API to call a tool."""

    def find_handler(self, request: HTTPServerRequest, **options: Any) -> Any:
        origin = request.headers.get("Origin")
        is_foreign = origin is not None and urlsplit(origin).netloc != request.host
        if is_foreign or not is_loopback(request.host_name.strip("[]")):
            return self.get_handler_delegate(request, ErrorHandler, {"status_code": 403})
        return super().find_handler(request, **options)


async def _first_contact(link: Link) -> None:
    await link.command("PING")


class _FleetFollower:
    """Flower asks the workers about themselves only when it starts, and lists only the queues they name."""

    def __init__(self, flower: Any, link: Link) -> None:
        self._flower = flower
        self._link = link
        self._hosted: set[tuple[str, str]] = set()

    async def refresh(self) -> None:
        try:
            status = await read_status(self._link)
        except BrokerUnavailable:
            return
        self._flower.capp.conf.task_queues = [Queue(QUEUE_PREFIX + server.name) for server in status.servers]
        hosted = {
            (replica.worker, QUEUE_PREFIX + server.name)
            for server in status.servers
            for replica in server.replicas
            if replica.connections
        }
        known = {
            (worker, queue["name"])
            for worker, about in self._flower.workers.items()
            for queue in about.get("active_queues", ())
        }
        if hosted - known or self._hosted - hosted:
            await self._flower.update_workers()
        self._hosted = hosted
