"""The scripts under any order of steps, with stale and repeated ones among them."""

import asyncio
import secrets

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from tests.support.stored import changing, on_one_link, partition_at
from toolq_broker.calls import control, records
from toolq_broker.calls.record import read_record
from toolq_broker.calls.submit import Submission, submit
from toolq_broker.delivery import deliveries
from toolq_broker.operate import actions, audit
from toolq_broker.redis.address import Address
from toolq_core.arguments import encode_arguments
from toolq_core.calls import CallOptions, CallRequest
from toolq_core.errors import ServerError
from toolq_core.limits import Limits, QueueLimits, Rate
from toolq_core.tools import Tool

STEPS = [
    "submit",
    "take",
    "take",
    "claim",
    "claim",
    "complete",
    "fail",
    "release",
    "delay",
    "abandon",
    "cancel",
    "lapse",
    "sweep",
    "hold",
    "approve",
    "deny",
    "pause",
    "resume",
]


@pytest.fixture(scope="module")
def run_example(redis_server):
    with on_one_link(redis_server, play) as run:
        yield run


@settings(max_examples=300)
@given(
    st.booleans(),
    st.booleans(),
    st.sampled_from([None, "ann"]),
    st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0, 3)), min_size=6, max_size=40),
)
def test_any_order_of_steps_keeps_the_guarantees(run_example, repeatable, in_session, user, steps):
    run_example(repeatable, in_session, user, steps)


async def test_one_calls_steps_keep_their_order_in_a_shared_round_trip(redis_server):
    tool = Tool("mcp__s__t", "s", "stdio", "read", "guess", False, {"name": "t"})
    submission = Submission(
        CallRequest(None, tool.name, {}, id="call"), tool, encode_arguments({}, Limits()), QueueLimits()
    )
    async with partition_at(Address.parse(redis_server.url, "order")) as link:
        steps = control.cancel(link, "another"), submit(link, submission, None), control.cancel(link, "call")
        assert await asyncio.gather(*steps) == [None, ("call", True), "cancelled"]


async def outlast_delay(link, call_id):
    delayed_until, now = (await read_record(link, call_id)).delayed_until or 0, 0
    while now < delayed_until:
        seconds, microseconds = map(int, await link.command("TIME"))
        now = seconds * 1000 + microseconds // 1000


