"""The bases of toolq's own handlers in Flower."""

from base64 import b64decode
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import msgspec
from tornado.web import Finish, HTTPError, authenticated

from toolq_broker.backend.redis_backend import RedisBackend
from toolq_broker.history.reader import HistoryReader
from toolq_core.backend import Json
from toolq_core.errors import BrokerUnavailable, ToolqError, UsageError
from toolq_core.names import VIA_FLOWER
from toolq_core.text import one_line
from toolq_dashboard.event_buffer import EventBuffer
from toolq_dashboard.excerpts import Search
from toolq_dashboard.flower_internals.pages import Page, has_basic_auth, is_read_only
from toolq_dashboard.flower_internals.state import FlowerState
from toolq_dashboard.outages import OutageWatch
from toolq_dashboard.overview import FleetReader

_WANTED_PAGE = "toolq_wanted_page"


class Dashboard(NamedTuple):
    """What all handlers share."""

    backend: RedisBackend
    reader: FleetReader
    history: HistoryReader
    events: EventBuffer
    outage: OutageWatch
    state: FlowerState


class Handler(Page):
    def initialize(self, dashboard: Dashboard) -> None:
        self._dashboard, self._link = dashboard, dashboard.backend.link

    def get_login_url(self) -> str:
        """Notes which page the operator wanted. Flower forgets that on the way to an OAuth provider and back."""
        if "text/html" in self.request.headers.get("Accept", ""):
            self.set_signed_cookie(_WANTED_PAGE, self.request.uri or "", expires_days=None, httponly=True)
        return super().get_login_url()

    def page_wanted_before_login(self) -> str | None:
        wanted = self.get_signed_cookie(_WANTED_PAGE, max_age_days=1 / 24)
        self.clear_cookie(_WANTED_PAGE)
        return wanted.decode() if wanted else None

    def acting_operator(self) -> str:
        """Returns the operator's name for the audit trail, or refuses the request if Flower is read-only."""
        if is_read_only():
            self.reply({"message": "Flower is read-only."}, 403)
            raise Finish
        return one_line(self._user_name(), 150) + VIA_FLOWER

    def reply(self, content: object, status: int = 200) -> None:
        self.set_status(status)
        self.set_header("Content-Type", "application/json")
        self.set_header("Cache-Control", "no-store")
        self.write(msgspec.json.encode(content))

    @contextmanager
    def explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except BrokerUnavailable as error:
            self.reply({"message": str(error), "mayBeDone": error.may_have_run}, 503)
            raise Finish from None
        except (ToolqError, UsageError) as error:
            self.reply({"message": str(error)}, 400)
            raise Finish from None

    def _user_name(self) -> str:
        if isinstance(self.current_user, str):
            return self.current_user
        if has_basic_auth():  # Flower has verified the header, but doesn't keep the user's name
            return b64decode(self.request.headers["Authorization"].split()[1]).decode().partition(":")[0]
        return "anonymous"


class DataHandler(Handler):
    """Gives a page the JSON that it shows."""

    @authenticated
    async def get(self, *names: str) -> None:
        with self.explaining_errors():
            self.reply(await self.read(*names))

    async def read(self, *names: str) -> Json:
        raise NotImplementedError

    @property
    def query(self) -> dict[str, str]:
        """The parameters in the address that aren't empty."""
        given = {name: self.get_query_argument(name) for name in self.request.query_arguments}
        return {name: value for name, value in given.items() if value}

    def search(self, name: str, size: int = Search().size) -> Search:
        try:
            return Search(self.query.get(name, "")[:200], int(self.query.get(f"{name}Start", 0)), size)
        except ValueError:
            raise HTTPError(400, reason=f"{name}Start must be a whole number") from None
