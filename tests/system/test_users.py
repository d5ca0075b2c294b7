"""Each user's limits, and a call's user in Celery, hooks, commands and backups."""

import json
import secrets

import pytest

import toolq
from tests.support.harness import Fleet, puppet
from tests.support.producers import USES_CELERY, producer
from tests.support.stored import redis_of
from tests.support.waiting import PATIENCE, until

pytestmark = USES_CELERY

SERVERS = {"p": puppet(), "q": puppet()}
AGENTS = {
    "default": {"allow": ["*"]},
    "paced": {"extends": "default", "perUser": {"rate": "2/h"}},
    "capped": {"extends": "default", "perUser": {"maxPending": 2}},
    "both": {"extends": "paced", "rate": "3/h", "perUser": {"maxPending": 5}},
}
HOOK = """
def setup(scope, config):
    scope.before(lambda call: call.arguments.update(seen=call.user) if "seen" in call.arguments else None)
"""


@pytest.fixture(scope="module")
def running(tmp_path_factory, redis_server):
    with Fleet(tmp_path_factory.mktemp("fleet"), redis_server) as fleet:
        (fleet.folder / "note_user.py").write_text(HOOK)
        yield fleet.start(SERVERS, agents=AGENTS, plugins=[{"use": "note_user:setup"}])
        fleet.check_logs()


@pytest.fixture
def user():
    return secrets.token_hex(6)


def call_both(client, user):
    """On a Cluster, the two servers are in different partitions."""
    return [client.call(f"mcp__{server}__echo", user=user) for server in SERVERS]


@pytest.mark.cluster_too
def test_a_rate_refuses_only_the_user_who_is_past_it(running, user):
    client = running.client_of("paced")
    call_both(client, user)
    with pytest.raises(toolq.RateLimited, match=f"The user '{user}' has made 2 calls .* perUser.rate") as refusal:
        client.call("mcp__p__echo", user=user)
    assert 3000 < refusal.value.retry_after <= 3600
    for other in (f"not {user}", None, None):
        call_both(client, other)


def test_a_repeated_key_costs_the_user_nothing(running, user):
    for key in ("one", "one", "one", "two"):
        running.client_of("paced").call("mcp__p__echo", key=key, user=user)


def test_a_call_that_one_rate_refuses_counts_against_neither(running):
    client = running.client_of("both")
    call_both(client, "ann")
    with pytest.raises(toolq.RateLimited, match=r"perUser\.rate"):
        client.call("mcp__p__echo", user="ann")
    client.call("mcp__p__echo", user="bob")
    with pytest.raises(toolq.RateLimited, match="The agent has made 3 calls"):
        client.call("mcp__p__echo", user="bob")
    assert redis_of(running).zcard(f"{running.namespace}toolq:user-rate:3600000:both\tbob") == 1


def test_a_users_window_expires_with_its_last_call(running, user):
    running.client_of("paced").call("mcp__p__echo", user=user)
    for name in (f"user-rate:3600000:paced\t{user}", "user-rates"):
        assert 3000 < redis_of(running).ttl(f"{running.namespace}toolq:{name}") <= 3600


def test_the_users_windows_keep_within_their_share_of_the_budget(running, user):
    redis, index = redis_of(running), f"{running.namespace}toolq:user-rates"
    client = running.client_of("paced")
    client.call("mcp__p__echo", user=user)
    budget = json.loads(redis.get(f"{running.namespace}toolq:retention"))["max_bytes"]
    redis.zadd(index, dict.fromkeys(range(budget // 8000 + 1), 2**42))
    try:
        with pytest.raises(toolq.RateLimited, match="So many users"):
            client.call("mcp__p__echo", user=f"not {user}")
        client.call("mcp__p__echo", user=user)
    finally:
        redis.delete(index)


@pytest.mark.cluster_too
def test_max_pending_refuses_only_that_user_until_a_call_ends(running, user):
    client = running.client_of("capped")
    calls = [client.submit(f"mcp__{server}__wait", {"tag": user}, user=user) for server in SERVERS]
    with pytest.raises(toolq.RateLimited, match=f"The user '{user}' has 2 open calls.* perUser.maxPending"):
        client.call("mcp__p__echo", user=user)
    client.call("mcp__p__echo", user=f"not {user}")
    running.release(user)
    calls[0].result()
    client.call("mcp__p__echo", user=user)


def test_celerys_messages_are_under_the_users_rate(running, user):
    with producer(running) as app:
        step = toolq.celery.signature("mcp__p__echo", server="p", agent="paced", user=user, app=app)
        (step.clone() | step.clone()).delay().get(PATIENCE)
        with pytest.raises(Exception, match=r"rate_limited: The user .* perUser\.rate"):
            step.delay().get(PATIENCE)


def test_a_messages_key_is_its_users_own(running, user):
    def send(name):
        options = {"key": user, "user": name}
        return app.send_task("toolq.call", ["mcp__p__echo", {"tag": user}], options, queue="toolq.p").get(PATIENCE)

    running.client.call("mcp__p__echo", {"tag": user}, key=user, user="ann")
    with producer(running) as app:
        assert send("ann") == send("bob")
    assert running.runs(user) == 2


def test_a_hook_sees_the_user(running):
    assert running.client.call("mcp__p__echo", {"seen": ""}, user="ann").text == '{"seen": "ann"}'


def test_commands_take_a_user(running, user):
    other = running.hold(f"not {user}", user="bob")
    own = running.json("call", "mcp__p__wait", f"tag={user}x", "--user", user, "--no-wait")["id"]
    assert running.run("calls", "--user", user).stdout.split()[-1] == user
    assert [call["id"] for call in running.json("cancel", "--user", user)["calls"]] == [own]
    entries = map(json.loads, running.run("audit", "--user", user, "--json").stdout.splitlines())
    assert [entry["type"] for entry in entries] == ["call_cancelled", "call"]
    assert other.cancel()


@pytest.mark.exhaustive
def test_a_restored_fleet_knows_each_calls_user_and_their_keys_and_rates(running, fleet, user):
    client = running.client_of("paced")
    ended = client.call("mcp__p__echo", key="first", user=user)
    running.set_paused("server", "q", True)
    waiting = client.submit("mcp__q__wait_safely", {"tag": user}, user=user)
    assert running.run("backup", fleet.folder / "backup").returncode == 0
    waiting.cancel()
    running.set_paused("server", "q", False)

    assert fleet.run("restore", fleet.folder / "backup").returncode == 0
    client = fleet.client_of("paced").for_user(user)
    assert client.call("mcp__p__echo", key="first").call_id == ended.call_id
    with pytest.raises(toolq.RateLimited):
        client.call("mcp__p__echo")
    fleet.set_paused("server", "q", False)
    fleet.release(user)
    fleet.start(SERVERS, agents=AGENTS)
    until(lambda: client.get(waiting.id).state() == "completed")
