"""`tools/call` over HTTP, through toolq's gateway and through proxies that promise nothing."""

import asyncio
import itertools
import subprocess
import sys
from collections import defaultdict
from contextlib import ExitStack
from statistics import median

import httptools
import msgspec

from benchmarks.calls import ROUNDS, SECONDS, checked, load
from benchmarks.contenders import DURABLE, ECHO_SERVER, echo_entry
from tests.harness import ROOT, SCRIPTS, Fleet, Process, RedisServer, is_listening, until
from toolq_cli.stack.ports import free_port

CONNECTIONS, LONE_CALLS = 64, 300
REVISION = "2025-11-25"


def install(*packages):
    """A peer's own environment, with the same fast HTTP stack as toolq's."""
    home = ROOT / ".programs" / packages[0].partition("=")[0]
    if not home.exists():
        subprocess.run([SCRIPTS / "uv", "venv", "--quiet", "--python", sys.executable, home], check=True)
    subprocess.run(
        [SCRIPTS / "uv", "pip", "install", "--quiet", "--python", home, *packages, "uvloop", "httptools"], check=True
    )
    return home / "bin"


class Connection(asyncio.Protocol):
    """One keep-alive connection and MCP session, as light as a load generator can be."""

    def __init__(self, port, path):
        self.head = f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1:{port}\r\nContent-Type: application/json\r\n"
        self.head += f"Accept: application/json, text/event-stream\r\nMCP-Protocol-Version: {REVISION}\r\n"
        self.parser, self.ids, self.session = httptools.HttpResponseParser(self), itertools.count(), None

    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        self.parser.feed_data(data)

    def on_header(self, name, value):
        if name.lower() == b"mcp-session-id" and not self.session:
            self.session = value.decode()
            self.head += f"Mcp-Session-Id: {self.session}\r\n"

    def on_body(self, body):
        self.body += body

    def on_message_complete(self):
        self.reply.set_result(self.body)

    async def post(self, **message):
        body = msgspec.json.encode({"jsonrpc": "2.0", **message})
        self.body, self.reply = b"", asyncio.get_running_loop().create_future()
        self.transport.write(f"{self.head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
        return await asyncio.wait_for(self.reply, 30)

    async def call(self, text):
        reply = await self.post(
            id=next(self.ids), method="tools/call", params={"name": "echo", "arguments": {"text": text}}
        )
        return msgspec.json.decode(reply.rpartition(b"data: ")[2])["result"]["content"][0]["text"]


async def measure(port, path):
    idle = []
    for _ in range(CONNECTIONS):
        _, connection = await asyncio.get_running_loop().create_connection(
            lambda: Connection(port, path), "127.0.0.1", port
        )
        hello = {"protocolVersion": REVISION, "capabilities": {}, "clientInfo": {"name": "bench", "version": "1"}}
        await connection.post(id="hello", method="initialize", params=hello)
        await connection.post(method="notifications/initialized")
        idle.append(connection)

    async def call(text):
        connection = idle.pop()
        try:
            return await connection.call(text)
        finally:
            idle.append(connection)

    await load(call, 0.5, CONNECTIONS)
    latencies, elapsed = await load(call, SECONDS, CONNECTIONS)
    lone = median([await checked(call) for _ in range(LONE_CALLS)])
    for connection in idle:
        connection.transport.close()
    return len(latencies) / elapsed, lone * 1000


async def run(folder):
    upstream, ports = [sys.executable, ECHO_SERVER], [free_port(), free_port()]
    peers = {
        "FastMCP's proxy": [
            install("fastmcp==4.2.*") / "python",
            ROOT / "benchmarks/fastmcp_proxy.py",
            ports[0],
            *upstream,
        ],
        "PyPI mcp-proxy": [
            install("mcp-proxy==0.13.*") / "mcp-proxy",
            "--port",
            ports[1],
            "--stateless",
            "--log-level",
            "ERROR",
            *upstream,
        ],
    }
    with ExitStack() as stack:
        fleet = stack.enter_context(Fleet(folder, stack.enter_context(RedisServer(folder, *DURABLE)).url))
        endpoints = {"toolq": (fleet.start({"echo": echo_entry()}).start_gateway().port, "/mcp/echo")}
        for (name, command), port in zip(peers.items(), ports, strict=True):
            stack.enter_context(
                Process(command, folder / "peers.log", env=fleet.env | {"FASTMCP_CHECK_FOR_UPDATES": "off"})
            )
            until(lambda port=port: is_listening(port))
            endpoints[name] = (port, "/mcp")
        samples = defaultdict(list)
        for _, (name, endpoint) in itertools.product(range(ROUNDS), endpoints.items()):
            samples[name].append(await measure(*endpoint))
    figures = {name: [median(column) for column in zip(*own, strict=True)] for name, own in samples.items()}
    print(f"{CONNECTIONS} connections; the median of {ROUNDS} interleaved rounds.")
    for name, (rate, lone) in figures.items():
        print(f"{name:18}{rate:8.0f} calls/s {lone:8.2f} ms for a lone call")
    return [(f"calls/s, over {name}", figures["toolq"][0] / figures[name][0], ">=", 1) for name in peers]
