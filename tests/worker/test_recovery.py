"""Workers that die, freeze and stop."""

import asyncio
import signal
import time

import pytest

import toolq
from tests.support.harness import puppet
from tests.support.waiting import PATIENCE, until
from tests.worker.test_reload import under_load
from toolq_broker.delivery import lease


def test_after_a_lost_machine_each_call_gets_the_end_that_is_true_to_it(fleet):
    (fleet.folder / "slow_hook.py").write_text(
        "import asyncio, os\n"
        "async def before(call):\n"
        "    if call.arguments['tag'] == 'unclaimed' and 'STALL' in os.environ: await asyncio.sleep(600)\n"
        "def setup(scope, config): scope.before(before)\n"
    )
    fleet.env["STALL"] = "1"
    fleet.start({"p": puppet()}, plugins=[{"use": "slow_hook:setup"}])
    unclaimed = fleet.client.submit("mcp__p__echo", {"tag": "unclaimed"})
    unsafe, safe = fleet.hold("unsafe"), fleet.hold("safe", "mcp__p__wait_safely")
    assert fleet.status()["workers"][0]["running"] == 3
    fleet.workers[0].lose_machine()
    fleet.registry.kill()  # workers recover one another
    del fleet.env["STALL"]
    fleet.start_worker()
    with pytest.raises(toolq.Interrupted) as caught:
        unsafe.result()
    fleet.release("safe")
    assert caught.value.may_have_run
    assert (safe.result().text, unclaimed.result().is_error) == ("released safe", False)
    assert [fleet.runs(tag) for tag in ("unclaimed", "unsafe", "safe")] == [1, 1, 2]

    fleet.release("unsafe")
    retried = unsafe.retry()
    assert (retried.result().text, retried.info().retry_of) == ("released unsafe", unsafe.id)
    assert (unsafe.retry().id, unsafe.state(), fleet.runs("unsafe")) == (retried.id, "interrupted", 2)


def test_a_frozen_worker_cant_overwrite_but_its_late_result_is_kept(fleet):
    frozen = fleet.start({"p": puppet(tools={"act": {"repeatable": True}})}).workers[0]
    unsafe = fleet.hold("unsafe")
    safe = fleet.client.submit("mcp__p__act", {"tag": "safe", "sleep": 3})
    until(lambda: fleet.runs("safe"))
    frozen.send_signal(signal.SIGSTOP)
    fleet.release("unsafe")
    other = fleet.start_worker()
    second_attempt = safe.result().text
    assert (unsafe.state(), unsafe.late_result(), safe.info().attempt) == ("interrupted", None, 2)
    frozen.send_signal(signal.SIGCONT)
    assert until(unsafe.late_result).text == "released unsafe"
    assert fleet.json("result", unsafe.id)["lateResult"]["content"][0]["text"] == "released unsafe"
    assert (unsafe.state(), safe.result().text, len(fleet.audit(safe.id))) == ("interrupted", second_attempt, 1)
    other.stop()
    assert not fleet.client.call("mcp__p__echo").is_error  # under a new lease


@pytest.mark.exhaustive
def test_a_long_call_is_never_redelivered(fleet):
    call = fleet.start({"p": puppet(queueTimeoutMs=3000)}, workers=2).hold("long", "mcp__p__wait_safely")
    time.sleep(lease.LIFE + 1)  # past its lease's life and its queue deadline
    fleet.release("long")
    assert (call.result().text, fleet.runs("long")) == ("released long", 1)


def test_sigterm_finishes_what_runs_and_leaves_the_rest_queued(fleet):
    worker = fleet.start({"p": puppet(concurrency=1)}).workers[0]
    running, waiting = fleet.hold("running"), fleet.client.submit("mcp__p__echo", {"tag": "waiting"})
    worker.terminate()
    fleet.wait_for_state("p", "draining")
    fleet.release("running")
    assert worker.wait(PATIENCE) == 0
    assert (running.state(), waiting.state(), fleet.runs("waiting")) == ("completed", "queued", 0)
    assert fleet.status()["workers"] == []


@pytest.mark.exhaustive
@pytest.mark.parametrize(("grace_ms", "signals"), [(200, 1), (600_000, 2)])
def test_past_the_grace_period_calls_are_handed_on_at_once(fleet, grace_ms, signals):
    worker = fleet.start({"p": puppet()}, drainTimeoutMs=grace_ms).workers[0]
    unsafe, safe = fleet.hold("unsafe"), fleet.hold("safe", "mcp__p__wait_safely")
    for _ in range(signals):
        worker.terminate()
        until(lambda: "Draining" in worker.log)
    assert worker.wait(PATIENCE) == 0
    assert (unsafe.state(), safe.state()) == ("interrupted", "queued")


@pytest.mark.exhaustive
def test_a_rolling_restart_under_load_fails_no_call(fleet):
    fleet.start({"p": puppet()}, workers=2)
    with under_load(fleet, "mcp__p__act", "mcp__p__act"):
        for worker in fleet.workers:
            assert worker.stop() == 0
            fleet.start_worker()
            fleet.wait_for("p", replicas=2)


@pytest.mark.exhaustive
def test_cancel_works_with_nothing_running(fleet):
    fleet.start({"p": puppet()})
    orphan = fleet.hold("orphan", "mcp__p__wait_safely")
    fleet.registry.stop(signal.SIGKILL)
    fleet.workers[0].lose_machine()
    queued = fleet.client.submit("mcp__p__echo", {"tag": "never"})
    assert orphan.cancel()
    assert fleet.run("cancel", queued.id).returncode == 0
    fleet.start_worker()
    assert not fleet.client.call("mcp__p__echo").is_error
    assert (orphan.state(), queued.state(), fleet.runs("orphan"), fleet.runs("never")) == (
        "cancelled",
        "cancelled",
        1,
        0,
    )


async def test_a_thousand_racing_submissions_make_one_call(running):
    async with running.async_client() as one, running.async_client() as two:
        results = await asyncio.gather(
            *(fleet.call("mcp__p__echo", {"tag": "raced", "n": 1}, key="race") for fleet in (one, two) * 500)
        )
        assert (len({result.call_id for result in results}), running.runs("raced")) == (1, 1)
        assert (await one.call("mcp__p__echo", {"n": 1, "tag": "raced"}, key="race")).call_id == results[0].call_id
        with pytest.raises(toolq.KeyConflict, match=results[0].call_id):
            await one.call("mcp__p__echo", {"tag": "raced", "n": 2}, key="race")
    async with running.async_client(agent="another") as other:
        assert (await other.call("mcp__p__echo", {"tag": "raced", "n": 1}, key="race")).call_id != results[0].call_id


def test_retrying_a_call_whose_key_was_used_again_runs_nothing_twice(fleet):
    fleet.start({"p": puppet(concurrency=1)}).hold("ahead")
    first = fleet.client.submit("mcp__p__echo", {"tag": "order"}, key="order")
    first.cancel()
    fleet.release("ahead")
    second = fleet.client.call("mcp__p__echo", {"tag": "order"}, key="order")
    assert (first.retry().result().call_id, fleet.runs("order")) == (second.call_id, 1)


def test_a_key_is_released_only_if_its_call_was_never_sent(running):
    with pytest.raises(toolq.InvalidArguments):
        running.client.call("mcp__p__typed", {}, key="unsent")
    assert not running.client.call("mcp__p__typed", {"count": 1}, key="unsent").is_error
    for _ in range(2):
        with pytest.raises(toolq.Timeout):
            running.client.call("mcp__p__wait", {"tag": "sent"}, key="sent", timeout=0.2)
    assert until(lambda: running.runs("sent")) == 1
