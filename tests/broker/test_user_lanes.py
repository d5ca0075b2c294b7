"""An agent's users share its turns and its slots. These tests are the worker, so that the order is exact."""

import asyncio
import secrets
from collections import Counter

import pytest

from tests.support.stored import keys_like, kind_of, partition_at
from toolq_broker.calls import control
from toolq_broker.calls.submit import Submission, submit
from toolq_broker.delivery import deliveries
from toolq_broker.operate import actions
from toolq_broker.redis.address import Address
from toolq_core.arguments import encode_arguments
from toolq_core.calls import CallOptions, CallRequest
from toolq_core.errors import Overloaded
from toolq_core.limits import Limits, QueueLimits
from toolq_core.tools import Tool

TOOL = Tool("mcp__s__t", "s", "stdio", "read", "guess", False, {"name": "t"})
CROWD = [f"user {number}" for number in range(200, 0, -1)]


class Queue:
    def __init__(self, link, redis_server):
        self.link, self._redis_server = link, redis_server

    async def add(self, agent, users, *, max_queued=10_000, in_sessions=False, size=0):
        """Submits a call for each user, one after another, and returns their ids."""
        arguments, limits, ids = encode_arguments({"x": "x" * size}, Limits()), QueueLimits(max_queued=max_queued), []
        for user in users:
            request = CallRequest(agent, TOOL.name, {}, CallOptions(user=user))
            await submit(
                self.link, Submission(request, TOOL, arguments, limits, request.id if in_sessions else None), None
            )
            ids.append(request.id)
        return ids

    async def ask(self, *capacity):
        return await deliveries.take(self.link, "a.1", "w", "s", deliveries.Capacity(*capacity), "current")

    async def take(self, *capacity):
        return (await self.ask(*capacity)).deliveries

    async def run(self, count, slots=1):
        """Ends so many calls, and returns their records."""
        ended = []
        while len(ended) < count:
            taken = await self.take(min(slots, count - len(ended)))
            assert taken
            await asyncio.gather(*(each.complete(b"{}", is_error=False) for each in taken))
            ended += [each.record for each in taken]
        return ended

    async def pause(self, agent, paused=True):
        await actions.set_paused(self.link, "agent", agent, paused=paused, by="someone")

    def leftovers(self):
        prefix = self.link.keys.prefix
        kinds = {kind_of(name.decode().removeprefix(prefix)) for name in keys_like(self._redis_server, f"{prefix}*")}
        return kinds & {"lane", "bundle", "queue", "parked-lanes", "open-counts", "agent-sessions"}


@pytest.fixture
async def queue(redis_server):
    async with partition_at(Address.parse(redis_server.url, secrets.token_hex(6))) as link:
        await link.command("HSET", link.keys.policy, "stamp", "current", "quota heavy", "0 0 0 3")
        await link.run("delivery/heartbeat", lease="a.1", life_ms=600_000, is_new=1)
        yield Queue(link, redis_server)


def users_of(records):
    return [record.user for record in records]


@pytest.mark.parametrize(("busy", "quiet"), [("ann", "bob"), ("ann", None), (None, "bob")])
@pytest.mark.parametrize("agent", ["app", None])
async def test_a_quiet_user_doesnt_wait_for_anothers_backlog(queue, agent, busy, quiet):
    await queue.add(agent, [busy] * 30 + [quiet])
    assert quiet in users_of(await queue.run(2))
    assert users_of(await queue.run(29, slots=8)) == [busy] * 29
    assert not queue.leftovers()


async def test_users_who_make_one_call_each_are_served_in_order(queue):
    await queue.add("app", CROWD[:60])
    assert users_of(await queue.run(60, slots=4)) == CROWD[:60]


@pytest.mark.parametrize("slots", [1, 8, 100])
@pytest.mark.parametrize(("crowded", "share"), [("app", 50), ("heavy", 75)])
async def test_an_agent_with_many_users_gets_only_its_weight(queue, crowded, share, slots):
    await queue.add(crowded, [*CROWD, *[None] * 20])
    await queue.add("alone", [None] * 100)
    assert Counter(record.agent for record in await queue.run(100, slots))[crowded] == pytest.approx(share, abs=1)


