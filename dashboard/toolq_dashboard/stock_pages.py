"""Overrides those of Flower's own pages and API routes that would reveal too much, or be wrong for toolq."""

import asyncio
import copy
import time
from contextlib import suppress
from typing import Any

import msgspec
from celery import states
from prometheus_client import generate_latest
from tornado.routing import URLSpec
from tornado.web import HTTPError, authenticated

from toolq_broker.calls import control, records
from toolq_broker.catalog.manifests import read_manifest
from toolq_broker.operate import actions, metrics
from toolq_broker.operate.status import read_status
from toolq_core.calls import State
from toolq_core.errors import BrokerUnavailable, ToolqError, UnknownCall, UsageError
from toolq_core.names import checked_name
from toolq_core.results import TOOL_ERROR
from toolq_core.text import readable_json
from toolq_dashboard.flower_internals import pages
from toolq_dashboard.flower_internals.pages import ApiPage, ControlPage, TaskPage, TasksTable, WorkersPage
from toolq_dashboard.handlers import Dashboard, Handler

_POLL_SECONDS = 0.1
_LONGEST_WAIT = 300
_PING_SECONDS = 10

_SEND_A_TASK = "Use /api/task/send-task/toolq.call, and then /api/task/result/ID."
# The routes of Flower's API that don't apply, each with what to do instead.
_REFUSED = {
    # These run only tasks that Flower has imported. `apply` also replies with the result of any id that it is given.
    "/api/task/(?:async-)?apply/.+": _SEND_A_TASK,
    # It writes a state that nothing reads, and reports success.
    "/api/task/abort/.+": "Use /api/task/revoke/ID?terminate=true.",
    # It would stop a server's calls with no audit entry, while the server still looks connected.
    "/api/worker/queue/cancel-consumer/.+": "Pause the server on the Fleet tab.",
    "/api/worker/pool/restart/.+": "Restart the server on the Fleet tab.",
    "/api/worker/pool/.+": "Set the server's `concurrency` and `connections` in the config.",
    "/api/task/(?:timeout|rate-limit)/.+": "Set the server's `toolCallTimeoutMs` and `rate` in the config.",
}


def routes(dashboard: Dashboard) -> list[URLSpec]:
    handlers = {
        "/": _Workers,
        "/workers": _Workers,
        "/task/(.+)": _OneTask,
        "/tasks/datatable": _Tasks,
        "/metrics": _Metrics,
        "/broker": _Broker,
        "/api/queues/length": _QueueLengths,
        "/api/task/result/(.+)": _ResultHandler,
        "/api/task/revoke/(.+)": _Revoke,
        "/api/worker/shutdown/(.+)": _Shutdown,
    }
    return [
        *(URLSpec(path, handler, {"dashboard": dashboard}) for path, handler in handlers.items()),
        *(URLSpec(path, _Refusal, {"dashboard": dashboard, "advice": advice}) for path, advice in _REFUSED.items()),
    ]


class _Workers(Handler, WorkersPage):
    """In an outage its table says that the update failed, since Flower's memory would look like current figures.

    Flower has it at the root too. There, it leads to the Fleet tab unless there is a query such as `?json=1`.
    """

    @authenticated
    async def get(self) -> None:
        if self.request.uri == self.reverse_url("main"):
            self.redirect(self.page_wanted_before_login() or self.reverse_url("fleet"))
        elif (cause := self._dashboard.outage.cause) and pages.flag(self, "json"):
            self.reply({"message": cause}, 503)
        else:
            self._dashboard.state.count_as_workers_do()
            await super().get()


class _OneTask(Handler, TaskPage):
    """Leads to the call's page. Flower's own is left for another Celery app's task, or a forgotten call."""

    @authenticated
    async def get(self, task_id: str) -> None:
        if self._dashboard.state.has_task(task_id) and not await self._is_a_call(task_id):
            super().get(task_id)
        else:
            self.redirect(self.reverse_url("call", task_id))

    async def _is_a_call(self, task_id: str) -> bool:
        with suppress(ToolqError, UsageError):  # the call's page will say what is wrong
            try:
                await self._dashboard.history.show(task_id)
            except UnknownCall:
                return False
        return True


