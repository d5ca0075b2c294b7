"""A stdio MCP server that appends every execution to a ledger, and answers a little later.

A line has the call's number. After the ledger's path, `--signed` adds the time and the worker's pid. With `--in-waves`
it answers three times a second, so that calls go through the fleet in batches, which cost far less for each call.
"""

import asyncio
import json
import math
import os
import sys
import time

TOOLS = [
    {"name": "once", "inputSchema": {"type": "object"}},
    {"name": "again", "inputSchema": {"type": "object"}, "annotations": {"idempotentHint": True}},
]
ANSWERS = {
    "initialize": {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}},
    "tools/list": {"tools": TOOLS},
}


def reply(request, result):
    return json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}).encode() + b"\n"


def send(*replies):
    sys.stdout.buffer.write(b"".join(replies))
    sys.stdout.buffer.flush()


async def main():
    loop, lines = asyncio.get_running_loop(), asyncio.StreamReader(limit=2**20)
    ledger = os.open(sys.argv[1], os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(lines), sys.stdin)
    os.set_blocking(1, True)
    is_signed, worker = "--signed" in sys.argv, os.getppid()
    ticks_a_second, due = 3 if "--in-waves" in sys.argv else 1000, {}
    async for line in lines:
        request = json.loads(line)
        if request["method"] == "tools/call":
            number = request["params"]["arguments"]["number"]
            os.write(ledger, b"%d %.3f %d\n" % (number, time.time(), worker) if is_signed else b"%d\n" % number)
            tick = math.ceil((loop.time() + number % 10 * 0.02) * ticks_a_second)
            if tick not in due:
                loop.call_at(tick / ticks_a_second, lambda tick: send(*due.pop(tick)), tick)
            due.setdefault(tick, []).append(reply(request, {"content": [{"type": "text", "text": str(number)}]}))
        elif "id" in request:
            send(reply(request, ANSWERS.get(request["method"], {})))


asyncio.run(main())
