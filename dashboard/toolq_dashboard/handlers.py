"""The base of toolq's own handlers in Flower."""

from base64 import b64decode
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec
from tornado.web import Finish

from toolq_broker.backend.redis_backend import RedisBackend
from toolq_broker.history.reader import HistoryReader
from toolq_core.errors import BrokerUnavailable, ToolqError, UsageError
from toolq_core.text import one_line
from toolq_dashboard.event_buffer import EventBuffer
from toolq_dashboard.flower_internals import Page, has_basic_auth, is_read_only
from toolq_dashboard.overview import FleetReader


class Handler(Page):
    def initialize(
        self, backend: RedisBackend, reader: FleetReader, events: EventBuffer, history: HistoryReader
    ) -> None:
        self._backend, self._link = backend, backend.link
        self._reader = reader
        self._events = events
        self._history = history

    def acting_operator(self) -> str:
        """Returns the operator's name for the audit trail, or refuses the request if Flower is read-only."""
        if is_read_only():
            self.reply({"message": "Flower is read-only."}, 403)
            raise Finish
        return f"{one_line(self._user_name(), 150)} via Flower"

    def reply(self, content: object, status: int = 200) -> None:
        self.set_status(status)
        self.set_header("Content-Type", "application/json")
        self.set_header("Cache-Control", "no-store")
        self.write(msgspec.json.encode(content))

    @contextmanager
    def explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except (ToolqError, UsageError) as error:
            self.reply({"message": str(error)}, 503 if isinstance(error, BrokerUnavailable) else 400)
            raise Finish from None

    def _user_name(self) -> str:
        if isinstance(self.current_user, str):
            return self.current_user
        if has_basic_auth():  # Flower has verified the header, but doesn't keep the user's name
            return b64decode(self.request.headers["Authorization"].split()[1]).decode().partition(":")[0]
        return "anonymous"
