"""Requests to the gateway: its address, the token, errors, and trying again while it is away."""

import asyncio
import inspect
import random
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from functools import partial
from typing import Any, TypeVar
from urllib.parse import quote

import anyio
import httpx2
import msgspec

from toolq_core.api import AGENT_HEADER, USER_HEADER, RefusedRequest
from toolq_core.backend import Token
from toolq_core.errors import BrokerUnavailable, Denied, TooLarge, ToolqError, UsageError, describe
from toolq_core.network import gateway_root
from toolq_core.proxies import ProxyTransport
from toolq_core.ranking import LONGEST_QUERY

T = TypeVar("T")

# A gateway answers, or writes to its stream, at least every 15 s. One that is silent for longer has died or frozen.
SILENCE_SECONDS = 20.0
_CONNECT_SECONDS = 5.0
_QUICK_REQUESTS_AT_ONCE = 8
_NO_TOKEN = "The gateway wants an agent's token. Set TOOLQ_TOKEN, or give the client a `token`."
_LONGEST_REFUSAL = 1024 * 1024


class Undelivered(BrokerUnavailable):
    """The request didn't get to a gateway."""


class Unusable(Undelivered):
    """Something answers at the URL, but not as a gateway does. Trying again wouldn't help."""


class Outage:
    """Times a run of failures, and says when to give up."""

    def __init__(self, gateway: "Gateway") -> None:
        self._gateway = gateway
        self._since: float | None = None

    def end(self) -> None:
        self._since = None

    def should_give_up(self, error: ToolqError) -> bool:
        gateway, now = self._gateway, time.monotonic()
        self._since = self._since or now
        is_hopeless = gateway.is_closed or not gateway.was_reached or isinstance(error, Unusable)
        return is_hopeless or now - self._since >= gateway.outage_timeout

    def next_pause(self) -> float:
        """It grows with the outage, and varies, so that clients don't all come back at once."""
        return min(1.0, 0.05 + (time.monotonic() - (self._since or 0)) / 4) * random.uniform(0.5, 1)

    async def pause(self, error: ToolqError) -> None:
        """Waits before the next try, or raises the error if there should be none."""
        if self.should_give_up(error):
            raise error
        await asyncio.sleep(self.next_pause())


