"""What counts as a server's backlog, for `maxQueued` and for the gauge that scales its workers."""

import asyncio

import pytest

import toolq
from tests.support.harness import puppet
from tests.support.stored import kinds_of_key, redis_of
from tests.support.waiting import until

ECHO, ALL = "mcp__p__echo", {"allow": ["*"]}


def test_a_cancelled_call_leaves_the_backlog_and_makes_room(fleet):
    fleet.start({"p": puppet(maxQueued=3)}).set_paused("server", "p", True)
    calls = [fleet.client.submit(ECHO) for _ in range(3)]
    with pytest.raises(toolq.Overloaded, match="maxQueued"):
        fleet.client.submit(ECHO)
    calls[1].cancel()
    assert fleet.server("p")["queued"] == 2
    assert fleet.client.submit(ECHO).state() == "queued"


async def test_calls_that_are_cancelled_deep_in_a_queue_leave_nothing_there(fleet):
    fleet.start({"p": puppet()}).set_paused("server", "p", True)
    async with fleet.async_client() as client:
        calls = await asyncio.gather(*(client.submit(ECHO) for _ in range(3000)))
        await asyncio.gather(*(call.cancel() for call in calls[600:2400]))
    assert fleet.server("p")["queued"] == 1200
    [lane] = redis_of(fleet, "p").keys(f"{fleet.namespace}toolq:lane:*")
    until(lambda: redis_of(fleet, "p").llen(lane) == 1200)
    until(lambda: "littered" not in kinds_of_key(fleet))


def test_a_paused_agents_calls_are_in_the_backlog(fleet):
    fleet.start({"p": puppet()}).set_paused("agent", "ann", True)
    for _ in range(3):
        fleet.client_of("ann").submit(ECHO)
    fleet.client_of("bob").call(ECHO)
    assert fleet.server("p")["queued"] == 3


def test_a_paused_agent_cant_keep_others_out_of_the_queue(fleet):
    fleet.start({"p": puppet(maxQueued=3)}).set_paused("agent", "ann", True)
    for _ in range(3):
        fleet.client_of("ann").submit(ECHO)
    with pytest.raises(toolq.Overloaded, match="maxQueued"):
        fleet.client_of("ann").submit(ECHO)
    until(lambda: "parked-lanes" in kinds_of_key(fleet))
    assert not fleet.client_of("bob").call(ECHO).is_error


@pytest.mark.exhaustive
@pytest.mark.parametrize("agent", ["unlisted", None])
def test_pausing_default_stops_the_callers_that_fall_under_it(fleet, agent):
    fleet.start({"p": puppet()}, agents={"default": ALL, "listed": ALL}).run("pause", "--agent", "default")
    stopped = fleet.client_of(agent).submit(ECHO, {"tag": "stopped"})
    fleet.client_of("listed").call(ECHO)
    assert (stopped.state(), fleet.runs("stopped")) == ("queued", 0)
    fleet.run("resume", "--agent", "default")
    assert not stopped.result().is_error
