"""The HTTP client for one server. It takes the client credentials grant and the rules for headers from the SDK."""

import logging
import ssl
from collections.abc import AsyncIterator, Mapping
from contextlib import aclosing, asynccontextmanager
from functools import partial
from typing import Any

import anyio
import httpx2
import msgspec
from mcp.client.oauth import ClientCredentialsAuth, OAuthError
from mcp.shared import inbound

from toolq_config.launch import Launch
from toolq_core.errors import ServerError, describe
from toolq_core.proxies import ProxyTransport
from toolq_worker.mcp.interface import Lost, ServerRequest, Unreachable, refused_secret
from toolq_worker.mcp.oauth.client_key import assertion_provider
from toolq_worker.mcp.oauth.sdk_app import http_clients
from toolq_worker.mcp.tls import ssl_context
from toolq_worker.mcp.transports.pace import Pace
from toolq_worker.mcp.transports.shared_sockets import SharedSockets

# These log URLs and payloads, which may hold secrets. Their failures reach the pool as errors.
for _name in ("mcp.client", "httpx2", "httpcore2"):
    logging.getLogger(_name).setLevel(logging.CRITICAL + 1)

_CONNECT_ERRORS = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.PoolTimeout, httpx2.ProxyError, OAuthError)
_TIMEOUT = httpx2.Timeout(None, connect=10)
# Under the 5 s after which uvicorn and Node close an idle connection, so that no request races that close.
_POOL = httpx2.Limits(max_connections=None, max_keepalive_connections=256, keepalive_expiry=3)
_MOST_REDIRECTS = 20
# Tells the SDK's OAuth which server a request is for, when a redirect or an SSE endpoint has changed its URL.
_SERVER_URL_EXTENSION = "mcp.server_url"


def routing_headers(request: ServerRequest, params: Mapping[str, Any]) -> dict[str, str]:
    """Returns the headers in which the 2026 revision repeats parts of a call, for load balancers to route by."""
    headers = {inbound.MCP_METHOD_HEADER: request.method}
    if name_param := inbound.NAME_BEARING_METHODS.get(request.method):
        headers[inbound.MCP_NAME_HEADER] = inbound.encode_header_value(str(params.get(name_param)))
    if request.tool.has_header_params:
        mirrored = inbound.x_mcp_header_map(request.tool.input_schema)
        headers |= inbound.mcp_param_headers(mirrored, msgspec.json.decode(request.arguments))
    return headers


class HttpClient(httpx2.AsyncClient):
    """A client with a server's headers, TLS settings, proxy and OAuth."""

    def __init__(self, launch: Launch, auth: httpx2.Auth | None) -> None:
        settings, verify = launch.settings, ssl_context(launch)
        self.url = httpx2.URL(settings.url or "")
        self._extensions = {_SERVER_URL_EXTENSION: settings.url}
        self._launch = launch
        if settings.oauth and settings.oauth.is_client_credentials:
            auth = ClientCredentialsAuth(
                settings.url or "",
                issuer=settings.oauth.issuer or "",
                client_id=settings.oauth.client_id or "",
                client_secret=settings.oauth.client_secret,
                assertion_provider=assertion_provider(launch),
                scopes=settings.oauth.scopes,
                resource=settings.oauth.resource,
                http_client_factory=http_clients(launch),
            )
        new_pool = partial(ProxyTransport, settings.proxy, verify=verify, limits=_POOL)
        shares_sockets = launch.user and not settings.sessions
        super().__init__(
            headers=settings.headers | {"Accept-Encoding": "identity"},  # unpacking costs the time of every server
            auth=auth,
            timeout=_TIMEOUT,
            transport=SharedSockets((launch.name, settings.proxy, verify), new_pool) if shares_sockets else new_pool(),
            event_hooks={
                "request": [self._mask_token] if isinstance(auth, ClientCredentialsAuth) else [],
                "response": [_guard_body],
            },
        )

    async def _mask_token(self, request: httpx2.Request) -> None:
        self._launch.mask.add_token(request.headers.get("authorization", "").partition(" ")[2])

    @asynccontextmanager
    async def exchange(
        self, method: str, url: httpx2.URL, headers: Mapping[str, str], body: bytes | None = None
    ) -> AsyncIterator[httpx2.Response]:
        """Sends a request, and gives its response with the body unread. It follows redirects within the origin.

        Raises `Unreachable` or `LoginRequired` if it didn't run, `Lost` if the connection broke, and `ServerError` for
        a body that can't be unpacked.
        """
        request = self.build_request(method, url, headers=headers, content=body, extensions=self._extensions)
        try:
            response = await self.send(request, stream=True)
            for _ in range(_MOST_REDIRECTS):
                redirect = response.next_request
                if not redirect or redirect.method != method or not is_same_origin(response.url, redirect.url):
                    break
                await response.aclose()
                response = await self.send(redirect, stream=True)
            try:
                if response.status_code == 401 and self._launch.user:
                    raise refused_secret(self._launch)
                yield response
            finally:
                await response.aclose()
        except _CONNECT_ERRORS as error:
            # The SDK's OAuth wraps the failures of its own requests.
            if through_proxy := [each for each in (error, error.__cause__) if isinstance(each, httpx2.ProxyError)]:
                raise Unreachable(str(through_proxy[0])) from None
            raise Unreachable(f"can't connect to {url.netloc.decode()}: {describe(error)}") from None
        except httpx2.DecodingError as error:
            raise ServerError(f"The server's reply can't be unpacked: {describe(error)}", may_have_run=True) from None
        except (httpx2.RequestError, ssl.SSLError, anyio.BrokenResourceError) as error:
            raise Lost(f"the HTTP connection broke ({describe(error)})") from None


def is_same_origin(url: httpx2.URL, other: httpx2.URL) -> bool:
    """Whether `other` may get the credentials of `url`: it has the same origin, or is the step up to HTTPS."""
    is_step_up = (url.scheme, other.scheme, url.port) == ("http", "https", None)
    is_same_place = (url.host, url.port) == (other.host, other.port) and other.userinfo in (b"", url.userinfo)
    return is_same_place and (url.scheme == other.scheme or is_step_up)


async def read_body(response: httpx2.Response, limit: int, pace: Pace) -> bytes | None:
    """Returns the body, or None as soon as it is over `limit` bytes when unpacked. httpx2 unpacks 1 MiB at a time."""
    body = bytearray()
    async with aclosing(response.aiter_bytes()) as chunks:
        async for chunk in chunks:
            body += chunk
            if len(body) > limit:
                return None
            await pace.take_turn()
    return bytes(body)


async def _guard_body(response: httpx2.Response) -> None:
    if response.status_code in (401, 403):  # the SDK's OAuth would read this body, whatever its size
        await response.stream.aclose()  # type: ignore[union-attr]
        response.stream = httpx2.ByteStream(b"")
    # Layers multiply: a few bytes could take minutes to unpack, and give nothing for the size limit to count.
    encodings = response.headers.get("content-encoding", "").lower().replace(",", " ").split()
    if sum(encoding != "identity" for encoding in encodings) > 1:
        raise httpx2.DecodingError("it is compressed more than once.")
