"""toolq's own pages in Flower. Each is a template, a script, and the JSON that the script asks for."""

from pathlib import Path

from tornado.routing import URLSpec
from tornado.web import RequestHandler, StaticFileHandler, authenticated

from toolq_broker.operate import actions
from toolq_core.backend import Json
from toolq_core.calls import State
from toolq_dashboard import agents, calls, pending
from toolq_dashboard.flower_internals.pages import is_read_only
from toolq_dashboard.handlers import Dashboard, DataHandler, Handler
from toolq_dashboard.overview import Query

# Bootstrap's icons are data URLs.
_POLICY = "default-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
_ROWS = 25


def routes(dashboard: Dashboard) -> list[URLSpec]:
    pages = {
        "fleet": "/fleet",
        "calls": "/fleet/calls",
        "call": "/fleet/calls/(.+)",
        "agents": "/fleet/agents",
        "skill": "/fleet/skills/(.+)",
    }
    others = {
        "/fleet/overview": _Overview,
        "/fleet/data/calls": _Calls,
        "/fleet/data/calls/(.+)": _CallData,
        "/fleet/data/reviews/(.+)": _Review,
        "/fleet/data/agents": _Agents,
        "/fleet/data/skills/(.+)": _SkillData,
        "/fleet/data/notices": _Notices,
        "/fleet/sampling": _Sampling,
        "/fleet/action": _ActionHandler,
    }
    return [
        *(URLSpec(path, _OwnPage, {"dashboard": dashboard, "name": name}, name) for name, path in pages.items()),
        *(URLSpec(path, handler, {"dashboard": dashboard}) for path, handler in others.items()),
        URLSpec("/fleet/static/(.*)", _Static, {"path": str(Path(__file__).parent / "static")}, name="fleet_static"),
    ]


class _OwnPage(Handler):
    def initialize(self, dashboard: Dashboard, name: str = "") -> None:
        super().initialize(dashboard)
        self._name = name

    @authenticated
    def get(self, subject: str = "") -> None:
        self.set_header("Content-Security-Policy", _POLICY)
        self.render(f"{self._name}.html", name=self._name, subject=subject, read_only=is_read_only(), states=State)


class _Overview(DataHandler):
    async def read(self, *_: str) -> Json:
        lists = {name: self.search(name) for name in ("servers", "pins", "tools", "skills")}
        lists |= {name: self.search(name, _ROWS) for name in ("held", "interrupted")}
        return await self._dashboard.reader.overview(Query(self.query.get("allFailuresOf", ""), **lists))


class _Calls(DataHandler):
    async def read(self, *_: str) -> Json:
        return await calls.list_calls(self._dashboard.history, self.query)


class _CallData(DataHandler):
    async def read(self, *names: str) -> Json:
        return await calls.show_call(self._dashboard.history, self._link, names[0])


class _Review(DataHandler):
    async def read(self, *names: str) -> Json:
        return await pending.review_call(self._link, names[0], may_act=not is_read_only())


class _Agents(DataHandler):
    async def read(self, *_: str) -> Json:
        return await agents.list_agents(self._link, self.search("agents", _ROWS))


class _SkillData(DataHandler):
    async def read(self, *names: str) -> Json:
        scope, source, path = map(self.query.get, ("scope", "source", "file"))
        return await self._dashboard.reader.skills.open(names[0], scope, source, path, self.search("versions"))


class _Sampling(DataHandler):
    async def read(self, *_: str) -> Json:
        return {"leftOut": self._dashboard.events.left_out, "dropped": self._dashboard.events.dropped}


class _Notices(_Sampling):
    """Why Flower's own pages may be wrong or incomplete."""

    async def read(self, *_: str) -> Json:
        others = {"outage": self._dashboard.outage.cause, "hasLostCalls": self._dashboard.events.has_lost_calls}
        return await super().read() | others


class _ActionHandler(Handler):
    def check_xsrf_cookie(self) -> None:
        """Always requires the page's XSRF token. Flower checks the origin, but wants the token only under OAuth."""
        super().check_xsrf_cookie()
        RequestHandler.check_xsrf_cookie(self)

    @authenticated
    async def post(self) -> None:
        with self.explaining_errors():
            by, action = self.acting_operator(), actions.parse(self.request.body)
            if isinstance(action, actions.Approve):
                with actions.explaining_an_outage():
                    await pending.require_reviewed(self._link, action)
            receipt = await action.perform(self._dashboard.backend, by)
            self.reply({"message": receipt.message, "isInForce": receipt.is_in_force, "newCall": receipt.new_call})


class _Static(StaticFileHandler):
    def set_extra_headers(self, path: str) -> None:
        # The scripts' URLs carry no version, so the browser must revalidate them to notice an upgrade.
        self.set_header("Cache-Control", "no-cache")
