"""A client that waits for more calls than it asks Redis about at a time."""

import asyncio

import pytest

import toolq
from tests.support.harness import puppet
from tests.support.stored import changing, redis_of
from tests.support.waiting import until
from toolq_broker.calls.records import read_records
from toolq_broker.partitions import placement

CALLS = 600


@pytest.fixture
def redis_server(tmp_path, redis_kind):
    with redis_kind(tmp_path) as server:
        yield server


async def wait_for_paused_calls(fleet, client):
    """Returns the calls and their waits, once Redis knows of each wait."""
    fleet.start({"p": puppet()}).set_paused("server", "p", True)
    calls = await asyncio.gather(*(client.submit("mcp__p__echo", {"n": n}) for n in range(CALLS)))
    waits = asyncio.gather(*(call.result() for call in calls), return_exceptions=True)

    def are_all_awaited():
        return all(record.waiters for record in fleet.on_link(read_records, [call.id for call in calls]).values())

    await asyncio.to_thread(until, are_all_awaited)
    return calls, waits


async def test_each_wait_ends_though_no_end_is_announced(fleet):
    async with fleet.async_client() as client:
        calls, waits = await wait_for_paused_calls(fleet, client)
        # Nothing is awaited from here until the calls have ended, so the client can't sign up for them again.
        for call in calls:
            redis_of(fleet, "p").execute_command(*changing(f"{fleet.namespace}toolq:record:{call.id}", waiters=""))
        fleet.set_paused("server", "p", False)
        until(lambda: not fleet.server("p")["queued"])
        assert [result.structured["arguments"]["n"] for result in await waits] == list(range(CALLS))


async def test_each_wait_gives_up_in_a_long_outage_and_names_its_call(fleet, redis_server):
    async with fleet.async_client(outage_timeout=0.3) as client:
        calls, waits = await wait_for_paused_calls(fleet, client)
        redis_server.kill()
        errors = await waits
    assert {type(error) for error in errors} == {toolq.BrokerUnavailable}
    assert [error.call_id for error in errors] == [call.id for call in calls]


async def wait_as(link, call_id, channel):
    await (await placement.of_call(link, call_id)).run("calls/await", id=call_id, notify=channel)


def test_a_client_is_told_of_an_end_however_many_have_waited_before(fleet):
    call = fleet.start({"p": puppet()}).hold("popular")
    for number in range(100):
        fleet.on_link(wait_as, call.id, f"{number:016x}")
    [record] = fleet.on_link(read_records, [call.id]).values()
    assert record.waiters.split()[-1] == f"{99:016x}"
    assert len(record.waiters) < 1100
