"""The engines that a team would otherwise build on, each calling the echo server from Node."""

import asyncio
import os
import subprocess
from contextlib import ExitStack, asynccontextmanager

import msgspec

from benchmarks.contenders import ECHO_COMMAND, IN_FLIGHT, NODE_PEERS, install_node_peers
from benchmarks.http_load import HttpConnection, pooled
from benchmarks.measuring import Caller
from tests.support.harness import RedisServer, is_listening
from tests.support.ports import free_port
from tests.support.processes import Process
from tests.support.programs import NODE
from tests.support.waiting import until

RESTATE_SETTINGS = """
base-dir = "{folder}/data"
bind-ip = "127.0.0.1"
advertised-host = "127.0.0.1"
listen-mode = "tcp"
bind-port = {fabric}
disable-telemetry = true
log-filter = "warn"
admin.bind-port = {admin}
ingress.bind-port = {ingress}
"""


class NodeCaller:
    """A `Caller` whose calls are made and timed in a Node process, since BullMQ's own client is in JavaScript."""

    def __init__(self, process):
        self.process, self.pid = process, process.pid

    async def load(self, seconds, in_flight):
        return await self._ask(seconds=seconds, inFlight=in_flight)

    async def lone(self, calls):
        return (await self._ask(calls=calls, inFlight=1))[0]

    async def _ask(self, **load):
        self.process.stdin.write(msgspec.json.encode(load) + b"\n")
        self.process.stdin.flush()
        reply = await asyncio.to_thread(self.process.stdout.readline)
        assert reply, self.process.log
        return msgspec.json.decode(reply)


def node(folder, script, *arguments, **options):
    return Process([NODE, NODE_PEERS / f"{script}.mjs", *arguments], folder / f"{script}.log", **options)


@asynccontextmanager
async def with_bullmq(folder, redis_options):
    install_node_peers()
    with (
        RedisServer(folder, *redis_options) as redis,
        node(folder, "bullmq_worker", redis.port, IN_FLIGHT, *ECHO_COMMAND) as worker,
        node(folder, "bullmq_caller", redis.port, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as caller,
    ):
        yield NodeCaller(caller), {"worker": worker.pid, "Redis": redis.process.pid}, redis


@asynccontextmanager
async def with_restate(folder):
    install_node_peers()
    [program] = NODE_PEERS.glob("node_modules/@restatedev/restate-server-*/bin/restate-server")
    ports = {name: free_port() for name in ("fabric", "admin", "ingress", "service")}
    (settings := folder / "restate.toml").write_text(RESTATE_SETTINGS.format(folder=folder, **ports))
    quiet = os.environ | {"RESTATE_LOGGING": "WARN"}
    with ExitStack() as stack:
        engine = stack.enter_context(Process([program, "--no-logo", "-c", settings], folder / "restate.log"))
        service = stack.enter_context(node(folder, "restate_service", ports["service"], *ECHO_COMMAND, env=quiet))
        until(lambda: all(map(is_listening, ports.values())))
        admin = await HttpConnection.open(ports["admin"], "/deployments")
        registered = await admin.post({"uri": f"http://127.0.0.1:{ports['service']}"})
        assert b'"tools"' in registered, registered

        async def call(connection, text):
            return msgspec.json.decode(await connection.post(text))["content"][0]["text"]

        connections = [await HttpConnection.open(ports["ingress"], "/tools/echo") for _ in range(IN_FLIGHT)]
        for each in (admin, *connections):
            stack.callback(each.transport.close)
        yield Caller(pooled(connections, call)), {"worker": service.pid, "Restate": engine.pid}, None
