"""Streams the fleet's events as server-sent events. Each agent gets only those that it may see."""

from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress

import anyio
import msgspec
from mcp_types import INVALID_REQUEST

from toolq_broker.backend.events import cursor
from toolq_core.api import EVENT_CURSOR_HEADER
from toolq_core.errors import BrokerUnavailable, UsageError, root_cause
from toolq_core.events import Event
from toolq_core.policy import Policy
from toolq_gateway.allowances import Allowance
from toolq_gateway.changes import ChangeStream
from toolq_gateway.endpoint import Endpoint
from toolq_gateway.exchange import RpcError
from toolq_gateway.identity import Identity
from toolq_gateway.reply import Reply


async def stream_events(endpoint: Endpoint, reply: Reply, identity: Identity, after: str) -> None:
    fleet = endpoint.fleet
    try:
        after = await cursor(fleet.link, after)
    except UsageError as error:
        raise RpcError(INVALID_REQUEST, str(error), status=400) from None

    async def forward() -> None:
        async with aclosing(fleet.events(after)) as events:
            async for event in events:
                await fleet.catalog.fresh()
                policy = fleet.manifest.policy
                if _may_see(identity, event, policy):
                    await _write(reply, event)

    reply.headers.append((EVENT_CURSOR_HEADER.encode(), after.encode()))
    await _stream(endpoint, reply, identity, endpoint.fleet_event_streams, forward)


async def stream_call_events(endpoint: Endpoint, reply: Reply, identity: Identity, call_id: str) -> None:
    async def forward() -> None:
        async with aclosing(endpoint.fleet.call_events(call_id)) as events:
            async for event in events:
                await _write(reply, event)
        await reply.write(b"event: end\ndata: {}\n\n")

    await _stream(endpoint, reply, identity, endpoint.call_event_streams, forward)


async def _stream(
    endpoint: Endpoint, reply: Reply, identity: Identity, streams: Allowance, forward: Callable[[], Awaitable[None]]
) -> None:
    async def until_closing() -> None:
        async def listen() -> None:
            await endpoint.changes.serve(ChangeStream(identity, (), reply.post))
            tasks.cancel_scope.cancel()

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(listen)
            with suppress(BrokerUnavailable):  # the client reconnects with the last id that it saw
                await forward()
            tasks.cancel_scope.cancel()

    await endpoint.fleet.catalog.fresh(recheck=True)  # so that a client hears of an outage, and can give up
    if not streams.has_room(identity.agent, identity.user):
        refusal = (
            f"On one gateway, an agent may have {streams.for_each_user} such streams for itself and for each user, "
            f"and {streams.for_an_agent} in all."
        )
        raise RpcError(INVALID_REQUEST, refusal, status=429)
    try:
        with streams.holding(identity.agent, identity.user):
            reply.may_stream = True
            await reply.write(b": listening\n\n")
            await reply.during(until_closing())
    except ExceptionGroup as errors:  # for example, the caller's token has expired
        raise root_cause(errors) from None
    await reply.finish(200)


async def _write(reply: Reply, event: Event) -> None:
    """Waits for the client, so a slow client costs at most one page of events in memory."""
    fields = (event.id.encode(), event.type.encode(), msgspec.json.encode(event))
    await reply.write(b"id: %b\nevent: %b\ndata: %b\n\n" % fields)


def _may_see(identity: Identity, event: Event, policy: Policy) -> bool:
    if identity.is_trusted(policy) and identity.user is None:
        return True
    if event.call_id:
        return identity.owns(event.agent, event.user, policy)
    if event.user and not identity.may_act_for(event.user, policy):  # it is about a login or a secret
        return False
    if event.agent:
        return event.agent == identity.agent
    return event.server is None or policy.of(identity.agent).may_reach(event.server)
