"""A connection for each user, with their own secret. Each test has its own users, on a fleet that they share."""

import json
import os
import signal
import time

import pytest

import toolq
from tests.support.harness import Fleet
from tests.support.processes import is_alive
from tests.support.users import keyed_server, own_puppet, process_of, remove_secret, set_script, set_secret
from tests.support.waiting import until
from toolq_broker.calls.record import read_record
from toolq_broker.credentials.vault import SECRET, Vault, VaultEntry


@pytest.fixture(scope="module")
def http():
    with keyed_server() as server:
        yield server


@pytest.fixture(scope="module")
def running(tmp_path_factory, redis_server, http):
    servers = {
        "p": own_puppet(script={"library": "books"}),
        "two": own_puppet(users={"max": 2}),
        "brief": own_puppet(users={"idleMs": 200}),
        "narrow": own_puppet(concurrency=1, users={"maxCalls": 4}),
        "frail": own_puppet(reconnect={"initialDelayMs": 20, "maxDelayMs": 200, "maxAttempts": 2}),
        "watched": own_puppet(healthCheck={"intervalMs": 100, "timeoutMs": 1500}),
        "stateful": own_puppet(sessions=True),
        "web": http.entry(),
    }
    with Fleet(tmp_path_factory.mktemp("fleet"), redis_server) as fleet:
        set_script(fleet, "first")
        set_secret(fleet, "first", "key", "key-of-first")
        yield fleet.start(servers)
        fleet.check_logs()


def with_scripts(fleet, *users):
    for user in users:
        set_script(fleet, user)


def with_keys(fleet, *users):
    for user in users:
        set_secret(fleet, user, "key", f"key-of-{user}")


def whoami(fleet, user):
    return fleet.client.call("mcp__web__whoami", user=user).text


@pytest.mark.cluster_too
def test_each_user_has_a_process_with_their_own_secret(running):
    with_scripts(running, "ann", "bob")
    (anns, anns_script), (bobs, bobs_script) = process_of(running, "ann"), process_of(running, "bob")
    assert (anns_script, bobs_script) == ({"of": "ann"}, {"of": "bob"})
    assert anns != bobs
    assert process_of(running, "ann")[0] == anns


def test_many_users_calls_at_once_each_carry_their_own_header(running):
    with_keys(running, *(users := [f"user{number}" for number in range(20)]))
    calls = [(user, running.client.submit("mcp__web__whoami", user=user)) for user in users * 3]
    assert [call.result().text for _, call in calls] == [user for user, _ in calls]


def test_one_users_calls_run_side_by_side(running):
    with_scripts(running, "cy")
    held = running.hold("side by side", user="cy")
    assert process_of(running, "cy")
    running.release("side by side")
    assert held.result().text == "released side by side"


@pytest.mark.parametrize(
    ("user", "cause"), [(None, "names no user"), ("stranger", "the secret 'own' of user 'stranger'")]
)
def test_a_call_without_credentials_fails_unrun(running, user, cause):
    with pytest.raises(toolq.LoginRequired, match=cause) as raised:
        running.client.call("mcp__p__echo", {"tag": "no credentials"}, user=user)
    assert not raised.value.may_have_run
    assert running.runs("no credentials") == 0


def test_a_changed_secret_holds_from_the_next_call_and_spares_the_one_in_flight(running):
    with_scripts(running, "dee")
    old, held = process_of(running, "dee")[0], running.hold("old secret", user="dee")
    set_script(running, "dee", version=2)
    assert process_of(running, "dee")[1]["version"] == 2
    running.release("old secret")
    assert held.result().text == "released old secret"
    until(lambda: not is_alive(old))


def test_a_removed_secret_refuses_the_next_call(running):
    with_keys(running, "eve")
    assert whoami(running, "eve") == "eve"
    remove_secret(running, "eve", "key")
    with pytest.raises(toolq.LoginRequired):
        whoami(running, "eve")


def test_a_removed_secret_ends_the_idle_process_that_has_it(running):
    with_scripts(running, "fay")
    pid, _ = process_of(running, "fay")
    remove_secret(running, "fay")
    until(lambda: not is_alive(pid))


def test_a_secret_under_an_unknown_key_asks_to_be_set_again(running):
    running.on_vault(Vault.put, VaultEntry(SECRET, "key", "gil"), "key-of-gil", keys="a key that the worker lacks")
    with pytest.raises(toolq.LoginRequired, match="a key that this TOOLQ_SECRET_KEY lacks"):
        whoami(running, "gil")


def test_a_secret_that_would_add_a_header_is_never_sent(running, http):
    set_secret(running, "hal", "key", "key-of-hal\r\nX-Admin: yes")
    with pytest.raises(toolq.LoginRequired, match="the secret 'key' must be one line"):
        whoami(running, "hal")
    assert "hal" not in http.handshakes


