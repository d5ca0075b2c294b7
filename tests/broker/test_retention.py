"""What is forgotten when its time has passed, and what goes first when the budget is full."""

import pytest

import toolq
from tests.support.harness import puppet
from tests.support.stored import budget_for, kinds_of_key
from tests.support.waiting import until

ABOUT_THE_FLEET = {
    "format",
    "policy",
    "retention",
    "pulse",
    "catalog",
    "registry",
    "leases",
    "partitions",
    "placements",
    "pauses-version",
}
ABOUT_STORAGE = {"usage", "sizes", "unmeasured", "disposable", "audit", "refusals", "events", "notices", "segments"}
ABOUT_ITS_SERVERS = {
    "servers",
    "counters",
    "rooms",
    "standby",
    "conditions",
    "reports",
    "digests",
    "content",
    "content-users",
    "logs",
}
ECHO, ACT = "mcp__p__echo", "mcp__p__act"


def start(fleet, **retention):
    if "maxBytes" in retention:
        retention["maxBytes"] = budget_for(fleet, retention["maxBytes"])
    fleet.start({"p": puppet(concurrency=1)}, retention=retention)
    until(lambda: fleet.status()["storage"]["budget"] == retention.get("maxBytes", 2**30))
    return fleet.client


def is_kept(call):
    try:
        return bool(call.state())
    except toolq.UnknownCall:
        return False


def other_bytes(fleet):
    return fleet.status()["storage"]["bytes"]["other"]


def interrupted_call(client, **arguments):
    with pytest.raises(toolq.Interrupted) as caught:
        client.call("mcp__p__crash", arguments)
    return client.get(caught.value.call_id)


def results_of_size(client, size, count):
    return [client.get(client.call(ACT, {"size": size}).call_id) for _ in range(count)]


@pytest.mark.cluster_too
def test_nothing_of_a_call_is_left_once_its_time_has_passed(fleet):
    client = start(fleet, resultsMs=300, keysMs=600, interruptedMs=600)
    client.call(ECHO, key="k")
    client.call(ACT, {"size": 300_000, "padding": "x" * 300_000})
    interrupted_call(client, padding="x" * 5000)
    with pytest.raises(toolq.InvalidArguments):
        client.call("mcp__p__typed", {"padding": "x" * 5000})
    fleet.hold("cancelled").cancel()

    until(lambda: kinds_of_key(fleet) <= ABOUT_THE_FLEET | ABOUT_STORAGE | ABOUT_ITS_SERVERS)
    stored = fleet.status()["storage"]["bytes"]
    assert stored["open"] == stored["results"] == stored["keys"] == stored["interrupted"] == 0


def test_an_open_call_outlasts_every_retention_period(fleet):
    client = start(fleet, resultsMs=100)
    running, cancelled = fleet.hold("open"), client.submit(ECHO)
    cancelled.cancel()
    until(lambda: not is_kept(cancelled))
    assert running.state() == "running"


def test_a_key_is_free_again_once_its_time_has_passed(fleet):
    client = start(fleet, resultsMs=100, keysMs=300)
    first = client.call(ECHO, key="k").call_id
    until(lambda: not fleet.status()["storage"]["bytes"]["keys"])
    assert client.call(ECHO, key="k").call_id != first


def test_an_interrupted_call_outlasts_the_results(fleet):
    client = start(fleet, resultsMs=100)
    interrupted, [completed] = interrupted_call(client), results_of_size(client, 1, 1)
    until(lambda: not is_kept(completed))
    assert interrupted.state() == "interrupted"


def test_past_the_budget_the_oldest_results_go(fleet):
    kept = list(map(is_kept, results_of_size(start(fleet, maxBytes=1_000_000), 100_000, 30)))
    assert kept == sorted(kept)
    assert 6 <= sum(kept) <= 9


def test_a_key_holds_after_its_result_has_gone(fleet):
    client = start(fleet, maxBytes=1_000_000)
    client.call(ACT, {"size": 100_000, "tag": "once"}, key="k")
    for number in range(30):
        client.call(ACT, {"size": 100_000}, key=str(number))
    with pytest.raises(toolq.Expired) as caught:
        client.call(ACT, {"size": 100_000, "tag": "once"}, key="k")
    assert caught.value.may_have_run
    assert fleet.runs("once") == 1


@pytest.mark.exhaustive
def test_a_new_result_outlasts_older_ones_that_would_be_kept_longer(fleet):
    client = start(fleet, maxBytes=1_000_000)
    for number in range(60):
        client.call(ACT, {"size": 20_000}, key=str(number))
    assert all(map(is_kept, results_of_size(client, 20_000, 20)))


