"""MCP over a WebSocket: the subprotocol `mcp`, one message a frame."""

import asyncio
import logging
import ssl
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

import anyio
import httpx2
from websockets import CloseCode, ConnectionClosed, InvalidProxy, InvalidStatus, ProxyError, State, Subprotocol
from websockets.asyncio import client
from websockets.asyncio.client import ClientConnection, connect

from toolq_config.launch import Launch, LaunchError
from toolq_core.errors import describe
from toolq_core.proxies import choose_proxy
from toolq_worker.mcp.interface import Unsent, refused_secret
from toolq_worker.mcp.jsonrpc import Peer
from toolq_worker.mcp.loop_share import TURN_SECONDS, LoopShare
from toolq_worker.mcp.tls import ssl_context
from toolq_worker.mcp.transports.pace import BACKED_UP_SECONDS, Pace
from toolq_worker.process.warden import Warden

if TYPE_CHECKING:
    from toolq_worker.mcp.oauth.bearer import Bearer

logging.getLogger("websockets").setLevel(logging.CRITICAL + 1)  # it logs headers

_SLICE_BYTES = 1024
_MOST_UNSENT_PONG_BYTES = 256 * 1024


def _decode_proxy_credentials() -> None:
    """websockets 15, which Google ADK pins, sends a proxy its user and password still percent-encoded."""
    parse = vars(client).get("parse_proxy")
    if parse is None or parse("http://user:%23@proxy").password == "#":
        return

    def parse_and_decode(url: str) -> Any:
        proxy = parse(url)
        if proxy.username is None:
            return proxy
        return replace(proxy, username=unquote(proxy.username), password=unquote(proxy.password))

    vars(client)["parse_proxy"] = parse_and_decode


_decode_proxy_credentials()


