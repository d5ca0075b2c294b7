"""Any order of a parent's and its steps' transitions loses no wake-up, and leaves nothing behind."""

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.support.harness import SECRET_KEY
from tests.support.stored import on_one_link
from toolq_broker.calls import control
from toolq_broker.calls.record import read_record
from toolq_broker.calls.submit import AsStep, Submission, submit
from toolq_broker.credentials.keyring import Keyring
from toolq_broker.delivery import deliveries
from toolq_broker.delivery.checkpoints import Checkpoint, Checkpoints
from toolq_broker.storage.usage import read_usage
from toolq_core.arguments import encode_arguments
from toolq_core.calls import CallRequest, step_id
from toolq_core.limits import Limits, QueueLimits
from toolq_core.tools import Tool

TOOL = Tool("mcp__s__t", "s", "stdio", "read", "guess", False, {"name": "t"})
KEYRING = Keyring([SECRET_KEY])
MOVES = ["claim", "begin a step", "end a step", "wait"] * 2 + ["lapse", "release"]


@pytest.fixture(scope="module")
def run_example(redis_server):
    with on_one_link(redis_server, play) as run:
        yield run


@settings(max_examples=60)
@given(st.lists(st.sampled_from(MOVES), min_size=5, max_size=20))
@example(["begin a step", "end a step", "wait"])
@example(["begin a step", "end a step", "lapse", "wait"])
@example(["begin a step", "wait", "end a step", "claim", "lapse"])
def test_a_parent_never_waits_for_a_step_that_has_ended(run_example, moves):
    run_example(moves)


class Family:
    def __init__(self, link):
        self.link, self.leases, self.holder = link, 0, None
        self.is_held = False
        self.steps, self.ended, self.seen = 0, 0, 0  # steps end in their order

    async def submit(self, call_id, parent=None, as_step=None):
        request = CallRequest(None, TOOL.name, {}, id=call_id, parent=parent)
        submission = Submission(request, TOOL, encode_arguments({}, Limits()), QueueLimits(), as_step=as_step)
        await submit(self.link, submission, None)

    def id_of(self, number):
        return step_id("parent", self.holder.record.created, number)

    @property
    def checkpoint(self):
        return Checkpoint(b"so far", self.steps, range(1, self.steps + 1))

    async def move(self, name):
        """A worker that has lost the parent goes on trying."""
        match name:
            case "claim":
                taken = await deliveries.take(self.link, f"a.{self.leases}", "w", "s", deliveries.Capacity(99), "now")
                for holder in (each for each in taken.deliveries if each.id == "parent"):
                    assert await holder.claim(TOOL, "now", is_resumable=True)
                    self.holder, self.seen, self.is_held = holder, self.ended, True
            case "begin a step":
                self.steps += 1
                if saved_at := await Checkpoints(self.holder, KEYRING).save(self.checkpoint):
                    await self.submit(self.id_of(self.steps), "parent", AsStep(saved_at, False, 0))
                else:
                    self.steps -= 1
            case "end a step" if self.ended < self.steps:
                self.ended += 1
                await control.cancel(self.link, self.id_of(self.ended))
            case "wait":
                # Given a state, a worker lets go of the steps whose outcomes it believes to be saved.
                assert bool(await Checkpoints(self.holder, KEYRING).suspend(self.checkpoint, 60)) == self.is_held
            case "release":
                await self.holder.release()
            case "lapse":
                await self.link.command("ZADD", self.link.keys.leases, "XX", 0, f"a.{self.leases}")
                self.leases += 1
                await self.link.run("delivery/heartbeat", lease=f"a.{self.leases}", life_ms=60_000, is_new=1)
                while (await self.link.run("maintenance/sweep"))[0]:
                    pass
        self.is_held &= name not in ("wait", "release", "lapse")


async def play(link, moves):
    family = Family(link)
    await link.command("HSET", link.keys.policy, "stamp", "now")
    await family.submit("parent")
    for name in ["lapse", "claim", *moves]:
        await family.move(name)
        parent = await read_record(link, "parent")
        assert parent.state != "waiting" or family.ended == family.seen
        assert parent.attempt or not family.steps  # its caller is told that it may have run
    await control.cancel(link, "parent")
    await link.run("maintenance/outbox_sent", id="parent")
    assert (await read_usage(link)).bytes["open"] == 0
    assert not await link.command(
        "EXISTS", link.keys.open, link.keys.outbox, link.keys.payload_key("parent", "checkpoint")
    )
