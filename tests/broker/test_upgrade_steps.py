"""The upgrade from format 1 under stress: killed, run by many at once, on a full Redis, and beside an old client."""

import asyncio
import itertools
import json
from contextlib import aclosing, asynccontextmanager, suppress

import pytest

import toolq
from tests.formats import old_fleet as old
from tests.formats import snapshot
from tests.formats.old_fleet import Refused, old_fleet
from tests.support.harness import DURABLE, ROOT
from tests.support.matrix import exhaustive
from tests.support.programs import redis_program
from tests.support.waiting import until
from toolq_broker.calls import records
from toolq_broker.redis.address import Address
from toolq_broker.redis.formats import Upgrader
from toolq_broker.redis.link import Link
from toolq_broker.storage.usage import read_damage, read_usage
from toolq_broker.upgrade.steps import OldProcesses, steps

pytestmark = pytest.mark.anyio

# The sizes of the other kinds depend on what Redis happens to allocate.
COUNTED_EXACTLY = ("keys", "audit", "events")


class Saved:
    """What the old release left in Redis, for each test to start from."""

    def __init__(self, folder):
        with old_fleet(folder) as fleet:
            old.fill(fleet)
            redis, self.ids, self.infos = fleet.redis.client, fleet.ids, fleet.old_infos
            # So that no test waits for the killed worker's lease.
            redis.zadd("toolq:leases", dict.fromkeys(redis.zrange("toolq:leases", 0, -1), 0))
            # Only a worker that comes back from the dead stores one of these.
            self.late_result = b'{"content":[{"type":"text","text":"%b"}]}' % (b"x" * old.LARGE_ARGUMENT)
            redis.hset(f"toolq:call:{self.ids['interrupted']}", "late_result", self.late_result)
            # What expires within minutes would differ from one test to the next.
            lasting = [name for name in redis.scan_iter() if not 0 <= redis.ttl(name) < 1000]
            self._commands = [command for name in lasting for command in snapshot.commands_for(redis, name)]

    def restore(self, redis):
        with redis.client.pipeline(transaction=False) as pipeline:
            pipeline.flushall()
            for command in self._commands:
                pipeline.execute_command(*command)
            pipeline.execute()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return Saved(tmp_path_factory.mktemp("saved"))


@pytest.fixture
def fleet(tmp_path, saved):
    with old_fleet(tmp_path) as fleet:
        saved.restore(fleet.redis)
        fleet.configure(old.SERVERS, **old.SETTINGS)
        yield fleet


@pytest.fixture(scope="module")
async def undisturbed(tmp_path_factory, saved):
    with old_fleet(tmp_path_factory.mktemp("undisturbed")) as fleet:
        saved.restore(fleet.redis)
        return await contents(fleet, saved)


@asynccontextmanager
async def upgrading(fleet):
    """A process's steps. Leaving the context drops its connection, which is all that Redis sees of a kill."""
    address = Address.parse(fleet.url)
    connection = await address.connect()
    try:
        async with aclosing(steps(Upgrader(connection, address))) as each_step:
            yield each_step
    finally:
        connection.abort()
        await connection.closed.wait()


async def take(each_step, count=1):
    """Returns False if the upgrade ended first."""
    try:
        for _ in range(count):
            await anext(each_step)
    except StopAsyncIteration:
        return False
    return True


async def contents(fleet, saved, url=None):
    """Finishes the upgrade, and returns all that should be the same however that went."""
    redis, ids = fleet.redis.client, sorted(saved.infos)
    async with aclosing(Link(Address.parse(url or fleet.url))) as link:
        found = {
            "damage": await read_damage(link),
            "calls": await records.read_infos(link, ids),
            "arguments": await asyncio.gather(*(records.read_arguments(link, each) for each in ids)),
            "outcomes": await asyncio.gather(*(records.read_outcome(link, each) for each in ids)),
            "late result": (await records.read_late_result(link, saved.ids["interrupted"])).content,
            "bytes": {kind: size for kind, size in (await read_usage(link)).bytes.items() if kind in COUNTED_EXACTLY},
        }
    names = sorted(redis.keys())
    ordered = [name for name in names if name.startswith((b"toolq:lane:", b"toolq:session-calls:", b"toolq."))]
    return found | {
        "names": names,
        "order": [redis.lrange(name, 0, -1) for name in ordered],
        "keys": redis.hgetall("toolq:idempotency"),
        "open": sorted(redis.zrange("toolq:open", 0, -1)),
        "counts": {name: count for name, count in redis.hgetall("toolq:open-counts").items() if b"bytes" not in name},
    }


def differences(found, expected):
    """By name only, since pytest would take minutes to compare megabytes line by line."""
    return [name for name in expected if found[name] != expected[name]]


