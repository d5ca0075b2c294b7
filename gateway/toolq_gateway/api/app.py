"""Takes a request under /v1 to its route, and an error to its HTTP status."""

import math
import re
from collections.abc import Awaitable, Callable, Mapping
from functools import cache, partial
from typing import Any
from urllib.parse import parse_qsl, unquote

import msgspec
from mcp_types import INVALID_REQUEST

from toolq_core.api import AGENT_HEADER, Batch, Error, RefusedRequest
from toolq_core.backend import Json
from toolq_core.errors import (
    BrokerUnavailable,
    Denied,
    InvalidArguments,
    LoginRequired,
    RateLimited,
    TooLarge,
    ToolqError,
)
from toolq_core.limits import MIB
from toolq_core.names import checked_name
from toolq_gateway.access import Access
from toolq_gateway.api import accounts, approvals, batch, calls, catalog, events
from toolq_gateway.api.openapi import describe_routes
from toolq_gateway.api.routes import JSON, ApiRequest, Route
from toolq_gateway.api.waits import Waits, as_toolq_error
from toolq_gateway.endpoint import Endpoint
from toolq_gateway.exchange import RpcError
from toolq_gateway.identity import Identity, with_header_user
from toolq_gateway.messages import ENVELOPE_BYTES
from toolq_gateway.reply import Disconnected, Message, Reply

ROUTES = [*calls.routes, *batch.routes, *catalog.routes, *events.routes, *accounts.routes, *approvals.routes]

_PATTERNS = [(re.compile(re.sub(r"{(\w+)}", r"(?P<\1>[^/]+)", route.path)), route) for route in ROUTES]
_BATCH_BYTES = 8 * MIB  # beyond the limit on arguments
# Even a client's own cache may hold the answers for many users.
_CACHE_HEADERS = [(b"cache-control", b"private, no-cache"), (b"vary", b"Authorization, Toolq-Agent, Toolq-User")]
_STATUS_OF_CODE = {
    "invalid_arguments": 400,
    "session_required": 400,
    "denied": 403,
    "login_required": 403,
    "unknown_call": 404,
    "unknown_skill": 404,
    "unknown_tool": 404,
    "cancelled": 409,
    "key_conflict": 409,
    "expired": 410,
    "session_lost": 410,
    "too_large": 413,
    "rate_limited": 429,
    "broker_unavailable": 503,
    "overloaded": 503,
    "server_unavailable": 503,
    "timeout": 504,
}
# For the refusals that /v1 shares with the MCP endpoint, such as that of a bad token.
_ERROR_OF_STATUS = {401: Denied, 403: Denied, 421: Denied, 429: RateLimited, 503: BrokerUnavailable}

Identify = Callable[[Mapping[str, str]], Awaitable[Identity]]


