"""A large result reaches Redis in two steps, and survives what happens between them."""

import asyncio
import signal
from itertools import pairwise

import pytest

from tests.harness import RedisServer, puppet, until

SIZE = 300_000
WHOLE = [{"type": "text", "text": "x" * SIZE}]


@pytest.fixture
def redis_server(tmp_path):
    with RedisServer(tmp_path) as server:
        yield server


def hold_large(fleet):
    call = fleet.client.submit("mcp__p__act", {"tag": "large", "then": "large", "size": SIZE})
    until(lambda: fleet.runs("large"))
    return call


async def test_one_that_vanishes_before_its_call_ends_is_sent_again(fleet, redis_server):
    removed, relays = [], []

    async def relay(reader, writer):
        relays.append(asyncio.current_task())
        upstream_reader, upstream_writer = await asyncio.open_connection("127.0.0.1", redis_server.port)

        async def copy(source, sink):
            try:
                while data := await source.read(65536):
                    if b"EVALSHA" in data and b":staged:" in data:
                        removed.extend(map(redis_server.client.delete, redis_server.client.keys("*:staged:*")))
                    sink.write(data)
            finally:
                sink.close()

        await asyncio.gather(copy(reader, upstream_writer), copy(upstream_reader, writer), return_exceptions=True)

    fleet.configure({"p": puppet()})
    fleet.start_registry()
    async with await asyncio.start_server(relay, "127.0.0.1") as proxy, fleet.async_client() as client:
        worker = fleet.start_worker("--redis", f"redis://127.0.0.1:{proxy.sockets[0].getsockname()[1]}")
        await asyncio.to_thread(fleet.wait_for, "p")
        result = await client.call("mcp__p__act", {"tag": "large", "size": SIZE})
        await asyncio.to_thread(worker.stop)
        await asyncio.wait(relays)
    assert (list(result.content), removed, fleet.runs("large")) == (WHOLE, [1], 1)


def test_it_keeps_its_slot_until_it_is_stored(fleet):
    fleet.start({"p": puppet(concurrency=1)})
    calls = [fleet.client.submit("mcp__p__act", {"size": 20 * SIZE}) for _ in range(4)]
    assert all(call.result() for call in calls)
    assert all(earlier.info().finished <= later.info().started for earlier, later in pairwise(calls))


def test_a_full_redis_still_takes_it(fleet, redis_server):
    call = hold_large(fleet.start({"p": puppet()}))
    redis_server.client.set("ballast", "x" * 20_000_000)
    redis_server.client.config_set("maxmemory", 10_000_000)
    fleet.release("large")
    assert list(call.result().content) == WHOLE


def test_a_late_one_is_kept_whole(fleet, redis_server):
    call = hold_large(fleet.start({"p": puppet()}))
    fleet.workers[0].send_signal(signal.SIGSTOP)
    fleet.release("large")
    until(lambda: call.state() == "interrupted")
    fleet.workers[0].send_signal(signal.SIGCONT)
    assert list(until(call.late_result).content) == WHOLE
    assert (call.state(), redis_server.client.keys("*:staged:*")) == ("interrupted", [])
