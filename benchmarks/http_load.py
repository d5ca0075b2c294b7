"""An HTTP client that is as light as a load generator can be."""

import asyncio

import httptools
import msgspec

from toolq_cli.stack.ports import LOOPBACK


class HttpConnection(asyncio.Protocol):
    """Posts JSON to one path on a keep-alive connection, a request at a time."""

    def __init__(self, port, path):
        self.head = f"POST {path} HTTP/1.1\r\nHost: {LOOPBACK}:{port}\r\nContent-Type: application/json\r\n"
        self.parser = httptools.HttpResponseParser(self)

    @classmethod
    async def open(cls, port, path):
        return (await asyncio.get_running_loop().create_connection(lambda: cls(port, path), LOOPBACK, port))[1]

    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        self.parser.feed_data(data)

    def on_body(self, body):
        self.body += body

    def on_message_complete(self):
        self.reply.set_result(self.body)

    async def post(self, value):
        body = msgspec.json.encode(value)
        self.body, self.reply = b"", asyncio.get_running_loop().create_future()
        self.transport.write(f"{self.head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
        return await asyncio.wait_for(self.reply, 30)


def pooled(connections, call):
    """Makes `call(text)` of `call(connection, text)`, on whichever connection is idle."""
    idle = list(connections)

    async def call_on_one(text):
        connection = idle.pop()
        try:
            return await call(connection, text)
        finally:
            idle.append(connection)

    return call_on_one
