"""`oauth: {login: user}`: each call is made with its own user's token. Each test has its own users."""

import pytest

import toolq
from tests.support.harness import Fleet
from tests.support.logins import log_in
from tests.support.servers.protected import protected_server
from tests.support.users import set_secret
from tests.support.waiting import until
from toolq_broker.catalog.manifests import read_manifest
from toolq_broker.credentials.logins import log_out


@pytest.fixture(scope="module")
def crm(redis_kind):  # a new one for each fleet, since tests count its requests
    with protected_server() as server:
        yield server


@pytest.fixture(scope="module")
def running(tmp_path_factory, redis_server, crm):
    own = {"login": "user"}
    servers = {
        "crm": crm.entry(oauth=own),
        "new": crm.entry(oauth=own),
        "stateful": crm.entry(oauth=own, sessions=True),
        "both": crm.entry(oauth=own, headers={"X-Team": "${user:team}"}),
        "keyed": crm.entry(headers={"X-Key": "${user:key}"}),
    }
    with Fleet(tmp_path_factory.mktemp("fleet"), redis_server) as fleet:
        fleet.configure(servers)
        fleet.worker, fleet.registry = fleet.start_worker(), fleet.start_registry()
        until(lambda: fleet.on_link(read_manifest).unlisted.keys() == servers.keys())
        log_in(fleet, "crm", "first", "first")
        fleet.wait_for("crm")
        yield fleet
        fleet.check_logs()


def whoami(fleet, user, server="crm", **options):
    return fleet.client.call(f"mcp__{server}__whoami", user=user, **options).text


def with_logins(fleet, *users, server="crm"):
    for user in users:
        log_in(fleet, server, user, user)


@pytest.mark.cluster_too
def test_each_call_has_its_own_users_token(running):
    with_logins(running, *(users := ["ann", "bob", "cy"]))
    calls = [(user, running.client.submit("mcp__crm__whoami", user=user)) for user in users * 5]
    assert [call.result().text for _, call in calls] == [user for user, _ in calls]


def test_the_first_login_lists_the_tools(running):
    assert "once a user has logged in" in running.client.tools().unavailable["new"]
    with_logins(running, "dee", server="new")
    until(lambda: "mcp__new__whoami" in running.client.tools())


def test_the_error_names_all_that_is_missing(running):
    with pytest.raises(toolq.LoginRequired, match="needs a login and the secret 'team' of user 'eve'"):
        whoami(running, "eve", "both")


def test_a_logout_holds_from_the_next_call(running):
    with_logins(running, "fay")
    assert whoami(running, "fay") == "fay"
    running.on_vault(log_out, "crm", "fay")
    with pytest.raises(toolq.LoginRequired, match="toolq login crm --user fay"):
        whoami(running, "fay")


def test_a_login_to_another_account_holds_from_the_next_call(running):
    with_logins(running, "gil")
    assert whoami(running, "gil") == "gil"
    log_in(running, "crm", "gil at work", "gil")
    assert whoami(running, "gil") == "gil at work"


def test_a_refresh_keeps_the_connection(running, crm):
    with_logins(running, "hal")
    whoami(running, "hal")
    crm.issuer.expire("hal")
    assert [whoami(running, "hal") for _ in range(2)] == ["hal", "hal"]
    assert crm.handshakes.count("hal") == 1


def test_a_revoked_login_fails_only_its_users_calls(running, crm):
    with_logins(running, "ida", "jo")
    whoami(running, "ida")
    crm.issuer.revoke("ida")
    for _ in range(2):
        with pytest.raises(toolq.LoginRequired, match="lost") as raised:
            whoami(running, "ida")
        assert not raised.value.may_have_run
    assert whoami(running, "jo") == "jo"


def test_a_users_calls_outwait_an_issuer_that_is_down(running, crm):
    with_logins(running, "ned")
    with pytest.MonkeyPatch.context() as outage:
        outage.setattr(crm.issuer, "is_down", True)
        crm.issuer.expire("ned")
        call = running.client.submit("mcp__crm__whoami", user="ned")
        failure = "the connection of user 'ned' failed"
        until(lambda: running.worker.log.count(failure) > 10 or call.info().state == "failed")  # past maxAttempts
    assert call.result().text == "ned"


def test_a_users_token_is_masked(running, crm):
    with_logins(running, "kim")
    with pytest.raises(toolq.ServerError, match=r"The token is \*\*\*"):
        running.client.call("mcp__crm__token", user="kim")
    assert not any(token in running.worker.log for token in crm.issuer.issued)


def test_a_session_has_its_users_login_and_outlasts_a_missing_scope(running, crm):
    with_logins(running, "lee", server="stateful")
    assert whoami(running, "lee", "stateful", session="one") == "lee"
    with pytest.raises(toolq.LoginRequired, match="scope"):
        running.client.call("mcp__stateful__write", user="lee", session="one")
    assert whoami(running, "lee", "stateful", session="one") == "lee"


def test_a_users_session_outlasts_a_refresh_and_ends_with_their_login(running, crm):
    with_logins(running, "oz", server="stateful")
    whoami(running, "oz", "stateful", session="one")
    crm.issuer.expire("oz")
    assert [whoami(running, "oz", "stateful", session="one") for _ in range(2)] == ["oz", "oz"]
    log_in(running, "stateful", "oz at work", "oz")
    with pytest.raises(toolq.SessionLost, match="credentials changed"):
        whoami(running, "oz", "stateful", session="one")


def test_a_server_with_users_secrets_takes_no_shared_login(running):
    with pytest.raises(toolq.InvalidArguments, match="takes no login"):
        log_in(running, "keyed", "the fleet")
    set_secret(running, "max", "key", "a wrong key")
    with pytest.raises(toolq.LoginRequired, match="HTTP 401"):
        whoami(running, "max", "keyed")
