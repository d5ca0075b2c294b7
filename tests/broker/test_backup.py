"""What comes back from a backup, by each way between a plain Redis and a Cluster, and between their versions."""

import json
import re
import shlex
from contextlib import ExitStack, contextmanager

import pytest

import toolq
from tests.formats.backed_up import FORGOTTEN, LARGE, QUEUED, REPEATABLE, SERVERS, SETTINGS, SKILL, fill, task
from tests.support.cluster import Cluster
from tests.support.harness import ROOT, Fleet, RedisServer
from tests.support.matrix import exhaustive
from tests.support.producers import USES_CELERY, producer
from tests.support.programs import redis_program
from tests.support.waiting import PATIENCE, until
from toolq_broker.catalog.pins import read_pins
from toolq_broker.mcp_clients.sessions import McpSessions
from toolq_broker.operate import audit
from toolq_broker.operate.counters import read_counters
from toolq_broker.partitions import placement
from toolq_broker.storage.usage import read_damage
from toolq_gateway.identity import Identity

pytestmark = [*USES_CELERY, pytest.mark.on_cluster, pytest.mark.cluster_too]

ROUTES = {
    "Redis 7.0 to Redis 8": ("plain", "plain"),
    "Redis 7.0 to a Valkey Cluster": ("plain", "cluster"),
    "a Valkey Cluster to Redis 8": ("cluster", "plain"),
    "a Cluster to one of 3 partitions": ("cluster", "cluster", "--partitions", 3),
}
IN_CI = ("Redis 7.0 to Redis 8", "a Cluster to one of 3 partitions")
# These may have run since the backup, and mustn't run again.
DOUBTFUL = ("running", "held", "scheduled", "message", "doubtful step")


def under_the_manuals_acl(server):
    [rule] = re.findall(r"^user toolq .*", (ROOT / "docs/security.md").read_text(), re.MULTILINE)
    server.client.execute_command("ACL", "SETUSER", *shlex.split(rule)[1:])
    return server.url.replace("//", "//toolq:PASSWORD@")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster"), program=redis_program("valkey")) as started:
        yield started


@pytest.fixture(scope="module")
def new_fleet(tmp_path_factory, cluster):
    """Makes an empty fleet. On a plain Redis, toolq's commands are run as the manual's user."""

    @contextmanager
    def make(kind, program):
        folder = tmp_path_factory.mktemp(kind)
        if kind == "cluster":
            with Fleet(folder, cluster.url, celery_url=cluster.celery.url) as fleet:
                fleet.restricted = cluster.url
                yield fleet
            return
        with RedisServer(folder, program=redis_program(program)) as server, Fleet(folder, server.url, "team:") as fleet:
            fleet.restricted = under_the_manuals_acl(server)
            yield fleet

    return make


@pytest.fixture(scope="module")
def old_fleets(new_fleet):
    with ExitStack() as stack:
        fleets = {kind: fill(stack.enter_context(new_fleet(kind, "redis-7.0"))) for kind in ("plain", "cluster")}
        for fleet in fleets.values():
            fleet.file = fleet.folder / "fleet.backup"
            done = fleet.run("backup", fleet.file, "--redis", fleet.restricted)
            assert done.returncode == 0, done.stderr
        yield fleets


@contextmanager
def restored(old_fleets, new_fleet, route, *flags):
    source, target, *options = ROUTES[route]
    with new_fleet(target, "redis-8") as fleet:
        fleet.old = old_fleets[source]
        fleet.done = fleet.run("restore", fleet.old.file, "--redis", fleet.restricted, "--json", *options, *flags)
        assert fleet.done.returncode == 0, fleet.done.stderr
        fleet.call = {info.agent: fleet.client.get(info.id) for info in fleet.client.calls(limit=None)}
        fleet.at_first = {info.id: info for info in fleet.client.calls(limit=None)}
        fleet.counters = {server: fleet.on_link(read_counters, server) for server in SERVERS}
        fleet.paused = [server["name"] for server in fleet.status()["servers"] if server["paused"]]
        fleet.skill = fleet.client.skills.get("kept", files=True)
        fleet.start(SERVERS, **SETTINGS)
        for tag in REPEATABLE:
            fleet.release(tag)
        for server in SERVERS:
            fleet.set_paused("server", server, False)
        yield fleet
        fleet.check_logs()
        assert fleet.on_link(read_damage) == []


