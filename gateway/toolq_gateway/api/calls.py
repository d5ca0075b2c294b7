"""The routes for one call at a time."""

from collections.abc import Mapping
from contextlib import closing, suppress
from functools import partial
from operator import attrgetter
from typing import Annotated

import msgspec

from toolq_broker.calls import finding, records
from toolq_core import api
from toolq_core.api import CallStatus, Error, NewCall
from toolq_core.calls import CallContext, CallFilter, CallOptions, CallRequest, State, unknown_call
from toolq_core.errors import BrokerUnavailable, InvalidArguments, ToolqError, UnknownCall
from toolq_core.forecast import Forecast
from toolq_core.names import agent_as_actor, checked_name
from toolq_core.results import Result
from toolq_core.wakeup import Wakeup
from toolq_gateway.access import trace_context
from toolq_gateway.api.routes import ApiRequest, Parameters, Routes, Wait, WaitQuery
from toolq_gateway.exchange import TOOL_SESSION_HEADER
from toolq_gateway.identity import with_user
from toolq_gateway.ownership import cancel_own, is_own, own_call

routes = Routes()

_options_of = attrgetter(*CallOptions.__struct_fields__)


class CallQuery(Parameters):
    id: api.Name


class CallWaitQuery(CallQuery):
    wait: Wait = 0


class CancelQuery(CallQuery):
    audit: Annotated[bool, msgspec.Meta(description="Whether the audit trail gets an entry of its own for it.")] = False


class FindQuery(Parameters):
    state: State | None = None
    server: str | None = None
    since: Annotated[float, msgspec.Meta(ge=0, le=2**40, description="In seconds since the epoch.")] | None = None
    tool: Annotated[api.Name, msgspec.Meta(description="A public name, in which * matches anything.")] | None = None
    key: Annotated[str, msgspec.Meta(description="An idempotency key.")] | None = None
    code: Annotated[str, msgspec.Meta(description="An error's code.")] | None = None
    tool_errors: Annotated[bool, msgspec.Meta(description="Only the calls whose result has `isError`.")] = False
    parent: Annotated[api.Name, msgspec.Meta(description="Only the steps of the script with this id.")] | None = None
    limit: Annotated[int, msgspec.Meta(ge=1, le=api.MOST_FOUND_CALLS)] = 100


class SessionQuery(Parameters):
    name: api.Name


def as_call_request(call: NewCall, agent: str | None, headers: Mapping[str, str]) -> CallRequest:
    """The call's `user` hasn't been checked. `Waits.call` does that."""
    options = CallOptions(*_options_of(call))
    request = CallRequest(agent, call.tool, bytes(call.arguments), options)
    if call.request_id:
        request.id = api.call_id_for(call.request_id, call.tool)
        request.resent_after_ms = call.resent_after_ms or 0  # a caller may send it again without saying so
    if (meta := trace_context(call.trace or headers, headers)) or call.answers:
        request.context = CallContext.answering(call.answers, meta)
    return request


class _OneCall:
    """Watches a call until it ends or asks a question."""

    def __init__(self, call_id: str | None = None) -> None:
        self.is_open = True
        self.call_id = call_id
        self.outcome: Result | ToolqError | None = None
        self._has_asked = False
        self._news = Wakeup()

    def on_accepted(self, entry: int, call_id: str) -> None:
        self.call_id = call_id
        self._news.set()

    def on_question(self, entry: int) -> None:
        self._has_asked = True
        self._news.set()

    def on_end(self, entry: int, outcome: Result | ToolqError) -> None:
        self.outcome = outcome
        self._news.set()

    def close(self) -> None:
        self.is_open = False

    async def watch(self, request: ApiRequest, seconds: float) -> None:
        while not self.call_id and not self.outcome:
            await self._news.wait()
        with request.waits.at_most(seconds):
            while not self.outcome and not self._has_asked:
                await self._news.wait()


@routes.add("POST /v1/calls", CallStatus, query=WaitQuery, body=NewCall)
async def make_call(request: ApiRequest, query: WaitQuery, call: NewCall) -> CallStatus:
    """Makes a call, and waits until it ends or asks a question. The call goes on whatever becomes of the request.

    A status of 200 means that the call was accepted. The headers Idempotency-Key and Toolq-Session may stand in for
    `key` and `session`.
    """
    _add_header_options(call, request.headers)
    with closing(_OneCall()) as watcher:
        made = as_call_request(call, request.agent, request.headers)
        request.waits.call(request.identity, made, watcher, 0, waits=True)
        await request.reply.during(watcher.watch(request, query.wait))
    if watcher.call_id:
        try:
            return await _status(request, watcher.call_id, watcher.outcome)
        except BrokerUnavailable as error:
            error.call_id, error.may_have_run = watcher.call_id, True
            raise
    if isinstance(watcher.outcome, Result):
        return CallStatus(None, State.COMPLETED, watcher.outcome.raw, summary=watcher.outcome.summary)
    assert watcher.outcome
    raise watcher.outcome


@routes.add("POST /v1/dry-runs", Forecast, body=NewCall)
async def dry_run(request: ApiRequest, _: Parameters, call: NewCall) -> Forecast:
    """Says whether this call would run, be held or be refused. It makes no call, and runs no hook."""
    _add_header_options(call, request.headers)
    call.user = (await with_user(request.fleet, request.identity, call.user, "POST /v1/dry-runs")).user
    asked = as_call_request(call, request.agent, request.headers)
    return await request.reply.during(request.fleet.dry_run(asked, shows_fixed=False))