class Api:
    def __init__(self, endpoint: Endpoint, access: Access, waits: Waits, identify: Identify) -> None:
        self._endpoint = endpoint
        self._fleet = endpoint.fleet
        self._access = access
        self._waits = waits
        self._identify = identify

    async def serve(self, scope: Message, reply: Reply, headers: Mapping[str, str]) -> None:
        reply.may_stream = False  # or a slow reply would turn into an event stream
        reply.headers += _CACHE_HEADERS
        try:
            await self._serve(scope, reply, headers)
        except RpcError as refusal:
            reply.headers += self._access.challenge(refusal, headers, "")
            error = _ERROR_OF_STATUS.get(refusal.status, InvalidArguments)(str(refusal).removeprefix("denied: "))
            await _refuse(reply, refusal.status, error)
        except ToolqError as error:
            await _refuse(reply, _STATUS_OF_CODE.get(error.code, 502), error)
        except Disconnected:
            raise
        except Exception as bug:
            await _refuse(reply, 500, as_toolq_error(bug))

    async def _serve(self, scope: Message, reply: Reply, headers: Mapping[str, str]) -> None:
        self._access.check_site(headers)
        if (scope["method"], scope["path"]) == ("GET", "/v1/openapi.json"):
            return await reply.finish(200, _description())
        holder = await self._identify_agent(headers)
        route, named = _find_route(scope["method"], scope["raw_path"].decode("latin-1"), reply)
        identity = await with_header_user(self._fleet, holder, scope["headers"], f"{route.method} {route.path}")
        # A browser lets any page send a form, but asks the gateway before it lets one send JSON.
        if route.method == "POST" and "origin" in headers and not headers.get("content-type", "").startswith(JSON):
            raise RpcError(INVALID_REQUEST, "The Content-Type must be application/json.", status=415)
        given: list[Any] = [_read_query(route, scope["query_string"], named)]
        if route.body:
            given.append(await self._read_body(route.body, reply, headers))
        reply.before_each_write = partial(self._recheck, reply, headers, identity)
        request = ApiRequest(identity, headers, reply, self._endpoint, self._waits, holder.user)
        try:
            if (response := await route.handle(request, *given)) is not None:
                await reply.finish(200, response)
        except LoginRequired as error:
            raise await request.with_link(error) from None
        return None

    async def _identify_agent(self, headers: Mapping[str, str]) -> Identity:
        """The token decides. A caller that names an agent is refused if it would get to act as another."""
        identity = await self._identify(headers)
        if AGENT_HEADER not in headers or (named := unquote(headers[AGENT_HEADER])) == identity.agent:
            return identity
        if identity.is_trusted(self._fleet.manifest.policy):
            return identity._replace(agent=checked_name("agent", named))
        if identity.agent is None:
            raise Denied(f"To act as the agent {named[:200]!r}, give its token.")
        raise Denied(f"The token is that of the agent {identity.agent!r}, and not of {named[:200]!r}.")

    async def _recheck(self, reply: Reply, headers: Mapping[str, str], earlier: Identity) -> None:
        """It spares the first write. A refusal in its place would say of a batch's new calls that none had run."""
        if reply.is_stream:
            identity = await self._identify_agent(headers)
            if not identity.owns(earlier.agent, earlier.user, self._fleet.manifest.policy):
                raise Denied("The token no longer stands for this agent and user.")

    async def _read_body(self, kind: type[msgspec.Struct], reply: Reply, headers: Mapping[str, str]) -> msgspec.Struct:
        limits = self._fleet.manifest.limits
        most = limits.arguments_bytes + (_BATCH_BYTES if kind is Batch else ENVELOPE_BYTES)
        if int(headers.get("content-length", 0)) > most or (body := await reply.read_body(most)) is None:
            raise TooLarge(f"The request is over {most:,} bytes. Send less, or raise limits.argumentsBytes.")
        reply.body = None  # or a long wait would keep it in memory
        try:
            return msgspec.json.decode(body.removeprefix(b"\xef\xbb\xbf"), type=kind)
        except RecursionError:
            raise limits.too_deep("request") from None
        except ValueError as error:
            raise InvalidArguments(f"The request's body can't be read: {error}.") from None


@cache
def _description() -> Json:
    return describe_routes(ROUTES)


def _find_route(method: str, raw_path: str, reply: Reply) -> tuple[Route, dict[str, str]]:
    found = {route.method: (route, match) for pattern, route in _PATTERNS if (match := pattern.fullmatch(raw_path))}
    if method in found:
        route, match = found[method]
        return route, {name: unquote(value) for name, value in match.groupdict().items()}
    if not found:
        raise RpcError(INVALID_REQUEST, "There is no such route. /v1/openapi.json describes them all.", status=404)
    reply.headers.append((b"allow", ", ".join(found).encode()))
    raise RpcError(INVALID_REQUEST, f"This route takes {' or '.join(found)}.", status=405)


def _read_query(route: Route, query_string: bytes, in_path: dict[str, str]) -> object:
    try:
        given = dict(parse_qsl(query_string.decode("latin-1"), keep_blank_values=True))
        return msgspec.convert(given | in_path, route.query, strict=False)
    except ValueError as error:
        raise InvalidArguments(f"A parameter in the URL is wrong: {error}.") from None


async def _refuse(reply: Reply, status: int, error: ToolqError) -> None:
    if reply.is_stream:  # the caller asks again, and is refused then
        return await reply.finish_stream()
    if error.retry_after:
        reply.headers.append((b"retry-after", b"%d" % math.ceil(error.retry_after)))
    return await reply.finish(status, RefusedRequest(Error.of(error)))
