"""What a token must say, where its issuer's keys come from, and how an agent's token is replaced."""

import hashlib
import json
import ssl
import subprocess

import anyio
import httpx2
import pytest
import trustme
from jwt.algorithms import RSAAlgorithm
from mcp import Client
from mcp.client.oauth import BrowserAuth
from mcp.client.streamable_http import streamable_http_client

from tests.gateway.test_gateway import said
from tests.support.harness import Fleet, puppet
from tests.support.issuer import KEYS, key_set, running_issuer, token_from
from tests.support.mcp_over_http import request
from tests.support.ports import free_port
from tests.support.programs import NODE, NODE_PROJECT
from tests.support.servers.oauth_issuer import OAuthIssuer, visit
from tests.support.servers.remote import serving
from tests.support.stored import redis_of
from tests.support.waiting import PATIENCE, until


@pytest.fixture(scope="module")
def servers():
    return {"p": puppet(), "q r": puppet(), "left": puppet(sessions=True), "right": puppet(sessions=True)}


@pytest.fixture(scope="module")
def issuer():
    with running_issuer() as server:
        yield server


@pytest.fixture(scope="module")
def gateway(running, issuer):
    """`configure` changes its `jwt`, and returns once that is in force."""

    def write(**changes):
        jwt = {"issuer": issuer.url, "audience": "toolq-fleet"} | changes
        token = hashlib.sha256(json.dumps(jwt).encode()).hexdigest()
        return running.configure(
            {}, running.folder / "gateway.json", jwt=jwt, agents={"probe": {"token": token}}
        ), token

    def configure(**changes):
        _, token = write(**changes)
        until(lambda: ping(process, token).status_code == 200)

    process = running.start_gateway("--allow-host", "tools.example", config=write()[0])
    process.configure = configure
    return process


def ping(gateway, token, path="/mcp", **headers):
    headers |= {"Authorization": f"Bearer {token}"} if token else {}
    return httpx2.post(gateway.url + path, json=request(1, "ping"), headers=headers, verify=False, timeout=PATIENCE)


def get(gateway, token, path):
    return httpx2.get(gateway.url + path, headers={"Authorization": f"Bearer {token}"}, verify=False, timeout=PATIENCE)


def metadata(gateway, path):
    return get(gateway, "none", f"/.well-known/oauth-protected-resource{path}").json()


def test_scopes_are_advertised(gateway):
    gateway.configure(scopes=["tools.call", "tools.list"])
    assert metadata(gateway, "/mcp")["scopes_supported"] == ["tools.call", "tools.list"]
    assert ping(gateway, None).headers["WWW-Authenticate"].startswith('Bearer scope="tools.call tools.list", ')


@pytest.mark.parametrize(
    ("claims", "status"),
    [
        ({"scope": "openid tools.call tools.list"}, 200),
        ({"scp": "tools.list tools.call"}, 200),
        ({"scp": ["tools.call", "tools.list"]}, 200),
        ({"roles": ["tools.call"], "scope": "tools.list"}, 200),
        ({}, 403),
        ({"scope": "tools.call"}, 403),
        ({"scope": "tools.call.all tools.list"}, 403),
        ({"roles": ["not tools.call", "tools.list"]}, 403),
        ({"scope": {"tools.call": 1, "tools.list": 1}, "roles": [["tools.call"], 7]}, 403),
    ],
    ids=str,
)
def test_a_token_needs_every_scope(gateway, issuer, claims, status):
    gateway.configure(scopes=["tools.call", "tools.list"])
    assert ping(gateway, token_from(issuer, **claims)).status_code == status


def test_a_missing_scope_is_insufficient_scope_on_every_route(gateway, issuer):
    gateway.configure(scopes=["tools.call", "tools.list"])
    token = token_from(issuer, scope="tools.list")
    for refused in (ping(gateway, token), get(gateway, token, "/v1/tools"), get(gateway, token, "/events")):
        assert refused.status_code == 403
        wanted = 'Bearer error="insufficient_scope", scope="tools.call tools.list", resource_metadata='
        assert refused.headers["WWW-Authenticate"].startswith(wanted)
        assert "lacks the scope tools.call." in refused.text


