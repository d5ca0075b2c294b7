"""The HTTP proxy that is a sandbox's only way to the network. It listens on the sandbox's own loopback."""

import ipaddress
import re
import socket
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from typing import NamedTuple

import anyio
import httpx2
from anyio.abc import ByteReceiveStream, ByteSendStream, ByteStream, SocketListener
from anyio.streams.buffered import BufferedByteStream

from toolq_config.hosts import HOST_NAME
from toolq_core.errors import describe
from toolq_core.loops import keep_running
from toolq_worker.sandbox.destinations import LONGEST_HEAD, Destinations, HostRefused

MOST_CONNECTIONS = 64  # further ones wait to be accepted

_OPENING_SECONDS = 30.0
_HALF_CLOSED_SECONDS = 30.0
_REFUSAL_PAUSE_SECONDS = 0.1  # with the bound on connections, it limits the time that a flood takes from the loop
_AUTHORITY = (
    rf"(?P<authority>(?:\[(?P<address>[0-9a-f:.]+)\]|(?P<name>{HOST_NAME.pattern})\.?)(?::(?P<port>[0-9]{{1,5}}))?)"
)
_TUNNEL = re.compile(rf"CONNECT {_AUTHORITY} HTTP/1\.[01]", re.IGNORECASE | re.ASCII)
_PLAIN = re.compile(
    rf"(?P<method>[a-z-]+) http://{_AUTHORITY}(?P<path>[/?]\S*)? (?P<version>HTTP/1\.[01])", re.IGNORECASE | re.ASCII
)
_REPLACED_HEADERS = ("host:", "connection:", "keep-alive:", "proxy-")
_BROKEN = (OSError, anyio.BrokenResourceError, anyio.ClosedResourceError, anyio.IncompleteRead, anyio.DelimiterNotFound)


class _ProxyRequest(NamedTuple):
    host: str
    port: int
    head: bytes | None  # to send on; a tunnel has none


class SandboxProxy:
    def __init__(self, destinations: Destinations, log: Callable[[str], None]) -> None:
        self._destinations = destinations
        self._log = log
        self._room = anyio.Semaphore(MOST_CONNECTIONS)

    async def serve(self, listening: socket.socket) -> None:
        async def accept() -> None:
            while True:
                await self._room.acquire()
                try:
                    tasks.start_soon(self._serve_one, BufferedByteStream(await listener.accept()))
                except BaseException:
                    self._room.release()
                    raise

        async with await SocketListener.from_socket(listening) as listener, anyio.create_task_group() as tasks:
            await keep_running("Accepting a sandbox's connections", accept)

    async def _serve_one(self, client: BufferedByteStream) -> None:
        try:
            with suppress(*_BROKEN):
                with anyio.fail_after(_OPENING_SECONDS):
                    request = _parse(await client.receive_until(b"\r\n\r\n", LONGEST_HEAD))
                if request:
                    await self._relay(request, client)
                else:
                    await self._refuse(client, HTTPStatus.BAD_REQUEST, "takes only CONNECT and http:// URLs")
        finally:
            self._room.release()
            await anyio.aclose_forcefully(client)

    async def _relay(self, request: _ProxyRequest, client: ByteStream) -> None:
        place = f"[{request.host}]:{request.port}" if ":" in request.host else f"{request.host}:{request.port}"
        try:
            with anyio.fail_after(_OPENING_SECONDS):
                remote = await self._destinations.connect(request.host, request.port)
        except HostRefused as refusal:
            return await self._refuse(client, HTTPStatus.FORBIDDEN, f"refused {place}: {refusal}")
        except (OSError, ValueError, httpx2.ProxyError, httpx2.InvalidURL) as error:
            return await self._refuse(client, HTTPStatus.BAD_GATEWAY, f"can't reach {place}: {describe(error)}")
        try:
            await (remote.send(request.head) if request.head else client.send(b"HTTP/1.1 200 OK\r\n\r\n"))
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(_send_on, client, remote, tasks.cancel_scope)
                await _copy(remote, client)
                tasks.cancel_scope.cancel()
        finally:
            await anyio.aclose_forcefully(remote)

    async def _refuse(self, client: ByteStream, status: HTTPStatus, reason: str) -> None:
        self._log(text := f"The sandbox's proxy {reason}")
        head = f"HTTP/1.1 {status.value} {status.phrase}\r\nContent-Type: text/plain\r\nConnection: close\r\n"
        await client.send(f"{head}Content-Length: {len(text.encode())}\r\n\r\n{text}".encode())
        await anyio.sleep(_REFUSAL_PAUSE_SECONDS)


def _parse(head: bytes) -> _ProxyRequest | None:
    line, *headers = head.decode("latin-1").split("\r\n")
    if not (found := _TUNNEL.fullmatch(line) or _PLAIN.fullmatch(line)):
        return None
    try:
        host = str(ipaddress.IPv6Address(found["address"])) if found["address"] else found["name"].lower()
    except ValueError:
        return None
    if not 0 < (port := int(found["port"] or (443 if found.re is _TUNNEL else 80))) < 65_536:
        return None
    if found.re is _TUNNEL:
        return _ProxyRequest(host, port, None)
    # The client's next request may be for another host, so this connection must not be kept for it.
    path = (found["path"] or "").removeprefix("/")
    lines = [f"{found['method']} /{path} {found['version']}", f"Host: {found['authority']}", "Connection: close"]
    lines += [header for header in headers if not header.lower().startswith(_REPLACED_HEADERS)]
    return _ProxyRequest(host, port, "\r\n".join([*lines, "", ""]).encode("latin-1"))


async def _send_on(client: ByteStream, remote: ByteStream, relaying: anyio.CancelScope) -> None:
    await _copy(client, remote)
    with suppress(*_BROKEN, NotImplementedError):  # TLS can't close one direction
        await remote.send_eof()
    relaying.deadline = anyio.current_time() + _HALF_CLOSED_SECONDS


async def _copy(source: ByteReceiveStream, sink: ByteSendStream) -> None:
    with suppress(*_BROKEN):
        async for data in source:
            await sink.send(data)