@routes.add("GET /v1/calls", api.FoundCalls, query=FindQuery)
async def find_calls(request: ApiRequest, query: FindQuery) -> api.FoundCalls:
    """Finds the agent's stored calls: the user's, or with no user, its own and those of all that it may act for."""
    wanted = CallFilter(query.state, query.server, request.agent or "", query.since, request.user)
    wanted = wanted._replace(tool=query.tool, key=query.key, code=query.code, tool_errors=query.tool_errors)
    wanted = wanted._replace(parent=query.parent)
    found = finding.find(request.fleet.link, wanted, query.limit, partial(is_own, request.fleet, request.identity))
    return api.FoundCalls(await request.reply.during(found))


@routes.add("GET /v1/calls/{id}", CallStatus, query=CallWaitQuery)
async def get_call(request: ApiRequest, query: CallWaitQuery) -> CallStatus:
    """Gives a call, after waiting until it ends or has a question open."""
    with closing(_OneCall(query.id)) as watcher:
        if query.wait:
            if not request.waits.join(request.identity, query.id, watcher, 0):
                request.waits.follow(await own_call(request.fleet, request.identity, query.id), watcher, 0)
            await request.reply.during(watcher.watch(request, query.wait))
    return await _status(request, query.id, watcher.outcome)


@routes.add("GET /v1/calls/{id}/info", CallStatus, query=CallQuery)
async def get_call_info(request: ApiRequest, query: CallQuery) -> CallStatus:
    """Gives a call without its result, which may be large."""
    return await _status(request, query.id, None, with_result=False)


@routes.add("GET /v1/calls/{id}/arguments", api.StoredArguments, query=CallQuery)
async def get_arguments(request: ApiRequest, query: CallQuery) -> api.StoredArguments:
    """Gives the arguments as the agent sent them, and not what hooks have added, which may be secret."""
    await own_call(request.fleet, request.identity, query.id)
    given = await records.read_arguments(request.fleet.link, query.id, as_given=True)
    return api.StoredArguments(msgspec.Raw(given or b"null"))


@routes.add("GET /v1/calls/{id}/late-result", CallStatus, query=CallQuery)
async def get_late_result(request: ApiRequest, query: CallQuery) -> CallStatus:
    """Gives an interrupted call with a `result`, if its worker came back with what the server answered."""
    status = await _status(request, query.id, None, with_result=False)
    if late := await request.fleet.late_result(query.id):
        status.result, status.summary = late.raw, late.summary
    return status


@routes.add("POST /v1/calls/{id}/cancel", CallStatus, query=CancelQuery)
async def cancel_call(request: ApiRequest, query: CancelQuery) -> CallStatus:
    """Cancels a call, and gives it without its result. One that has ended in another way stays as it is."""
    by = agent_as_actor(request.agent) if query.audit else None
    if not await cancel_own(request.fleet, request.identity, query.id, by):
        raise unknown_call(query.id)
    return await _status(request, query.id, None, with_result=False)


@routes.add("POST /v1/calls/{id}/retry", CallStatus, query=CallQuery)
async def retry_call(request: ApiRequest, query: CallQuery) -> CallStatus:
    """Makes a call that ended without a result again, and gives the new call. Asking again gives the same one."""
    await own_call(request.fleet, request.identity, query.id)
    new_call = await request.fleet.retry(query.id, agent_as_actor(request.agent))
    return await _status(request, new_call, None, with_result=False)


@routes.add("POST /v1/calls/{id}/answers", api.Applied, query=CallQuery, body=api.Answers)
async def answer_questions(request: ApiRequest, query: CallQuery, body: api.Answers) -> api.Applied:
    """Answers the server's questions. `applied` is false if one of them isn't open."""
    call = await own_call(request.fleet, request.identity, query.id)
    answers = {name: {"result": result} for name, result in body.answers.items()}
    return api.Applied(await request.fleet.answer(query.id, answers, call.agent, user=call.user))


@routes.add("DELETE /v1/sessions/{name}", api.Applied, query=SessionQuery)
async def close_session(request: ApiRequest, query: SessionQuery) -> api.Applied:
    """Ends a session once its accepted calls have run. `applied` is false if no server had it."""
    name = checked_name("session", query.name)
    return api.Applied(await request.fleet.close_session(request.agent, name, user=request.user))


async def _status(
    request: ApiRequest, call_id: str, outcome: Result | ToolqError | None, *, with_result: bool = True
) -> CallStatus:
    fleet = request.fleet
    if isinstance(outcome, Result):
        status = CallStatus(call_id, State.COMPLETED, outcome.raw, summary=outcome.summary)
        with suppress(UnknownCall):  # with a short retention, the record may be gone already
            status.info = await own_call(fleet, request.identity, call_id)
        return status
    info = await own_call(fleet, request.identity, call_id)
    status = CallStatus(call_id, info.state, info=info)
    if info.error:
        status.error = Error.of(await request.with_link(info.error))
    if info.state is State.INPUT_REQUIRED:
        status.questions = await fleet.questions(call_id)
    elif info.state is State.COMPLETED and with_result:
        try:
            result = await fleet.wait(call_id)
            status.result, status.summary = result.raw, result.summary
        except BrokerUnavailable:
            raise
        except ToolqError as error:  # the result is no longer kept, or can't be read
            status.error = Error.of(error)
    return status


def _add_header_options(call: NewCall, headers: Mapping[str, str]) -> None:
    call.key = _one_of("key", call.key, headers.get("idempotency-key"))
    call.session = _one_of("session", call.session, headers.get(TOOL_SESSION_HEADER))


def _one_of(name: str, in_body: str | None, in_header: str | None) -> str | None:
    if None not in (in_body, in_header) and in_body != in_header:
        raise InvalidArguments(f"The body and the header give different values for `{name}`.")
    return in_header if in_body is None else in_body
