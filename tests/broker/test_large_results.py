"""A large result reaches Redis in two steps, and survives what happens between them."""

import asyncio
import re
import signal
from contextlib import asynccontextmanager
from itertools import pairwise

import pytest

from tests.support.harness import puppet
from tests.support.relay import relayed_worker
from tests.support.stored import delete_keys, keys_like, redis_of
from tests.support.waiting import until

SIZE = 300_000
WHOLE = [{"type": "text", "text": "x" * SIZE}]


@pytest.fixture
def redis_server(tmp_path, redis_kind):
    with redis_kind(tmp_path) as server:
        yield server


def hold_large(fleet):
    call = fleet.client.submit("mcp__p__act", {"tag": "large", "then": "large", "size": SIZE})
    until(lambda: fleet.runs("large"))
    return call


@asynccontextmanager
async def losing_the_staged_copy(fleet):
    """Yields a worker whose large result vanishes just before the step that would use it."""
    removed = []

    async def remove(request):
        if b"\xa6staged" in request and not removed:
            removed.extend(delete_keys(fleet.redis, "*:staged:*"))

    async with relayed_worker(fleet, on_request=remove) as worker:
        yield worker
    assert (removed, fleet.runs("large")) == ([1], 1)


def finish_late(fleet, worker):
    call = hold_large(fleet)
    worker.send_signal(signal.SIGSTOP)
    fleet.release("large")
    until(lambda: call.state() == "interrupted")
    worker.send_signal(signal.SIGCONT)
    assert list(until(call.late_result).content) == WHOLE
    return call


async def test_one_that_vanishes_before_its_call_ends_is_sent_again(fleet):
    async with losing_the_staged_copy(fleet), fleet.async_client() as client:
        assert list((await client.call("mcp__p__act", {"tag": "large", "size": SIZE})).content) == WHOLE


@pytest.mark.exhaustive
async def test_a_late_one_that_vanishes_is_sent_again(fleet):
    async with losing_the_staged_copy(fleet) as worker:
        await asyncio.to_thread(finish_late, fleet, worker)


@pytest.mark.exhaustive
@pytest.mark.cluster_too
async def test_pieces_that_are_sent_twice_dont_spoil_it(fleet):
    text, cuts = "".join(map(str, range(600_000))), []

    async def cut_after_an_append(reply):
        if re.search(rb"(?m)^:[2-5]\d{6}\r\n", reply) and not cuts:  # the length after a piece in the middle
            cuts.append(reply)
            raise ConnectionResetError

    async with relayed_worker(fleet, on_reply=cut_after_an_append), fleet.async_client() as client:
        result = await client.call("mcp__p__echo", {"text": text})
    assert (len(cuts), result.structured["arguments"]["text"]) == (1, text)
    assert keys_like(fleet.redis, "*:staged:*") == []


def test_one_that_ends_where_a_piece_does_is_read_whole(fleet):
    def stored_bytes(size):
        result = fleet.client.call("mcp__p__act", {"size": size})
        assert len(result.content[0]["text"]) == size
        return redis_of(fleet, "p").strlen(f"{fleet.namespace}celery-task-meta-{result.call_id}")

    fleet.start({"p": puppet()})
    assert stored_bytes(2**21 - (stored_bytes(SIZE) - SIZE)) == 2**21


def test_it_keeps_its_slot_until_it_is_stored(fleet):
    fleet.start({"p": puppet(concurrency=1)})
    calls = [fleet.client.submit("mcp__p__act", {"size": 20 * SIZE}) for _ in range(4)]
    assert all(call.result() for call in calls)
    assert all(earlier.info().finished <= later.info().started for earlier, later in pairwise(calls))


@pytest.mark.exhaustive
def test_a_full_redis_still_takes_it(fleet):
    call = hold_large(fleet.start({"p": puppet()}))
    redis_of(fleet, "p").set(f"{fleet.namespace}ballast", "x" * 20_000_000)
    redis_of(fleet, "p").config_set("maxmemory", 10_000_000)
    fleet.release("large")
    assert list(call.result().content) == WHOLE


@pytest.mark.exhaustive
def test_a_late_one_is_kept_whole(fleet):
    call = finish_late(fleet, *fleet.start({"p": puppet()}).workers)
    assert (call.state(), keys_like(fleet.redis, "*:staged:*")) == ("interrupted", [])
