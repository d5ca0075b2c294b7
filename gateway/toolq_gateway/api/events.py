"""The routes that stream events."""

from typing import Annotated

import msgspec

from toolq_core.events import Event
from toolq_gateway.api.calls import CallQuery
from toolq_gateway.api.routes import EVENT_STREAM, ApiRequest, Parameters, Routes
from toolq_gateway.events import stream_call_events, stream_events
from toolq_gateway.ownership import own_call

routes = Routes()


class EventsQuery(Parameters):
    after: Annotated[str, msgspec.Meta(description="The id of the event to resume after, or 0 for the oldest.")] = ""


@routes.add("GET /v1/events", Event, query=EventsQuery, media_type=EVENT_STREAM)
async def follow_events(request: ApiRequest, query: EventsQuery) -> None:
    """Streams the events of the agent's calls, and of the servers that it may reach. Last-Event-ID resumes it."""
    after = request.headers.get("last-event-id") or query.after
    await stream_events(request.endpoint, request.reply, request.identity, after)


@routes.add("GET /v1/calls/{id}/events", Event, query=CallQuery, media_type=EVENT_STREAM)
async def follow_call_events(request: ApiRequest, query: CallQuery) -> None:
    """Streams a call's events from its start, as far as they are kept. An event named `end` follows the last."""
    await own_call(request.fleet, request.identity, query.id)
    await stream_call_events(request.endpoint, request.reply, request.identity, query.id)
