"""Each operation of `toolq_core.backend.Backend`, on the gateway. The token decides the agent, so `agent` is unused."""

import sys
from collections.abc import AsyncGenerator, Collection, Mapping
from contextlib import aclosing

import msgspec
from msgspec.structs import asdict

from toolq._http import events
from toolq._http.accounts import HttpAccounts
from toolq._http.approvals import HttpApprovals
from toolq._http.batches import Batches
from toolq._http.gateway import Gateway, naming, searching, segment
from toolq._http.published import PublishedCopy
from toolq._http.skills import HttpSkills
from toolq_core import api
from toolq_core.api import CallStatus, NewCall
from toolq_core.arguments import WIDEST_LIMITS, NotAnObject, as_json, code_in, read_object
from toolq_core.backend import Json, OnUpdate
from toolq_core.calls import CallFilter, CallInfo, CallRequest, State, ToolSummary, new_id
from toolq_core.errors import TooLarge, UnknownCall
from toolq_core.events import Event
from toolq_core.forecast import Forecast
from toolq_core.names import checked_name
from toolq_core.reshaping import Reshaping
from toolq_core.results import Result
from toolq_core.tools import Catalog, Tool

# A request for a resource waits in a queue and then runs, as a call does. If it takes longer, it is sent again.
_ITEM_SECONDS = 600


