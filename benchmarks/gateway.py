"""`tools/call` over HTTP, on 64 connections and alone, beside proxies that promise nothing."""

import itertools
from contextlib import ExitStack
from functools import partial

import msgspec

from benchmarks import chart
from benchmarks.contenders import (
    ECHO_COMMAND,
    EVERYSEC,
    NO_LOG,
    NODE_PEERS,
    durable_fleet,
    echo_entry,
    install,
    install_node_peers,
)
from benchmarks.http_load import HttpConnection, pooled
from benchmarks.measuring import Caller, interleaved, throughput_and_latency
from tests.support.harness import ROOT, is_listening
from tests.support.processes import Process
from tests.support.programs import NODE, PATH_WITH_NODE
from tests.support.waiting import until
from toolq_cli.stack.ports import LOOPBACK, free_port

CONNECTIONS = 64
NPM = "npm mcp-proxy"
WITH_LOG = "toolq, with the log"
LONE = "lone median ms"
REVISION = "2025-11-25"
FAST_HTTP = ("uvloop", "httptools")  # as toolq has


def peers():
    """Each one's command, given a port. All share one upstream process, log little and listen on loopback."""
    install_node_peers()
    npm = [NODE, NODE_PEERS / "node_modules/.bin/mcp-proxy", "--stateless", "--server", "stream", "--host", LOOPBACK]
    pypi = [install("mcp-proxy==0.13.*", *FAST_HTTP) / "mcp-proxy", "--stateless", "--log-level", "ERROR"]
    fastmcp = [install("fastmcp==4.2.*", *FAST_HTTP) / "python", ROOT / "benchmarks/fastmcp_proxy.py"]
    return {
        NPM: lambda port: [*npm, "--port", port, "--", *ECHO_COMMAND],
        "PyPI mcp-proxy": lambda port: [*pypi, "--port", port, *ECHO_COMMAND],
        "FastMCP's proxy": lambda port: [*fastmcp, port, *ECHO_COMMAND],
    }


class Connection(HttpConnection):
    """One keep-alive connection and MCP session."""

    def __init__(self, port, path):
        super().__init__(port, path)
        self.head += f"Accept: application/json, text/event-stream\r\nMCP-Protocol-Version: {REVISION}\r\n"
        self.ids, self.session = itertools.count(), None

    def on_header(self, name, value):
        if name.lower() == b"mcp-session-id" and not self.session:
            self.session = value.decode()
            self.head += f"Mcp-Session-Id: {self.session}\r\n"

    async def send(self, **message):
        return await self.post({"jsonrpc": "2.0", **message})

    async def call(self, text):
        reply = await self.send(
            id=next(self.ids), method="tools/call", params={"name": "echo", "arguments": {"text": text}}
        )
        return msgspec.json.decode(reply.rpartition(b"data: ")[2])["result"]["content"][0]["text"]


async def connect(port, path):
    connection = await Connection.open(port, path)
    hello = {"protocolVersion": REVISION, "capabilities": {}, "clientInfo": {"name": "bench", "version": "1"}}
    await connection.send(id="hello", method="initialize", params=hello)
    await connection.send(method="notifications/initialized")
    return connection


async def measure(port, path, pids, redis=None):
    connections = [await connect(port, path) for _ in range(CONNECTIONS)]
    caller = Caller(pooled(connections, Connection.call))
    await caller.load(0.5, CONNECTIONS)
    figures = await throughput_and_latency(caller, CONNECTIONS, pids, redis)
    for connection in connections:
        connection.transport.close()
    return figures


async def run(folder):
    """The targets are for a Redis with no append-only log."""
    with ExitStack() as stack:
        rounds = {}
        for name, redis_options in {"toolq": NO_LOG, WITH_LOG: EVERYSEC}.items():
            fleet = stack.enter_context(durable_fleet(folder / str(len(rounds)), redis_options))
            gateway = fleet.start({"echo": echo_entry()}).start_gateway()
            pids = {"gateway": gateway.pid, "worker": fleet.workers[0].pid, "Redis": fleet.redis.process.pid}
            rounds[name] = partial(measure, gateway.port, "/mcp/echo", pids, fleet.redis)
        environment = fleet.env | {"FASTMCP_CHECK_FOR_UPDATES": "off", "PATH": PATH_WITH_NODE}
        for name, command in peers().items():
            peer = stack.enter_context(Process(command(port := free_port()), folder / "peers.log", env=environment))
            until(lambda port=port: is_listening(port))
            rounds[name] = partial(measure, port, "/mcp", {"gateway": peer.pid})
        figures = await interleaved(rounds)
    logged = figures.pop(WITH_LOG)
    chart.PANELS["Over HTTP"] = {name: (own["calls/s"], own[LONE]) for name, own in figures.items()}
    bare = figures.pop("toolq")
    npm, quickest = figures[NPM], min(figures.values(), key=lambda own: own[LONE])
    return [
        ("calls/s, over npm's mcp-proxy", bare.over(npm), ">=", 2),
        ("a lone call's median, over npm's mcp-proxy", bare.over(npm, LONE), "<=", 2),
        ("a lone call's median, over the quickest peer's", bare.over(quickest, LONE), "<=", 2),
        ("with the log: calls/s, over npm's mcp-proxy", logged.over(npm), None, None),
        ("with the log: a lone call, over npm's mcp-proxy", logged.over(npm, LONE), None, None),
    ]
