"""Where the gateway's HTTP connections differ from uvicorn's. No other module uses uvicorn's private parts."""

import asyncio
import socket
from contextlib import suppress
from typing import Any, cast

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

_CLOSING_POLL_SECONDS = 0.1


class _HeadWithBody:
    """Stands in for a response's transport, to send its head and the start of its body in one system call."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self.is_closing = transport.is_closing
        self._transport = transport
        self._head = b""

    def write(self, data: bytes) -> None:
        if self._head:
            head, self._head = self._head, b""
            self._transport.writelines((head, data))
        elif data.startswith(b"HTTP/1.1 200 "):  # a `Reply` always follows it with some of the body at once
            self._head = data
        else:
            self._transport.write(data)

    def flush(self) -> None:
        if self._head and not self.is_closing():
            self.write(b"")

    def close(self) -> None:
        self.flush()
        self._transport.close()


class HttpConnection(HttpToolsProtocol):
    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._writer = _HeadWithBody(transport)

    def on_response_complete(self) -> None:
        self._writer.flush()  # the response to HEAD has no body
        super().on_response_complete()

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        cycle.transport = cast(asyncio.Transport, self._writer)
        super()._start_asgi_task(cycle, app)

    def data_received(self, data: bytes) -> None:
        """Parses as uvicorn does, but starts over on a request that offers an upgrade, with the offer left out.

        Java's HttpClient and `curl --http2` offer `Upgrade: h2c`. The parser then takes all that follows the headers
        for the new protocol, so the request's body would be lost.
        """
        self._unset_keepalive_if_required()
        unparsed: bytes | memoryview = data
        try:
            while True:
                try:
                    return self.parser.feed_data(unparsed)
                except httptools.HttpParserUpgrade as offer:
                    unparsed = memoryview(unparsed)[offer.args[0] :]
                self._parse_head_again()
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):  # the second is for CONNECT
            self.send_400_response("Invalid HTTP request received.")

    def shutdown(self) -> None:
        """Closes the connection once its request is answered."""
        super().shutdown()
        if self.scheme == "https":
            self._stop_reading_once_closed()

    def _stop_reading_once_closed(self) -> None:
        """TLS waits 30 s for the client to confirm a close, and an idle client never does. Unsent data still goes."""
        if self not in self.connections:
            return
        if not self.transport.is_closing():
            self.loop.call_later(_CLOSING_POLL_SECONDS, self._stop_reading_once_closed)
            return
        if underlying := self.transport.get_extra_info("socket"):
            with suppress(OSError), underlying.dup() as duplicate:
                duplicate.shutdown(socket.SHUT_RD)

    def _should_upgrade(self) -> bool:
        """uvicorn asks this only about a request that offers an upgrade. True keeps it from starting that request."""
        return True

    def _parse_head_again(self) -> None:
        start = b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())
        headers = [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn sets up its own
        self.parser.feed_data(b"\r\n".join([start, *headers, b"", b""]))
