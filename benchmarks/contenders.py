"""The ways to call the echo server that are compared. Each yields a `Caller`, its processes and its Redis."""

import asyncio
import os
import re
import subprocess
import sys
import uuid
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, contextmanager
from functools import cache, partial

import msgspec
import redis.asyncio
from mcp import Client, StdioServerParameters

from benchmarks.measuring import Caller, interleaved, throughput_and_latency
from tests.support.harness import ROOT, Fleet, RedisServer
from tests.support.processes import SCRIPTS, Process
from tests.support.programs import PATH_WITH_NODE
from toolq_broker.redis.address import Address
from toolq_broker.redis.link import Link

ECHO_SERVER = str(ROOT / "benchmarks/echo_server.py")
ECHO_COMMAND = (sys.executable, ECHO_SERVER)
IN_FLIGHT = 256
# As the embedded Redis runs.
EVERYSEC = ("--appendonly", "yes", "--appendfsync", "everysec")
NO_LOG = ("--appendonly", "no")
NODE_PEERS = ROOT / "benchmarks/node"


async def compare(folder, contenders):
    """Starts each in a folder of its own, warms it up, and returns the figures of interleaved rounds."""
    async with AsyncExitStack() as stack:
        rounds = {}
        for name, start in contenders.items():
            (own := folder / str(len(rounds))).mkdir(parents=True)
            caller, pids, redis = await stack.enter_async_context(start(own))
            await caller.lone(1)
            await caller.load(1, IN_FLIGHT)
            rounds[name] = partial(throughput_and_latency, caller, IN_FLIGHT, pids, redis)
        return await interleaved(rounds)


def echo_entry(extra_tools=0, **settings):
    return {"command": sys.executable, "args": [ECHO_SERVER, str(extra_tools)], **settings}


def install(*packages):
    """A peer's own environment."""
    home = ROOT / ".programs" / re.split(r"[=\[]", packages[0])[0]
    if not home.exists():
        subprocess.run([SCRIPTS / "uv", "venv", "--quiet", "--python", sys.executable, home], check=True)
    subprocess.run(
        [SCRIPTS / "uv", "pip", "install", "--quiet", "--compile-bytecode", "--python", home, *packages], check=True
    )
    return home / "bin"


@cache
def install_node_peers():
    command = ["npm", "install", "--silent", "--ignore-scripts", "--no-package-lock"]
    subprocess.run(command, cwd=NODE_PEERS, env=os.environ | {"PATH": PATH_WITH_NODE}, check=True)


@contextmanager
def durable_fleet(folder, redis_options=EVERYSEC):
    """On a Redis of its own, which is its `redis`."""
    with RedisServer(folder, *redis_options) as server, Fleet(folder, server) as fleet:
        yield fleet


@asynccontextmanager
async def with_toolq(folder, redis_options=EVERYSEC, token=None, is_keyed=False, **settings):
    """With a token, its client goes through a gateway."""
    with durable_fleet(folder, redis_options) as fleet:
        fleet.start({"echo": echo_entry(concurrency=IN_FLIGHT)}, **settings)
        pids = {"worker": fleet.workers[0].pid, "Redis": fleet.redis.process.pid, "registry": fleet.registry.pid}
        if token:
            pids["gateway"] = fleet.through(fleet.start_gateway(), {"bench": token}).gateway.pid
        async with fleet.async_client(agent="bench") as client:

            async def call(text):
                return (await client.call("mcp__echo__echo", {"text": text}, key=text if is_keyed else None)).text

            yield Caller(call), pids, fleet.redis


@asynccontextmanager
async def with_stock_celery(folder, redis_options):
    """Its producer is as light as toolq's client: coalesced pushes, and one subscription for all results."""
    command = [SCRIPTS / "celery", "-A", "benchmarks.stock_celery", "worker", "--concurrency", os.cpu_count()]
    with (
        RedisServer(folder, *redis_options) as server,
        Process(command, folder / "celery.log", cwd=ROOT, env=os.environ | {"REDIS_URL": server.url}) as worker,
    ):
        waiting = {}

        async def listen(results):
            while True:
                if message := await results.get_message(ignore_subscribe_messages=True, timeout=None):
                    outcome = msgspec.json.decode(message["data"])
                    waiting.pop(outcome["task_id"]).set_result(outcome["result"]["content"][0]["text"])

        async def call(text):
            task_id = str(uuid.uuid4())
            result = waiting[task_id] = asyncio.get_running_loop().create_future()
            message = {
                "body": msgspec.json.encode([[text], {}, {}]).decode(),
                "content-type": "application/json",
                "headers": {"task": "echo", "id": task_id},
                "properties": {"delivery_tag": task_id, "delivery_info": {"exchange": "", "routing_key": "celery"}},
            }
            await link.command("LPUSH", "celery", msgspec.json.encode(message))
            return await result

        async with (
            aclosing(Link(Address.parse(server.url))) as link,
            redis.asyncio.from_url(server.url) as subscriber,
            subscriber.pubsub() as results,
        ):
            await results.psubscribe("celery-task-meta-*")
            listener = asyncio.create_task(listen(results))
            try:
                yield Caller(call), {"worker": worker.pid, "Redis": server.process.pid}, server
            finally:
                listener.cancel()
                worker.stop()


@asynccontextmanager
async def with_sdk(folder):
    async with Client(StdioServerParameters(command=sys.executable, args=[ECHO_SERVER])) as client:

        async def call(text):
            return (await client.call_tool("echo", {"text": text})).content[0].text

        yield Caller(call), {}, None
