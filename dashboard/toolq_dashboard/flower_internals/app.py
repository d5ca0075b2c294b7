"""Flower's application: its options, its routes and its listener for events."""

import hmac
import logging
import os
import time
from collections.abc import Callable, Iterable
from functools import partial
from types import SimpleNamespace
from typing import Any, NoReturn
from urllib.parse import urlsplit

from celery import Celery
from celery.events import EventReceiver
from flower import command, urls, views
from flower.app import Flower, rewrite_handler
from tornado.httputil import HTTPServerRequest
from tornado.ioloop import IOLoop
from tornado.options import options
from tornado.routing import URLSpec
from tornado.web import ErrorHandler, RedirectHandler

from toolq_core.errors import UsageError
from toolq_core.network import is_loopback
from toolq_dashboard.address import url_prefix
from toolq_dashboard.flower_internals.state import Event, FlowerState
from toolq_dashboard.flower_internals.templates import Templates

log = logging.getLogger("toolq.flower")

# Flower's default of 100,000 tasks takes several hundred megabytes, which a few minutes of full load would fill.
_TASKS_KEPT = 10_000
_DEPARTED_SECONDS = 600
_RECONNECT_SECONDS = 0.5
_LONGEST_SILENCE = 30  # workers send a heartbeat every 2 s, so after this the connection may be dead


class FlowerApp:
    def __init__(self, celery: Celery, host: str, port: int) -> None:
        options.max_tasks, options.purge_offline_workers = _TASKS_KEPT, _DEPARTED_SECONDS
        command.apply_env_options()
        # An unset variable can leave a user or password empty, and Flower would accept that as a login.
        if not all(all(login.partition(":")) for login in options.basic_auth or ()):
            raise UsageError("Each login in FLOWER_BASIC_AUTH must be USER:PASSWORD, with neither empty.")
        options.address, options.port, options.url_prefix = host, port, url_prefix()
        has_login = bool(options.basic_auth or options.auth)
        if not has_login:
            if not is_loopback(host):
                raise UsageError(f"Flower needs a login to listen on {host}. Set FLOWER_BASIC_AUTH=USER:PASSWORD.")
            # Flower's own buttons, such as Shut Down, use its API.
            os.environ.setdefault("FLOWER_UNAUTHENTICATED_API", "true")
        views.hmac = SimpleNamespace(compare_digest=_is_same_login)
        command.extract_settings()
        settings = urls.settings | {"template_loader": Templates(urls.settings["template_path"])}
        self.celery = celery
        flower_class = Flower if has_login else _LocalFlower
        self._flower = flower_class(capp=celery, options=options, io_loop=IOLoop.current(), **settings)
        self.state = FlowerState(self._flower)

    def add_routes(self, routes: Iterable[URLSpec]) -> None:
        """Adds routes, which take precedence over Flower's own."""
        if prefix := options.url_prefix:
            # Flower has nothing at its prefix without a slash, though a login ends there.
            doors = (
                URLSpec(path, RedirectHandler, {"url": f"{prefix}/", "permanent": False}) for path in ("/", prefix)
            )
            routes = [*(rewrite_handler(route, prefix) for route in routes), *doors]
        self._flower.add_handlers(".*", list(routes))

    def listen(self) -> None:
        self._flower.start_http_server()

    def run(self) -> None:
        self._flower.start()

    def stop(self) -> None:
        self._flower.stop()

    def divert_events(self, receive: Callable[[Event], None], on_break: Callable[[], None]) -> None:
        """Both are called on the thread that listens to Redis."""
        self._flower.events.run = partial(_receive_events, self.celery, receive, on_break)

    async def inspect_workers(self) -> None:
        await self._flower.update_workers()


def _is_same_login(stored: str, given: str) -> bool:
    """Flower gives `hmac` text, and that raises for any letter beyond ASCII."""
    return hmac.compare_digest(os.fsencode(stored), given.encode())


def _receive_events(celery: Celery, receive: Callable[[Event], None], on_break: Callable[[], None]) -> NoReturn:
    """Replaces Flower's loop, which waits longer after each failure, and so stays deaf long after an outage."""
    while True:
        try:
            with celery.connection() as connection:
                connection.ensure_connection(max_retries=0)
                EventReceiver(connection, {"*": receive}, app=celery).capture(timeout=_LONGEST_SILENCE)
        except Exception as error:
            log.debug("The workers' events were cut off: %r", error)
        on_break()
        time.sleep(_RECONNECT_SECONDS)


class _LocalFlower(Flower):  # type: ignore[misc]
    """Refuses foreign origins. With no login Flower doesn't, so any web page could call a tool through its API."""

    def find_handler(self, request: HTTPServerRequest, **options: Any) -> Any:
        origin = request.headers.get("Origin")
        is_foreign = origin is not None and urlsplit(origin).netloc != request.host
        if is_foreign or not is_loopback(request.host_name.strip("[]")):
            return self.get_handler_delegate(request, ErrorHandler, {"status_code": 403})
        return super().find_handler(request, **options)
