"""Connect links, from an application's side and a browser's. The pages' look is in test_connect_pages.py."""

import re
import secrets
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from urllib.parse import parse_qsl, urlsplit

import httpx2
import pytest
from mcp.client.oauth import issuer_hash

import toolq
from tests.support.connecting import AGENTS, Person, connect_at, connecting_fleet, gateway_with, headers_of
from tests.support.issuer import KEYS
from tests.support.openapi import DescribedApi
from tests.support.stored import everything_stored
from tests.support.waiting import PATIENCE, until
from toolq_broker.catalog.manifests import read_manifest
from toolq_broker.credentials.vault import SECRET, Vault, VaultEntry
from toolq_gateway.connect.visits import VISIT_SECONDS


@pytest.fixture(scope="module")
def running(tmp_path_factory, redis_server):
    with connecting_fleet(tmp_path_factory.mktemp("fleet"), redis_server) as fleet:
        yield fleet


@pytest.fixture(scope="module")
def http():
    with httpx2.Client(verify=False, trust_env=False, timeout=PATIENCE) as client:
        yield client


@pytest.fixture(scope="module")
def app(running):
    with toolq.Client(running.gateway.url, token="token-of-assistant") as client:
        yield client


@pytest.fixture(scope="module")
def checked_app(running):
    with toolq.Client(running.checking.url, token="token-of-assistant") as client:
        yield client


@pytest.fixture
def user():
    return f"ann-{secrets.token_hex(4)}@example.com"


@pytest.fixture
def person():
    with Person() as opened:
        yield opened


def refusal_of(client, tool, user):
    with pytest.raises(toolq.LoginRequired) as refusal:
        client.call(tool, user=user)
    return refusal.value


def secret_of(fleet, user, name="code_token"):
    return fleet.on_vault(Vault.get, VaultEntry(SECRET, name, user))


def is_connected(client, server, user):
    return {account.server: account.is_connected for account in client.accounts(user=user)}[server]


# What an application gets


@pytest.mark.cluster_too
def test_the_link_in_an_error_lets_the_same_call_run_as_its_user(app, user):
    connect_at(refusal_of(app, "mcp__crm__whoami", user).login_url, account="ann at the crm")
    assert app.call("mcp__crm__whoami", user=user).text == "ann at the crm"


def test_a_secret_from_the_form_reaches_the_server_and_is_audited(running, app, user):
    connect_at(app.connect_link("code", user=user), code_token=" s3cret é ")
    assert '"TOKEN": "s3cret \\u00e9"' in app.call("mcp__code__act", user=user).text
    [entry] = running.audit(type="secret_set", user=user)
    assert (entry["secret"], entry["by"]) == ("code_token", "a connect link of agent assistant")


def test_a_server_may_need_secrets_and_a_login(app, user):
    connect_at(app.connect_link("both", user=user), team="blue", key="k3y", account="ann at both")
    assert app.call("mcp__both__whoami", user=user).text == "ann at both"


def test_each_reading_of_a_failed_call_has_a_link(running, app, http, user):
    url, call = f"{running.gateway.url}/v1/calls", {"tool": "mcp__code__act"}
    made = http.post(f"{url}?wait=30", json=call, headers=headers_of(user)).json()
    read = http.get(f"{url}/{made['id']}", headers=headers_of(None)).json()
    with pytest.raises(toolq.LoginRequired) as waited:
        app.get(made["id"]).result()
    links = {made["error"]["loginUrl"], read["error"]["loginUrl"], waited.value.login_url}
    assert len(links) == 3
    for link in links:
        connect_at(link, code_token="s3cret")


def test_a_refused_request_for_a_resource_has_a_link(running, http, user):
    body = {"server": "code", "params": {"uri": "code://readme"}}
    refusal = http.post(f"{running.gateway.url}/v1/resources/read", json=body, headers=headers_of(user))
    connect_at(refusal.json()["error"]["loginUrl"], code_token="s3cret")


def test_a_link_is_for_models_only_where_the_gateway_checks_who_opens_it(app, checked_app, user):
    assert not refusal_of(app, "mcp__code__act", user).is_url_for_models
    assert refusal_of(checked_app, "mcp__code__act", user).is_url_for_models


def test_a_shared_login_gets_no_link(running, app, user):
    running.wait_for_state("wiki", "login_required")
    assert refusal_of(app, "mcp__wiki__whoami", user).login_url is None
    with pytest.raises(toolq.InvalidArguments, match="No server that takes each user's own"):
        app.connect_link("wiki", user=user)