async def play(link, repeatable, in_session, user, steps):
    tool = Tool("mcp__s__t", "s", "stdio", "read", "guess", repeatable, {"name": "t"})
    submission = Submission(
        CallRequest("agent", tool.name, {}, CallOptions(user=user), id="call"),
        tool,
        encode_arguments({}, Limits()),
        QueueLimits(),
        session="s" if in_session else None,
    )
    capacity = deliveries.Capacity(5, 5 if in_session else None, Rate(100, 60_000))
    ending = ["resume", "approve", "lapse", "sweep", "take", "claim", "complete"]
    leases, taken, sent, answered, final = ["a.0"], [], set(), set(), None

    await link.run("delivery/heartbeat", lease=leases[-1], life_ms=60_000, is_new=1)
    await link.command("HSET", link.keys.policy, "stamp", "current")
    await submit(link, submission, None)
    for step, back in [*steps, *((step, 0) for step in ending)]:
        # Usually the latest holder acts, and sometimes an earlier one that doesn't know it was replaced.
        holder = taken[max(-1 - back // 2, -len(taken))] if taken else None
        match step:
            case "submit":
                assert await submit(link, submission, None) == ("call", False)
            case "take":
                taken += (await deliveries.take(link, leases[-1], "w", "s", capacity, "current")).deliveries
            case "claim" if holder and await holder.claim(tool, "current"):
                assert holder is taken[-1]
                assert holder.record.lease == leases[-1]
                sent.add(holder.record.deliveries)
            case "complete" if holder and holder.record.deliveries in sent:
                answered.add(holder.record.deliveries)
                await holder.complete(b'{"content":[],"turn":%d}' % holder.record.deliveries, is_error=False)
            case "fail" if holder:
                await holder.fail(ServerError("no", may_have_run=holder.record.deliveries in sent), tool)
            case "release" | "delay" if holder and holder.record.deliveries not in answered:
                if not final and await holder.release(delay=0.001 * (step == "delay")):
                    sent.discard(holder.record.deliveries)
            case "hold" if holder:
                await holder.hold(tool, submission.arguments, 60_000)
            case "approve" | "deny":
                await control.decide(link, "call", approve=step == "approve", by="someone")
            case "pause" | "resume":
                await actions.set_paused(link, "agent", "agent", paused=step == "pause", by="someone")
            case "abandon" if holder:
                await holder.abandon("it died")
            case "cancel":
                await control.cancel(link, "call")
            case "lapse":
                await link.command("ZADD", link.keys.leases, "XX", 1, leases[-1])
                leases.append(f"a.{len(leases)}")
                await link.run("delivery/heartbeat", lease=leases[-1], life_ms=60_000, is_new=1)
            case "sweep":
                await outlast_delay(link, "call")
                while (await link.run("maintenance/sweep"))[0]:
                    pass
        info = await records.read_info(link, "call")
        assert info.attempt == len(sent) <= (3 if repeatable else 1)
        assert final in (None, info.state)
        final = info.state if info.state.final else None

    assert final
    if final == "completed":
        assert (await records.read_result(link, "call")).raw["turn"] == taken[-1].record.deliveries
    assert [entry["type"] async for entry in audit.read(link)].count("call") == 1
    keys = link.keys
    assert await link.command("EXISTS", keys.open_counts, keys.held, keys.parked, keys.session_calls + "s") == 0
    assert await link.command("EXISTS", keys.queue + "s", keys.bundle + "s\t\t0\tagent\t") == 0
    assert await link.command("ZCARD", keys.server_rate + "60000:s") >= bool(sent)
    assert await link.command("EXISTS", link.keys.open, *(link.keys.taken + lease for lease in leases)) == 0


@pytest.fixture
async def link(redis_server):
    """To a namespace in which two workers, with the leases `a.1` and `b.1`, serve the server `s`."""
    async with partition_at(Address.parse(redis_server.url, secrets.token_hex(6))) as link:
        await link.command("HSET", link.keys.policy, "stamp", "current")
        for lease in ("a.1", "b.1"):
            await link.run("delivery/heartbeat", lease=lease, life_ms=600_000, is_new=1)
            await link.run("catalog/announce", lease=lease, server="s", report="{}", capacity=4)
        yield link


async def submit_some(link, count, *, in_sessions):
    tool = Tool("mcp__s__t", "s", "stdio", "read", "guess", False, {"name": "t"})
    for _ in range(count):
        call = Submission(CallRequest(None, tool.name, {}), tool, encode_arguments({}, Limits()), QueueLimits())
        await submit(link, replace(call, session=call.request.id if in_sessions else None), None)
        await link.command(*changing(link.keys.record + call.request.id, created=2**42))  # it stays young


async def taken_by(link, lease, *capacity):
    return len((await deliveries.take(link, lease, "w", "s", deliveries.Capacity(*capacity), "current")).deliveries)


async def test_a_new_session_goes_to_the_worker_with_more_free_sessions(link):
    await submit_some(link, 3, in_sessions=True)
    assert await taken_by(link, "a.1", 1, 4) == 1
    assert await taken_by(link, "a.1", 1, 3) == 0
    assert await taken_by(link, "b.1", 1, 4) == 2


async def test_a_backlog_is_shared_by_the_workers_free_slots(link):
    await taken_by(link, "b.1", 30)
    await submit_some(link, 8, in_sessions=False)
    assert await taken_by(link, "a.1", 10) == 2


async def test_a_worker_with_an_earlier_policy_takes_nothing(link):
    assert await deliveries.take(link, "b.1", "w", "s", deliveries.Capacity(30), "an earlier policy") is None


async def take_all(link, free_sessions=None):
    while (await link.run("maintenance/sweep"))[0]:
        pass
    capacity = deliveries.Capacity(10, free_sessions)
    return (await deliveries.take(link, "a.1", "w", "s", capacity, "current")).deliveries


async def test_other_calls_pass_a_delayed_one(link):
    await submit_some(link, 2, in_sessions=False)
    delayed, other = await take_all(link)
    assert [await delayed.release(delay=600), await other.release()] == ["queued", "queued"]
    assert [each.id for each in await take_all(link)] == [other.id]


async def test_a_delayed_call_keeps_its_place_in_its_session(link):
    tool = Tool("mcp__s__t", "s", "stdio", "read", "guess", False, {"name": "t"})
    for name in ("first", "second", "third"):
        request = CallRequest(None, tool.name, {}, id=name)
        await submit(link, Submission(request, tool, encode_arguments({}, Limits()), QueueLimits(), "s"), None)
    [first] = await take_all(link, 4)
    await first.release(delay=600)
    await control.cancel(link, "third")  # which moves the session on, if it can
    assert await take_all(link, 4) == []
    await link.command(*changing(link.keys.record + "first", delayed_until=1))
    await link.command("ZADD", link.keys.open, 1, "first")
    assert [each.id for each in await take_all(link, 4)] == ["first"]


async def test_a_delayed_call_still_expires(link):
    await submit_some(link, 1, in_sessions=False)
    [call] = await take_all(link)
    await link.command(*changing(link.keys.record + call.id, deadline=1))
    await call.release(delay=600, note="its user must wait")
    assert await take_all(link) == []
    info = await records.read_info(link, call.id)
    assert (info.code, info.may_have_run) == ("expired", False)
    assert "its user must wait" in info.message
