"""A login that the fleet shares, on two workers."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

import toolq
from tests.support.harness import Fleet
from tests.support.logins import REDIRECT_URI, await_login_required, hosting_protected, log_in
from tests.support.producers import USES_CELERY, producer
from tests.support.servers.oauth_issuer import sign_in
from tests.support.servers.protected_streams import ProtectedSseHandler, protected_websocket
from tests.support.servers.remote import serving
from tests.support.servers.stateless import LEGACY, MODERN
from tests.support.waiting import PATIENCE, until
from toolq_broker.credentials import logins
from toolq_broker.credentials.listing import list_credentials
from toolq_broker.operate.metrics import exposition

pytestmark = USES_CELERY


@pytest.fixture(scope="module")
def running(tmp_path_factory, redis_server):
    with Fleet(tmp_path_factory.mktemp("logins"), redis_server) as fleet:
        yield fleet.start({}, workers=2)
        fleet.check_logs()


@pytest.fixture
def wiki(running):
    """A bare URL that has no login yet."""
    with hosting_protected(running) as server:
        await_login_required(running, server.name)
        yield server


@pytest.fixture
def logged_in(running, wiki):
    connect(running, wiki)
    return wiki


def connect(fleet, server, account="ann"):
    log_in(fleet, server.name, account)
    until(lambda: server.handshakes.count(account) >= 2)
    fleet.wait_for(server.name, replicas=2)


def whoami(fleet, server):
    return fleet.client.call(server.tool("whoami")).text


def refusal(fleet, server, tool="whoami"):
    with pytest.raises(toolq.LoginRequired) as caught:
        fleet.client.call(server.tool(tool))
    assert not caught.value.may_have_run
    return caught.value.message


def state_of(fleet, server):
    return next(each.state for each in fleet.on_vault(list_credentials).logins if each.server == server.name)


def test_a_call_with_no_login_fails_unrun_and_names_the_command(running, wiki):
    assert refusal(running, wiki) == f"The server needs a login. Run `toolq login {wiki.name}`."
    assert wiki.calls == []


@pytest.mark.cluster_too
def test_a_celery_message_fails_from_the_queue(running, wiki):
    with producer(running) as app:
        sent = app.send_task("toolq.call", [wiki.tool("whoami")], queue=f"toolq.{wiki.name}")
        with pytest.raises(Exception, match=r"login_required: .* Run `toolq login"):
            sent.get(PATIENCE)


def test_the_metrics_count_the_workers_that_need_a_login(running, wiki):
    assert f'toolq_replicas{{server="{wiki.name}",state="login_required"}} 2.0' in running.on_link(exposition).decode()


@pytest.mark.cluster_too
@pytest.mark.parametrize("revision", [LEGACY, MODERN])
def test_every_worker_connects_after_a_login(running, revision):
    with hosting_protected(running, revision=revision) as server:
        await_login_required(running, server.name)
        connect(running, server)
        assert whoami(running, server) == "ann"
        assert running.server(server.name)["lastError"] is None
        assert len(running.audit(type="logged_in", server=server.name)) == 1


def test_metadata_is_found_although_the_401_does_not_name_it(running):
    with hosting_protected(running, names_metadata=False) as server:
        assert "toolq login" in await_login_required(running, server.name)


def test_a_401_with_no_metadata_asks_for_a_header(running):
    with hosting_protected(running, has_metadata=False) as server:
        error = until(lambda: running.server(server.name)["lastError"])
        assert error.endswith("It names no issuer to log in at, so it needs a valid token or key under `headers`.")


def test_a_server_with_its_own_authorization_header_gets_no_login(running):
    with hosting_protected(running, {"headers": {"Authorization": "Bearer out-of-date"}}) as server:
        assert "Mend the credentials in its config" in until(lambda: running.server(server.name)["lastError"])
        with pytest.raises(toolq.InvalidArguments, match="takes no login"):
            log_in(running, server.name, "ann")


def test_a_server_that_lists_its_tools_to_anyone_wants_a_login_for_a_call(running):
    public = {"initialize", "notifications/initialized", "tools/list"}
    with hosting_protected(running, public_methods=public) as server:
        running.wait_for(server.name, replicas=2)
        assert "toolq login" in refusal(running, server)
        log_in(running, server.name, "ann")
        assert whoami(running, server) == "ann"


def test_a_login_that_the_config_demands_is_never_done_without(running):
    public = {"initialize", "notifications/initialized", "tools/list", "tools/call"}
    with hosting_protected(running, {"oauth": {"login": "shared"}}, public_methods=public) as server:
        await_login_required(running, server.name)
        assert server.handshakes == []


@pytest.mark.cluster_too
def test_two_workers_refresh_a_single_use_token_once(running, logged_in):
    for refreshes in range(1, 6):
        logged_in.issuer.expire()
        with ThreadPoolExecutor(20) as threads:
            assert set(threads.map(lambda _: whoami(running, logged_in), range(20))) == {"ann"}
        assert logged_in.issuer.counts["refresh_token"] == refreshes
    assert len(logged_in.calls) == 100


def test_a_token_is_refreshed_before_it_expires(running, wiki):
    wiki.issuer.lifetime = 2
    connect(running, wiki)
    until(lambda: whoami(running, wiki) and wiki.issuer.counts["refresh_token"])
    assert state_of(running, wiki) == "active"


def test_a_token_that_a_server_quotes_is_masked(running, logged_in):
    with pytest.raises(toolq.ServerError, match=r"The token is \*\*\*\."):
        running.client.call(logged_in.tool("token"))


def test_a_lost_login_is_reported_once_and_fails_the_calls_that_wait(running, logged_in):
    running.set_paused("server", logged_in.name, True)
    calls = [running.client.submit(logged_in.tool("whoami")) for _ in range(200)]
    logged_in.issuer.revoke()
    running.set_paused("server", logged_in.name, False)
    for call in calls:
        with pytest.raises(toolq.LoginRequired, match="was lost") as caught:
            call.result()
        assert not caught.value.may_have_run
    assert "the issuer refuses to refresh it (invalid_grant)" in await_login_required(running, logged_in.name)
    assert len(running.audit(type="login_lost", server=logged_in.name)) == 1
    assert logged_in.issuer.counts["refresh_token"] == 1
    assert logged_in.calls == []


def test_a_lost_login_is_an_event(running, logged_in):
    logged_in.issuer.revoke()
    refusal(running, logged_in)
    events = (each for each in running.client.events(after="0") if each.server == logged_in.name)
    assert "refuses to refresh" in next(each for each in events if each.type == "login_lost").message


def test_a_new_login_replaces_a_lost_one(running, logged_in):
    logged_in.issuer.revoke()
    refusal(running, logged_in)
    await_login_required(running, logged_in.name)
    connect(running, logged_in, "bob")
    assert whoami(running, logged_in) == "bob"


def test_a_login_with_no_refresh_token_is_lost_when_it_ends(running, wiki):
    wiki.issuer.refreshes = False
    connect(running, wiki)
    wiki.issuer.expire()
    assert "gave no way to refresh it" in refusal(running, wiki)


@pytest.mark.exhaustive
def test_a_login_that_the_server_rejects_for_a_while_is_regained(running, logged_in):
    logged_in.refusals["ann"] = 401
    assert "the server rejects its tokens" in refusal(running, logged_in)
    await_login_required(running, logged_in.name)
    logged_in.refusals.clear()
    running.run("restart", logged_in.name)
    running.wait_for(logged_in.name, replicas=2)
    assert whoami(running, logged_in) == "ann"
    assert state_of(running, logged_in) == "active"


def losses_and_returns(fleet, server):
    return [len(fleet.audit(type=kind, server=server.name)) for kind in ("login_lost", "login_regained")]


def test_a_login_that_is_rejected_only_on_calls_is_lost_once_and_regained_by_a_call(running, logged_in):
    logged_in.refused_methods.add("tools/call")
    for _ in range(3):
        assert "the server rejects its tokens" in refusal(running, logged_in)
    assert losses_and_returns(running, logged_in) == [1, 0]
    logged_in.refused_methods.clear()
    assert whoami(running, logged_in) == "ann"
    assert losses_and_returns(running, logged_in) == [1, 1]


def test_a_handshake_does_not_regain_a_login_that_may_not_list_tools(running, wiki):
    wiki.refused_methods.add("tools/list")
    log_in(running, wiki.name, "ann")
    until(lambda: running.audit(type="login_lost", server=wiki.name))
    before = len(wiki.refused)
    running.run("restart", wiki.name)
    until(lambda: len(wiki.refused) >= before + 2)
    assert losses_and_returns(running, wiki) == [1, 0]


def test_a_server_that_rejects_only_its_stream_of_events_loses_no_login(running, wiki):
    wiki.refused_methods.add("GET")
    connect(running, wiki)
    until(lambda: len(wiki.refused) > 6)  # so a worker has tried all its tokens, and begun again
    assert whoami(running, wiki) == "ann"
    assert losses_and_returns(running, wiki) == [0, 0]


@pytest.mark.parametrize("times", [3, pytest.param(13, marks=pytest.mark.exhaustive)])
def test_tokens_that_expire_while_a_busy_server_keeps_a_call_waiting_lose_no_login(running, wiki, times):
    wiki.issuer.lifetime = 1
    connect(running, wiki)
    wiki.late_calls = times
    assert whoami(running, wiki) == "ann"
    assert (wiki.late_calls, len(wiki.calls)) == (0, 1)
    assert losses_and_returns(running, wiki) == [0, 0]


def test_an_issuer_that_is_down_loses_no_login_and_calls_wait(running, logged_in):
    logged_in.issuer.is_down = True
    logged_in.issuer.expire()
    call = running.client.submit(logged_in.tool("whoami"))
    until(lambda: all(replica["attempt"] > 10 for replica in running.server(logged_in.name)["replicas"]))
    assert "can't be refreshed for now" in running.server(logged_in.name)["lastError"]
    logged_in.issuer.is_down = False
    assert call.result().text == "ann"
    assert running.audit(type="login_lost", server=logged_in.name) == []


def test_a_missing_scope_fails_only_its_call(running, logged_in):
    assert "lacks the scope write" in refusal(running, logged_in, "write")
    assert whoami(running, logged_in) == "ann"
    assert state_of(running, logged_in) == "needs_scopes"
    assert running.audit(type="login_lost", server=logged_in.name) == []


def test_the_next_login_asks_for_the_missing_scope(running, logged_in):
    refusal(running, logged_in, "write")
    log_in(running, logged_in.name, "ann")
    assert logged_in.issuer.grants[-1].scopes == ["read", "write"]
    assert running.client.call(logged_in.tool("write")).text == "ann"


def test_a_call_that_lacked_a_login_can_be_made_again_with_its_key(running, logged_in):
    with pytest.raises(toolq.LoginRequired):
        running.client.call(logged_in.tool("write"), key=logged_in.name)
    log_in(running, logged_in.name, "ann")
    assert running.client.call(logged_in.tool("write"), key=logged_in.name).text == "ann"


def test_a_call_in_flight_outlives_a_new_login_and_the_next_has_the_new_account(running, logged_in):
    call = running.client.submit(logged_in.tool("wait"))
    until(lambda: logged_in.calls)
    log_in(running, logged_in.name, "bob")
    assert whoami(running, logged_in) == "bob"
    logged_in.released.set()
    assert call.result().text == "ann"


def test_tokens_do_not_follow_a_server_to_another_url(running, logged_in):
    running.configure({logged_in.name: {"url": logged_in.mcp_url.replace("127.0.0.1", "localhost")}})
    assert "the `url` that the server had before" in await_login_required(running, logged_in.name)


def test_another_browser_cannot_finish_a_login(running, wiki):
    address = sign_in(running.on_vault(logins.start, wiki.name, None, REDIRECT_URI, "hers"), "ann")
    with pytest.raises(toolq.InvalidArguments, match="different browser"):
        running.on_vault(logins.finish, wiki.name, None, address, "his")
    assert wiki.issuer.grants == []


def test_one_user_cannot_finish_the_login_of_another(running):
    with hosting_protected(running, {"oauth": {"login": "user"}}) as server:
        address = sign_in(running.on_vault(logins.start, server.name, "ann", REDIRECT_URI, "a browser"), "ann")
        with pytest.raises(toolq.InvalidArguments, match="unknown or expired"):
            running.on_vault(logins.finish, server.name, "bob", address, "a browser")
        assert server.issuer.grants == []


def test_scopes_and_a_resource_from_the_config_are_asked_for(running):
    oauth = {"login": "shared", "scopes": ["pages"], "resource": "urn:example:wiki"}
    with hosting_protected(running, {"oauth": oauth}, resource="urn:example:wiki") as server:
        connect(running, server)
        assert (server.issuer.grants[0].scopes, server.issuer.grants[0].resource) == (["pages"], "urn:example:wiki")


def test_a_resource_that_is_not_the_url_is_refused_with_advice(running):
    advice = r"different resource. Check the `url`, or set `oauth.resource`.$"
    with (
        hosting_protected(running, resource="urn:example:wiki") as server,
        pytest.raises(toolq.ServerError, match=advice),
    ):
        log_in(running, server.name, "ann")


def test_a_metadata_document_takes_the_place_of_registering(running):
    document = "https://client.example.test/toolq.json"
    with hosting_protected(running, {"oauth": {"clientMetadataUrl": document}}) as server:
        server.issuer.add_client(document)
        connect(running, server)
        assert (server.issuer.grants[0].client_id, server.issuer.counts["register"]) == (document, 0)


def test_a_registered_client_logs_in_and_refreshes_with_no_issuer_in_the_config(running):
    with hosting_protected(running, {"auth": {"CLIENT_ID": "ours", "CLIENT_SECRET": "our-secret"}}) as server:
        server.issuer.add_client("ours", "our-secret")
        connect(running, server)
        server.issuer.expire()
        assert whoami(running, server) == "ann"
        assert server.issuer.counts["register"] == 0


def test_a_client_with_a_key_logs_in_and_refreshes_with_the_key_that_its_file_has_then(running):
    def install(key):
        pem = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
        (running.folder / "client.pem").write_bytes(pem)
        return {"ours-1": key.public_key()}

    keys = install(rsa.generate_private_key(65537, 2048))
    oauth = {"clientId": "ours", "privateKeyFile": "client.pem", "keyId": "ours-1"}
    with hosting_protected(running, {"oauth": oauth}) as server:
        server.issuer.add_client_with_keys("ours", keys)
        connect(running, server)
        keys |= install(ec.generate_private_key(ec.SECP384R1()))
        server.issuer.expire()
        assert whoami(running, server) == "ann"


@pytest.mark.parametrize(("file", "words"), [("nowhere.pem", "can't read"), ("toolq.json", "must hold an RSA")])
def test_a_key_that_cant_be_used_is_named_as_the_fault(running, file, words):
    with hosting_protected(running, {"oauth": {"clientId": "ours", "privateKeyFile": file}}) as server:
        await_login_required(running, server.name)
        with pytest.raises(toolq.ServerError, match=f"config has a problem: .*{words}"):
            log_in(running, server.name, "ann")


def test_a_clients_secret_goes_only_to_the_issuer_of_its_first_login(running):
    with hosting_protected(running, {"oauth": {"clientId": "ours", "clientSecret": "our-secret"}}) as server:
        first = server.issuer
        first.add_client("ours", "our-secret")
        connect(running, server)
        with serving(type(first)()) as server.issuer, pytest.raises(toolq.ServerError, match=r"set `oauth.issuer`"):
            log_in(running, server.name, "ann")


def test_an_issuer_that_registers_nobody_says_what_to_set(running, wiki):
    wiki.issuer.registers = False
    with pytest.raises(toolq.ServerError, match=r"Register a client there, and set `oauth.clientId`"):
        log_in(running, wiki.name, "ann")


def test_a_session_that_lacks_a_login_fails_as_that(running):
    with hosting_protected(running, {"sessions": True}) as server:
        connect(running, server)
        server.issuer.revoke()
        with pytest.raises(toolq.LoginRequired, match="was lost"):
            running.client.call(server.tool("whoami"), session="a")


def test_sse_takes_a_login_and_refreshes_it(running):
    with hosting_protected(running, RequestHandlerClass=ProtectedSseHandler) as server:
        await_login_required(running, server.name)
        connect(running, server)
        server.issuer.expire()
        assert whoami(running, server) == "ann"
        assert running.server(server.name)["replicas"][0]["transport"] == "sse"


def test_a_websocket_takes_a_login_and_closes_with_it(running):
    with hosting_protected(running) as server, serving(protected_websocket(server)) as sockets:
        url, oauth = f"ws://127.0.0.1:{sockets.socket.getsockname()[1]}/mcp", {"resource": server.resource}
        running.configure({server.name: {"url": url, "oauth": oauth}})
        until(lambda: {each["transport"] for each in running.server(server.name)["replicas"]} == {"websocket"})
        await_login_required(running, server.name)
        connect(running, server)
        assert whoami(running, server) == "ann"
        running.on_vault(logins.log_out, server.name, None)
        await_login_required(running, server.name)