@pytest.mark.parametrize(("claim", "status"), [("scp", 200), ("roles", 200), ("scope", 403)])
def test_entras_claims_have_only_the_end_of_a_scope(gateway, issuer, claim, status):
    gateway.configure(scopes=["api://1234/tools.call"])
    assert ping(gateway, token_from(issuer, **{claim: "tools.call"})).status_code == status


@pytest.mark.parametrize(
    ("audience", "status"), [("one", 200), (["other", "two"], 200), ("one two", 401), ([], 401), ({"one": 1}, 401)]
)
def test_any_of_several_audiences_will_do(gateway, issuer, audience, status):
    gateway.configure(audience=["one", "two"])
    assert ping(gateway, token_from(issuer, aud=audience)).status_code == status


@pytest.mark.parametrize("path", ["/mcp/p", "/mcp/p/", "/mcp/q%20r"])
def test_a_token_for_a_servers_resource_is_valid_only_there(gateway, issuer, path):
    gateway.configure()
    token = token_from(issuer, aud=metadata(gateway, path)["resource"])
    assert ping(gateway, token, path).status_code == 200
    assert {ping(gateway, token, other).status_code for other in ("/mcp", "/mcp/", "/mcp/left")} == {401}
    assert {get(gateway, token, other).status_code for other in ("/v1/calls", "/events")} == {401}


def test_a_token_for_the_fleets_resource_is_valid_everywhere(gateway, issuer):
    gateway.configure()
    token = token_from(issuer, aud=metadata(gateway, "/mcp")["resource"])
    assert {ping(gateway, token, path).status_code for path in ("/mcp", "/mcp/p")} == {200}
    assert get(gateway, token, "/v1/calls").status_code == 200


def test_a_token_for_one_server_closes_no_session_on_another(running, gateway, issuer):
    gateway.configure()
    pid = running.client_of("reader").call("mcp__right__act", session="desk").text
    headers = {"Authorization": f"Bearer {token_from(issuer, aud=f'{gateway.url}/mcp/left')}", "Toolq-Session": "desk"}
    assert httpx2.delete(f"{gateway.url}/mcp/left", headers=headers, verify=False).status_code == 200
    assert running.client_of("reader").call("mcp__right__act", session="desk").text == pid


@pytest.mark.parametrize(
    ("settings", "site", "status"),
    [
        ({}, "https://tools.example", 200),
        ({}, "https://tools.example:8443", 401),
        ({}, "http://localhost:3000", 401),
        ({"audience": "https://named.example/mcp"}, "https://named.example", 200),
        ({"resource": "https://public.example/gate"}, "https://public.example/gate", 200),
        ({"resource": "https://public.example/gate"}, "https://tools.example", 401),
    ],
    ids=str,
)
def test_a_resource_counts_only_at_an_address_that_the_operator_has_named(gateway, issuer, settings, site, status):
    gateway.configure(**settings)
    scheme, _, host, *_ = site.split("/")
    headers = {"Host": host if host.startswith(("tools", "local")) else "localhost", "X-Forwarded-Proto": scheme[:-1]}
    assert ping(gateway, token_from(issuer, aud=f"{site}/mcp/p"), "/mcp/p", **headers).status_code == status


def test_a_token_for_the_whole_site_is_not_one_for_the_gateway(gateway, issuer):
    gateway.configure(resource="https://public.example/gate")
    assert ping(gateway, token_from(issuer, aud="https://public.example/gate")).status_code == 401


class JwtIssuer(OAuthIssuer):
    """Its access tokens are JWTs, for the resource and the scopes that the client asked for."""

    def token(self, form):
        tokens, grant = super().token(form), self.grants[-1]
        claims = {"aud": grant.resource, "scope": tokens["scope"], "sub": grant.account, "azp": "desktop"}
        return tokens | {"access_token": token_from(self, **claims)}


@pytest.fixture
def signing_in(running, gateway):
    with serving(JwtIssuer()) as issuer:
        issuer.signs_in = "ann"
        (running.folder / "login-keys.json").write_text(json.dumps(key_set("first")))
        claims = {"agentClaim": "azp", "userClaim": "sub", "scopes": ["tools.call"]}
        gateway.configure(issuer=issuer.url, jwksFile="login-keys.json", **claims)
        yield issuer