@pytest.fixture(scope="module", params=[route if route in IN_CI else exhaustive(route)[0] for route in ROUTES])
def fleet(request, old_fleets, new_fleet):
    with restored(old_fleets, new_fleet, request.param) as started:
        yield started


@pytest.fixture(scope="module", params=["Redis 7.0 to a Valkey Cluster", *exhaustive("a Valkey Cluster to Redis 8")])
def moved(request, old_fleets, new_fleet):
    with restored(old_fleets, new_fleet, request.param, "--stopped") as started:
        yield started


def calls_of(fleet, agent):
    return [fleet.client.get(info.id) for info in fleet.at_first.values() if info.agent == agent]


def read_on(fleet, cursor):
    async def read(link):
        return [entry async for entry in audit.read(link, after=cursor)]

    return fleet.on_link(read)


def without_places(entry):
    """A call's entry has the call's id, and any other has its place in the trail."""
    return entry | {"cursor": None} | ({} if entry["type"] == "call" else {"id": None})


def test_ended_calls_are_as_they_were(fleet):
    ended = [info for info in fleet.old.client.calls(limit=None) if info.state.final]
    assert {info.state for info in ended} == {"completed", "failed", "interrupted"}
    assert [fleet.at_first[info.id] for info in ended] == ended


@pytest.mark.parametrize("name", ["completed", "large"])
def test_results_are_whole(fleet, name):
    assert fleet.call[name].result().raw == fleet.old.client.get(fleet.call[name].id).result().raw


def test_a_celery_producer_finds_an_old_result(fleet):
    with producer(fleet) as app:
        assert app.AsyncResult("task").get(PATIENCE)["structuredContent"]["arguments"] == {"tag": "task"}


def test_a_key_leads_to_its_old_call(fleet):
    again = fleet.client_of("completed").submit("mcp__p__echo", {"big": 2**70}, key="once")
    assert again.id == fleet.call["completed"].id


@pytest.mark.parametrize("key", FORGOTTEN)
def test_a_key_whose_call_is_gone_still_stops_a_repeat(fleet, key):
    with pytest.raises(toolq.Expired, match="may have run"):
        fleet.client_of("forgotten").submit(f"mcp__{FORGOTTEN[key]}__echo", key=key)


def test_an_open_calls_key_leads_to_it(fleet):
    again = fleet.client_of("message").submit("mcp__q__echo", {"tag": "message"}, key="message")
    assert again.id == "message"


def test_unrepeatable_calls_that_were_open_are_interrupted(fleet):
    calls = [*map(fleet.call.get, DOUBTFUL), *calls_of(fleet, "queued"), *calls_of(fleet, "new session")]
    assert {fleet.at_first[call.id].state for call in calls} == {"interrupted"}
    assert json.loads(fleet.done.stdout)["interrupted"] == len(calls) == len(DOUBTFUL) + QUEUED + 3


def test_an_interrupted_call_can_be_retried(fleet):
    assert fleet.call["scheduled"].retry().result().structured["arguments"] == {"tag": "scheduled"}


def test_repeatable_calls_run_again(fleet):
    assert [fleet.call[name].result().text for name in REPEATABLE] == [f"released {name}" for name in REPEATABLE]


@pytest.mark.parametrize("step", ["second step", "body"])
def test_a_workflow_ends_aloud_since_its_next_step_may_have_run(fleet, step):
    with producer(fleet) as app:
        until(lambda: app.AsyncResult(step).state == "FAILURE")
        assert "restored from a backup" in str(app.AsyncResult(step).result)
    assert fleet.runs(step) == 0


def test_an_errback_is_not_called_since_it_may_have_run(fleet):
    async def is_outbox_empty(link):
        return not any([await each.command("EXISTS", each.keys.outbox) for each in await placement.in_use(link)])

    until(lambda: fleet.on_link(is_outbox_empty))
    with producer(fleet) as app:
        task(app, "behind any errback", "mcp__p__echo").delay().get(PATIENCE)
        assert app.AsyncResult("step after it").state == "FAILURE"
    assert fleet.client.calls(agent="errback") == []


def test_an_mcp_clients_session_goes_on(fleet):
    session = fleet.on_link(lambda link: McpSessions(link).read(fleet.old.mcp_session, Identity("ann")))
    assert session.revision == "2025-11-25"


def test_a_cancelled_message_stays_cancelled(fleet):
    assert fleet.at_first["revoked"].state == "cancelled"


