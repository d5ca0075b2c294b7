"""Gets the address that the issuer sends the browser to: from a listener on loopback, or pasted on stdin."""

import asyncio
import os
import socket
import sys
import threading
from contextlib import suppress
from html import escape
from urllib.parse import parse_qs, urlsplit

from toolq_cli.output import say
from toolq_core.network import is_loopback

_REQUEST_SECONDS = 10.0
_LONGEST_PASTE = 16 * 1024
_HEADERS = "Content-Type: text/html; charset=utf-8\r\nCache-Control: no-store\r\nConnection: close"


def parameter(url: str, name: str) -> str | None:
    with suppress(ValueError):
        return parse_qs(url.rpartition("?")[2].partition("#")[0]).get(name, [None])[0]
    return None


class Callback:
    """It takes only an address that has this login's `state`, so a stray request neither ends nor spoils it."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._address: asyncio.Future[str] = self._loop.create_future()
        self._outcome: asyncio.Future[str] = self._loop.create_future()
        self._socket = socket.create_server(("127.0.0.1", 0))
        self._servers: list[asyncio.Server] = []
        self._browsers: list[asyncio.Task[object]] = []
        self._origin = self._state = ""

    @property
    def port(self) -> int:
        """A free one, which is used unless the server's config names another."""
        return int(self._socket.getsockname()[1])

    async def listen(self, authorization_url: str) -> bool:
        """Returns whether a browser on this machine can reach the callback that the URL names."""
        self._state = parameter(authorization_url, "state") or ""
        redirect = urlsplit(parameter(authorization_url, "redirect_uri") or "")
        self._origin = f"{redirect.scheme}://{redirect.netloc}"
        if redirect.scheme != "http" or not is_loopback(host := redirect.hostname or ""):
            return False
        if (host, redirect.port) == ("127.0.0.1", self.port):
            self._servers.append(await asyncio.start_server(self._serve, sock=self._socket))
            return True
        try:
            address = "127.0.0.1" if host.endswith("localhost") else host
            self._servers.append(await asyncio.start_server(self._serve, address, redirect.port or 80))
        except OSError as error:
            say(f"Can't listen at {self._origin}: {os.strerror(error.errno or 0)}.")
        return bool(self._servers)

    async def address(self) -> str | None:
        """Waits for it. Returns None if nothing listens, and stdin has ended."""
        threading.Thread(target=self._read_stdin, daemon=True).start()
        return await self._address or None

    async def close(self, outcome: str) -> None:
        """Shows the outcome in the browser, which has been kept waiting for it."""
        self._outcome.set_result(outcome)
        await asyncio.gather(*self._browsers, return_exceptions=True)
        for server in self._servers:
            server.close()
        self._socket.close()

    def _accept(self, address: str) -> bool:
        is_ours = parameter(address, "state") == self._state
        if is_ours and not self._address.done():
            self._address.set_result(address)
        return is_ours

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError, EOFError, asyncio.LimitOverrunError, asyncio.CancelledError):
            head = await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), _REQUEST_SECONDS)
            target = head.partition(b" ")[2].partition(b" ")[0].decode(errors="replace")
            status, text = "404 Not Found", "This address doesn't belong to the login that toolq is waiting for."
            if self._accept(self._origin + target):
                self._browsers.extend(filter(None, [asyncio.current_task()]))
                status, text = "200 OK", await self._outcome
            writer.write(f"HTTP/1.1 {status}\r\n{_HEADERS}\r\n\r\n".encode())
            writer.write(f"<!doctype html><title>toolq</title><p>{escape(text)}</p>".encode(errors="replace"))
            await writer.drain()
        writer.close()

    def _read_stdin(self) -> None:
        """On a thread, and past Python's buffer, whose lock would hold up the exit."""
        with suppress(RuntimeError):  # the loop has closed
            with suppress(OSError, AttributeError), open(sys.stdin.fileno(), "rb", 0, closefd=False) as stdin:
                while line := stdin.readline(_LONGEST_PASTE):
                    self._loop.call_soon_threadsafe(self._on_paste, line.decode(errors="replace").strip())
            self._loop.call_soon_threadsafe(self._on_end_of_input)

    def _on_paste(self, line: str) -> None:
        if line and not self._accept(line):
            say(f"That isn't this login's address. It starts with {self._origin}, and has `state=`. Try again.")

    def _on_end_of_input(self) -> None:
        if not self._servers and not self._address.done():
            self._address.set_result("")