def last_caller(running):
    [*_, call] = running.audit(type="call")
    return call["agent"], running.client.get(call["id"]).info().user


async def test_the_python_sdks_client_signs_in_for_one_server(running, gateway, signing_in):
    def browse(url):
        while url:
            url = visit(url).headers.get("Location")

    async def open_url(url):
        tasks.start_soon(anyio.to_thread.run_sync, browse, url)

    async with (
        anyio.create_task_group() as tasks,
        httpx2.AsyncClient(auth=BrowserAuth("test", open_url=open_url)) as http,
        Client(streamable_http_client(f"{gateway.url}/mcp/p", http_client=http)) as client,
    ):
        assert not (await client.call_tool("echo")).is_error
    assert last_caller(running) == ("desktop", "ann")


def test_the_typescript_sdks_client_signs_in_for_one_server(running, gateway, signing_in):
    command = [NODE, NODE_PROJECT / "signing_in.mjs", f"{gateway.url}/mcp/p", "echo"]
    assert said(json.loads(subprocess.check_output(command, timeout=PATIENCE))) == {"from": "typescript"}
    assert last_caller(running) == ("desktop", "ann")


def test_openids_document_serves_if_the_first_names_no_keys(gateway):
    with running_issuer() as issuer:
        issuer.pages["/.well-known/oauth-authorization-server/realm"] = {"issuer": issuer.url}
        gateway.configure(issuer=issuer.url)
        assert ping(gateway, token_from(issuer)).status_code == 200


def test_the_log_says_what_each_document_lacked(gateway):
    with running_issuer() as issuer:
        issuer.pages["/realm/.well-known/openid-configuration"] = {"issuer": issuer.url}
        gateway.configure(issuer=issuer.url)
        assert ping(gateway, token_from(issuer)).status_code == 503
    assert "realm gives HTTP 404, and /realm/.well-known/openid-configuration has no `jwks_uri`" in gateway.log


def test_an_issuer_with_a_private_authority_needs_its_certificate(running, gateway):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(running.folder / "authority.pem")
    with running_issuer(tls) as issuer:
        gateway.configure(issuer=issuer.url)
        assert ping(gateway, token_from(issuer)).status_code == 503
        gateway.configure(issuer=issuer.url, caFile="authority.pem")
        assert ping(gateway, token_from(issuer)).status_code == 200


@pytest.fixture
def key_file(running, gateway, request):
    path = running.folder / f"{request.node.name}.json"
    path.write_text(json.dumps(key_set("first")))
    gateway.configure(jwksFile=path.name)
    return path


def test_a_file_of_keys_is_read_again_when_it_changes(gateway, issuer, key_file):
    old, new, asked = token_from(issuer), token_from(issuer, KEYS["next"], "next", "ES256"), issuer.requests
    assert ping(gateway, old).status_code == 200
    key_file.write_text(json.dumps(key_set("next")))
    until(lambda: ping(gateway, old).status_code == 401)
    assert ping(gateway, new).status_code == 200
    assert issuer.requests == asked


def test_a_file_with_no_keys_withdraws_them_all(gateway, issuer, key_file):
    token = token_from(issuer)
    assert ping(gateway, token).status_code == 200
    key_file.write_text('{"keys": []}')
    until(lambda: ping(gateway, token).status_code == 401)


def test_a_half_written_file_leaves_the_keys_as_they_were(gateway, issuer, key_file):
    token, logged = token_from(issuer), len(gateway.log)
    key_file.write_text('{"keys": [')
    until(lambda: ping(gateway, token) and "can't be read" in gateway.log[logged:])
    assert ping(gateway, token).status_code == 200


