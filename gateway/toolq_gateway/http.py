"""MCP's Streamable HTTP transport.

It is a bare ASGI app and not the SDK's server, which costs more per request and keeps sessions in one process's memory.
"""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from urllib.parse import parse_qs

from mcp.shared.inbound import find_duplicated_routing_header
from mcp_types import HEADER_MISMATCH, INVALID_REQUEST
from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS

from toolq_broker.catalog.manifests import has_catalog
from toolq_broker.mcp_clients.sessions import McpSession
from toolq_broker.operate import metrics
from toolq_core.errors import BrokerUnavailable, Denied, InvalidArguments
from toolq_gateway import event_ids, results
from toolq_gateway.access import METADATA_PATH, Access, unidentified
from toolq_gateway.api.app import Api
from toolq_gateway.api.waits import Waits
from toolq_gateway.approvals.app import APPROVALS_PATH, ApprovalsRequest
from toolq_gateway.batches import is_batch, start_batch
from toolq_gateway.connect.app import ConnectApp
from toolq_gateway.connect.links import CONNECT_PREFIX
from toolq_gateway.endpoint import Endpoint, agreed_revision
from toolq_gateway.events import stream_events
from toolq_gateway.exchange import TOOL_SESSION_HEADER, Exchange, Json, RpcError, as_rpc_error, discard
from toolq_gateway.identity import Identity, with_header_user
from toolq_gateway.large_results import for_stream
from toolq_gateway.messages import ENVELOPE_BYTES, names_its_revision, parse_message, request_id_in, too_large
from toolq_gateway.reply import AsgiReceive, AsgiSend, Disconnected, Message, Reply, accepts_streams
from toolq_gateway.resumable import LeftToAnother, ResumableStream

_SESSION_HEADER = "mcp-session-id"
_READY_SECONDS = 1.0
_REFUSED_BODY_SECONDS = 1.0

Headers = dict[str, str]


