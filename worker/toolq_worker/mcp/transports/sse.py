"""Legacy HTTP+SSE. All answers come on one event stream, whose first event says where to post messages."""

from collections.abc import AsyncIterator, Mapping
from contextlib import aclosing, asynccontextmanager

import anyio
import httpx2
from anyio.abc import TaskStatus

from toolq_config.launch import Launch
from toolq_core.errors import ServerError, describe
from toolq_worker.mcp.interface import Lost
from toolq_worker.mcp.jsonrpc import Peer
from toolq_worker.mcp.oauth.bearer import Bearer
from toolq_worker.mcp.transports import WrongEndpoint
from toolq_worker.mcp.transports.event_stream import EventStream, deliver, is_event_stream
from toolq_worker.mcp.transports.http import HttpClient, is_same_origin
from toolq_worker.mcp.transports.http_errors import Refusal
from toolq_worker.mcp.transports.posting import FAILURES, PostingTransport
from toolq_worker.process.warden import Warden


class _Sse(PostingTransport):
    _is_started = False

    async def read(self, task_status: TaskStatus[None]) -> None:
        """Reads the stream to its end. It counts as started once the server has named its endpoint."""
        stream = EventStream(self._peer, self._pace)
        try:
            async with self._client.exchange("GET", self._client.url, stream.headers) as response:
                _require_event_stream(response)
                async with aclosing(stream.read(response)) as events:
                    async for event in events:
                        if self._is_started:
                            deliver(event, self._peer)
                        elif event.kind == b"endpoint":
                            self._endpoint, self._is_started = _endpoint_in(event.data, response.url), True
                            task_status.started()
                        del event  # it may be large, and the next may be long in coming
            raise Lost("the server closed its event stream")
        except FAILURES as error:
            if not self._is_started:
                raise
            self._peer.drop(describe(error))

    @property
    def _has_session(self) -> bool:
        # The endpoint names the session. If it refuses the handshake itself, the session is not what is wrong.
        return bool(self._peer.headers)

    async def _request(self, message: bytes, request_id: int, headers: Mapping[str, str]) -> None:
        await self._post(message, headers)


def _require_event_stream(response: httpx2.Response) -> None:
    if not response.is_success:
        raise Refusal(response, b"").as_error()
    if not is_event_stream(response):
        raise WrongEndpoint(f"The server answered HTTP {response.status_code} with no event stream. Check its `url`.")


def _endpoint_in(data: bytes, base: httpx2.URL) -> httpx2.URL:
    try:
        endpoint = base.join(data.decode().strip())
    except (ValueError, httpx2.InvalidURL):
        raise ServerError("The server's `endpoint` event has no valid URL.") from None
    if not is_same_origin(base, endpoint):
        theirs, ours = (f"{url.scheme}://{url.netloc.decode()}" for url in (endpoint, base))
        raise ServerError(
            f"The server wants its messages posted to {theirs}, which is another origin than its `url` has ({ours}). "
            "toolq sends nothing there. Use that origin in the `url`, or correct the address that the server gives."
        )
    return endpoint


@asynccontextmanager
async def open_sse(launch: Launch, peer: Peer, _: Warden, bearer: Bearer | None) -> AsyncIterator[None]:
    async with HttpClient(launch, bearer) as client, anyio.create_task_group() as tasks:
        peer.transport = transport = _Sse(client, peer, tasks)
        await tasks.start(transport.read)
        yield
        tasks.cancel_scope.cancel()