class Gateway:
    def __init__(self, url: str, token: Token, agent: str | None, outage_timeout: float) -> None:
        self.outage_timeout = outage_timeout
        self.was_reached = False
        self.is_closed = False
        self._base = _base_of(url)
        self._token = token
        self._bearer = None if token is None or callable(token) else _as_bearer(token)
        self._renewing = anyio.Lock()
        self._quick_requests = anyio.Semaphore(_QUICK_REQUESTS_AT_ONCE)
        self._scopes: set[anyio.CancelScope] = set()
        headers = {"content-type": "application/json"} | ({AGENT_HEADER: quote(agent)} if agent else {})
        transport = ProxyTransport(limits=httpx2.Limits(max_connections=None, keepalive_expiry=30))
        self._http = httpx2.AsyncClient(transport=transport, headers=headers, trust_env=False)

    async def aclose(self) -> None:
        self.is_closed = True
        for scope in self._scopes:
            scope.cancel()
        await self._http.aclose()

    async def ask(self, method: str, path: str, kind: type[T], **options: Any) -> T:
        """Sends a request that is safe to repeat, until it is answered, and decodes the answer."""
        return self.decode((await self.send(method, path, **options)).content, kind)

    async def send(self, method: str, path: str, *, takes: float = 0, **options: Any) -> httpx2.Response:
        """A request that `takes` up to some seconds gets a connection of its own. The others share a few."""
        options["silence"] = SILENCE_SECONDS + takes
        outage, went_unanswered = Outage(self), False
        while True:
            try:
                with self.until_closed():
                    async with AsyncExitStack() as stack:
                        if not takes:
                            await stack.enter_async_context(self._quick_requests)
                        response = await stack.enter_async_context(self.open(method, path, **options))
                        await response.aread()
                        return response
            except ToolqError as error:
                is_outage = isinstance(error, BrokerUnavailable)
                went_unanswered |= method == "POST" and is_outage and not isinstance(error, Undelivered)
                error.may_have_run |= went_unanswered
                if not is_outage:
                    raise
                await outage.pause(error)

    @contextmanager
    def until_closed(self) -> Iterator[None]:
        """Ends its block with `BrokerUnavailable` if the client is closed meanwhile."""
        if not self.is_closed:
            with anyio.CancelScope() as scope:
                self._scopes.add(scope)
                try:
                    yield
                    return
                finally:
                    self._scopes.remove(scope)
        raise BrokerUnavailable("The client was closed.")

    @asynccontextmanager
    async def open(
        self,
        method: str,
        path: str,
        *,
        body: object = None,
        params: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
        silence: float = SILENCE_SECONDS,
    ) -> AsyncIterator[httpx2.Response]:
        """Sends a request once, and yields the response unread. A refusal raises its error."""
        build = partial(
            self._http.build_request,
            method,
            self._base + path,
            content=None if body is None else msgspec.json.encode(body),
            params={name: value for name, value in (params or {}).items() if value is not None},
            timeout=httpx2.Timeout(SILENCE_SECONDS, connect=_CONNECT_SECONDS, read=silence),
        )
        try:
            refused: dict[str, str] | None = None
            while True:
                bearer = await self._current_bearer(refused)
                response = await self._http.send(build(headers={**bearer, **(headers or {})}), stream=True)
                try:
                    if response.status_code == 401 and callable(self._token) and not refused:
                        refused = bearer
                        continue
                    if response.status_code not in (200, 304):
                        raise await self._refusal(response)
                    self.was_reached = True
                    yield response
                    return
                finally:
                    await response.aclose()
        except httpx2.RequestError as error:
            is_unsent = isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout | httpx2.ProxyError)
            self.was_reached |= not is_unsent
            message = f"Can't reach the gateway at {self._base}: {describe(error).rstrip('.')}."
            raise (Undelivered if is_unsent else BrokerUnavailable)(message) from None

    def decode(self, document: bytes, kind: type[T]) -> T:
        try:
            return msgspec.json.decode(document, type=kind)
        except ValueError:
            raise self.not_a_gateway("its answer can't be read") from None

    def not_a_gateway(self, why: str) -> Unusable:
        return Unusable(f"{self._base} isn't a toolq gateway with /v1: {why}. Check the URL.")

    async def _current_bearer(self, refused: dict[str, str] | None) -> dict[str, str]:
        """A token's function is called at first, and once for each token that the gateway refuses."""
        if callable(self._token) and self._bearer is refused:
            async with self._renewing:
                if self._bearer is refused:
                    self._bearer = await self._new_bearer(self._token)
        return self._bearer or {}

    async def _new_bearer(self, function: Callable[[], str | Awaitable[str]]) -> dict[str, str]:
        try:
            token = await asyncio.to_thread(function)  # it may ask an issuer, and mustn't hold up other calls
            return _as_bearer(await token if inspect.isawaitable(token) else token)
        except Exception as error:  # its text may hold a secret, and a message may reach a model
            raise Undelivered(f"The token's function failed with {type(error).__name__}.") from error

    async def _refusal(self, response: httpx2.Response) -> ToolqError:
        body, status = b"", response.status_code
        async for chunk in response.aiter_bytes():
            if len(body := body + chunk) > _LONGEST_REFUSAL:
                break
        with suppress(ValueError):
            error = msgspec.json.decode(body, type=RefusedRequest).error.as_exception()
            self.was_reached = True
            return Denied(_NO_TOKEN) if status == 401 and self._token is None else error
        # This is from a proxy, or from something else that isn't the gateway.
        said = f"{self._base} answered HTTP {status}"
        if status in (401, 403):
            return Denied(f"{said}. Check the token.")
        if status == 413:
            return TooLarge(f"{said}. Raise the limit on requests in the proxy in front of the gateway.")
        if status in (408, 429) or status >= 500:
            self.was_reached = True  # the proxy may have another gateway, or soon will
            return BrokerUnavailable(f"{said}.")
        return self.not_a_gateway(f"it answered HTTP {status}")


def naming(user: str | None) -> dict[str, str]:
    """The headers of a request that is for this user."""
    return {USER_HEADER: quote(user, safe="")} if user else {}


def searching(query: str, limit: int | None) -> dict[str, str | int]:
    """The parameters of a search."""
    return {"query": query[:LONGEST_QUERY].encode(errors="replace").decode(), "limit": limit or 0}


def segment(name: str) -> str:
    """A name as a part of a path. A dot is escaped too, or `..` would leave the route."""
    return quote(name, safe="", errors="replace").replace(".", "%2E") or "%20"


def _base_of(url: str) -> str:
    """Takes the gateway's address, also as MCP clients are given it."""
    with suppress(httpx2.InvalidURL):
        parsed = httpx2.URL(url)
        if parsed.host and not (parsed.userinfo or parsed.query or parsed.fragment) and (parsed.port or 0) < 65_536:
            return gateway_root(str(parsed)).removesuffix("/v1")
    raise UsageError("A gateway's URL is like https://tools.example.com, with no password or query. Give a `token`.")


def _as_bearer(token: str) -> dict[str, str]:
    token = token.strip().removeprefix("Bearer ") if isinstance(token, str) else ""
    if not (token and token.isascii() and token.isprintable()):
        raise UsageError("The token must be a string of printable ASCII, and not an empty one.")
    return {"authorization": f"Bearer {token}"}
