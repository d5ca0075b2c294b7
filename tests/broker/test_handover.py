"""A lone call goes straight to a worker that stands by, and keeps every promise on that way."""

import asyncio
import re
import signal

import pytest

from tests.support.harness import puppet
from tests.support.relay import relayed_worker
from tests.support.stored import record_of, redis_of
from tests.support.waiting import until

ODD = {"text": "Zoë\n", "big": 2**70, "empty": []}
LANE_PUSH = re.compile(rb"[LR]PUSH \S+:lane:")


@pytest.fixture
def redis_server(tmp_path, redis_kind):
    with redis_kind(tmp_path) as server:
        yield server


def standing(fleet):
    return redis_of(fleet, "p").hkeys(f"{fleet.namespace}toolq:standby:p")


@pytest.mark.exhaustive
@pytest.mark.cluster_too
def test_lone_calls_touch_no_queue_unless_they_are_large_or_impatient(fleet):
    def pushes():
        return len([each for each in redis.slowlog_get(10_000) if LANE_PUSH.match(each["command"])])

    redis = redis_of(fleet, "p")
    redis.config_set("slowlog-max-len", 10_000)
    redis.config_set("slowlog-log-slower-than", 0)
    client = fleet.start({"p": puppet()}).client_of("Zoë")
    until(lambda: standing(fleet))
    for _ in range(3):
        assert client.call("mcp__p__echo", ODD, timeout=60).structured["arguments"] == ODD
    assert pushes() == 0
    client.call("mcp__p__echo", {"text": "x" * 20_000})
    client.call("mcp__p__echo", queue_timeout=19)
    assert pushes() == 2
    assert fleet.workers[0].stop() == 0
    assert standing(fleet) == []


@pytest.mark.exhaustive
def test_a_frozen_worker_holds_up_one_call_until_its_lease_ends(fleet):
    frozen = fleet.start({"p": puppet()}).workers[0]
    until(lambda: standing(fleet))
    frozen.send_signal(signal.SIGSTOP)
    calls = [fleet.client.submit("mcp__p__echo", {"tag": tag}) for tag in ("first", "second")]
    assert [record_of(redis_of(fleet, "p"), fleet, call.id).get("deliveries") for call in calls] == [1, None]
    fleet.start_worker()
    assert [call.result().is_error for call in calls] == [False, False]
    frozen.send_signal(signal.SIGCONT)
    until(lambda: "opening a new one" in frozen.log)
    assert frozen.stop() == 0
    assert (fleet.runs("first"), fleet.runs("second"), calls[0].info().attempt) == (1, 1, 1)


@pytest.mark.exhaustive
def test_a_dead_worker_is_handed_nothing(fleet):
    fleet.start({"p": puppet()})
    until(lambda: standing(fleet))
    fleet.workers[0].stop(signal.SIGKILL)
    redis = redis_of(fleet, "p")
    until(lambda: not redis.pubsub_channels("*:for-worker:*") + redis.pubsub_shardchannels("*:for-worker:*"))
    fleet.client.submit("mcp__p__echo")
    assert fleet.server("p")["queued"] == 1


async def test_a_call_whose_message_is_lost_goes_to_the_queue_and_runs_once(fleet):
    lost = []

    async def lose_it(reply):
        if b"for-worker" in reply and b"astray" in reply:
            lost.append(reply)
            raise ConnectionResetError

    async with relayed_worker(fleet, on_reply=lose_it):
        await asyncio.to_thread(until, lambda: standing(fleet))
        call = fleet.client.submit("mcp__p__echo", {"tag": "astray"})
        await asyncio.to_thread(call.result)
    assert (len(lost), fleet.runs("astray"), call.info().attempt) == (1, 1, 1)


def test_a_worker_that_has_no_slot_after_all_hands_the_call_back(fleet):
    fleet.start({"p": puppet(concurrency=1)})
    name = f"{fleet.namespace}toolq:standby:p"
    outdated = until(lambda: redis_of(fleet, "p").hgetall(name))
    fleet.hold("ahead")
    redis_of(fleet, "p").hset(name, mapping=outdated)
    call = fleet.client.submit("mcp__p__echo", {"tag": "behind"})
    until(lambda: fleet.server("p")["queued"] == 1)
    fleet.release("ahead")
    assert (call.result().is_error, fleet.runs("behind")) == (False, 1)
