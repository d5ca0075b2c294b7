"""Follows the gateway's streams of events. One that breaks is resumed, with no event lost or repeated."""

from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import AsyncExitStack, aclosing
from typing import cast

import httpx2

from toolq._http.gateway import Gateway, Outage, naming, segment
from toolq_core.api import EVENT_CURSOR_HEADER
from toolq_core.errors import BrokerUnavailable, InvalidArguments, RateLimited, UsageError
from toolq_core.events import Event


async def of_fleet(gateway: Gateway, after: str | None, user: str | None) -> AsyncGenerator[Event, None]:
    params = {"after": after}

    def on_open(response: httpx2.Response) -> None:
        params["after"] = response.headers.get(EVENT_CURSOR_HEADER, params["after"])

    try:
        async with aclosing(_follow(gateway, "/v1/events", params, on_open, user)) as events:
            async for event in events:
                params["after"] = event.id
                yield event
    except InvalidArguments as error:
        raise UsageError(error.message) from None


async def of_call(gateway: Gateway, call_id: str) -> AsyncGenerator[Event, None]:
    """A call's stream always begins at the call's start, so after a break it skips what it has yielded."""
    latest, ids_at_latest = 0.0, set[str]()
    async with aclosing(_follow(gateway, f"/v1/calls/{segment(call_id)}/events", {}, lambda _: None)) as events:
        async for event in events:
            if event.time > latest:
                latest, ids_at_latest = event.time, set()
            if event.time == latest and event.id not in ids_at_latest:
                ids_at_latest.add(event.id)
                yield event


async def _follow(
    gateway: Gateway,
    path: str,
    params: Mapping[str, str | None],
    on_open: Callable[[httpx2.Response], None],
    user: str | None = None,
) -> AsyncGenerator[Event, None]:
    outage = Outage(gateway)
    while True:
        try:
            async with AsyncExitStack() as stack:
                with gateway.until_closed():
                    opening = gateway.open("GET", path, params=params, headers=naming(user))
                    on_open(response := await stack.enter_async_context(opening))
                if not response.headers.get("content-type", "").startswith("text/event-stream"):
                    raise gateway.not_a_gateway("its answer isn't a stream of events")
                outage.end()
                messages = await stack.enter_async_context(aclosing(_messages(response)))
                while True:
                    with gateway.until_closed():
                        if (message := await anext(messages, None)) is None:
                            raise BrokerUnavailable("The gateway ended the stream of events.")
                    if message.event == "end":
                        return
                    if message.data:
                        yield gateway.decode(message.data.encode(), Event)
        except (BrokerUnavailable, RateLimited) as error:  # with the second, the agent has too many streams open
            await outage.pause(error)


def _messages(response: httpx2.Response) -> AsyncGenerator[httpx2.ServerSentEvent, None]:
    return cast("AsyncGenerator[httpx2.ServerSentEvent, None]", aiter(httpx2.EventSource(response)))
