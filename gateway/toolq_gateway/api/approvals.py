"""The routes for an approver: a token whose agent has `approves`."""

from typing import Annotated

import msgspec

from toolq_core import api
from toolq_core.errors import Denied
from toolq_gateway.api.calls import CallQuery
from toolq_gateway.api.routes import ApiRequest, Parameters, Routes
from toolq_gateway.approvals.approver import Approver
from toolq_gateway.approvals.desk import Desk

routes = Routes()


class HeldQuery(Parameters):
    after: Annotated[str, msgspec.Meta(description="The `next` of the page before.")] = ""
    limit: Annotated[int, msgspec.Meta(ge=1, le=api.MOST_HELD_CALLS)] = 100


@routes.add("GET /v1/approvals", api.HeldCalls, query=HeldQuery)
async def list_held_calls(request: ApiRequest, query: HeldQuery) -> api.HeldCalls:
    """Lists the held calls that this token may decide on. Its own aren't among them."""
    return await request.reply.during((await _desk(request)).held(query.after, query.limit))


@routes.add("GET /v1/approvals/{id}", api.Approval, query=CallQuery)
async def get_approval(request: ApiRequest, query: CallQuery) -> api.Approval:
    """Gives a held call with the arguments that would run, or says why it is no longer held."""
    return await (await _desk(request)).read(query.id)


@routes.add("POST /v1/approvals/{id}/approve", api.Decided, query=CallQuery, body=api.NewDecision)
async def approve_call(request: ApiRequest, query: CallQuery, body: api.NewDecision) -> api.Decided:
    """Lets a held call run, if its arguments are those with this digest."""
    return await (await _desk(request)).decide(query.id, body, approve=True)


@routes.add("POST /v1/approvals/{id}/deny", api.Decided, query=CallQuery, body=api.NewDecision)
async def deny_call(request: ApiRequest, query: CallQuery, body: api.NewDecision) -> api.Decided:
    """Refuses a held call, which then fails with `denied`."""
    return await (await _desk(request)).decide(query.id, body, approve=False)


async def _desk(request: ApiRequest) -> Desk:
    if request.user != request.user_in_token:
        raise Denied("An approver's name comes only from the token, so this request can't have a Toolq-User.")
    policy = (await request.fleet.catalog.fresh(recheck=True)).manifest.policy
    return Desk(request.fleet.link, Approver.with_token(policy, request.agent, request.user))
