"""The Fleet tab over HTTP: its page, its figures and its actions."""

from pathlib import Path

from tornado.routing import URLSpec
from tornado.web import HTTPError, RequestHandler, StaticFileHandler, authenticated

from toolq_broker.operate import actions
from toolq_dashboard.excerpts import Search
from toolq_dashboard.flower_internals import is_read_only
from toolq_dashboard.handlers import Handler
from toolq_dashboard.overview import Query

# Bootstrap's icons are data URLs.
_POLICY = "default-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"


def routes(arguments: dict[str, object]) -> list[URLSpec]:
    """Returns the tab's routes. Tornado passes `arguments` to `Handler.initialize`."""
    return [
        URLSpec("/fleet", _Tab, arguments, name="fleet"),
        URLSpec("/fleet/overview", _Overview, arguments),
        URLSpec("/fleet/action", _ActionHandler, arguments),
        URLSpec("/fleet/sampling", _Sampling, arguments),
        URLSpec("/fleet/static/(.*)", _Static, {"path": str(Path(__file__).parent / "static")}, name="fleet_static"),
    ]


class _Tab(Handler):
    @authenticated
    def get(self) -> None:
        self.set_header("Content-Security-Policy", _POLICY)
        self.render("fleet.html", read_only=is_read_only())


class _Overview(Handler):
    @authenticated
    async def get(self) -> None:
        servers, tools, skills = map(self._search, ("servers", "tools", "skills"))
        with self.explaining_errors():
            query = Query(servers, tools, skills, self.get_query_argument("allFailuresOf", ""))
            self.reply(await self._reader.overview(query))

    def _search(self, name: str) -> Search:
        try:
            return Search(self.get_query_argument(name, "")[:200], int(self.get_query_argument(f"{name}Start", "0")))
        except ValueError:
            raise HTTPError(400, reason=f"{name}Start must be a whole number") from None


class _ActionHandler(Handler):
    def check_xsrf_cookie(self) -> None:
        """Always requires the page's XSRF token. Flower checks the origin, but wants the token only under OAuth."""
        super().check_xsrf_cookie()
        RequestHandler.check_xsrf_cookie(self)

    @authenticated
    async def post(self) -> None:
        with self.explaining_errors():
            by = self.acting_operator()
            self.reply({"message": (await actions.parse(self.request.body).perform(self._backend, by)).message})


class _Sampling(Handler):
    @authenticated
    def get(self) -> None:
        self.reply({"leftOut": self._events.left_out, "dropped": self._events.dropped})


class _Static(StaticFileHandler):
    def set_extra_headers(self, path: str) -> None:
        # The scripts' URLs carry no version, so the browser must revalidate them to notice an upgrade.
        self.set_header("Cache-Control", "no-cache")