def test_a_call_with_no_user_gets_no_link(app):
    assert refusal_of(app, "mcp__code__act", None).login_url is None


@pytest.mark.parametrize(
    ("server", "named", "status", "told"),
    [
        ("code", "dev-1", 200, "/connect/"),
        ("crm", "dev-1", 400, "No server"),
        ("code", "ann", 403, "may not act for"),
        ("code", None, 400, "Name one"),
    ],
)
def test_an_agent_gets_links_only_for_its_own_servers_and_users(running, http, server, named, status, told):
    reply = http.post(f"{running.gateway.url}/v1/accounts/{server}/link", headers=headers_of(named, "coder"))
    assert reply.status_code == status
    assert told in reply.text


def test_the_routes_answer_as_they_are_described(running, user):
    with closing(DescribedApi(running.gateway.url, "token-of-assistant")) as api:
        api.headers["Toolq-User"] = user
        assert api.post("calls", params={"wait": PATIENCE}, json={"tool": "mcp__code__act"}).json()["error"]["loginUrl"]
        assert api.post("accounts/code/link").json()["expires"] == pytest.approx((time.time() + 600) * 1000, abs=60_000)
        assert len(api.get("accounts").json()["accounts"]) == 3
        assert api.delete("accounts/code").json() == {"applied": False}


def test_accounts_say_what_a_user_lacks(app, user):
    connect_at(app.connect_link("code", user=user), code_token="s3cret")
    assert app.accounts(user=user) == [
        toolq.AccountInfo("both", False, True, ("key", "team")),
        toolq.AccountInfo("code", True, False, ()),
        toolq.AccountInfo("crm", False, True, ()),
    ]


def test_accounts_leave_out_the_servers_that_the_agent_cant_reach(running):
    assert [account.server for account in running.client_of("coder").accounts(user="dev-1")] == ["code"]


def test_a_lost_login_counts_as_not_connected(running, app, user):
    connect_at(app.connect_link("crm", user=user), account=user)
    running.crm.issuer.revoke(user)
    refusal_of(app, "mcp__crm__whoami", user)
    assert not is_connected(app, "crm", user)


def test_disconnecting_revokes_the_login_and_removes_the_secrets(running, app, user):
    connect_at(app.connect_link("both", user=user), team="blue", key="k3y", account=user)
    assert [app.disconnect_account("both", user=user) for _ in range(2)] == [True, False]
    assert app.accounts(user=user)[0] == toolq.AccountInfo("both", False, True, ("key", "team"))
    assert [grant.is_revoked for grant in running.crm.issuer.grants if grant.account == user] == [True]


def test_a_client_on_redis_is_told_that_links_come_from_a_gateway(running, user):
    with pytest.raises(toolq.Denied, match="Only a gateway"):
        running.client_of("assistant").connect_link("code", user=user)


# A link's life


def test_making_and_previewing_links_stores_nothing(running, app, http, user):
    before = {key for key in everything_stored(running) if b"login-step" in key}
    link = app.connect_link("crm", user=user)
    assert [http.request(method, link).status_code for method in ("GET", "HEAD", "GET")] == [200] * 3
    assert {key for key in everything_stored(running) if b"login-step" in key} <= before
    connect_at(link, account=user)


def test_a_link_works_once(running, app, person, user):
    link = app.connect_link("code", user=user)
    person.open(link)
    connect_at(link, code_token="the first")
    assert person.submit(code_token="the second") == "This link has been used"
    assert secret_of(running, user) == "the first"


def test_a_finished_link_is_used_for_its_own_browser_too(app, person, user):
    person.open(link := app.connect_link("code", user=user))
    person.submit(code_token="s3cret")
    assert person.open(link) == "This link has been used"


@pytest.mark.cluster_too
def test_one_of_many_browsers_gets_a_link(running, app, user):
    def enter(number):
        with Person() as person:
            person.open(link)
            return person.submit(code_token=f"of {number}") if "<form" in person.page.text else "used"

    link = app.connect_link("code", user=user)
    with ThreadPoolExecutor(8) as threads:
        headings = list(threads.map(enter, range(8)))
    assert headings.count("code is connected") == 1
    assert secret_of(running, user) == f"of {headings.index('code is connected')}"


