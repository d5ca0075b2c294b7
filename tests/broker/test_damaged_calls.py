"""A damaged record, a damaged index or a refused command costs no other call."""

import asyncio

import pytest

import toolq
from tests.support.harness import Fleet, puppet
from tests.support.stored import changing, kinds_of_key, on_each, record_key, redis_of
from tests.support.waiting import until

ECHO = "mcp__p__echo"
DAMAGES = {
    "garbage": lambda key: [("SET", key, b"\xc1 not a record")],
    "no record": lambda key: [("DEL", key)],
    "another type of key": lambda key: [("DEL", key), ("HSET", key, "a", "b")],
    "a field that scripts can't use": lambda key: [changing(key, deadline="soon")],
    "a field that workers can't use": lambda key: [changing(key, lineage=5)],
}


def damage(fleet, call, kind):
    for command in DAMAGES[kind](record_key(fleet, call.id)):
        redis_of(fleet, "p").execute_command(*command)


def assert_counts_are_right(fleet):
    until(lambda: not {"open", "open-counts", "lane", "queue", "taken"} & kinds_of_key(fleet))
    assert fleet.server("p")["queued"] == fleet.status()["storage"]["bytes"]["open"] == 0


@pytest.mark.parametrize("kind", DAMAGES)
def test_a_damaged_call_is_set_aside_and_its_neighbours_run(running, kind):
    running.set_paused("server", "p", True)
    before, broken, after = (running.client.submit(ECHO, {"tag": f"{kind} {number}"}) for number in range(3))
    damage(running, broken, kind)
    running.set_paused("server", "p", False)

    assert not before.result().is_error
    assert not after.result().is_error
    with pytest.raises(toolq.Interrupted, match="damaged"):
        broken.result()
    assert running.runs(f"{kind} 1") == 0
    assert_counts_are_right(running)
    assert broken.id in [call.id for call in running.client.calls(state="interrupted")]


def test_a_call_that_is_set_aside_keeps_what_can_be_read_of_it(running):
    running.set_paused("server", "p", True)
    call = running.client_of("zoë").submit(ECHO, {"text": "x" * 5000})
    damage(running, call, "a field that workers can't use")
    running.set_paused("server", "p", False)
    until(lambda: running.audit(call.id, agent="zoë"))
    assert call.retry().result().structured["arguments"] == {"text": "x" * 5000}


def test_an_operator_is_shown_a_damaged_call(fleet):
    call = fleet.start({"p": puppet()}).hold("running")
    damage(fleet, call, "garbage")
    fleet.release("running")
    until(lambda: fleet.status()["damage"])
    assert call.id in fleet.run("doctor").stdout
    assert call.id in fleet.run("status").stdout


@pytest.mark.exhaustive
@pytest.mark.parametrize("is_waiting", [True, False], ids=["a call that waits", "a later call"])
def test_a_session_goes_on_after_its_running_call_is_damaged(fleet, is_waiting):
    broken = fleet.start({"p": puppet(sessions=True)}).hold("broken", session="s")
    waiting = is_waiting and fleet.client.submit(ECHO, session="s")
    damage(fleet, broken, "garbage")
    fleet.release("broken")
    until(lambda: fleet.audit(broken.id))
    assert not (waiting or fleet.client.submit(ECHO, session="s")).result().is_error
    until(lambda: fleet.status()["workers"][0]["running"] == 0)


def test_an_ended_call_that_is_found_damaged_is_shown(running):
    call = running.client.get(running.client.call(ECHO).call_id)
    damage(running, call, "garbage")
    with pytest.raises(toolq.Interrupted, match="toolq doctor"):
        call.result()
    assert running.status()["damage"][-1]["subject"] == f"call {call.id}"


@pytest.mark.exhaustive
def test_a_dead_workers_calls_are_recovered_beside_a_damaged_one(fleet):
    fleet.start({"p": puppet()})
    broken, sound = fleet.hold("broken"), fleet.hold("sound", "mcp__p__wait_safely")
    damage(fleet, broken, "garbage")
    fleet.workers[0].kill()
    fleet.start_worker()
    until(lambda: fleet.runs("sound") == 2)
    fleet.release("sound")

    assert sound.result().text == "released sound"
    assert_counts_are_right(fleet)
    assert broken.state() == "interrupted"


@pytest.mark.parametrize("command", [("DEL",), ("SET", "text"), ("HSET", "calls", "-7")], ids=lambda words: words[0])
def test_the_counts_mend_themselves(running, command):
    running.set_paused("server", "p", True)
    calls = [running.client.submit(ECHO) for _ in range(5)]
    counts = f"{running.namespace}toolq:open-counts"
    redis_of(running, "p").execute_command(command[0], counts, *command[1:])

    until(lambda: running.server("p")["queued"] == 5 and redis_of(running, "p").hget(counts, "calls") == b"5")
    running.set_paused("server", "p", False)
    assert all(call.result() for call in calls)
    assert_counts_are_right(running)


async def test_a_request_that_raises_fails_alone_in_its_batch(fleet):
    fleet.start({"p": puppet()})
    redis_of(fleet, "p").rpush(f"{fleet.namespace}toolq:idempotency", "not a hash")
    async with fleet.async_client() as client:
        await client.tools()
        calls = (client.call(ECHO, key="k" if number == 5 else None) for number in range(10))
        outcomes = await asyncio.gather(*calls, return_exceptions=True)
    assert list(map(type, outcomes)) == [toolq.Result] * 5 + [toolq.BrokerUnavailable] + [toolq.Result] * 4
    assert_counts_are_right(fleet)


async def test_calls_run_for_a_redis_user_without_channel_rights(tmp_path, redis_kind):
    with redis_kind(tmp_path) as server, Fleet(tmp_path, server) as fleet:
        on_each(server, "ACL", "SETUSER", "default", "resetchannels")
        async with fleet.start({"p": puppet()}).async_client() as client:
            results = await asyncio.gather(*(client.call(ECHO, {"n": number}) for number in range(20)))
        assert [result.structured["arguments"]["n"] for result in results] == list(range(20))
        assert_counts_are_right(fleet)
