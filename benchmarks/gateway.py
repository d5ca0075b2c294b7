"""`tools/call` over HTTP, on 64 connections and alone, beside proxies that promise nothing."""

import asyncio
import itertools
import subprocess
import sys
from contextlib import ExitStack
from functools import partial

import httptools
import msgspec

from benchmarks import chart
from benchmarks.contenders import ECHO_SERVER, durable_fleet, echo_entry, install
from benchmarks.measuring import interleaved, load, throughput_and_latency
from tests.support.harness import ROOT, is_listening
from tests.support.processes import Process
from tests.support.programs import NODE, PATH_WITH_NODE
from tests.support.waiting import until
from toolq_cli.stack.ports import LOOPBACK, free_port

CONNECTIONS = 64
REVISION = "2025-11-25"
FAST_HTTP = ("uvloop", "httptools")  # as toolq has


def peers(environment):
    """Each one's command, given a port. All share one upstream process, log little and listen on loopback."""
    upstream, npm_home = [sys.executable, ECHO_SERVER], ROOT / ".programs/npm-mcp-proxy"
    subprocess.run(
        ["npm", "install", "--silent", "--ignore-scripts", "--prefix", npm_home, "mcp-proxy@6.7"],
        env=environment,
        check=True,
    )
    npm = [NODE, npm_home / "node_modules/.bin/mcp-proxy", "--stateless", "--server", "stream", "--host", LOOPBACK]
    pypi = [install("mcp-proxy==0.13.*", *FAST_HTTP) / "mcp-proxy", "--stateless", "--log-level", "ERROR"]
    fastmcp = [install("fastmcp==4.2.*", *FAST_HTTP) / "python", ROOT / "benchmarks/fastmcp_proxy.py"]
    return {
        "npm mcp-proxy": lambda port: [*npm, "--port", port, "--", *upstream],
        "PyPI mcp-proxy": lambda port: [*pypi, "--port", port, *upstream],
        "FastMCP's proxy": lambda port: [*fastmcp, port, *upstream],
    }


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


async def connect(port, path):
    _, connection = await asyncio.get_running_loop().create_connection(lambda: Connection(port, path), LOOPBACK, port)
    hello = {"protocolVersion": REVISION, "capabilities": {}, "clientInfo": {"name": "bench", "version": "1"}}
    await connection.post(id="hello", method="initialize", params=hello)
    await connection.post(method="notifications/initialized")
    return connection


async def measure(port, path, pids, redis=None):
    idle = [await connect(port, path) for _ in range(CONNECTIONS)]

    async def call(text):
        connection = idle.pop()
        try:
            return await connection.call(text)
        finally:
            idle.append(connection)

    await load(call, 0.5, CONNECTIONS)
    figures = await throughput_and_latency(call, CONNECTIONS, pids, redis)
    for connection in idle:
        connection.transport.close()
    return figures


async def run(folder):
    with durable_fleet(folder) as fleet, ExitStack() as stack:
        gateway = fleet.start({"echo": echo_entry()}).start_gateway()
        pids = {"gateway": gateway.pid, "worker": fleet.workers[0].pid, "Redis": fleet.redis.process.pid}
        rounds = {"toolq": partial(measure, gateway.port, "/mcp/echo", pids, fleet.redis)}
        environment = fleet.env | {"FASTMCP_CHECK_FOR_UPDATES": "off", "PATH": PATH_WITH_NODE}
        for name, command in peers(environment).items():
            peer = stack.enter_context(Process(command(port := free_port()), folder / "peers.log", env=environment))
            until(lambda port=port: is_listening(port))
            rounds[name] = partial(measure, port, "/mcp", {"gateway": peer.pid})
        figures = await interleaved(rounds)
    chart.PANELS["Over HTTP"] = {name: (own["calls/s"], own["lone median ms"]) for name, own in figures.items()}
    ours = figures.pop("toolq")
    most, quickest = (
        max(own["calls/s"] for own in figures.values()),
        min(own["lone median ms"] for own in figures.values()),
    )
    return [
        ("calls/s, over the fastest peer's", ours["calls/s"] / most, ">=", 1),
        ("a lone call's median, over the fastest peer's", ours["lone median ms"] / quickest, "<=", 2),
    ]