def test_a_double_click_shows_the_outcome_and_changes_nothing(running, app, person, user):
    person.open(link := app.connect_link("code", user=user))
    forms = [{"form": person.form_token, "secret:code_token": value} for value in ("the first", "the second")]
    assert all("code is connected" in person.post(link, data=form).text for form in forms)
    assert secret_of(running, user) == "the first"


def test_an_altered_link_isnt_valid(app, person, user):
    start, token, end = re.fullmatch(r"(.*/connect/)(.*)(/start)", app.connect_link("code", user=user)).groups()
    for altered in (token[:-4], token[:30] + token[30:].swapcase(), "é", "x"):
        assert person.open(start + altered + end) == "This link isn't valid"


def test_neither_redis_nor_a_log_has_a_link_or_its_secret(running, app, user):
    link = refusal_of(app, "mcp__code__act", user).login_url
    connect_at(link, code_token="a-secret-from-the-form")
    seen = repr(everything_stored(running)) + "".join(process.log for process in running.processes)
    assert user in seen
    assert link.split("/")[-2] not in seen
    assert "a-secret-from-the-form" not in seen


def test_a_users_attempts_are_limited_and_cost_no_other_user(app, person, user):
    def attempt():
        person.open(app.connect_link("code", user=user))
        return person.submit(code_token="s3cret")

    assert [attempt() for _ in range(31)][-2:] == ["code is connected", "That didn't work just now"]
    connect_at(app.connect_link("code", user=f"not {user}"), code_token="s3cret")