def test_successes_dont_evict_an_interrupted_call(fleet):
    client = start(fleet, maxBytes=1_000_000)
    interrupted = interrupted_call(client, order=17)
    results_of_size(client, 100_000, 40)
    assert interrupted.arguments() == {"order": 17}


@pytest.mark.exhaustive
def test_interrupted_calls_past_their_share_make_way_for_results(fleet):
    client = start(fleet, maxBytes=1_000_000)
    interrupted = [interrupted_call(client, padding="x" * 60_000) for _ in range(16)]
    results = results_of_size(client, 50_000, 2)
    assert not is_kept(interrupted[0])
    assert all(map(is_kept, [interrupted[-1], *results]))


def test_an_agents_results_dont_evict_anothers(fleet):
    start(fleet, maxBytes=1_000_000)
    quiet = results_of_size(fleet.client_of("quiet"), 10_000, 3)
    results_of_size(fleet.client_of("busy"), 50_000, 80)
    assert all(map(is_kept, quiet))


@pytest.mark.exhaustive
def test_an_agents_large_results_dont_evict_anothers_small_ones(fleet):
    start(fleet, maxBytes=1_000_000)
    quiet = results_of_size(fleet.client_of("quiet"), 10, 3)
    results_of_size(fleet.client_of("busy"), 200_000, 20)
    assert all(map(is_kept, quiet))


@pytest.mark.exhaustive
def test_an_agents_large_interrupted_calls_dont_evict_anothers_small_one(fleet):
    start(fleet, maxBytes=1_000_000)
    quiet = interrupted_call(fleet.client_of("quiet"))
    large = [interrupted_call(fleet.client_of("busy"), padding="x" * 150_000) for _ in range(7)]
    results_of_size(fleet.client, 50_000, 20)
    assert is_kept(quiet)
    assert not is_kept(large[0])


def test_a_result_larger_than_the_budget_reaches_its_caller_and_evicts_nothing(fleet):
    client = start(fleet, maxBytes=1_000_000)
    [small] = results_of_size(client, 10, 1)
    assert len(client.call(ACT, {"size": 3_000_000}).content[0]["text"]) == 3_000_000
    assert is_kept(small)


def test_a_large_result_reaches_its_caller_while_open_calls_fill_the_budget(fleet):
    fleet.start({"p": puppet(), "q": puppet()}, retention={"maxBytes": budget_for(fleet, 1_000_000, 2)})
    fleet.set_paused("server", "q", True)
    for _ in range(14):
        fleet.client_of("busy").submit("mcp__q__echo", {"padding": "x" * 40_000})
    assert len(fleet.client.call(ACT, {"size": 240_000}).content[0]["text"]) == 240_000


@pytest.mark.plain_only("on a Cluster, the logs, the results and the session each have a budget of their own")
def test_a_lost_session_is_remembered_while_logs_and_results_are_evicted(fleet):
    fleet.start({"p": puppet(), "stateful": puppet(sessions=True)}, retention={"maxBytes": 1_000_000})
    with pytest.raises(toolq.Interrupted):
        fleet.client.call("mcp__stateful__crash", session="lost")
    until(lambda: fleet.client.call(ACT, {"stderr": "x" * 1999 + "\n", "times": 150}) and other_bytes(fleet) > 150_000)
    until(lambda: results_of_size(fleet.client, 100_000, 1) and other_bytes(fleet) < 100_000)
    with pytest.raises(toolq.SessionLost):
        fleet.client.call("mcp__stateful__echo", session="lost")


@pytest.mark.exhaustive
def test_a_lower_budget_takes_effect_on_what_is_stored(fleet):
    calls = results_of_size(start(fleet, maxBytes=10_000_000), 100_000, 40)
    fleet.configure({"p": puppet(concurrency=1)}, retention={"maxBytes": budget_for(fleet, 1_000_000)})
    until(lambda: sum(fleet.status()["storage"]["bytes"].values()) <= budget_for(fleet, 1_000_000))
    assert not is_kept(calls[0])
    assert is_kept(calls[-1])


@pytest.mark.exhaustive
def test_the_audit_trail_is_bounded(fleet):
    client = start(fleet, auditEntries=10)
    for call in [client.submit(ECHO) for _ in range(400)]:
        call.result()
    assert 10 <= len(fleet.audit()) <= 110


def test_refusals_push_no_real_entry_out_of_the_audit_trail(fleet):
    client = start(fleet, auditEntries=100)
    real = client.call(ECHO).call_id
    for _ in range(300):
        with pytest.raises(toolq.UnknownTool):
            client.call("mcp__p__no_such_tool")
    assert fleet.audit(real)
    assert 100 <= len(fleet.audit(code="unknown_tool")) < 300
