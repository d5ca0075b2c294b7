"""A Streamable HTTP MCP server that is never the bottleneck. Its argument is its port on loopback.

Like most hosted ones, it has a session and an event stream for each client. It says back the caller's key and text.
A GET of /requests gives the number of requests so far.
"""

import asyncio
import itertools
import sys

import msgspec
import uvloop

from toolq_worker.process.open_files import allow_open_files

SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
NAMES = ["echo", *(f"tool_{number}" for number in range(49))]
ANSWERS = {
    "initialize": {"protocolVersion": "2025-11-25", "capabilities": {"tools": {"listChanged": True}}},
    "tools/list": {
        "tools": [{"name": name, "description": "Says it back " * 20, "inputSchema": SCHEMA} for name in NAMES]
    },
    "ping": {},
}
STREAM = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"

requests = itertools.count()


def response(status, body=b""):
    head = b"HTTP/1.1 %d OK\r\ncontent-type: application/json\r\nmcp-session-id: one\r\ncontent-length: %d\r\n\r\n"
    return head % (status, len(body)) + body


def answer(message, key):
    if "id" not in message:
        return response(202)
    if message["method"] == "tools/call":
        result = {"content": [{"type": "text", "text": f"{key} {message['params']['arguments']['text']}"}]}
    elif (result := ANSWERS.get(message["method"])) is None:
        return response(400)
    return response(200, msgspec.json.encode({"jsonrpc": "2.0", "id": message["id"], "result": result}))


async def serve(reader, writer):
    try:
        while True:
            start, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().lower().strip().split("\r\n")
            headers, number = dict(line.split(": ", 1) for line in lines), next(requests)
            if start.startswith("post"):
                body = await reader.readexactly(int(headers["content-length"]))
                writer.write(answer(msgspec.json.decode(body), headers["x-key"]))
            else:
                writer.write(STREAM if start.startswith("get /mcp") else response(200, b"%d" % number))
    except (asyncio.IncompleteReadError, ConnectionError):
        writer.close()


async def main():
    allow_open_files(8192)
    await (await asyncio.start_server(serve, "127.0.0.1", int(sys.argv[1]), backlog=4096)).serve_forever()


uvloop.run(main())
