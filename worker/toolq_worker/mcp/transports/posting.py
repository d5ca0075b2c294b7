"""What Streamable HTTP and legacy SSE share: each message is a POST, in a session that the server may forget."""

import asyncio
import itertools
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress

import anyio
import httpx2
import msgspec
from anyio.abc import TaskGroup

from toolq_core.errors import ToolqError
from toolq_worker.mcp.interface import Lost, ReconnectNow, Unreachable, Unsent
from toolq_worker.mcp.jsonrpc import Peer
from toolq_worker.mcp.transports.http import HttpClient, read_body
from toolq_worker.mcp.transports.http_errors import CHECK_ID_PREFIX, LONGEST_ERROR_BYTES, Refusal
from toolq_worker.mcp.transports.pace import Pace

FAILURES = (Unsent, Lost, ToolqError)
INITIALIZED = "notifications/initialized"

_HEADERS = {"accept": "application/json, text/event-stream", "content-type": "application/json"}
_ONE_WAYS_AT_ONCE = 8
_ONE_WAY_SECONDS = 30.0
_CHECK_SECONDS = 10.0
_OUTAGE_PAUSE_SECONDS = 0.5


class _Params(msgspec.Struct, rename="camel"):
    request_id: int | None = None


class OneWay(msgspec.Struct):
    """A message that gets no reply, which is an answer or a notification. This is all that a transport reads of it."""

    method: str | None = None
    params: _Params = msgspec.field(default_factory=_Params)

    @property
    def cancelled_request(self) -> int | None:
        """The id of the request that it cancels, if it does."""
        return self.params.request_id if self.method == "notifications/cancelled" else None


class PostingTransport(ABC):
    """Posts each message in a task of its own, and passes failures to the peer."""

    pid: int | None = None

    def __init__(self, client: HttpClient, peer: Peer, tasks: TaskGroup) -> None:
        self._client = client
        self._peer = peer
        self._tasks = tasks
        self._pace = Pace(peer.share)
        self._endpoint = client.url
        self._session_headers: dict[str, str] = {}
        self._requests: dict[int, anyio.CancelScope] = {}  # those whose POST is under way
        self._one_way_slots = asyncio.Semaphore(_ONE_WAYS_AT_ONCE)
        self._is_initialized = False
        self._initializing: asyncio.Event | None = None
        self._checks = itertools.count(1)

    def send(self, message: bytes, request_id: int | None, headers: Mapping[str, str]) -> None:
        """Sends a message without blocking."""
        if request_id:
            scope = self._requests[request_id] = anyio.CancelScope()
            self._tasks.start_soon(self._send_request, message, request_id, headers, scope)
            return
        one_way = msgspec.json.decode(message, type=OneWay)
        if one_way.method == INITIALIZED:
            self._is_initialized, self._initializing = True, asyncio.Event()
            for scope in self._requests.values():  # a `server/discover` that the server ignores
                scope.cancel()
        elif one_way.cancelled_request in self._requests:
            self._requests[one_way.cancelled_request].cancel()  # a server needn't answer it, so free its socket
        if self._is_posted(one_way):
            self._pace.queued(message)
            self._tasks.start_soon(self._send_one_way, message, one_way, headers)

    @property
    @abstractmethod
    def _has_session(self) -> bool:
        """Whether requests name a session."""

    @abstractmethod
    async def _request(self, message: bytes, request_id: int, headers: Mapping[str, str]) -> None:
        """Posts a request, and reads as much of its answer as comes in the response."""

    def _is_posted(self, one_way: OneWay) -> bool:
        return True

    def _on_initialized(self) -> None:  # noqa: B027
        """Called when the handshake of a 2025 revision is over."""

    async def _send_request(
        self, message: bytes, request_id: int, headers: Mapping[str, str], scope: anyio.CancelScope
    ) -> None:
        try:
            with scope:
                if self._initializing:  # a server refuses a request that overtakes the end of the handshake
                    await self._initializing.wait()
                if not scope.cancel_called:
                    await self._request(message, request_id, headers)
        except FAILURES as error:
            await self._end_if_unreachable(error)
            self._peer.fail(request_id, error)
        finally:
            del self._requests[request_id]

    async def _send_one_way(self, message: bytes, one_way: OneWay, headers: Mapping[str, str]) -> None:
        try:
            with anyio.move_on_after(_ONE_WAY_SECONDS):
                async with self._one_way_slots:
                    await self._post(message, headers)
        except FAILURES as error:
            await self._end_if_unreachable(error)
        finally:
            self._pace.sent(message)
        if one_way.method == INITIALIZED and self._initializing:
            self._initializing.set()
            self._initializing = None
            self._on_initialized()

    async def _end_if_unreachable(self, error: Exception) -> None:
        if not isinstance(error, Unreachable):
            return
        if self._peer.tasks:  # they may outlive a short outage, and their polls will find out
            await anyio.sleep(_OUTAGE_PAUSE_SECONDS)  # or other calls would be requeued in a tight loop
        else:
            self._peer.end(error)

    def _post_headers(self, headers: Mapping[str, str]) -> dict[str, str]:
        return {**_HEADERS, **self._session_headers, **headers}

    async def _post(self, message: bytes, headers: Mapping[str, str]) -> None:
        """Posts a message whose response has no answer in it."""
        async with self._client.exchange("POST", self._endpoint, self._post_headers(headers), message) as response:
            await self._raise_if_refused(response)
            await self._read_short_body(response)  # so that the connection can be used again

    async def _read_short_body(self, response: httpx2.Response) -> bytes | None:
        with suppress(httpx2.RequestError):
            return await read_body(response, LONGEST_ERROR_BYTES, self._pace)
        return None

    async def _raise_if_refused(self, response: httpx2.Response) -> None:
        """Raises the error that the response to a POST stands for, unless it is a success."""
        if response.is_success:
            return
        # The status says all about these, so don't wait for a body.
        is_plain = response.status_code == 429 or (response.status_code == 404 and self._has_session)
        refusal = Refusal(response, None if is_plain else await self._read_short_body(response))
        if self._has_session and (
            refusal.status == 404 or (refusal.status == 400 and await self._refuses_all(refusal))
        ):
            self._end_session()
            raise refusal.as_forgotten_session()
        raise refusal.as_error(is_connected=bool(self._peer.headers))

    async def _refuses_all(self, refusal: Refusal) -> bool:
        """Whether the server refuses harmless requests in this session just as it did that one.

        The spec's status for a forgotten session is 404, but many servers use 400. That may also be a call's own fault,
        even after its tool has run, and only this tells the two apart. A ping isn't enough, as some servers lack it.
        """
        with anyio.move_on_after(_CHECK_SECONDS), suppress(*FAILURES):
            return await self._refuses("ping", refusal) and await self._refuses("tools/list", refusal)
        return False

    async def _refuses(self, method: str, refusal: Refusal) -> bool:
        request = msgspec.json.encode(
            {"jsonrpc": "2.0", "id": f"{CHECK_ID_PREFIX}{next(self._checks)}", "method": method}
        )
        headers = self._post_headers(self._peer.headers)
        async with self._client.exchange("POST", self._endpoint, headers, request) as response:
            return response.is_error and refusal.is_like(Refusal(response, await self._read_short_body(response)))

    def _end_session(self) -> None:
        self._peer.end(ReconnectNow("its session expired"))