class _PacedSocket(ClientConnection):
    """Parses what it receives at its `Pace`. By itself, websockets parses all at once and answers every ping."""

    def __init__(self, share: LoopShare, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._share = share
        self.pace = Pace(share)
        self.bytes_being_sent = 0
        self._unparsed = bytearray()
        self._is_resting = False

    def data_received(self, data: bytes) -> None:
        self._unparsed += data
        if not self._is_resting:
            self._parse()

    def eof_received(self) -> None:
        if self._unparsed:
            self._parse_slice(len(self._unparsed))
        super().eof_received()

    def _parse(self) -> None:
        if self.state is State.CLOSED:
            return
        began = time.monotonic()
        while self._unparsed and not self._is_backed_up() and time.monotonic() - began < TURN_SECONDS:
            self._parse_slice(_SLICE_BYTES)
        rest = self._share.spend(began)
        was_resting, self._is_resting = self._is_resting, bool(self._unparsed or rest)
        if self._is_resting:
            self.transport.pause_reading()
            self.loop.call_later(BACKED_UP_SECONDS if self._is_backed_up() else rest, self._parse)
        elif was_resting:
            self.transport.resume_reading()

    def _parse_slice(self, size: int) -> None:
        piece = bytes(self._unparsed[:size])
        del self._unparsed[:size]
        super().data_received(piece)

    def _is_backed_up(self) -> bool:
        unsent_pong_bytes = self.transport.get_write_buffer_size() - self.bytes_being_sent
        return self.pace.is_backed_up or unsent_pong_bytes > _MOST_UNSENT_PONG_BYTES


class _Frames:
    pid: int | None = None

    def __init__(self, socket: _PacedSocket, peer: Peer) -> None:
        self._socket, self._peer = socket, peer
        # It holds an answer or a notification itself, and of a request only the id, so that cancelling frees the rest.
        self._outgoing: asyncio.Queue[bytes | int] = asyncio.Queue()
        self._requests: dict[int, bytes] = {}
        peer.take_back = lambda request_id: self._requests.pop(request_id, None) is not None

    def send(self, message: bytes, request_id: int | None, headers: Mapping[str, str]) -> None:
        if self._socket.state is not State.OPEN:
            self._peer.fail(request_id or 0, Unsent("its WebSocket has closed"))
        elif request_id:
            self._requests[request_id] = message
            self._outgoing.put_nowait(request_id)
        else:
            self._socket.pace.queued(message)
            self._outgoing.put_nowait(message)

    async def write(self) -> None:
        with suppress(ConnectionClosed):
            while True:
                item = await self._outgoing.get()
                if isinstance(item, bytes):
                    await self._write(item)
                    self._socket.pace.sent(item)
                elif item in self._requests:
                    await self._write(self._requests.pop(item))

    async def _write(self, message: bytes) -> None:
        self._socket.bytes_being_sent = len(message)
        await self._socket.send(message, text=True)
        self._socket.bytes_being_sent = 0

    async def read(self) -> None:
        try:
            while True:
                self._peer.receive(await self._read_message())
                self._socket.pace.pay()  # it is the socket that rests, so that no messages pile up here
        except ConnectionClosed as closed:
            if closed.sent and closed.sent.code == CloseCode.MESSAGE_TOO_BIG and not closed.rcvd_then_sent:
                self._peer.drop("the server sent a message of over twice limits.resultBytes, which ends a WebSocket")
            else:
                self._peer.drop(f"the WebSocket closed ({closed})")

    async def _read_message(self) -> bytes:
        # `recv` would keep an object for each fragment, and a server can send tiny or empty ones without end.
        message = bytearray()
        async for fragment in self._socket.recv_streaming(decode=False):
            self._socket.pace.pay()
            message += fragment
        return bytes(message)


async def _connect_with_login(launch: Launch, peer: Peer, bearer: "Bearer | None") -> _PacedSocket:
    """The token is sent once, with the opening request."""
    tried: list[str] = []
    token = await bearer.token() if bearer else None
    while True:
        try:
            socket = await _connect(launch, peer, {"Authorization": f"Bearer {token}"} if token else {})
        except InvalidStatus as error:
            status = error.response.status_code
            response = httpx2.Response(status, headers=list(error.response.headers.raw_items()))
            if not bearer or not (token := await bearer.next_token(response, token, tried)):
                if status == 401 and launch.user:
                    raise refused_secret(launch) from None
                advice = "" if bearer or status != 401 else "; give it a token under `headers`, or `oauth.login`"
                raise Unsent(f"the server answered HTTP {status}{advice}") from None
        else:
            break
    if bearer:
        await bearer.note_accepted()
    return socket


async def _connect(launch: Launch, peer: Peer, headers: dict[str, str]) -> _PacedSocket:
    settings = launch.settings
    url = httpx2.URL(settings.url or "")
    proxy = choose_proxy(url, settings.proxy)
    try:
        socket = await connect(
            settings.url or "",
            subprotocols=[Subprotocol("mcp")],
            additional_headers=settings.headers | headers,
            ssl=ssl_context(launch) if url.scheme == "wss" else None,
            proxy=proxy.url if proxy else None,
            create_connection=partial(_PacedSocket, peer.share),  # type: ignore[arg-type]
            compression=None,  # one read from the socket could unpack to hundreds of megabytes
            max_size=2 * peer.longest_message,  # so that a reply a little over the limit fails only its own call
            max_queue=None,  # the pace bounds it
            open_timeout=None,
            ping_interval=None,  # pings would drop a busy server; the pool's health probes don't
            close_timeout=1,
        )
    except InvalidProxy as error:
        raise LaunchError(f"can't use {proxy.label if proxy else 'the proxy'}: {error.msg}") from None
    except (OSError, ProxyError) as error:
        if proxy is None:
            raise Unsent(f"can't connect: {describe(error)}") from None
        was_reached = isinstance(error, ProxyError | ssl.SSLError | ConnectionResetError)
        cause = error.__cause__ if isinstance(error, ProxyError) and error.__cause__ else error
        raise Unsent(proxy.failure(url, cause, was_reached=was_reached)) from None
    assert isinstance(socket, _PacedSocket)
    return socket


@asynccontextmanager
async def open_websocket(launch: Launch, peer: Peer, _: Warden, bearer: "Bearer | None") -> AsyncIterator[None]:
    if launch.settings.oauth and launch.settings.oauth.is_client_credentials:
        raise LaunchError("client credentials need an HTTP transport; give a WebSocket its token under `headers`")
    socket = await _connect_with_login(launch, peer, bearer)
    try:
        async with anyio.create_task_group() as tasks:
            peer.transport = frames = _Frames(socket, peer)
            tasks.start_soon(frames.write)
            tasks.start_soon(frames.read)
            yield
            tasks.cancel_scope.cancel()
    finally:
        with anyio.move_on_after(2, shield=True):
            await socket.close()
        socket.transport.abort()  # closing waits for ever on a server that doesn't read
