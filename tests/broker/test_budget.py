"""One budget for all that toolq stores, and the shares of it that can't be evicted."""

import asyncio
import itertools
from contextlib import suppress

import pytest

import toolq
from benchmarks.contenders import echo_entry
from tests.support.harness import Fleet, puppet
from tests.support.matrix import exhaustive
from tests.support.mcp_over_http import Wire
from tests.support.producers import producer
from tests.support.stored import budget_for, bytes_in_redis, redis_of
from tests.support.waiting import until

ECHO, MB = "mcp__p__echo", 1_000_000


@pytest.fixture
def redis_server(tmp_path, redis_kind):
    """The smallest that toolq supports."""
    with redis_kind(tmp_path, "--maxmemory", "24mb") as server:
        yield server


def start(fleet, server, budget=None):
    fleet.start({"p": server}, retention={"maxBytes": budget_for(fleet, budget)} if budget else {})
    until(lambda: fleet.status()["storage"]["budget"] == budget_for(fleet, budget or 12 * 2**20))
    return fleet


def stored(fleet):
    return fleet.status()["storage"]["bytes"]


async def make_calls(fleet, count, *, text="hello", keys=None, agent=None):
    async def keep_calling():
        for _ in numbers:
            await client.call(ECHO, {"text": text}, key=keys and str(next(keys)))

    numbers = iter(range(count))
    async with fleet.async_client(agent=agent) as client:
        for outcome in await asyncio.gather(*(keep_calling() for _ in range(128)), return_exceptions=True):
            if outcome:
                raise outcome


@pytest.mark.exhaustive
async def test_plain_calls_go_on_in_a_small_redis_with_default_settings(fleet):
    await make_calls(start(fleet, echo_entry()), 40_000)  # without eviction they would take 40 MB
    memory = redis_of(fleet, "p").info("memory")
    assert memory["used_memory"] - memory["used_memory_startup"] < 15 * 2**20  # a Cluster's node starts with more


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "traffic",
    [{"count": 8000, "keys": itertools.count()}, *exhaustive({"count": 8000}, {"count": 800, "text": "x" * 10_000})],
    ids=["keyed", "plain", "large"],
)
async def test_what_toolq_counts_is_what_redis_reports(fleet, traffic):
    await make_calls(start(fleet, echo_entry(), 4 * MB), **traffic)
    counted = sum(stored(fleet).values())
    assert 3.5 * MB < counted <= budget_for(fleet, 4 * MB)
    assert counted == pytest.approx(bytes_in_redis(fleet), rel=0.15)


@pytest.mark.exhaustive
async def test_queued_calls_are_counted_as_redis_reports_them(fleet):
    start(fleet, echo_entry()).run("pause", "p")
    async with fleet.async_client() as client:
        await asyncio.gather(*(client.submit(ECHO, {"text": f"hello {number}"}) for number in range(5000)))
    assert sum(stored(fleet).values()) == pytest.approx(bytes_in_redis(fleet), rel=0.15)


def fill_with_open_calls(client):
    """Returns how many were accepted."""
    accepted = []
    with pytest.raises(toolq.Overloaded, match=r"retention\.maxBytes"):
        accepted.extend(client.submit(ECHO, {"padding": "x" * 40_000}) for _ in range(100))
    return len(accepted)


def test_an_agents_open_calls_leave_room_for_anothers(fleet):
    start(fleet, puppet(), MB).run("pause", "p")
    assert fill_with_open_calls(fleet.client_of("first")) >= 12
    assert fill_with_open_calls(fleet.client_of("second")) >= 1
    assert stored(fleet)["open"] < 0.8 * MB


def test_calls_are_accepted_again_once_the_open_ones_end(fleet):
    start(fleet, puppet(), MB).run("pause", "p")
    fill_with_open_calls(fleet.client)
    fleet.run("resume", "p")
    until(lambda: not stored(fleet)["open"])
    assert not fleet.client.call(ECHO, {"padding": "x" * 40_000}).is_error


@pytest.fixture(scope="module")
async def full_of_keys(tmp_path_factory, redis_kind):
    """A fleet in which the agent `busy` has used all the keys that it may."""
    folder = tmp_path_factory.mktemp("keys")
    with redis_kind(folder) as server, Fleet(folder, server) as fleet:
        with pytest.raises(toolq.Overloaded):
            await make_calls(start(fleet, echo_entry(), MB), 10_000, keys=itertools.count(), agent="busy")
        with suppress(toolq.Overloaded):
            for number in range(1000):
                fleet.client_of("busy").call(ECHO, {"text": "hello"}, key=f"last {number}")
        yield fleet
        fleet.check_logs()


async def test_a_new_key_is_refused_with_the_setting_to_raise(full_of_keys):
    with pytest.raises(toolq.Overloaded, match=r"Idempotency keys .* retention\.maxBytes") as caught:
        full_of_keys.client_of("busy").call(ECHO, {"text": "hello"}, key="new")
    assert not caught.value.may_have_run


async def test_unkeyed_calls_go_on_while_the_keys_are_full(full_of_keys):
    await make_calls(full_of_keys, 3000, agent="busy")
    assert sum(stored(full_of_keys).values()) <= budget_for(full_of_keys, MB)


async def test_an_old_key_holds_while_the_keys_are_full(full_of_keys):
    with pytest.raises(toolq.KeyConflict):
        full_of_keys.client_of("busy").call(ECHO, {"text": "another"}, key="0")


async def test_one_agent_cant_use_up_the_keys(full_of_keys):
    assert full_of_keys.client_of("quiet").call(ECHO, {"text": "hello"}, key="new").text == "hello"


@pytest.mark.parametrize("command", ["doctor", "status"])
async def test_an_operator_is_warned_of_full_keys(full_of_keys, command):
    said = " ".join(full_of_keys.run(command).stdout.split())
    assert "Idempotency keys take 9" in said
    assert "Raise retention.maxBytes" in said


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.plain_only("on a Cluster, messages fill the Redis of Celery, and not that of the calls")
def test_large_celery_messages_that_have_filled_redis_all_end(fleet, redis_server, collect_celerys_sockets):
    arguments = [ECHO, {"text": "x" * 400_000}]
    with producer(fleet) as app:
        ids = [app.send_task("toolq.call", arguments, queue="toolq.p", ignore_result=True).id for _ in range(20)]
    redis_server.client.config_set("maxmemory", 10 * MB)
    fleet.start({"p": echo_entry()})
    until(lambda: all(fleet.audit(call_id) for call_id in ids))


def test_doctor_says_that_other_data_fills_redis(fleet):
    start(fleet, puppet())
    redis_of(fleet, "p").setrange(f"{fleet.namespace}another program's", 11 * MB, "x")
    redis_of(fleet, "p").config_set("maxmemory", 10 * MB)
    doctor = fleet.run("doctor")
    assert doctor.returncode == 1
    assert "so it refuses new calls" in " ".join(doctor.stdout.split())


@pytest.mark.exhaustive
@pytest.mark.parametrize("script", [{}, {"revision": "2026-07-28"}], ids=["a 2025 server", "a 2026 server"])
def test_a_question_that_has_no_room_is_refused_aloud(fleet, script):
    gateway = start(fleet, puppet(script=script), 600_000).start_gateway()
    form = {"message": "x" * 240_000, "requestedSchema": {"type": "object", "properties": {}}}
    with Wire(f"{gateway.url}/mcp", revision="2025-11-25", capabilities={"elicitation": {}}) as wire:
        result = wire.call("mcp__p__act", {"question": {"method": "elicitation/create", "params": form}})
    assert "raise retention.maxBytes" in result["content"][0]["text"]