class _Tasks(Handler, TasksTable):
    """To Celery, a call whose tool has failed is a success. The table shows it as what it is."""

    def format_task(self, task: tuple[str, Any]) -> tuple[str, Any]:
        task_id, shown = super().format_task(task)
        shown = copy.copy(shown)
        if shown.state == states.SUCCESS and str(shown.result).startswith(TOOL_ERROR):
            shown.state = "TOOL ERROR"
        shown.args, shown.result = (text and readable_json(str(text)) for text in (shown.args, shown.result))
        return task_id, shown


class _Metrics(Handler):
    """Adds toolq's metrics to Flower's. They name servers and tools, so unlike Flower's page this needs a login."""

    @authenticated
    async def get(self) -> None:
        with self.explaining_errors():
            self.write(await metrics.exposition(self._link) + generate_latest())
        self.set_header("Content-Type", metrics.CONTENT_TYPE)


class _Broker(Handler):
    """Lists every server's queue. Flower's page omits queues that have no worker, and misreads some Redis URLs."""

    @authenticated
    async def get(self) -> None:
        try:
            servers = (await read_status(self._link)).servers
        except BrokerUnavailable as error:
            self.set_status(503)
            self.render("broker_unavailable.html", cause=error.message)
            return
        queues = []
        for server in servers:
            consumers = sum(replica.state.is_ready for replica in server.replicas)
            lengths = {"messages": server.queued, "messages_ready": server.queued}
            queues.append({"name": server.queue, **lengths, "consumers": consumers})
        pages.render_broker_page(self, queues)


class _QueueLengths(Handler, ApiPage):
    @authenticated
    async def get(self) -> None:
        with self.explaining_errors():
            servers = (await read_status(self._link)).servers
        self.reply({"active_queues": [{"name": server.queue, "messages": server.queued} for server in servers]})


class _CeleryOutcome(msgspec.Struct):
    status: str = states.PENDING
    result: msgspec.Raw = msgspec.Raw(b"null")


class _ResultHandler(Handler, ApiPage):
    @authenticated
    async def get(self, call_id: str) -> None:
        try:
            deadline = time.monotonic() + min(float(self.get_query_argument("timeout", "0")), _LONGEST_WAIT)
        except ValueError:
            raise HTTPError(400, reason="timeout must be a number of seconds") from None
        with self.explaining_errors():
            while not (stored := await records.read_outcome(self._link, call_id)):
                if not time.monotonic() < deadline:
                    return self.reply({"task-id": call_id, "state": states.PENDING})
                await asyncio.sleep(_POLL_SECONDS)
            is_shown = (await read_manifest(self._link)).policy.flower.results
        outcome = msgspec.json.decode(stored, type=_CeleryOutcome)
        result = outcome.result if is_shown else "(not shown)"
        return self.reply({"task-id": call_id, "state": outcome.status, "result": result})


class _Revoke(Handler, ControlPage):
    """Cancels the call in Redis first. Flower's broadcast names no operator, and is lost if no worker hears it."""

    @authenticated
    async def post(self, call_id: str) -> None:
        terminates = pages.flag(self, "terminate")
        with self.explaining_errors():
            call_id = checked_name("call's id", call_id)
            state = await control.cancel(self._link, call_id, spare_running=not terminates, by=self.acting_operator())
        if state is None:  # it may be another Celery app's task
            await pages.send_command(self, "revoke", call_id, terminate=terminates)
        message = actions.describe_cancelling(call_id, state)
        self.reply({"message": message, "state": state, "cancelled": state is State.CANCELLED})


class _Shutdown(Handler, ControlPage):
    """Flower's reports success even for a worker that has gone. Its page shows an error's body as it is."""

    @authenticated
    async def post(self, worker: str) -> None:
        by = self.acting_operator()
        if not pages.knows_worker(self, worker):
            raise HTTPError(404, "Flower knows no such worker.")
        if not await pages.send_command(self, "ping", [worker], timeout=_PING_SECONDS, limit=1):
            raise HTTPError(409, "Nothing was done, because the worker doesn't answer.")
        try:
            await actions.note_shutdown(self._link, worker, by=by)
        except BrokerUnavailable as error:
            raise HTTPError(503, "Nothing was done. %s", error) from None
        await pages.send_command(self, "broadcast", "shutdown", destination=[worker])
        self.reply({"message": "The worker was asked to shut down. It finishes its running calls first."})


class _Refusal(Handler, ApiPage):
    def initialize(self, dashboard: Dashboard, advice: str = "") -> None:
        super().initialize(dashboard)
        self._advice = advice

    @authenticated
    def post(self) -> None:
        self.reply({"message": self._advice}, 404)
