"""The baseline: stock Celery's prefork pool, each process holding one SDK connection to the echo server."""

import asyncio
import os
import sys
from functools import cache
from pathlib import Path

from celery import Celery
from mcp import Client, StdioServerParameters

app = Celery("stock", broker=os.environ["REDIS_URL"], backend=os.environ["REDIS_URL"])
app.conf.update(task_acks_late=True, worker_send_task_events=True)


@cache
def connection():
    loop = asyncio.new_event_loop()
    connected = loop.create_future()

    async def hold():
        server = StdioServerParameters(command=sys.executable, args=[str(Path(__file__).with_name("echo_server.py"))])
        async with Client(server) as client:
            connected.set_result(client)
            await asyncio.Event().wait()

    holder = loop.create_task(hold())
    return loop, loop.run_until_complete(connected), holder


@app.task(name="echo")
def echo(text):
    loop, client, _ = connection()
    result = loop.run_until_complete(client.call_tool("echo", {"text": text}))
    return result.model_dump(mode="json", by_alias=True, exclude_none=True)
