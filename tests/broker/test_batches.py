"""The scripts on batches of calls, with requests that raise and with damage among them."""

import asyncio
from collections import Counter
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.stored import on_one_link
from toolq_broker.calls import control, records
from toolq_broker.calls.record import read_record
from toolq_broker.calls.submit import Submission, submit
from toolq_broker.delivery import deliveries
from toolq_broker.operate import audit
from toolq_broker.storage.usage import read_usage
from toolq_core.arguments import encode_arguments
from toolq_core.calls import CallOptions, CallRequest
from toolq_core.errors import BrokerUnavailable, Interrupted, KeyConflict, ServerError
from toolq_core.limits import Limits, QueueLimits
from toolq_core.tools import Tool

TOOL = Tool("mcp__s__t", "s", "stdio", "read", "guess", False, {"name": "t"})
IDS = [f"call-{number}" for number in range(8)]
STEPS = ["take", "claim"] * 2 + ["submit", "complete", "fail", "release", "cancel", "hold", "approve", "lapse"]
SOME_CALLS = st.sets(st.sampled_from(IDS), min_size=3)
# What goes wrong beside a step. None is the most likely.
FAULTS = st.sampled_from([None] * 4 + ["raise", "raise", "record", "counts", "index"])


@pytest.fixture(scope="module")
def run_example(redis_server):
    with on_one_link(redis_server, play) as run:
        yield run


@settings(max_examples=120)
@given(st.lists(st.tuples(st.sampled_from(STEPS), SOME_CALLS, FAULTS), min_size=5, max_size=25))
def test_any_batches_with_faults_keep_the_guarantees_and_the_counts(run_example, steps):
    run_example(steps)


def submission(call_id):
    """The calls differ in their agent, their user and their size, and some have a key or a session."""
    number = IDS.index(call_id)
    options = CallOptions(
        key=call_id if number % 3 == 0 else None, user=[None, None, "ann", "ann", "ann", "bob", "bob", None][number]
    )
    request = CallRequest(f"agent {number % 2}", TOOL.name, {}, options, id=call_id)
    arguments = encode_arguments({"text": "x" * 400 * number}, Limits())
    return Submission(request, TOOL, arguments, QueueLimits(), session="s" if number in (2, 4) else None)


