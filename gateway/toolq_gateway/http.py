"""Streamable HTTP, as a bare ASGI app, so that a request costs little and no session lives in this process."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from urllib.parse import parse_qs

import msgspec
from mcp.shared.inbound import find_duplicated_routing_header
from mcp_types import HEADER_MISMATCH, INTERNAL_ERROR, INVALID_REQUEST, PROTOCOL_VERSION_META_KEY
from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS

from toolq_broker import streams
from toolq_core.errors import BrokerUnavailable
from toolq_gateway import results
from toolq_gateway.access import Access
from toolq_gateway.changes import Audience
from toolq_gateway.endpoint import Endpoint
from toolq_gateway.exchange import ENVELOPE_BYTES, Caller, Json, RpcError, parse_message, too_large
from toolq_gateway.reply import Disconnected, Message, Reply
from toolq_gateway.sessions import Session

_SESSION_HEADER = "mcp-session-id"
_READY_SECONDS = 1.0

Headers = dict[str, str]


class HttpApp:
    def __init__(self, endpoint: Endpoint, access: Access) -> None:
        self._endpoint = endpoint
        self._fleet = endpoint.fleet
        self._access = access

    async def __call__(
        self, scope: Message, receive: Callable[[], Awaitable[Message]], send: Callable[[Message], Awaitable[None]]
    ) -> None:
        reply = Reply(receive, send)
        try:
            await self._route(scope, reply)
        except RpcError as error:
            if error.status == 401:
                reply.headers.append((b"www-authenticate", b"Bearer"))
            await reply.finish(error.status, error.response(None))
        except BrokerUnavailable as error:
            await reply.finish(503, RpcError(INTERNAL_ERROR, f"{error.code}: {error}").response(None))
        except Disconnected:
            pass

    async def _route(self, scope: Message, reply: Reply) -> None:
        path, method = scope["path"], scope["method"]
        if path == "/healthz":
            return await reply.finish(200, {"status": "ok"})
        if path == "/readyz":
            return await self._report_readiness(reply)
        pairs = [(name.decode("latin-1"), value.decode("latin-1").strip()) for name, value in scope["headers"]]
        headers = dict(pairs)
        agent = self._access.agent_for(headers)
        if len(headers) < len(pairs) and (repeated := find_duplicated_routing_header(pairs)):
            raise RpcError(HEADER_MISMATCH, f"The {repeated} header appears more than once.", status=400)
        if path == "/events" and method == "GET":
            after = (
                headers.get("last-event-id") or parse_qs(scope["query_string"].decode("latin-1")).get("after", [""])[0]
            )
            return await self._stream_events(reply, agent, after)
        if path != "/mcp" and not path.startswith("/mcp/"):
            raise RpcError(INVALID_REQUEST, "The fleet is at /mcp, and each server at /mcp/SERVER.", status=404)
        caller = Caller(agent, await self._server_named(path[5:].removesuffix("/")))
        if method == "POST":
            return await self._post(reply, headers, caller)
        if method not in ("GET", "DELETE") or not (session := await self._session(headers, caller)):
            reply.headers.append((b"allow", b"POST"))
            raise RpcError(INVALID_REQUEST, "Without a session, only POST is allowed.", status=405)
        if method == "DELETE":
            await self._endpoint.sessions.close(session.id)
        else:
            await reply.write(b": listening\n\n")
            await reply.during(self._endpoint.stream_changes(caller, session.id, reply.post))
        return await reply.finish(200)

    async def _post(self, reply: Reply, headers: Headers, caller: Caller) -> None:
        if not headers.get("content-type", "").lower().startswith("application/json"):
            raise RpcError(INVALID_REQUEST, "The Content-Type must be application/json.", status=415)
        limits = self._fleet.manifest.limits
        most = limits.arguments_bytes + ENVELOPE_BYTES
        if int(headers.get("content-length", 0)) > most or (body := await reply.read_body(most)) is None:
            raise too_large(limits)
        message = parse_message(body, limits)
        try:
            await self._serve(message, reply, headers, caller)
        except RpcError as error:
            await reply.finish(error.status, error.response(message.get("id")))
        except BrokerUnavailable as error:
            if message.get("method") != "tools/call":
                raise
            await reply.finish(200, {"jsonrpc": "2.0", "id": message.get("id"), "result": results.error_result(error)})

    async def _serve(self, message: Json, reply: Reply, headers: Headers, caller: Caller) -> None:
        endpoint = self._endpoint
        revision = headers.get("mcp-protocol-version", HANDSHAKE_PROTOCOL_VERSIONS[-1])
        is_modern = revision not in HANDSHAKE_PROTOCOL_VERSIONS or PROTOCOL_VERSION_META_KEY in message.get(
            "params", {}
        ).get("_meta", ())
        is_opening = message.get("method") == "initialize"
        session = None if is_modern or is_opening else await self._session(headers, caller)
        if "id" not in message or "method" not in message:
            if session:
                await endpoint.take_note(message, caller, session)
            return await reply.finish(202)
        if is_modern:
            exchange = endpoint.modern(message, caller, reply.post, headers)
        else:
            exchange = endpoint.legacy(message, caller, reply.post, headers, session)
        try:
            status, response = await reply.during(endpoint.respond(exchange))
        except Disconnected:
            # Only the 2026 revision takes a broken connection for a cancellation.
            if is_modern:
                await endpoint.give_up(exchange)
            raise
        if is_opening and exchange.session:
            reply.headers.append((_SESSION_HEADER.encode(), exchange.session.encode()))
        return await reply.finish(status, response)

    async def _session(self, headers: Headers, caller: Caller) -> Session | None:
        """A 2025 request without one is served too, as from a client that declared nothing."""
        if _SESSION_HEADER not in headers:
            return None
        if session := await self._endpoint.sessions.read(headers[_SESSION_HEADER], caller):
            return session
        raise RpcError(INVALID_REQUEST, "This session has ended. Send `initialize` again.", status=404)

    async def _server_named(self, name: str) -> str | None:
        if name and (complaint := await self._fleet.complaint_about(name)):
            raise RpcError(INVALID_REQUEST, complaint, status=404)
        return name or None

    async def _report_readiness(self, reply: Reply) -> None:
        link, problem = self._fleet.link, "Redis is unreachable"
        with suppress(TimeoutError, BrokerUnavailable):
            is_published = await asyncio.wait_for(link.command("EXISTS", link.keys.catalog), _READY_SECONDS)
            problem = "" if is_published else "no catalog has been published; start `toolq registry`"
        problem = "this gateway is stopping" if self._endpoint.changes.is_closing else problem
        await reply.finish(503 if problem else 200, {"status": problem or "ok"})

    async def _stream_events(self, reply: Reply, agent: str | None, after: str) -> None:
        if not re.fullmatch(r"([0-9]{1,18}(-[0-9]{1,18})?)?", after):
            raise RpcError(INVALID_REQUEST, "That isn't an event's id.", status=400)
        after = after or await streams.end_of(self._fleet.link, self._fleet.link.keys.events)

        async def forward() -> None:
            # Each write waits for the reader, so a slow one holds a page of events and no more.
            async with aclosing(self._fleet.events(after)) as events:
                async for event in events:
                    if not self._access.has_tokens or event.call_id is None or event.agent == agent:
                        fields = (event.id.encode(), event.type.encode(), msgspec.json.encode(event))
                        await reply.write(b"id: %b\nevent: %b\ndata: %b\n\n" % fields)

        async def until_closing() -> None:
            parts = [
                asyncio.ensure_future(each)
                for each in (forward(), self._endpoint.changes.serve(Audience(None, (), reply.post)))
            ]
            try:
                for done in (await asyncio.wait(parts, return_when=asyncio.FIRST_COMPLETED))[0]:
                    with suppress(BrokerUnavailable):  # the client resumes by its last id
                        done.result()
            finally:
                for part in parts:
                    part.cancel()

        await reply.write(b": listening\n\n")
        await reply.during(until_closing())
        await reply.finish(200)
