"""The ways to call the echo server that are compared. Each yields `call(text) -> text`, its processes and its Redis."""

import asyncio
import os
import re
import subprocess
import sys
import uuid
from contextlib import aclosing, asynccontextmanager, contextmanager

import msgspec
import redis.asyncio
from mcp import Client, StdioServerParameters

from tests.support.harness import ROOT, Fleet, RedisServer
from tests.support.processes import SCRIPTS, Process
from toolq_broker.redis.address import Address
from toolq_broker.redis.link import Link

ECHO_SERVER = str(ROOT / "benchmarks/echo_server.py")
IN_FLIGHT = 256
# As the embedded Redis runs.
DURABLE = ("--appendonly", "yes", "--appendfsync", "everysec")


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


@contextmanager
def durable_fleet(folder):
    """On a Redis of its own, which is its `redis`."""
    with RedisServer(folder, *DURABLE) as server, Fleet(folder, server) as fleet:
        yield fleet


@asynccontextmanager
async def with_toolq(folder, token=None, **settings):
    """With a token, its client goes through a gateway."""
    with durable_fleet(folder) as fleet:
        fleet.start({"echo": echo_entry(concurrency=IN_FLIGHT)}, **settings)
        pids = {"worker": fleet.workers[0].pid, "Redis": fleet.redis.process.pid}
        if token:
            pids["gateway"] = fleet.through(fleet.start_gateway(), {"bench": token}).gateway.pid
        async with fleet.async_client(agent="bench") as client:

            async def call(text):
                return (await client.call("mcp__echo__echo", {"text": text})).text

            yield call, pids, fleet.redis


@asynccontextmanager
async def with_stock_celery(folder):
    """Its producer is as light as toolq's client: coalesced pushes, and one subscription for all results."""
    command = [SCRIPTS / "celery", "-A", "benchmarks.stock_celery", "worker", "--concurrency", os.cpu_count()]
    with (
        RedisServer(folder, *DURABLE) as server,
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
                yield call, {"worker": worker.pid, "Redis": server.process.pid}, server
            finally:
                listener.cancel()
                worker.stop()


@asynccontextmanager
async def with_sdk(folder):
    async with Client(StdioServerParameters(command=sys.executable, args=[ECHO_SERVER])) as client:

        async def call(text):
            return (await client.call_tool("echo", {"text": text})).content[0].text

        yield call, {}, None