class Play:
    def __init__(self, link):
        self.link, self.lease = link, None
        self.holders, self.sent, self.damaged, self.submitted = {}, Counter(), set(), set()

    async def step(self, name, ids, fault=None):
        if name == "lapse":
            await self.lapse()
        elif name == "take":
            taken = await deliveries.take(self.link, self.lease, "w", "s", deliveries.Capacity(len(ids), 1), "current")
            self.holders.update({each.id: each for each in taken.deliveries})
        else:
            requests = [self.request(name, call_id) for call_id in sorted(ids)]
            if fault == "raise":
                requests.insert(1, self.raising_request(name, min(ids)))
            await asyncio.gather(*requests)

    async def request(self, name, call_id):
        holder = self.holders.get(call_id)
        match name:
            case "submit":
                self.submitted.add(call_id)
                # A damaged record can't show that it is the same call.
                with suppress(*[Interrupted, KeyConflict] * (call_id in self.damaged)):
                    await submit(self.link, submission(call_id), None)
            case "cancel" if call_id in self.submitted:
                await control.cancel(self.link, call_id)
            case "approve" if call_id in self.submitted - self.damaged:
                await control.decide(self.link, call_id, approve=True, by="someone")
            case "claim" if holder and await holder.claim(TOOL, "current"):
                self.sent[call_id, holder.record.deliveries] = 1
            case "complete" if holder and self.sent[call_id, holder.record.deliveries]:
                await holder.complete(b'{"content":[]}', is_error=False)
            case "fail" if holder:
                await holder.fail(ServerError("no", may_have_run=True), TOOL)
            case "release" if holder and not self.sent[call_id, holder.record.deliveries]:
                await holder.release()
            case "hold" if holder:
                await holder.hold(TOOL, encode_arguments({"text": "y" * 2000}, Limits()), 60_000)

    async def raising_request(self, name, call_id):
        """Lacks a field, so that the step's script raises halfway through it."""
        if name == "submit":
            with pytest.raises(BrokerUnavailable, match=r"\.lua:"):
                await self.link.run("calls/submit", id="raises", call={"server": "s", "tool": "t"})
        elif holder := self.holders.get(call_id):
            fields = {"id": call_id, "lease": holder.record.lease, "delivery": holder.record.deliveries}
            script = "delivery/hold" if name == "hold" else "delivery/finish"
            request = self.link.run(script, **fields, code="server_error", arguments=b"z" * 2000)
            await asyncio.gather(request, return_exceptions=True)  # a stale one returns before it gets that far

    async def damage(self, fault, call_id):
        link = self.link
        if fault == "record" and await link.command("ZSCORE", link.keys.open, call_id):
            self.damaged.add(call_id)
            await link.command("SET", link.keys.record + call_id, "garbage")
        elif fault == "counts":
            await link.command("SET", link.keys.open_counts, "garbage")
        elif fault == "index":
            await link.command("SET", link.keys.taken + self.lease, "garbage")

    async def lapse(self):
        if self.lease:
            await self.link.command("ZADD", self.link.keys.leases, "XX", 0, self.lease)
        self.lease = f"a.{int(self.lease[2:]) + 1}" if self.lease else "a.0"
        await self.link.run("delivery/heartbeat", lease=self.lease, life_ms=60_000, is_new=1)
        await self.tend()

    async def tend(self):
        while (await self.link.run("maintenance/sweep"))[0] | await self.link.run("maintenance/mend"):
            pass

    async def check_counts(self):
        """Against the records, which are the truth."""
        found = [await read_record(self.link, call_id) for call_id in self.submitted]
        open_calls = [record for record in found if not record.state.final]
        expected = Counter()
        for record in open_calls:
            for users in ("", "\t", f"\t{record.user}") if record.user else ("",):
                expected[f"calls\t{record.agent}{users}"] += 1
                expected[f"running\ts\t{record.agent}{users}"] += bool(record.lease)
        expected += Counter(calls=len(open_calls), keys=sum(bool(record.key) for record in open_calls))
        counts = await self.link.read_hash(self.link.keys.open_counts)
        assert {name: int(count) for name, count in counts.items() if name[:4] in ("call", "runn", "keys")} == expected

    async def bring_all_due(self):
        """Time would do this, and it is how the sweep finds a call that no index leads to."""
        for call_id in await self.link.command("ZRANGE", self.link.keys.open, 0, -1):
            if call_id.decode() in self.damaged or (await read_record(self.link, call_id.decode())).lease:
                await self.link.command("ZADD", self.link.keys.open, "XX", 0, call_id)
        await self.tend()


async def play(link, steps):
    game, is_undamaged = Play(link), True
    await link.command("HSET", link.keys.policy, "stamp", "current")
    await game.lapse()
    for name, ids, fault in [("submit", IDS[:5], None), ("take", IDS[:3], None), *steps]:
        await game.damage(fault, min(ids))
        await game.step(name, ids, fault)
        if is_undamaged := is_undamaged and fault in (None, "raise"):
            await game.check_counts()
    await game.lapse()
    await game.bring_all_due()
    await game.check_counts()
    for name in ["approve", "take", "claim", "complete"] * 3:
        await game.step(name, IDS)
    await game.tend()

    states = {call_id: (await records.read_info(link, call_id)).state for call_id in game.submitted}
    assert all(state.final for state in states.values()), states
    assert {states[call_id] for call_id in game.damaged} <= {"interrupted"}
    assert max(Counter(call_id for call_id, _ in game.sent).values(), default=1) == 1
    assert sorted([each["id"] async for each in audit.read(link) if each["type"] == "call"]) == sorted(states)
    assert (await read_usage(link)).bytes["open"] == 0
    assert await link.command("EXISTS", link.keys.open, link.keys.held, link.keys.record + "raises") == 0
