"""Streamable HTTP. An answer comes in the response to its request, as JSON or in an event stream."""

import random
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import aclosing, asynccontextmanager, suppress

import anyio
import httpx2

from toolq_config.launch import Launch
from toolq_core.errors import LoginRequired, ServerError
from toolq_worker.mcp.interface import Lost, Unreachable
from toolq_worker.mcp.jsonrpc import ErrorReply, Peer
from toolq_worker.mcp.oauth.bearer import Bearer
from toolq_worker.mcp.transports.event_stream import EventStream, deliver, is_event_stream
from toolq_worker.mcp.transports.http import HttpClient, read_body
from toolq_worker.mcp.transports.http_errors import Refusal, error_reply
from toolq_worker.mcp.transports.posting import FAILURES, OneWay, PostingTransport
from toolq_worker.process.warden import Warden

_SESSION_HEADER = "mcp-session-id"
_REVISION_HEADER = "mcp-protocol-version"
_MOST_FAILED_RESUMES = 2
_RESUME_SECONDS = 1.0  # unless the server asks for another wait
_SHORTEST_RESUME_SECONDS = 0.05
_FIRST_REOPEN_SECONDS = 0.5
_LONGEST_REOPEN_SECONDS = 15.0
_CLOSE_SECONDS = 2.0


class _StreamableHttp(PostingTransport):
    async def close(self) -> None:
        """Tells the server that the session is over."""
        if self._has_session:
            with anyio.move_on_after(_CLOSE_SECONDS, shield=True), suppress(*FAILURES):
                async with self._client.exchange("DELETE", self._endpoint, self._post_headers(self._peer.headers)):
                    pass

    @property
    def _has_session(self) -> bool:
        return bool(self._session_headers) or _SESSION_HEADER in self._client.headers

    def _is_posted(self, one_way: OneWay) -> bool:
        # In the 2026 revision, which has no `initialize`, closing a request's response is what cancels it.
        return self._is_initialized or not one_way.cancelled_request

    def _on_initialized(self) -> None:
        if self._has_session:
            self._tasks.start_soon(self._listen)

    async def _request(self, message: bytes, request_id: int, headers: Mapping[str, str]) -> None:
        stream = None
        try:
            async with self._client.exchange("POST", self._endpoint, self._post_headers(headers), message) as response:
                self._peer.has_responded.set()
                await self._raise_if_refused(response)
                # Only `initialize` names no revision.
                if _REVISION_HEADER not in headers and (session := response.headers.get(_SESSION_HEADER)):
                    self._session_headers = {_SESSION_HEADER: session}
                if not is_event_stream(response):
                    await self._read_json_answer(response, request_id)
                    return
                stream = EventStream(self._peer, self._pace, ends_if_cut=True)
                await self._read_streamed_answer(stream, response, request_id)
        except Lost:
            if stream is None:
                raise
        await self._resume_until_answered(stream, request_id)

    async def _read_json_answer(self, response: httpx2.Response, request_id: int) -> None:
        body = await read_body(response, self._peer.longest_message, self._pace)
        if body is None:
            raise self._too_large()
        if body:
            self._receive(body, request_id)
        if self._peer.is_waiting_for(request_id):
            about = [response.headers.get(name) for name in ("content-type", "content-encoding")]
            kind = ", ".join([f"HTTP {response.status_code}", *filter(None, about), f"{len(body):,} bytes"])
            raise ServerError(f"The server's reply ({kind}) is no JSON-RPC answer to the request.", may_have_run=True)

    async def _read_streamed_answer(self, stream: EventStream, response: httpx2.Response, request_id: int) -> None:
        async with aclosing(stream.read(response)) as events:
            async for event in events:
                if event.is_cut:
                    raise self._too_large()
                if event.kind == b"message":
                    self._receive(event.data, request_id)
                if not self._peer.is_waiting_for(request_id):
                    return

    def _receive(self, message: bytes, request_id: int) -> None:
        self._peer.receive(message, request_id)
        # An error with a null id, or a made-up one, still answers the request whose response it is in.
        is_open = self._peer.is_waiting_for(request_id)
        if is_open and (reply := error_reply(message)) and not isinstance(reply.id, int):
            raise ErrorReply(reply.error)

    def _too_large(self) -> Exception:
        error = self._peer.limits().result_too_large()
        error.may_have_run = True
        return error

    async def _resume_until_answered(self, stream: EventStream, request_id: int) -> None:
        """Asks for the rest of a stream that ended before its answer. The request itself is never sent again."""
        failures = 0
        while self._peer.is_waiting_for(request_id):
            if not stream.last_id or failures == _MOST_FAILED_RESUMES:
                raise Lost("the HTTP stream broke before the answer")
            wait = _RESUME_SECONDS if stream.retry_seconds is None else stream.retry_seconds
            await anyio.sleep(max(wait, _SHORTEST_RESUME_SECONDS))
            failures += 1
            with suppress(Lost, Unreachable, LoginRequired):
                async with self._client.exchange("GET", self._endpoint, self._get_headers(stream)) as response:
                    if is_event_stream(response):
                        failures = 0
                        await self._read_streamed_answer(stream, response, request_id)

    def _get_headers(self, stream: EventStream) -> dict[str, str]:
        return self._session_headers | self._peer.headers | stream.headers

    async def _listen(self) -> None:
        """Keeps open the stream on which a 2025 server announces changes, unless the server says that it has none."""
        stream = EventStream(self._peer, self._pace)
        delay, is_first, was_ever_open = _FIRST_REOPEN_SECONDS, True, False
        while not self._peer.ended.done():
            began = time.monotonic()
            with suppress(*FAILURES):
                async with self._client.exchange("GET", self._endpoint, self._get_headers(stream)) as response:
                    if is_event_stream(response):
                        was_ever_open = True
                        await self._read_announcements(stream, response, is_late=not is_first)
                    elif response.status_code == 405 and not stream.last_id:
                        return
                    elif response.is_client_error:
                        stream.last_id = None  # the server may no longer have that event
                        if was_ever_open:  # some servers answer 400 or 404 because they have no stream
                            await self._end_if_forgotten(response)
            if time.monotonic() - began > _LONGEST_REOPEN_SECONDS:
                delay = _FIRST_REOPEN_SECONDS
            asked = min(stream.retry_seconds or 0, _LONGEST_REOPEN_SECONDS)
            await anyio.sleep(max(delay * random.uniform(0.8, 1), asked))
            delay, is_first = min(2 * delay, _LONGEST_REOPEN_SECONDS), False

    async def _read_announcements(self, stream: EventStream, response: httpx2.Response, *, is_late: bool) -> None:
        if is_late:  # the tools may have changed while nobody was listening
            self._peer.on_notification("notifications/tools/list_changed", {})
        async with aclosing(stream.read(response)) as events:
            async for event in events:
                deliver(event, self._peer)
                del event  # it may be large, and the next may be long in coming

    async def _end_if_forgotten(self, response: httpx2.Response) -> None:
        if response.status_code in (400, 404):
            refusal = Refusal(response, await self._read_short_body(response))
            if await self._refuses_all(refusal):
                self._end_session()


@asynccontextmanager
async def open_streamable_http(launch: Launch, peer: Peer, _: Warden, bearer: Bearer | None) -> AsyncIterator[None]:
    async with HttpClient(launch, bearer) as client, anyio.create_task_group() as tasks:
        peer.transport = transport = _StreamableHttp(client, peer, tasks)
        try:
            yield
        finally:
            tasks.cancel_scope.cancel()
            await transport.close()
