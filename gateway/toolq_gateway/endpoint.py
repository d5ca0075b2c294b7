"""Takes a parsed message to its response. The HTTP and stdio transports both use it."""

import asyncio
import logging
import re
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import aclosing, asynccontextmanager, suppress
from functools import partial

import anyio
from mcp.shared.inbound import InboundLadderRejection, classify_inbound_request
from mcp_types import INTERNAL_ERROR, LOG_LEVEL_META_KEY
from mcp_types.version import LATEST_HANDSHAKE_VERSION

from toolq_broker.mcp_clients.sessions import McpSession, McpSessions
from toolq_broker.redis.pacing import for_each
from toolq_core.apps import declared_apps
from toolq_core.errors import BrokerUnavailable, Interrupted
from toolq_core.names import LONGEST_NAME
from toolq_gateway.allowances import Allowance
from toolq_gateway.changes import LIST_CHANGES, Changes, ChangeStream
from toolq_gateway.connect.links import Links
from toolq_gateway.event_ids import OpenRequest, find_call
from toolq_gateway.exchange import Exchange, Json, RpcError, Send, discard
from toolq_gateway.fleet import Fleet
from toolq_gateway.identity import Identity
from toolq_gateway.methods import Methods
from toolq_gateway.ownership import find_own
from toolq_gateway.relay import LOG_LEVELS, QUESTION_SEPARATOR
from toolq_gateway.revisions import LAST_WITHOUT_HEADER

log = logging.getLogger("toolq.gateway")

# MCP has no code for why a client cancels. The SDKs say it in words, such as `Request timed out`.
_TIMEOUT = re.compile(r"\btimed?[ _-]?out|deadline[ _]exceeded", re.IGNORECASE)


