"""A proxy in front of Redis or a gateway, through which a test acts at an exact point of a conversation."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

from tests.support.harness import puppet


@asynccontextmanager
async def relay(redis_server, *, on_request=None, on_reply=None):
    """Yields its URL. A hook is awaited with each chunk before that is passed on, and may raise to cut the line."""
    connections, ports = [], {}

    async def copy(source, sink, hook):
        try:
            while data := await source.read(65536):
                if hook:
                    await hook(data)
                if b"127.0.0.1\r\n:" in data:  # a Cluster names its nodes, which must be reached through here too
                    for port, own in ports.items():
                        data = data.replace(b"127.0.0.1\r\n:%d\r" % port, b"127.0.0.1\r\n:%d\r" % own)
                sink.write(data)
        finally:
            sink.close()

    async def serve(node, reader, writer):
        connections.append(asyncio.current_task())
        from_redis, to_redis = await asyncio.open_connection("127.0.0.1", node.port)
        ways = copy(reader, to_redis, on_request), copy(from_redis, writer, on_reply)
        await asyncio.gather(*ways, return_exceptions=True)

    async with AsyncExitStack() as stack:
        for node in redis_server.nodes:
            proxy = await stack.enter_async_context(await asyncio.start_server(partial(serve, node), "127.0.0.1"))
            ports[node.port] = proxy.sockets[0].getsockname()[1]
        yield f"redis://127.0.0.1:{ports[node.port]}"
        await asyncio.wait(connections)


@asynccontextmanager
async def relayed_worker(fleet, **hooks):
    """Starts a registry, and a worker for server `p` that reaches Redis through a relay."""
    fleet.configure({"p": puppet()})
    fleet.start_registry()
    async with relay(fleet.redis, **hooks) as url:
        worker = fleet.start_worker("--redis", url)
        try:
            await asyncio.to_thread(fleet.wait_for, "p")
            yield worker
        finally:
            worker.kill()