async def test_an_undisturbed_upgrade_keeps_every_call_and_nothing_of_the_old_layout(undisturbed, saved):
    assert {info.id: info.state for info in undisturbed["calls"]} == {
        call_id: info["state"] for call_id, info in saved.infos.items()
    }
    assert undisturbed["late result"] == [{"type": "text", "text": "x" * old.LARGE_ARGUMENT}]
    kinds = {name.decode().split(":")[1] for name in undisturbed["names"] if name.startswith(b"toolq:")}
    old_kinds = {"call", "key", "keys", "ended", "finished", "bytes", "pending", "parked", "revoked", "turns"}
    assert (kinds & {*old_kinds, "staged", "upgrade"}, undisturbed["damage"]) == (set(), [])


async def test_a_kill_after_any_step_changes_nothing(fleet, saved, undisturbed):
    for count in itertools.count(1):
        saved.restore(fleet.redis)
        async with upgrading(fleet) as each_step:
            if not await take(each_step, count):
                break
        assert differences(await contents(fleet, saved), undisturbed) == [], f"killed after {count} steps"
    assert count > 20


@pytest.mark.parametrize("program", ["redis-7.0", *exhaustive("redis-8", "valkey")])
async def test_several_processes_at_once_change_nothing(tmp_path, saved, undisturbed, program):
    async def process():
        async with upgrading(fleet) as each_step:
            while await take(each_step):
                pass

    with old_fleet(tmp_path, program=redis_program(program)) as fleet:
        saved.restore(fleet.redis)
        await asyncio.gather(*(process() for _ in range(5)))
        assert differences(await contents(fleet, saved), undisturbed) == []


@pytest.mark.parametrize("lead", [1, *exhaustive(2, 3)])
async def test_a_process_that_acts_on_what_it_read_before_anothers_steps_changes_nothing(
    fleet, saved, undisturbed, lead
):
    async with upgrading(fleet) as slow, upgrading(fleet) as fast:
        while await take(slow) and await take(fast, lead):
            pass
        while await take(slow):
            pass
    assert differences(await contents(fleet, saved), undisturbed) == []


async def test_it_gives_old_workers_time_to_return_from_an_outage_of_redis(fleet):
    redis = fleet.redis.client
    [lease] = redis.zrange("toolq:leases", 0, -1)
    redis.zadd("toolq:leases", {lease: 1})  # it ran out while Redis was down
    async with upgrading(fleet) as each_step:
        assert await anext(each_step) == OldProcesses(workers=0, registries=0)
        redis.zadd("toolq:leases", {lease: "+inf"})
        assert await anext(each_step) == OldProcesses(workers=1, registries=0)


async def test_a_restart_of_redis_in_the_middle_of_a_scan_skips_no_call(tmp_path, saved):
    with old_fleet(tmp_path, *DURABLE) as fleet:
        saved.restore(fleet.redis)
        redis, delayed, copies = fleet.redis.client, saved.ids["delayed"], [f"copy-{at}" for at in range(4000)]
        with redis.pipeline() as pipeline:
            for copy in copies:
                pipeline.copy(f"toolq:call:{delayed}", f"toolq:call:{copy}")
            pipeline.zadd("toolq:open", dict.fromkeys(copies, redis.zscore("toolq:open", delayed))).execute()
        async with upgrading(fleet) as each_step:
            while len(redis.keys("toolq:record:copy-*")) < len(copies) / 2:
                assert await take(each_step)
        fleet.redis.kill()
        fleet.redis.start()
        assert len(fleet.client.calls(state="scheduled", limit=None)) == len(copies) + 1


async def test_a_redis_that_stays_full_changes_nothing(fleet, saved, undisturbed):
    fleet.redis.client.config_set("maxmemory", 1)
    assert differences(await contents(fleet, saved), undisturbed) == []


async def tidy(link):
    await link.run("storage/tidy")


@pytest.mark.exhaustive
def test_a_fleet_on_a_redis_at_its_maxmemory_runs_what_was_queued_and_evicts_nothing(fleet, saved):
    redis = fleet.redis.client
    redis.zadd("toolq:pauses", {"server q": 0})
    # The results are past the time for which one of over half the budget would be kept.
    for member, ended_ms in redis.zrange("toolq:ended", 0, -1, withscores=True):
        redis.zadd("toolq:ended", {member: ended_ms - 60_000})
    redis.hset("toolq:retention", "max_bytes", 2_000_000)
    redis.config_set("maxmemory", redis.info("memory")["used_memory"] - 100_000)
    audited = redis.xrange("toolq:audit")

    fleet.start_worker(), fleet.start_registry()

    assert not fleet.client.get(saved.ids["last"]).result().is_error
    until(lambda: fleet.on_link(read_usage).budget != 2_000_000)  # the registry's: half of maxmemory
    usage = fleet.on_link(read_usage)
    assert sum(usage.bytes.values()) > usage.budget
    fleet.on_link(tidy)
    assert {info.id for info in fleet.client.calls(limit=None)} >= saved.infos.keys()
    assert redis.xrange("toolq:audit", count=len(audited)) == audited