class HttpApp:
    def __init__(self, endpoint: Endpoint, access: Access, waits: Waits, connect: ConnectApp) -> None:
        self._endpoint = endpoint
        self._fleet = endpoint.fleet
        self._access = access
        self._connect = connect
        self._api = Api(endpoint, access, waits, self._identify)

    async def __call__(self, scope: Message, receive: AsgiReceive, send: AsgiSend) -> None:
        reply = Reply(receive, send)
        try:
            await self._route(scope, reply)
        except (RpcError, BrokerUnavailable) as error:
            await _refuse(scope, reply, as_rpc_error(error))
        except InvalidArguments as error:
            await _refuse(scope, reply, RpcError(INVALID_REQUEST, error.message, status=400))
        except Denied as error:
            await _refuse(scope, reply, RpcError(INVALID_REQUEST, f"{error.code}: {error.message}", status=403))
        except LeftToAnother:
            await reply.finish(200)
        except Disconnected:
            pass
        finally:
            reply.close()

    async def _route(self, scope: Message, reply: Reply) -> None:
        path, method = scope["path"], scope["method"]
        pairs = [(name.decode("latin-1"), value.decode("latin-1").strip()) for name, value in scope["headers"]]
        headers = dict(pairs)
        reply.headers += self._access.cors_headers(headers)
        if method == "OPTIONS" and "access-control-request-method" in headers:
            self._access.check_site(headers)
            reply.headers += self._access.preflight_headers(headers)
            return await reply.finish(204)
        if path == "/healthz":
            return await reply.finish(200, {"status": "ok"})
        if path == "/readyz":
            return await self._report_readiness(reply)
        if path == "/v1" or path.startswith("/v1/"):
            return await self._api.serve(scope, reply, headers)
        if path.startswith(CONNECT_PREFIX):
            return await self._connect.serve(scope, reply, headers)
        if path == APPROVALS_PATH or path.startswith(f"{APPROVALS_PATH}/"):
            links, sign_in = self._endpoint.links, self._connect.sign_in
            return await ApprovalsRequest(links, self._access, sign_in, scope, reply, headers).serve()
        self._access.check_site(headers)
        if path.startswith(METADATA_PATH):
            return await reply.finish(200, self._access.metadata(headers, path.removeprefix(METADATA_PATH)))
        server = (path[5:].removesuffix("/") or None) if path.startswith("/mcp/") else None
        try:
            if path == "/metrics":
                self._access.check_scraper(headers)
                return await reply.finish_with(metrics.CONTENT_TYPE, await metrics.exposition(self._fleet.link))
            identity = await self._identify(headers, server)
        except RpcError as error:
            reply.headers += self._access.challenge(error, headers, path)
            raise
        if len(headers) < len(pairs) and (repeated := find_duplicated_routing_header(pairs)):
            raise RpcError(HEADER_MISMATCH, f"The {repeated} header appears more than once.", status=400)
        identity = await with_header_user(self._fleet, identity, scope["headers"], f"{method} {path}")
        if path == "/events" and method == "GET":
            query = parse_qs(scope["query_string"].decode("latin-1"))
            after = headers.get("last-event-id") or query.get("after", [""])[0]
            reply.before_each_write = partial(self._recheck_token, headers, identity)
            return await stream_events(self._endpoint, reply, identity, after)
        if path != "/mcp" and not path.startswith("/mcp/"):
            raise RpcError(
                INVALID_REQUEST, "The fleet is at /mcp, each server at /mcp/SERVER, and JSON at /v1.", status=404
            )
        if server and (problem := await self._fleet.problem_with_server(server, identity.agent)):
            raise RpcError(INVALID_REQUEST, problem, status=404)
        caller = identity._replace(server=server) if server else identity
        reply.may_stream = accepts_streams(headers.get("accept", ""))
        if method == "POST":
            return await self._post(reply, headers, caller)
        if method == "GET" and headers.get("last-event-id", "").startswith(event_ids.PREFIX):
            return await self._resume(reply, headers, caller)
        if method == "DELETE" and TOOL_SESSION_HEADER in headers:
            only = [identity.server] if identity.server else []  # if the token is valid for no other
            await self._fleet.close_session(caller.agent, headers[TOOL_SESSION_HEADER], only, caller.user)
            return await reply.finish(200)
        if method not in ("GET", "DELETE") or not (session := await self._session(headers, caller)):
            reply.headers.append((b"allow", b"POST"))
            raise RpcError(INVALID_REQUEST, "Without a session, only POST is allowed.", status=405)
        if method == "DELETE":
            await self._endpoint.close_session(caller, session.id)
        else:
            _require_stream(reply)
            await reply.write(b": listening\n\n")
            reply.before_each_write = partial(self._recheck_token, headers, caller)
            await reply.during(self._endpoint.stream_changes(caller, session.id, reply.post))
        return await reply.finish(200)

    async def _identify(self, headers: Mapping[str, str], server: str | None = None) -> Identity:
        identity = await self._access.identify(headers, server)
        # A gateway that started while Redis was down has no policy yet, and would take a user's call for another's.
        if not self._fleet.manifest.policy.admits(agent := identity.agent) or not self._fleet.catalog.stamp:
            await self._fleet.catalog.fresh(recheck=True)
            if not self._fleet.manifest.policy.admits(agent):
                refusal = f"denied: the agent {agent!r} isn't in the fleet's `agents`, which has no `default`."
                raise unidentified() if agent is None else RpcError(INVALID_REQUEST, refusal, status=403)
        return identity

    async def _recheck_token(self, headers: Headers, caller: Identity) -> None:
        """Runs before each write to an open-ended stream, so that the stream ends when its token stops being valid."""
        identity = await self._identify(headers, caller.server)
        if not identity.owns(caller.agent, caller.user, self._fleet.manifest.policy):
            raise unidentified()

    async def _post(self, reply: Reply, headers: Headers, caller: Identity) -> None:
        if not headers.get("content-type", "").lower().startswith("application/json"):
            raise RpcError(INVALID_REQUEST, "The Content-Type must be application/json.", status=415)
        limits = self._fleet.manifest.limits
        most = limits.arguments_bytes + ENVELOPE_BYTES
        if int(headers.get("content-length", 0)) > most or (body := await reply.read_body(most)) is None:
            raise too_large(limits)
        if is_batch(body):
            return await self._serve_batch(body, reply, headers, caller)
        message = parse_message(body, limits)
        try:
            await self._serve(message, reply, headers, caller)
        except BrokerUnavailable as error:
            if message.get("method") != "tools/call":
                raise
            await reply.finish(200, {"jsonrpc": "2.0", "id": message.get("id"), "result": results.error_result(error)})

    async def _serve_batch(self, body: bytes, reply: Reply, headers: Headers, caller: Identity) -> None:
        endpoint, session = self._endpoint, await self._session(headers, caller)
        send, stream = reply.post if reply.may_stream else discard, self._resumable(reply, headers, caller)

        async def respond(message: Json) -> Json | None:
            if "id" in message and "method" in message:
                exchange = endpoint.legacy(message, caller, send, headers, session)
                if stream:
                    stream.add(exchange)
                return (await endpoint.respond(exchange))[1]
            if session:
                await endpoint.handle_notice(message, caller, session)
            return None

        if "idempotency-key" in headers:
            refusal = 'A key names one call. In a batch, give each call its own, as `_meta["toolq/key"]`.'
            raise RpcError(INVALID_REQUEST, refusal, status=400)
        revision = agreed_revision(headers, session)
        on_response = stream.answer if stream else discard
        responses = await reply.during(start_batch(body, self._fleet.manifest.limits, revision, respond, on_response))
        is_sent = stream and stream.has_ids
        await reply.finish(200 if responses else 202, responses if responses and not is_sent else None)

    async def _resume(self, reply: Reply, headers: Headers, caller: Identity) -> None:
        _require_stream(reply)
        endpoint, last = self._endpoint, event_ids.EventId.decode(headers["last-event-id"])
        if not last.requests:  # the TypeScript SDK asks for more after a response that is an error
            return await reply.finish(204)
        session = await self._session(headers, caller)
        # The records are read before the stream starts, so that without Redis the client gets a 503 and tries again.
        rebuilding = (endpoint.resumed(each, last.revision, caller, reply.post, session) for each in last.requests)
        exchanges, stream = await asyncio.gather(*rebuilding), ResumableStream(reply, endpoint.leaving)

        async def respond(exchange: Exchange) -> None:
            reply.post((await endpoint.respond(exchange))[1])

        for exchange in exchanges:
            stream.add(exchange)
        stream.send_id()
        await reply.during(asyncio.gather(*map(respond, exchanges)))
        return await reply.finish(200)

    def _resumable(self, reply: Reply, headers: Headers, caller: Identity) -> ResumableStream | None:
        """A client that doesn't name event streams, such as curl with its `*/*`, wouldn't resume one."""
        is_wanted = reply.may_stream and "text/event-stream" in headers.get("accept", "")
        is_on = self._fleet.manifest.policy.of(caller.agent).resumable_streams
        return ResumableStream(reply, self._endpoint.leaving) if is_wanted and is_on else None

    async def _serve(self, message: Json, reply: Reply, headers: Headers, caller: Identity) -> None:
        endpoint, send = self._endpoint, reply.post if reply.may_stream else discard
        revision = headers.get("mcp-protocol-version", HANDSHAKE_PROTOCOL_VERSIONS[-1])
        is_modern = revision not in HANDSHAKE_PROTOCOL_VERSIONS or names_its_revision(message)
        is_opening = message.get("method") == "initialize"
        session = None if is_modern or is_opening else await self._session(headers, caller)
        if "id" not in message or "method" not in message:
            if session:
                await endpoint.handle_notice(message, caller, session)
            return await reply.finish(202)
        if is_modern:
            exchange = endpoint.modern(message, caller, send, headers)
        else:
            exchange = endpoint.legacy(message, caller, send, headers, session)
            if stream := self._resumable(reply, headers, caller):
                stream.add(exchange)
        if exchange.method == "subscriptions/listen":
            _require_stream(reply)
            # The caller is looked up at each write, because it has yet to get the user that `_meta` names.
            reply.before_each_write = lambda: self._recheck_token(headers, exchange.caller)
        try:
            status, response = await reply.during(endpoint.respond(exchange))
        except Disconnected:
            # In the 2026 revision, a broken connection cancels the request. In 2025 it doesn't.
            if is_modern:
                await endpoint.cancel_call(exchange, spare_keyed=True)
            raise
        if is_modern and reply.is_stream:
            response = for_stream(exchange, response)
        if is_opening and exchange.session:
            reply.headers.append((_SESSION_HEADER.encode(), exchange.session.encode()))
        return await reply.finish(status, response)

    async def _session(self, headers: Headers, caller: Identity) -> McpSession | None:
        """Returns the session that the request names. If it names none, it is served with no client capabilities."""
        if _SESSION_HEADER not in headers:
            return None
        if session := await self._endpoint.sessions.read(headers[_SESSION_HEADER], caller):
            return session
        raise RpcError(INVALID_REQUEST, "This session has ended. Send `initialize` again.", status=404)

    async def _report_readiness(self, reply: Reply) -> None:
        link, problem = self._fleet.link, "Redis is unreachable"
        with suppress(TimeoutError, BrokerUnavailable):
            is_published = await asyncio.wait_for(has_catalog(link), _READY_SECONDS)
            problem = "" if is_published else "no catalog has been published; start `toolq registry`"
        problem = "this gateway is stopping" if self._endpoint.changes.is_closing else problem
        await reply.finish(503 if problem else 200, {"status": problem or "ok"})


def _require_stream(reply: Reply) -> None:
    if not reply.may_stream:
        raise RpcError(INVALID_REQUEST, "This needs an event stream. Add text/event-stream to Accept.", status=406)


async def _refuse(scope: Message, reply: Reply, error: RpcError) -> None:
    """Sends an error with the request's id. If the body is unread, it waits for a small one, and only briefly."""
    if reply.body is None and scope["method"] == "POST" and error.status != 413:
        with suppress(TimeoutError, Disconnected):
            await asyncio.wait_for(reply.read_body(ENVELOPE_BYTES), _REFUSED_BODY_SECONDS)
    await reply.finish(error.status, error.response(request_id_in(reply.body or b"")))