class Endpoint:
    def __init__(self, fleet: Fleet, links: Links) -> None:
        self.fleet = fleet
        self.links = links
        self.sessions = McpSessions(fleet.link)
        self.changes = Changes(fleet, self.sessions)
        self.leaving = asyncio.Event()  # set when resumable streams are to be left to other gateways
        # Every stream of events holds a connection to Redis.
        self.fleet_event_streams = Allowance(for_each_user=16, for_an_agent=256)
        self.call_event_streams = Allowance(for_each_user=128, for_an_agent=512)
        self._methods = Methods(fleet, self.sessions, self.changes, links)

    def modern(self, message: Json, caller: Identity, send: Send, headers: Mapping[str, str] | None) -> Exchange:
        """Checks a request of MCP's 2026 revision, which carries the client's capabilities and log level itself."""
        name_param = "taskId" if message["method"] in ("tasks/get", "tasks/update", "tasks/cancel") else None
        route = classify_inbound_request(message, headers=headers, name_param=name_param)
        if isinstance(route, InboundLadderRejection):
            raise RpcError(route.code, route.message, route.data, status=400)
        exchange = Exchange.of(message, caller, send, headers, route.protocol_version)
        exchange.is_modern = True
        exchange.capabilities = route.client_capabilities if isinstance(route.client_capabilities, dict) else {}
        exchange.log_level = level if (level := exchange.meta.get(LOG_LEVEL_META_KEY)) in LOG_LEVELS else None
        return exchange

    def legacy(
        self, message: Json, caller: Identity, send: Send, headers: Mapping[str, str] | None, session: McpSession | None
    ) -> Exchange:
        """Wraps a request of a 2025 revision, whose capabilities and log level come from the client's session."""
        exchange = Exchange.of(
            message, caller, send, headers, agreed_revision(headers, session) or LATEST_HANDSHAKE_VERSION
        )
        if session:
            exchange.session, exchange.own_session = session.id, _tool_session_of(session.id)
            exchange.on_users_session = partial(self.sessions.note_user, session.id)
            # A question goes out ahead of the response, so a client that takes only the response can't be asked one.
            exchange.capabilities = declared_apps(session.capabilities) if send is discard else session.capabilities
            exchange.log_level = session.log_level or exchange.log_level
        return exchange

    async def resumed(
        self, request: OpenRequest, revision: str, caller: Identity, send: Send, session: McpSession | None
    ) -> Exchange:
        """Rebuilds a request whose stream broke. If its call isn't this caller's, its response will be an error."""
        message = {
            "id": request.id,
            "method": request.method,
            "params": {"_meta": {"progressToken": request.progress_token}},
        }
        exchange = self.legacy(message, caller, send, {"mcp-protocol-version": revision}, session)
        exchange.accepted_id, exchange.progress, exchange.total = request.call_id, request.progress, request.total
        exchange.resumes = await find_call(self.fleet, request, caller, exchange.session)
        if record := exchange.resumes:
            exchange.key_digest, exchange.caller = record.key, caller._replace(user=record.user)
        return exchange

    async def respond(self, exchange: Exchange) -> tuple[int, Json]:
        """The response, and the HTTP status that goes with it."""
        try:
            return 200, {"jsonrpc": "2.0", "id": exchange.id, "result": await self._methods.handle(exchange)}
        except RpcError as error:
            return error.status, error.response(exchange.id)
        except Exception:
            log.exception("A %s request met an unexpected error", exchange.method)
            return 500, RpcError(INTERNAL_ERROR, "The gateway met an unexpected error.").response(exchange.id)

    async def handle_notice(self, message: Json, caller: Identity, session: McpSession) -> None:
        """Handles a 2025 client's message that gets no response: a notification, or an answer to a question."""
        match message:
            case {"method": "notifications/cancelled", "params": {"requestId": request_id}}:
                await self.sessions.cancel_request(session.id, request_id, is_timeout=is_timeout(message))
            case {"id": str(question_id)} if "method" not in message and QUESTION_SEPARATOR in question_id:
                call_id, _, name = question_id.rpartition(QUESTION_SEPARATOR)
                answer: Json = {part: message[part] for part in ("result", "error") if part in message}
                with suppress(Interrupted):  # the record is damaged
                    if call := await find_own(self.fleet, caller, call_id[:LONGEST_NAME]):
                        await self.fleet.answer(call_id, {name: answer}, call.agent, session.id, call.user)

    async def cancel_call(self, exchange: Exchange, *, spare_keyed: bool) -> None:
        """`spare_keyed` is for a caller that only timed out or lost its connection. With a key, it can come back."""
        if exchange.session:
            self.sessions.note_call(exchange.session, exchange.id, "")
        if exchange.call_id and not (spare_keyed and exchange.key_digest):
            with suppress(BrokerUnavailable):
                await self.fleet.cancel(exchange.call_id)

    async def close_session(self, caller: Identity, session_id: str) -> None:
        users = await self.sessions.users(session_id)
        await self.sessions.close(session_id)
        await self.close_tool_sessions(caller, _tool_session_of(session_id), users)

    async def close_tool_sessions(self, caller: Identity, name: str, other_users: Iterable[str]) -> None:
        await for_each([caller.user, *other_users], partial(self.fleet.close_session, caller.agent, name, ()))

    async def stream_changes(self, caller: Identity, session_id: str, send: Send) -> None:
        await self.changes.serve(ChangeStream(caller, LIST_CHANGES.values(), send, session=session_id))


def is_timeout(cancellation: Json) -> bool:
    reason = cancellation.get("params", {}).get("reason")
    return isinstance(reason, str) and bool(_TIMEOUT.search(reason[:1000]))


def agreed_revision(headers: Mapping[str, str] | None, session: McpSession | None) -> str | None:
    """The revision that the client's session remembers, or else that its request names. None if it has neither."""
    named = headers.get("mcp-protocol-version") if headers else None
    return (session.revision or named or LAST_WITHOUT_HEADER) if session else named


def _tool_session_of(session_id: str) -> str:
    return f"mcp {session_id}"


@asynccontextmanager
async def open_endpoint(fleet: Fleet, links: Links) -> AsyncIterator[Endpoint]:
    async with aclosing(fleet), anyio.create_task_group() as tasks:
        with suppress(BrokerUnavailable):  # start anyway: requests and /readyz report the outage
            await fleet.refresh()
        endpoint = Endpoint(fleet, links)
        tasks.start_soon(endpoint.changes.run)
        yield endpoint
        tasks.cancel_scope.cancel()