def test_an_agents_attempts_are_limited_and_cost_no_other_agent(running, app, http, person, user):
    for window in (now := time.time() // VISIT_SECONDS, now + 1):
        running.on_vault(Vault.put, VaultEntry("connect-attempts", f"{window:.0f} coder"), "2500", life_ms=60_000)
    made = http.post(f"{running.gateway.url}/v1/accounts/code/link", headers=headers_of("dev-1", "coder"))
    person.open(made.json()["url"])
    person.submit(code_token="s3cret")
    assert person.page.status_code == 429
    connect_at(app.connect_link("code", user=user), code_token="s3cret")


# The form and the login


@pytest.mark.parametrize(("value", "told"), [(" ", "Enter code_token"), ("a\nb", "one line"), ("x" * 9000, "at most")])
def test_a_bad_secret_is_refused_and_the_link_stays_good(app, person, user, value, told):
    person.open(link := app.connect_link("code", user=user))
    person.submit(code_token=value)
    assert person.page.status_code == 400
    assert told in person.page.text
    connect_at(link, code_token="s3cret")


def test_a_secret_that_is_left_empty_is_kept_and_never_shown(running, app, person, user):
    connect_at(app.connect_link("code", user=user), code_token="the earlier one")
    person.open(app.connect_link("code", user=user))
    assert "the earlier one" not in person.page.text
    assert person.submit(code_token="") == "code is connected"
    assert secret_of(running, user) == "the earlier one"


def test_the_form_sets_only_its_servers_secrets(running, app, user):
    connect_at(app.connect_link("code", user=user), code_token="s3cret", team="red")
    assert secret_of(running, user, "team") is None


def test_a_form_from_another_browsers_page_is_refused(running, app, person, user):
    person.open(link := app.connect_link("code", user=user))
    with Person() as other:
        other.open(link)
        assert other.post(link, data={"form": person.form_token, "secret:code_token": "x"}).status_code == 403
    assert secret_of(running, user) is None


def test_only_the_browser_that_started_a_login_can_finish_it(app, person, user):
    person.open(app.connect_link("crm", user=user))
    person.submit()
    with Person() as other:
        assert other.open(person.callback_for("someone else")) == "This browser didn't start this"
    assert not is_connected(app, "crm", user)


def test_one_browser_can_connect_two_servers_at_once(app, person, user):
    callbacks = []
    for server in ("crm", "both"):
        person.open(app.connect_link(server, user=user))
        person.submit(team="blue", key="k3y")
        callbacks.append(person.callback_for(user))
    assert list(map(person.open, callbacks)) == ["crm is connected", "both is connected"]


def test_a_declined_login_connects_nothing(app, person, user):
    person.open(app.connect_link("crm", user=user))
    person.submit()
    assert person.at_issuer(user, decline=True) == "The login was declined"
    assert not is_connected(app, "crm", user)


def test_a_login_can_be_tried_again_after_its_issuer_was_down(running, app, person, user, monkeypatch):
    person.open(app.connect_link("crm", user=user))
    person.submit()
    callback = person.callback_for(user)
    with monkeypatch.context() as outage:
        outage.setattr(running.crm.issuer, "is_down", True)
        assert person.open(callback) == "The login to crm can't be reached"
    person.submit()
    assert person.at_issuer(user) == "crm is connected"


# The sign-in


@pytest.mark.parametrize("method", ["client_secret_basic", "client_secret_post"])
def test_a_links_user_signs_in_and_connects(running, checked_app, user, method, monkeypatch):
    monkeypatch.setattr(running.people, "auth_methods", [method])
    connect_at(checked_app.connect_link("code", user=user), signs_in_as=user, code_token="s3cret")
    assert [entry["by"] for entry in running.audit(type="secret_set", user=user)] == [f"user {user}"]


def test_the_wrong_person_is_refused_and_doesnt_spend_the_link(checked_app, person, user):
    person.open(link := checked_app.connect_link("crm", user=user))
    person.submit()
    assert person.at_issuer("bob@example.com") == "This link is for someone else"
    connect_at(link, signs_in_as=user, account=user)


def test_no_secret_is_taken_before_the_sign_in(running, checked_app, person, user):
    person.open(checked_app.connect_link("code", user=user))
    person.submit(code_token="s3cret")
    assert person.page.headers["Location"].startswith(running.people.url)
    assert secret_of(running, user) is None


def test_a_sign_in_counts_only_in_the_browser_that_started_it(checked_app, person, user):
    person.open(checked_app.connect_link("code", user=user))
    person.submit()
    with Person() as other:
        assert other.open(person.callback_for(user)) == "This browser didn't start this"


def test_the_code_of_another_sign_in_is_refused(checked_app, person, user):
    link, callbacks = checked_app.connect_link("code", user=user), []
    for _ in range(2):
        person.open(link)
        person.submit()
        callbacks.append(person.callback_for(user))
    first, second = (dict(parse_qsl(urlsplit(callback).query))["code"] for callback in callbacks)
    assert person.open(callbacks[0].replace(first, second)) == "The sign-in failed"


@pytest.mark.parametrize(
    ("changes", "told"),
    [
        ({"nonce": "another"}, "another sign-in"),
        ({"azp": "another-client"}, "another sign-in"),
        ({"aud": "another-client"}, "another audience"),
        ({"iss": "https://another.example"}, "another issuer"),
        ({"exp": 1}, "expired"),
        ({"key": KEYS["next"], "algorithm": "ES256"}, "no key of the issuer"),
        ({"email": None}, "no `email` claim"),
        ({"email_verified": "false"}, "verified"),
    ],
)
def test_a_bad_id_token_is_refused(running, checked_app, person, user, changes, told, monkeypatch):
    monkeypatch.setattr(running.people, "changes", changes)
    person.open(checked_app.connect_link("code", user=user))
    person.submit()
    assert person.at_issuer(user) == "The sign-in failed"
    assert told in person.page.text


def test_a_declined_sign_in_has_its_page(checked_app, person, user):
    person.open(checked_app.connect_link("code", user=user))
    person.submit()
    assert person.at_issuer(user, decline=True) == "The sign-in was declined"


def test_a_sign_in_service_that_is_down_has_its_page(running, checked_app, person, user, monkeypatch):
    monkeypatch.setattr(running.people, "is_down", True)
    person.open(checked_app.connect_link("code", user=user))
    assert person.submit() == "The sign-in service can't be reached"


def test_a_gateway_without_the_sign_in_refuses_a_link_that_needs_it(running, checked_app, person, user):
    link = checked_app.connect_link("code", user=user).replace(running.checking.url, running.gateway.url)
    assert person.open(link) == "Accounts can't be connected here"


# A gateway's settings


@pytest.fixture(scope="module")
def exposed(running):
    """A gateway behind a proxy."""
    return gateway_with(running, "--allow-host", "tools.example.com")


def link_from(http, gateway, user, **headers):
    return http.post(f"{gateway.url}/v1/accounts/code/link", headers=headers_of(user) | headers).json()


def test_a_link_works_at_any_gateway(running, app, exposed, person, user):
    person.open(app.connect_link("crm", user=user).replace(running.gateway.url, exposed.url))
    person.submit()
    assert person.open(person.callback_for(user).replace(exposed.url, running.gateway.url)) == "crm is connected"


def test_an_allowed_host_is_the_links_only_over_https(http, exposed, user):
    secure = link_from(http, exposed, user, Host="tools.example.com", **{"X-Forwarded-Proto": "https"})
    assert secure["url"].startswith("https://tools.example.com/connect/")
    assert "connect.url" in link_from(http, exposed, user, Host="tools.example.com")["error"]["message"]


def test_a_page_trusts_no_host_that_the_operator_hasnt_named(app, http, user):
    page = http.get(app.connect_link("code", user=user), headers={"Host": "a.example", "X-Forwarded-Proto": "https"})
    assert page.status_code == 503
    assert "a.example" not in page.text


@pytest.fixture(scope="module")
def public(running):
    return gateway_with(running, url="https://example.com/tools/", lifetimeMs=1000)


def test_the_configured_url_wins_and_its_cookie_is_secure(http, public, user):
    link = link_from(http, public, user)["url"]
    assert link.startswith("https://example.com/tools/connect/")
    page = http.get(link.replace("https://example.com/tools", public.url), headers={"Host": "example.com"})
    assert re.fullmatch(r"__Host-\S+ Path=/; Max-Age=\d+; HttpOnly; SameSite=Lax; Secure", page.headers["Set-Cookie"])


@pytest.mark.exhaustive
def test_the_configured_url_may_be_the_mcp_endpoints(running, http, user):
    gateway = gateway_with(running, url="https://example.com/mcp")
    assert link_from(http, gateway, user)["url"].startswith("https://example.com/connect/")


def test_a_link_expires(http, public, person, user):
    link = link_from(http, public, user)["url"].replace("https://example.com/tools", public.url)
    until(lambda: person.open(link) == "This link has expired")


def test_the_gateway_has_a_client_metadata_document(http, public):
    document = http.get(f"{public.url}/connect/client.json").json()
    assert document["client_id"] == "https://example.com/tools/connect/client.json"
    assert document["redirect_uris"][0] == "https://example.com/tools/connect/callback/cimd"


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["clientId", "clientMetadataUrl"])
def test_a_client_that_the_issuer_knows_needs_only_the_documented_redirect_uri(running, app, http, user, kind):
    issuer, pages = running.crm.issuer, f"{running.gateway.url}/connect"
    if kind == "clientId":
        client_id, registered = "known", [f"{pages}/callback/{issuer_hash(issuer.url)}"]
    else:
        client_id, registered = (
            "https://tools.test/client.json",
            http.get(f"{pages}/client.json").json()["redirect_uris"],
        )
    issuer.add_client(client_id, redirect_uris=registered)
    running.configure(
        running.servers | {kind: running.crm.entry(oauth={"login": "user", kind: client_id})}, agents=AGENTS
    )
    try:
        until(lambda: kind in running.on_link(read_manifest).user_needs and running.server(kind)["replicas"])
        connect_at(app.connect_link(kind, user=user), account=user)
    finally:
        running.configure(running.servers, agents=AGENTS)
    assert issuer.grants[-1].client_id == client_id


