"""The base of toolq's own handlers in Flower."""

from collections.abc import Iterator
from contextlib import contextmanager

import msgspec
from tornado.web import Finish

from toolq_core.errors import BrokerUnavailable, ToolqError
from toolq_dashboard.internals import Page


class Handler(Page):
    def reply(self, content: object, status: int = 200) -> None:
        self.set_status(status)
        self.set_header("Content-Type", "application/json")
        self.set_header("Cache-Control", "no-store")
        self.write(msgspec.json.encode(content))

    @contextmanager
    def explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except ToolqError as error:
            self.reply({"message": error.message}, 503 if isinstance(error, BrokerUnavailable) else 400)
            raise Finish from None