@pytest.mark.parametrize("is_connected", [False, True])
def test_a_401_asks_only_that_user_to_log_in(running, http, is_connected):
    with_keys(running, user := f"refused {is_connected}", "ida")
    if is_connected:
        whoami(running, user)
    http.refusals[user] = 401
    with pytest.raises(toolq.LoginRequired, match="HTTP 401") as raised:
        whoami(running, user)
    assert not raised.value.may_have_run
    assert whoami(running, "ida") == "ida"
    del http.refusals[user]
    assert whoami(running, user) == user


def refused_with_429(fleet, http, user, seconds):
    """A call that the server has told to wait, and that is back in Redis."""
    with_keys(fleet, user)
    whoami(fleet, user)
    http.retry_after, http.refusals[user] = seconds, 429
    call = fleet.client.submit("mcp__web__whoami", user=user)
    until(lambda: (info := call.info()).started and info.state == "queued")
    del http.refusals[user]
    return call


def test_a_429_delays_only_that_user(running, http):
    refused = refused_with_429(running, http, "jo", 200)
    later = running.client.submit("mcp__web__whoami", user="jo")
    with_keys(running, "kim")
    assert whoami(running, "kim") == "kim"
    assert [call.info().state for call in (refused, later)] == ["queued", "queued"]
    for call in (refused, later):
        call.cancel()


def test_a_call_that_met_a_429_runs_after_the_wait(running, http):
    assert refused_with_429(running, http, "joy", 2).result().text == "joy"


def test_a_slow_start_holds_up_nobody_else(running):
    set_script(running, "lee", startSeconds=600)
    with_scripts(running, "max")
    stuck = [running.client.submit("mcp__narrow__echo", {}, user="lee") for _ in range(12)]
    assert process_of(running, "max", "narrow")
    set_script(running, "lee")
    assert all(call.result() for call in stuck)


@pytest.mark.cluster_too
def test_one_users_backlog_waits_in_redis_in_order_while_others_pass(running):
    with_scripts(running, "ned", "oli")
    running.hold("backlog", "mcp__narrow__wait", user="ned")
    backlog = [running.client.submit("mcp__narrow__echo", {"place": place}, user="ned") for place in range(12)]
    assert process_of(running, "oli", "narrow", priority=9)
    assert running.server("narrow")["queued"] == 12
    running.release("backlog")
    assert all(call.result() for call in backlog)
    sent = [entry["params"]["arguments"] for entry in running.journal("tools/call")]
    assert [each["place"] for each in sent if "place" in each] == list(range(12))
    assert all(running.on_link(read_record, call.id).deliveries <= 2 for call in backlog)  # a hand-over may be declined


def test_a_crash_loop_disables_the_server_for_that_user_until_their_secret_changes(running):
    set_script(running, "pam", exit=True, stderr="bad token")
    with_scripts(running, "quin")
    with pytest.raises(toolq.ServerUnavailable, match=r"user 'pam' failed.*bad token"):
        process_of(running, "pam", "frail")
    assert process_of(running, "quin", "frail")
    with_scripts(running, "pam")
    assert process_of(running, "pam", "frail")


def test_a_crash_interrupts_only_that_users_call_and_the_next_reconnects(running):
    with_scripts(running, "ray", "sue")
    held = running.hold("beside a crash", user="sue")
    with pytest.raises(toolq.Interrupted):
        running.client.call("mcp__p__crash", user="ray")
    assert process_of(running, "ray")
    running.release("beside a crash")
    assert held.result()


def test_an_idle_connection_closes_and_opens_again(running):
    with_scripts(running, "tom")
    pid, _ = process_of(running, "tom", "brief")
    until(lambda: not is_alive(pid))
    assert process_of(running, "tom", "brief")[0] != pid


def test_an_idle_connection_is_probed_before_its_next_call_and_not_meanwhile(running):
    def probes_of(pid):
        return sum(entry["pid"] == pid for entry in running.journal("ping"))

    with_scripts(running, "uma")
    listers, (pid, _) = process_of(running, "first", "watched")[0], process_of(running, "uma", "watched")
    os.kill(pid, signal.SIGSTOP)
    before, own = probes_of(listers), probes_of(pid)
    until(lambda: probes_of(listers) > before + 3)
    os.kill(pid, signal.SIGCONT)
    until(lambda: probes_of(listers) > before + 6)
    assert probes_of(pid) <= own + 1  # one may have been under way
    os.kill(pid, signal.SIGSTOP)
    assert process_of(running, "uma", "watched")[0] != pid


def test_at_the_bound_the_least_recently_used_idle_connection_closes(running):
    with_scripts(running, "val", "wes", "xia")
    vals, wess = (process_of(running, user, "two")[0] for user in ("val", "wes"))
    process_of(running, "val", "two")
    process_of(running, "xia", "two")
    assert not is_alive(wess)
    assert process_of(running, "val", "two")[0] == vals