@pytest.mark.parametrize(
    ("setting", "content", "complaint"),
    [
        pytest.param("jwksFile", None, "No such file", marks=pytest.mark.exhaustive),
        ("jwksFile", {"keys": [RSAAlgorithm.to_jwk(KEYS["first"], as_dict=True)]}, "is a private key"),
        pytest.param("caFile", "no certificate", "as the caFile", marks=pytest.mark.exhaustive),
    ],
    ids=["missing", "private", "not PEM"],
)
def test_a_gateway_doesnt_start_with_a_file_that_it_cant_use(fleet, setting, content, complaint):
    if content:
        (fleet.folder / "given").write_text(json.dumps(content))
    config = fleet.configure({}, jwt={"issuer": "https://127.0.0.1", "audience": "tools", setting: "given"})
    refused = fleet.run("gateway", config, "--port", free_port())
    assert (refused.returncode, complaint in refused.stderr) == (2, True), refused.stderr


class Rotating(Fleet):
    def give(self, path=None, **tokens):
        return self.configure({}, path, agents={agent: {"token": token} for agent, token in tokens.items()})

    def start_reporting(self):
        """Starts a gateway, and waits for the fleet's first report of tokens, which is made in the background."""
        marks = f"{self.namespace}toolq:token-marks"
        gateway = self.start_gateway()
        until(lambda: redis_of(self).hexists(marks, "complete"))
        return gateway

    def changes(self):
        entries = self.audit(type="tokens_changed")
        return [(each["agent"], each["added"], each["removed"], each["remaining"]) for each in entries]


@pytest.fixture
def rotating(tmp_path, redis_server):
    with Rotating(tmp_path, redis_server) as fleet:
        yield fleet
        fleet.check_logs()


@pytest.mark.cluster_too
def test_a_token_is_replaced_with_no_outage_and_each_step_is_audited_once(rotating):
    def statuses(token):
        return {ping(gateway, token).status_code for gateway in gateways}

    rotating.give(app="the-old-token", other="another-token")
    gateways = [rotating.start_reporting(), rotating.start_gateway()]
    rotating.give(app=["the-old-token", "the-new-token"], other="another-token")
    until(lambda: statuses("the-new-token") == {200} and rotating.changes())
    assert statuses("the-old-token") == {200}
    rotating.give(app=["the-new-token"], other="another-token")
    until(lambda: statuses("the-old-token") == {401})
    until(lambda: len(rotating.changes()) > 1)
    assert rotating.changes() == [("app", 1, 0, 2), ("app", 0, 1, 1)]
    assert ": 0 added, 1 removed, 1 now" in rotating.run("audit", "--type", "tokens_changed").stdout


@pytest.mark.exhaustive
def test_a_restart_audits_only_what_has_changed(rotating):
    rotating.give(changed="first-token", kept="kept-token", left="last-token")
    rotating.start_reporting().stop()
    rotating.give(changed="second-token", kept="kept-token", new="a-new-token")
    rotating.start_gateway()
    until(lambda: len(rotating.changes()) > 2)
    assert rotating.changes() == [("changed", 1, 1, 1), ("left", 0, 1, 0), ("new", 1, 0, 1)]


def test_a_gateway_with_another_config_takes_no_agents_token_away(rotating):
    rotating.give(inside="inner-token")
    rotating.start_reporting()
    rotating.start_gateway(config=rotating.give(rotating.folder / "public.json", outside="outer-token"))
    assert until(rotating.changes) == [("outside", 1, 0, 1)]


def test_neither_the_trail_nor_redis_has_a_token_or_its_digest(rotating):
    rotating.give(app="the-old-token")
    rotating.start_reporting()
    rotating.give(app="the-new-token")
    [entry] = until(lambda: rotating.audit(type="tokens_changed"))
    assert entry.keys() == {"type", "id", "time", "cursor", "by", "agent", "added", "removed", "remaining"}
    marks = redis_of(rotating).hget(f"{rotating.namespace}toolq:token-marks", "agent app").decode().split()
    assert [len(mark) for mark in marks] == [6, 6]
    assert hashlib.sha256(b"the-new-token").hexdigest()[:6] not in marks


@pytest.mark.exhaustive
def test_two_agents_cant_share_one_of_their_tokens(rotating):
    config = rotating.give(one=["shared", "own"], two="shared")
    assert "must be its own" in rotating.run("gateway", config, "--port", free_port()).stderr