def test_an_open_session_is_lost_aloud(fleet):
    with pytest.raises(toolq.SessionLost, match="restored from a backup"):
        fleet.client_of("in a session").session("used").call("mcp__s__echo")


def test_it_warns_that_later_keys_are_forgotten(fleet):
    assert re.search(r"warning: .*idempotency keys since .* are forgotten", fleet.done.stderr)


def test_pauses_stay(fleet):
    assert sorted(fleet.paused) == sorted(SERVERS)


def test_pins_and_the_catalogs_generation_stay(fleet):
    old, new = ((each.on_link(read_pins), each.client.tools().generation) for each in (fleet.old, fleet))
    assert new == old
    assert old[0].keys() == {"p"}


def test_a_pushed_skill_is_there_before_and_after_a_registry_starts(fleet):
    fleet.client.skills.publish(toolq.Skill("new", "Comes after the restore.", "Hello."))
    until(lambda: len(fleet.client.skills.list()) == 2)
    assert fleet.skill.files == fleet.client.skills.get("kept", files=True).files == SKILL.files


def test_an_agents_rate_is_still_used_up(fleet):
    with pytest.raises(toolq.RateLimited):
        fleet.client_of("paced").call("mcp__p__echo")


def test_the_audit_trail_goes_on_from_the_old_one(fleet):
    old, new = ([without_places(entry) for entry in each.audit()] for each in (fleet.old, fleet))
    assert new[: len(old)] == old
    assert "fleet_restored" in [entry["type"] for entry in new[len(old) :]]


def test_an_old_audit_cursor_misses_nothing_and_says_if_it_may_repeat(fleet):
    *_, read, last_but_one, last = fleet.old.audit()
    entries = read_on(fleet, read["cursor"])
    gaps = [entry["missing"] for entry in entries if entry["type"] == "gap"]
    assert gaps == ([None] if "_" in read["cursor"] else [])
    following = [without_places(entry) for entry in entries if entry["type"] != "gap"]
    start = following.index(without_places(last_but_one))
    assert following[start + 1] == without_places(last)
    assert start == 0 or gaps


def test_a_new_audit_cursor_has_no_gap(fleet):
    entries = read_on(fleet, fleet.audit()[1]["cursor"])
    assert entries
    assert "gap" not in [entry["type"] for entry in entries]


def test_servers_lie_in_the_partitions_that_were_asked_for(fleet):
    partitions = {server.get("partition") for server in fleet.status()["servers"]}
    wanted = 3 if "--partitions" in fleet.done.args else len(SERVERS) if fleet.celery_url != fleet.url else 1
    assert len(partitions) == wanted


@pytest.mark.exhaustive
def test_after_a_stop_counters_go_on_from_where_they_were(moved):
    assert moved.counters["c"] == moved.old.on_link(read_counters, "c")
    assert sum(moved.counters["c"].calls.values()) == 2


def test_after_a_stop_only_a_claimed_call_is_interrupted(moved):
    assert json.loads(moved.done.stdout)["interrupted"] == 1
    assert moved.at_first[moved.call["running"].id].state == "interrupted"


def test_after_a_stop_queued_calls_run_once_and_in_order(moved):
    for call in calls_of(moved, "queued"):
        call.result()
    tags = [entry["params"]["arguments"].get("tag") for entry in moved.journal("tools/call")]
    assert [tag for tag in tags if isinstance(tag, int)] == list(range(QUEUED))


def test_after_a_stop_a_new_sessions_calls_run_in_order(moved):
    for call in calls_of(moved, "new session"):
        call.result()
    tags = [str(entry["params"]["arguments"].get("tag")) for entry in moved.journal("tools/call")]
    assert [tag for tag in tags if tag.startswith("turn")] == ["turn 0", "turn 1", "turn 2"]


def test_after_a_stop_a_held_call_can_be_approved(moved):
    assert moved.call["held"].approve()
    assert moved.call["held"].result().structured["arguments"] == {"tag": "held", "text": "é" * LARGE}


def test_after_a_stop_a_scheduled_call_still_waits(moved):
    assert moved.call["scheduled"].state() == "scheduled"


@pytest.mark.parametrize("step", ["message", "second step", "body"])
def test_after_a_stop_celerys_messages_and_workflows_go_on(moved, step):
    with producer(moved) as app:
        assert app.AsyncResult(step).get(PATIENCE)["structuredContent"]["arguments"] == {"tag": step}
    assert moved.runs(step) == 1
