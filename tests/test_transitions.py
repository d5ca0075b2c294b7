"""The scripts under any order of steps, with stale and repeated ones among them."""

import secrets
from contextlib import aclosing

import anyio
from hypothesis import given, settings
from hypothesis import strategies as st

from toolq_broker import calls, deliveries, streams
from toolq_broker.address import Address
from toolq_broker.link import Link
from toolq_core.arguments import encode_arguments
from toolq_core.errors import ServerError
from toolq_core.limits import Limits, QueueTerms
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
    "abandon",
    "cancel",
    "lapse",
    "sweep",
]


@settings(max_examples=400)
@given(st.booleans(), st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0, 3)), min_size=6, max_size=40))
def test_any_order_of_steps_keeps_the_guarantees(redis_server, repeatable, steps):
    anyio.run(play, Address.parse(redis_server.url, secrets.token_hex(6)), repeatable, steps)


async def play(address, repeatable, steps):
    tool = Tool("mcp__s__t", "s", "stdio", "read", "guess", repeatable, {"name": "t"})
    submission = calls.Submission("call", tool, encode_arguments({}, Limits()), QueueTerms())
    leases, taken, sent, answered, final = ["a.0"], [], set(), set(), None

    async with aclosing(Link(address)) as link:
        await link.run("heartbeat", lease=leases[-1], life_ms=60_000, opening=1)
        await link.command("HSET", link.keys.policy, "stamp", "current")
        await calls.submit(link, submission, None)
        for step, back in [*steps, ("lapse", 0), ("sweep", 0), ("take", 0), ("claim", 0), ("complete", 0)]:
            # Usually the latest holder acts, and sometimes an earlier one that doesn't know it was replaced.
            holder = taken[max(-1 - back // 2, -len(taken))] if taken else None
            match step:
                case "submit":
                    assert await calls.submit(link, submission, None) == ("call", False)
                case "take":
                    taken += (
                        await deliveries.take(link, leases[-1], "w", "s", deliveries.Wish(5), "current")
                    ).deliveries
                case "claim" if holder and await holder.claim(tool, "current"):
                    assert holder is taken[-1]
                    assert holder.lease == leases[-1]
                    sent.add(holder.turn)
                case "complete" if holder and holder.turn in sent:
                    answered.add(holder.turn)
                    await holder.complete(b'{"content":[],"turn":%d}' % holder.turn)
                case "fail" if holder:
                    await holder.fail(ServerError("no", may_have_run=holder.turn in sent), tool)
                case "release" if holder and holder.turn not in answered and await holder.release() == "queued":
                    sent.discard(holder.turn)
                case "abandon" if holder:
                    await holder.abandon("it died")
                case "cancel":
                    await calls.cancel(link, "call")
                case "lapse":
                    await link.command("ZADD", link.keys.leases, "XX", 1, leases[-1])
                    leases.append(f"a.{len(leases)}")
                    await link.run("heartbeat", lease=leases[-1], life_ms=60_000, opening=1)
                case "sweep":
                    while (await link.run("sweep"))[0]:
                        pass
            info = await calls.read_info(link, "call")
            assert info.attempt == len(sent) <= (3 if repeatable else 1)
            assert final in (None, info.state)
            final = info.state if info.state.final else None

        assert final
        if final == "completed":
            assert (await calls.read_result(link, "call")).raw["turn"] == taken[-1].turn
        assert len(await streams.latest(link, link.keys.audit, 10)) == 1
        assert await link.command("EXISTS", link.keys.open, *(link.keys.taken + lease for lease in leases)) == 0
        assert await link.command("HGET", link.keys.bytes, "open") is None