class HttpBackend:
    def __init__(self, gateway: Gateway) -> None:
        self.accounts = HttpAccounts(gateway)
        self.skills = HttpSkills(gateway)
        self._gateway = gateway
        self._approvals = HttpApprovals(gateway)
        self._batches = Batches(gateway)
        self._catalog = PublishedCopy(gateway, "/v1/tools", api.ListedTools, _as_catalog)

    async def tools(self, agent: str | None) -> Catalog:
        return await self._catalog.read()

    def watch_tools(self, agent: str | None) -> AsyncGenerator[Catalog, None]:
        return self._catalog.watch()

    async def search(self, agent: str | None, query: str, limit: int | None) -> list[Tool]:
        found = await self._gateway.ask("GET", "/v1/search/tools", api.FoundTools, params=searching(query, limit))
        return list(map(_as_tool, found.tools))

    async def list_items(
        self, agent: str | None, method: str, server: str | None, user: str | None = None
    ) -> list[Json]:
        path, params = f"/v1/{api.LIST_PATHS[method]}", {"server": server or None}
        ask = self._gateway.ask("GET", path, api.ListedItems, params=params, headers=naming(user), takes=_ITEM_SECONDS)
        return (await ask).items

    async def read_item(
        self, agent: str | None, method: str, params: Json, server: str | None, user: str | None = None
    ) -> Json:
        body = {"params": msgspec.Raw(as_json(params, WIDEST_LIMITS)), "server": server or None}
        path = f"/v1/{api.READ_PATHS[method]}"
        return await self._gateway.ask("POST", path, Json, body=body, headers=naming(user), takes=_ITEM_SECONDS)

    async def call(self, request: CallRequest, on_update: OnUpdate | None = None, *, owns: bool = False) -> Result:
        return await self._batches.call(await self._as_new_call(request), on_update, owns=owns)

    async def submit(self, request: CallRequest) -> tuple[str, ToolSummary | None]:
        return await self._batches.submit(await self._as_new_call(request)), None

    async def dry_run(self, request: CallRequest) -> Forecast:
        return await self._gateway.ask("POST", "/v1/dry-runs", Forecast, body=await self._as_new_call(request))

    async def wait(self, call_id: str, on_update: OnUpdate | None = None, tool: ToolSummary | None = None) -> Result:
        return await self._batches.wait(call_id, on_update)

    async def close_session(
        self, agent: str | None, name: str, servers: Collection[str] = (), user: str | None = None
    ) -> bool:
        path = f"/v1/sessions/{segment(name)}"
        return (await self._gateway.ask("DELETE", path, api.Applied, headers=naming(user))).applied

    async def info(self, call_id: str) -> CallInfo:
        try:
            info = (await self._status("GET", call_id, "info")).info
        except UnknownCall:
            if not (approval := await self._approvals.find(call_id)):
                raise
            if not (info := approval.info):
                message = f"Call {call_id} doesn't wait for you. {approval.message}"
                raise UnknownCall(message, call_id=call_id, may_have_run=True) from None
        assert info
        return info

    async def find(self, wanted: CallFilter, limit: int | None) -> list[CallInfo]:
        is_for_approvers = wanted.state is State.HELD and wanted.key is None  # another's key is no approver's business
        if not is_for_approvers or (others := await self._approvals.held()) is None:
            return await self._find_own(wanted, limit)
        held = [*others, *await self._find_own(wanted._replace(user=None), None)]
        return sorted(filter(wanted.matches, held), key=lambda info: -info.created)[:limit]

    async def _find_own(self, wanted: CallFilter, limit: int | None) -> list[CallInfo]:
        most = api.MOST_FOUND_CALLS
        params = wanted._asdict() | {"limit": most if limit is None else min(max(limit, 1), most), "agent": None}
        params["toolErrors"] = params.pop("tool_errors") or None
        params["user"], headers = None, naming(wanted.user)
        found = (
            await self._gateway.ask("GET", "/v1/calls", api.FoundCalls, params=params, headers=headers, takes=60)
        ).calls
        if len(found) == most and (limit is None or limit > most):
            raise TooLarge(f"A gateway finds at most {most:,} calls at a time. Give a `limit`, or narrow the filters.")
        return [info for info in found if wanted.agent in (None, info.agent)][:limit]

    async def arguments(self, call_id: str) -> bytes | None:
        try:
            stored = await self._gateway.ask("GET", f"/v1/calls/{segment(call_id)}/arguments", api.StoredArguments)
        except UnknownCall:
            approval = await self._approvals.find(call_id)
            return bytes(approval.arguments) if approval and approval.arguments else None
        return msgspec.json.encode(stored.arguments)

    async def script(self, call_id: str) -> str | None:
        try:
            info = (await self._status("GET", call_id, "info")).info
        except UnknownCall:
            approval = await self._approvals.find(call_id)
            return approval.script if approval else None
        return code_in(await self.arguments(info.parent)) if info and info.parent else None

    async def questions(self, call_id: str) -> dict[str, Json]:
        return (await self._status("GET", call_id, "info")).questions or {}

    async def late_result(self, call_id: str) -> Result | None:
        try:
            status = await self._status("GET", call_id, "late-result")
        except UnknownCall:
            return None
        return None if status.result is None else Result(status.result, status.summary or ToolSummary(), call_id)

    def events(self, after: str | None, user: str | None = None) -> AsyncGenerator[Event, None]:
        return events.of_fleet(self._gateway, after, user)

    def call_events(self, call_id: str) -> AsyncGenerator[Event, None]:
        return events.of_call(self._gateway, call_id)

    async def answer(
        self,
        call_id: str,
        answers: Mapping[str, Json],
        agent: str | None,
        owner: str | None = None,
        user: str | None = None,
    ) -> bool:
        body = {"answers": {name: answer["result"] for name, answer in answers.items()}}
        try:
            path = f"/v1/calls/{segment(call_id)}/answers"
            return (await self._gateway.ask("POST", path, api.Applied, body=body, headers=naming(user))).applied
        except UnknownCall:
            return False

    async def cancel(self, call_id: str, by: str | None = None) -> State | None:
        try:
            return (await self._status("POST", call_id, "cancel", audit=by and True)).state
        except UnknownCall:
            return None

    async def decide(
        self, call_id: str, *, approve: bool, by: str, reason: str | None, digest: str | None = None
    ) -> bool | None:
        return await self._approvals.decide(call_id, approve=approve, reason=reason, digest=digest)

    async def retry(self, call_id: str, by: str) -> str:
        return str((await self._status("POST", call_id, "retry")).id)

    async def aclose(self) -> None:
        async with aclosing(self._gateway):
            await self._batches.aclose()

    async def _status(self, method: str, call_id: str, part: str, **params: object) -> CallStatus:
        return await self._gateway.ask(method, f"/v1/calls/{segment(call_id)}/{part}", CallStatus, params=params)

    async def _as_new_call(self, request: CallRequest) -> NewCall:
        name, options = str(request.name), request.options
        options.check()
        try:
            arguments = read_object(request.arguments, WIDEST_LIMITS)
        except NotAnObject:  # that is fine for a tool without parameters
            arguments = read_object(request.arguments, WIDEST_LIMITS, (await self._catalog.read())[name].input_schema)
        new = NewCall(name, msgspec.Raw(as_json(arguments, WIDEST_LIMITS)), request_id=new_id(), **asdict(options))
        new.priority = int(options.priority)
        if options.session is not None:
            checked_name("session", options.session)
        if not (name + (options.key or "")).isascii():
            as_json([name, options.key], WIDEST_LIMITS)  # refuses half a surrogate pair now, and not in a batch
        if request.context:
            new.answers = tuple(request.context.capabilities)
        if "opentelemetry.trace" in sys.modules:
            from opentelemetry.propagate import inject

            inject(trace := dict[str, str]())
            new.trace = trace
        return new


def _as_catalog(listed: api.ListedTools) -> Catalog:
    return Catalog(listed.generation, map(_as_tool, listed.tools), listed.unavailable)


def _as_tool(listed: api.ListedTool) -> Tool:
    fields = {name: getattr(listed, name) for name in Tool.__struct_fields__ if name != "reshaping"}
    return Tool(**fields, reshaping=Reshaping({"name": listed.remote_name}) if listed.remote_name else None)