async def test_slots_that_an_agents_few_calls_leave_go_to_another_in_the_same_take(queue):
    await queue.add("app", ["ann"])
    await queue.add("alone", [None] * 20)
    assert len(await queue.take(16)) == 16


@pytest.mark.parametrize(("slow", "quick"), [("ann", "bob"), ("ann", None), (None, "bob")])
async def test_a_users_slow_calls_keep_only_their_share_of_the_slots(queue, slow, quick):
    await queue.add("app", [slow] * 20 + [quick] * 20)
    held = 0
    for _ in range(8):
        for call in await queue.take(4 - held):
            held += call.record.user == slow
            if call.record.user == quick:
                await call.complete(b"{}", is_error=False)
    assert held == 2


async def test_a_freed_session_goes_to_the_user_who_has_fewest(queue):
    await queue.add("app", ["ann"] * 5, in_sessions=True)
    opened = await queue.take(0, 2)
    await queue.add("app", ["bob"] * 2, in_sessions=True)
    opened += await queue.take(0, 2)
    assert [each.record.user for each in opened] == ["ann", "ann", "bob", "bob"]


async def test_a_session_that_has_ended_is_no_longer_counted(queue):
    await queue.add("app", ["ann"], in_sessions=True)
    [call] = await queue.take(0, 1)
    await call.complete(b"{}", is_error=False)
    await call.session.report(queue.link, "it was idle")
    assert not queue.leftovers()


async def test_a_paused_agents_users_wait_and_then_go_on_in_order(queue):
    early = await queue.add("app", [None, "ann", "bob"])
    await queue.pause("app")
    assert await queue.take(8) == []
    late = await queue.add("app", [None])
    assert await queue.take(8) == []
    late += await queue.add("app", ["ann", "bob"])
    await queue.pause("app", False)
    taken = await queue.take(8)
    assert [{each.id for each in some} for some in (taken[:3], taken[3:])] == [set(early), set(late)]
    await asyncio.gather(*(each.complete(b"{}", is_error=False) for each in taken))
    assert not queue.leftovers()


async def test_a_paused_agents_users_keep_nobody_out_of_the_queue(queue):
    await queue.pause("app")
    await queue.add("app", [None, *CROWD[:9]], max_queued=10)
    await queue.take(8)
    await queue.add("alone", [None] * 10, max_queued=10)
    with pytest.raises(Overloaded):
        await queue.add("alone", [None], max_queued=10)


@pytest.mark.parametrize("is_parked", [False, True])
async def test_cancelled_calls_leave_nothing_behind(queue, is_parked):
    ids = await queue.add("app", ["ann", "bob", None])
    if is_parked:
        await queue.pause("app")
        await queue.take(1)
    for call_id in ids:
        await control.cancel(queue.link, call_id)
    assert not queue.leftovers()


async def test_every_users_calls_fail_when_their_server_is_removed(queue):
    await queue.add("app", ["ann", None, "bob", "ann"])
    while await queue.link.run(
        "maintenance/fail_waiting", server="s", code="server_unavailable", message="It is gone."
    ):
        pass
    assert not queue.leftovers()


async def test_the_backlog_counts_every_users_calls(queue):
    await queue.add("app", ["ann"] * 5 + CROWD[:40])
    assert (await queue.link.run("operate/read_backlog", server="s"))[0] == (await queue.ask(0)).waiting == 45


async def test_one_user_leaves_a_fifth_of_the_queue_to_others(queue):
    await queue.add("app", ["ann"] * 16, max_queued=20)
    with pytest.raises(Overloaded, match="The user's calls fill their share of the queue"):
        await queue.add("app", ["ann"], max_queued=20)
    await queue.add("app", ["bob", "cy", "di", None], max_queued=20)


async def test_one_user_leaves_a_part_of_its_agents_budget_to_others(queue):
    retention = '{"max_bytes": 1000000, "results_ms": 60000, "keys_ms": 60000, "audit_entries": 100}'
    await queue.link.command("SET", queue.link.keys.retention, retention)
    with pytest.raises(Overloaded, match="The user's open calls fill their share"):
        await queue.add("app", ["ann"] * 100, size=20_000)
    await queue.add("app", ["bob"], size=20_000)