async def test_the_manuals_acl_allows_it(fleet, saved, undisturbed):
    [rule] = [line for line in (ROOT / "docs/security.md").read_text().splitlines() if line.startswith("user toolq ")]
    rights = rule.replace("~team:*", "~toolq[:.]* ~celery-task-meta-*").split()[1:]
    fleet.redis.client.execute_command("ACL", "SETUSER", *rights)
    found = await contents(fleet, saved, fleet.url.replace("//", "//toolq:PASSWORD@"))
    assert differences(found, undisturbed) == []


@pytest.mark.parametrize("command", ["rename", *exhaustive("hstrlen", "persist", "lindex", "scan")])
async def test_a_refused_command_stops_it_and_loses_nothing(fleet, saved, undisturbed, command):
    fleet.redis.client.execute_command("ACL", "SETUSER", "default", f"-{command}")
    with pytest.raises(toolq.BrokerUnavailable, match=r"The upgrade of Redis at \S+ has stopped"):
        await contents(fleet, saved)
    fleet.redis.client.execute_command("ACL", "SETUSER", "default", f"+{command}")
    assert differences(await contents(fleet, saved), undisturbed) == []


def test_calls_and_keys_are_forgotten_when_they_would_have_been(fleet, saved):
    redis, day_ms = fleet.redis.client, 86_400_000
    for member, ended_ms in redis.zrange("toolq:ended", 0, -1, withscores=True):
        redis.zadd("toolq:ended", {member: ended_ms - day_ms // 12})  # past resultsMs, and within keysMs
    fleet.on_link(tidy)
    kept = {info.id for info in fleet.client.calls(limit=None)}
    assert [saved.ids[name] in kept for name in ("large", "failed", "keyed", "interrupted")] == [0, 0, 1, 1]
    assert not redis.exists(f"celery-task-meta-{saved.ids['large']}")

    keys = redis.hlen("toolq:idempotency")
    redis.set("toolq:retention", json.dumps(json.loads(redis.get("toolq:retention")) | {"keys_ms": 0}))
    fleet.on_link(tidy)
    assert redis.hlen("toolq:idempotency") == keys - 1  # those of open calls stay


def test_a_damaged_open_call_is_set_aside_and_costs_no_other(fleet, saved):
    damaged, *others = saved.ids["queued"]
    fleet.redis.client.hset(f"toolq:call:{damaged}", "created", "yesterday")
    fleet.start_registry()
    until(lambda: fleet.client.calls(state="interrupted", server="q"))
    assert [each.subject for each in fleet.on_link(read_damage)] == [f"call {damaged}"]
    assert {fleet.client.get(each).state() for each in others} == {"queued"}


def test_a_fleet_whose_namespace_looks_like_an_inlet_is_left_alone(fleet):
    redis = fleet.redis.client
    redis.set("toolq.next:toolq:format", 1)
    redis.lpush("toolq.next:toolq.p", "call:theirs")
    fleet.client.tools()
    assert redis.lrange("toolq.next:toolq.p", 0, -1) == [b"call:theirs"]


async def test_a_submission_from_an_old_client_at_any_step_is_run_or_refused(fleet):
    accepted, refused, tags = {}, [], (f"old {number}" for number in itertools.count())

    def submit_each_kind():
        for kind in (
            "client().submit('mcp__p__echo', {{'tag': {0!r}}})",
            "client().submit('mcp__p__echo', {{'tag': {0!r}}}, key={0!r})",
            "client().session('late').submit('mcp__s__echo', {{'tag': {0!r}}})",
            "task('mcp__p__echo', {{'tag': {0!r}}}).delay()",
        ):
            tag = next(tags)
            try:
                accepted[tag] = fleet.old(kind.format(tag))
            except Refused:
                refused.append(tag)

    fleet.redis.client.zadd("toolq:pauses", {"server s": 0})
    submit_each_kind()
    assert not refused
    async with upgrading(fleet) as each_step:
        while await take(each_step):
            submit_each_kind()
    fleet.start_worker("--server", "p", "--server", "s")
    submit_each_kind()

    until(lambda: all(map(fleet.runs, accepted)))
    assert ({fleet.runs(tag) for tag in accepted}, {fleet.runs(tag) for tag in refused}) == ({1}, {0})


async def test_an_old_clients_cancel_during_the_upgrade_holds_up_no_session(fleet, saved):
    first, *others = saved.ids["in new session"]
    fleet.old("client().tools().generation")
    fleet.redis.client.zadd("toolq:pauses", {"server s": 0})
    async with upgrading(fleet) as each_step:
        await take(each_step)
        with suppress(Refused):
            fleet.old(f"client().get({first!r}).cancel()")
    fleet.start_worker("--server", "s")

    assert not any(fleet.client.get(each).result().is_error for each in others)
    assert (fleet.client.get(first).state().final, fleet.runs("turn 0")) == (True, 0)