def test_at_the_bound_a_call_waits_until_a_connection_is_idle(running):
    with_scripts(running, "yan", "zed", "abe")
    held = [running.hold(user, "mcp__two__wait", user=user) for user in ("yan", "zed")]
    waiting = running.client.submit("mcp__two__echo", {"tag": "third"}, user="abe")
    until(lambda: running.status()["workers"][0]["running"] == 3)
    released_at = time.time()
    running.release("yan")
    assert waiting.result()
    assert running.journal("start")[-1]["time"] > released_at
    running.release("zed")
    assert all(call.result() for call in held)


def test_at_the_bound_a_connection_that_is_never_idle_gives_way(running):
    with_scripts(running, "bea", "cal", "dan")
    blocker, latest = running.hold("blocker", "mcp__two__wait", user="bea"), [0]
    running.hold("relay0", "mcp__two__wait", user="cal")
    waiting = running.client.submit("mcp__two__echo", {}, user="dan")

    def relay():
        """Cal's next call starts before the last one ends, for as long as her connection takes any."""
        tag = f"relay{latest[0] + 1}"
        call = running.client.submit("mcp__two__wait", {"tag": tag}, user="cal")
        until(lambda: running.runs(tag) or running.status()["workers"][0]["running"] == 4)
        running.release(f"relay{latest[0]}")
        latest[0] += 1
        return waiting.info().state.final and call

    last = until(relay)
    for tag in ("blocker", f"relay{latest[0]}"):
        running.release(tag)
    assert all(call.result() for call in (waiting, blocker, last))


def test_a_waiting_call_can_be_cancelled(running):
    set_script(running, "eli", startSeconds=600)
    call = running.client.submit("mcp__p__echo", {}, user="eli")
    until(lambda: running.status()["workers"][0]["running"])
    call.cancel()
    until(lambda: not running.status()["workers"][0]["running"])
    assert call.info().state == "cancelled"
    remove_secret(running, "eli")


def test_a_users_secret_is_masked_in_errors_and_logs(running):
    secret = set_script(running, "flo")
    with pytest.raises(toolq.ServerError) as raised:
        running.client.call("mcp__p__act", {"stderr": f"logged {secret}\n", "error": f"bad {secret}"}, user="flo")
    assert "bad ***" in raised.value.message
    until(lambda: any("[flo] logged ***" in lines for lines in running.server("p")["stderr"]))
    assert secret not in json.dumps(running.status()) + running.workers[0].log


def test_resources_and_prompts_come_through_the_users_connection(running):
    set_script(running, "gus", library="comics")
    with running.new_client(user="gus") as gus:
        assert gus.read_resource("comics://notes", server="p")["contents"][0]["text"] == "from comics"
        assert "comics" in json.dumps(gus.get_prompt("greet.me", server="p"))
    with pytest.raises(toolq.LoginRequired):
        running.client.read_resource("books://notes", server="p")


def test_a_session_opens_with_its_users_secret(running):
    with_scripts(running, "hana", "ivo")
    hanas, ivos = (process_of(running, user, "stateful", session="same") for user in ("hana", "ivo"))
    assert (hanas[1], ivos[1]) == ({"of": "hana"}, {"of": "ivo"})
    assert process_of(running, "hana", "stateful", session="same") == hanas
    assert process_of(running, "hana", "stateful", session="other")[0] != hanas[0]


def test_a_session_without_credentials_starts_no_process(running):
    starts = len(running.journal("start"))
    with pytest.raises(toolq.LoginRequired):
        process_of(running, "stranger", "stateful", session="none")
    assert len(running.journal("start")) == starts


def test_a_session_is_lost_when_its_users_secret_changes(running):
    with_scripts(running, "jay")
    process_of(running, "jay", "stateful", session="changing")
    set_script(running, "jay", version=2)
    with pytest.raises(toolq.SessionLost, match="credentials changed"):
        process_of(running, "jay", "stateful", session="changing")


def test_a_session_ends_when_its_users_secret_is_removed(running):
    with_scripts(running, "kai")
    pid, _ = process_of(running, "kai", "stateful", session="removed")
    remove_secret(running, "kai")
    until(lambda: not is_alive(pid))
    with pytest.raises(toolq.SessionLost, match="credentials changed"):
        process_of(running, "kai", "stateful", session="removed")
    with pytest.raises(toolq.LoginRequired):
        process_of(running, "kai", "stateful", session="next")


def test_a_restart_replaces_the_processes_and_spares_the_call_in_flight(running):
    with_scripts(running, "lou")
    old, held = process_of(running, "lou")[0], running.hold("restart", user="lou")
    assert running.run("restart", "p").returncode == 0
    until(lambda: process_of(running, "lou")[0] != old)
    running.release("restart")
    assert held.result().text == "released restart"
    until(lambda: not is_alive(old))
