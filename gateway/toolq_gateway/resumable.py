"""The reply to a 2025 client's requests, as a stream that the client can resume on any gateway."""

import asyncio
import secrets
from typing import NoReturn

from toolq_gateway.event_ids import EventId, OpenRequest
from toolq_gateway.exchange import Exchange, Json
from toolq_gateway.reply import Disconnected, Reply, plain_event
from toolq_gateway.revisions import EMPTY_EVENTS_SINCE

# The official SDKs try twice, and wait this long before each try. So a gateway has 10 s to come back.
_RETRY_MS = 5000
_EMPTY: Json = {}


class LeftToAnother(Exception):
    """This gateway is stopping. The stream is to end with no response, and its client will resume it."""


class ResumableStream:
    """It leaves the reply alone for half a second, so that a quick request still gets JSON."""

    __slots__ = ("_leaving", "_open", "_ready", "_reply", "_revision", "has_ids")

    def __init__(self, reply: Reply, leaving: asyncio.Event) -> None:
        self._reply = reply
        self._leaving = leaving
        self._open: dict[object, Exchange] = {}  # by request id, until the response is written
        self._ready: list[Json] = []  # a batch's responses, while they may yet go out together
        self.has_ids = False
        self._revision = ""
        reply.late_helper = self._run

    def add(self, exchange: Exchange) -> None:
        self._open[exchange.id], self._revision = exchange, exchange.revision

    def answer(self, response: Json) -> None:
        """Takes the response to one of several requests. If the stream ends with no ids, the caller has to send it."""
        if self.has_ids:
            self._reply.post(response)
        else:
            self._ready.append(response)
            if (exchange := self._open.pop(response["id"], None)) and exchange.on_accepted:
                self.send_id()  # the others may have been waiting for this one

    def send_id(self) -> None:
        """Sends an event for the sake of its id, provided that every open request has become a call."""
        if not self._open or not all(each.accepted_id for each in self._open.values()) or not self._next_id():
            return
        reply, self.has_ids = self._reply, True
        while self._ready:
            reply.post(self._ready.pop(0))
        reply.as_event = self._as_event
        # Once it has seen an id, the Python SDK before 2.0 takes a blank line after a comment for an empty message.
        reply.keep_alive = b": still here\n"
        # Older clients report an empty event as an error, and every client takes a ping.
        ping = {"jsonrpc": "2.0", "id": f"ping-{secrets.token_hex(8)}", "method": "ping"}
        reply.post(_EMPTY if self._is_recent else ping)

    async def _run(self) -> NoReturn:
        for exchange in (watched := list(self._open.values())):
            exchange.on_accepted = self.send_id
        try:
            if not self.has_ids:
                self.send_id()
            await self._leaving.wait()
            if not self.has_ids:
                await asyncio.Future()  # the client has no id to resume from
        finally:
            for exchange in watched:
                exchange.on_accepted = None
        # Older clients resume a stream that broke, and not one that ended.
        raise LeftToAnother if self._is_recent else Disconnected

    @property
    def _is_recent(self) -> bool:
        return self._revision >= EMPTY_EVENTS_SINCE

    def _next_id(self) -> bytes | None:
        return EventId(self._revision, list(map(OpenRequest.of, self._open.values()))).encode()

    def _as_event(self, message: Json) -> bytes:
        if message and "method" not in message:
            self._open.pop(message["id"], None)
        event = plain_event(message) if message else b"data: \n\n"
        return b"id: %b\nretry: %d\n%b" % (event_id, _RETRY_MS, event) if (event_id := self._next_id()) else event