@pytest.mark.exhaustive
def test_a_gateway_doesnt_start_without_its_sign_ins_secret(running):
    connect = {"signIn": running.sign_in | {"clientSecret": "${UNSET_SECRET}"}}
    done = running.run("gateway", running.configure({}, running.folder / "unset.json", connect=connect))
    assert done.returncode
    assert "Set the variable UNSET_SECRET" in done.stderr


@pytest.mark.exhaustive
def test_a_gateway_without_the_key_says_so(running, app, person, user, monkeypatch):
    monkeypatch.delitem(running.env, "TOOLQ_SECRET_KEY")
    keyless = gateway_with(running)
    with toolq.Client(keyless.url, token="token-of-assistant") as client:
        refusal = refusal_of(client, "mcp__code__act", user)
    assert refusal.login_url is None
    assert "Set TOOLQ_SECRET_KEY" in refusal.message
    link = app.connect_link("code", user=user).replace(running.gateway.url, keyless.url)
    assert person.open(link) == "Accounts can't be connected here"


@pytest.mark.exhaustive
def test_a_login_with_no_worker_has_its_page_and_can_be_tried_again(running, app, person, user):
    person.open(app.connect_link("crm", user=user))
    running.workers[0].stop()
    try:
        assert person.submit() == "Nothing here serves crm just now"
    finally:
        running.workers = [running.start_worker()]
    until(lambda: running.server("crm")["replicas"])
    assert person.submit() == "Log in to crm"
