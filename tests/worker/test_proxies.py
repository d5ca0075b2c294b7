"""Reaching remote servers, issuers and skill indexes through proxies, and past them."""

import json
from contextlib import ExitStack

import httpx2
import pytest

from tests.gateway.test_identity import ping
from tests.support.harness import Fleet
from tests.support.issuer import IssuerPages, token_from
from tests.support.ports import free_port
from tests.support.servers.remote import Handler, HttpPuppet, Local, SocksProxy, serving
from tests.support.servers.verbatim_remote import VerbatimHttp, verbatim_websocket
from tests.support.waiting import until
from toolq_core.proxies import choose_proxy

TRANSPORTS = ["json", "sse", "websocket"]


class IndexPages(Handler):
    def do_GET(self):
        index = json.dumps({"skills": [{"name": "far", "version": 1}]})
        self.reply(200, (index if self.path == "/index.json" else "---\ndescription: Far away\n---\nText").encode())


def by_name(entry):
    """The entry with a host name in its URL, which `NO_PROXY` doesn't list."""
    return entry | {"url": entry["url"].replace("127.0.0.1", "localhost")}


def address(entry):
    return httpx2.URL(entry["url"]).netloc.decode()


def error_of(fleet, name):
    return until(lambda: (fleet.server(name) or {}).get("lastError"))


@pytest.fixture(scope="module")
def entries():
    with ExitStack() as stack:
        servers = {"json": VerbatimHttp("json"), "sse": VerbatimHttp("sse"), "websocket": verbatim_websocket()}
        yield {name: stack.enter_context(serving(server)).entry for name, server in servers.items()}


@pytest.fixture(scope="module")
def socks():
    with serving(SocksProxy()) as proxy:
        yield proxy


@pytest.fixture(scope="module")
def under_socks(tmp_path_factory, redis_server, entries, socks):
    """A fleet whose processes have a SOCKS proxy in their environment, for all hosts but 127.0.0.1."""
    with Fleet(tmp_path_factory.mktemp("socks"), redis_server) as fleet:
        fleet.env |= {"ALL_PROXY": socks.url, "NO_PROXY": "127.0.0.1"}
        fleet.index = by_name({"url": f"{fleet.enter_context(serving(Local(IndexPages))).url}/index.json"})
        issuer = fleet.enter_context(serving(HttpPuppet(fleet.folder, secret="the-client-secret")))
        oauth = {"issuer": issuer.url, "clientId": "toolq", "clientSecret": "the-client-secret", "scopes": ["tools"]}
        fleet.oauth = {"url": f"{issuer.url}/mcp", "oauth": oauth, "proxy": socks.url}
        servers = {f"exempt_{name}": entry for name, entry in entries.items()} | {"oauth": fleet.oauth}
        servers |= {f"proxied_{name}": by_name(entry) for name, entry in entries.items()}
        yield fleet.start(servers, skills=[fleet.index])
        fleet.check_logs()


@pytest.fixture(scope="module")
def with_bad_proxies(tmp_path_factory, redis_server, entries, socks):
    with Fleet(tmp_path_factory.mktemp("bad"), redis_server) as fleet:
        fleet.dead = f"127.0.0.1:{free_port()}"
        fleet.env |= {"HTTP_PROXY": f"http://user:proxy-secret@{fleet.dead}", "NO_PROXY": "127.0.0.0/8"}
        fleet.env["ALL_PROXY"] = f"socks4://{fleet.dead}"
        servers = {}
        for name, entry in entries.items():
            servers[f"exempt_{name}"] = entry
            failing = {"url": entry["url"], "transport": entry.get("transport")}
            servers[f"dead_{name}"] = by_name(failing)
            servers[f"dead_socks_{name}"] = failing | {"proxy": f"socks5://{fleet.dead}"}
            servers[f"refused_{name}"] = failing | {"proxy": socks.url.replace("secret", "wrong")}
            servers[f"unusable_{name}"] = failing | {"proxy": "ftp://user:proxy-secret@127.0.0.1"}
        fleet.configure(servers)
        worker = fleet.start_worker()
        yield fleet
        fleet.check_logs()
        assert "proxy-secret" not in worker.log + json.dumps(fleet.status())


@pytest.mark.parametrize("name", TRANSPORTS)
def test_socks_from_the_environment(under_socks, entries, socks, name):
    assert not under_socks.client.call(f"mcp__proxied_{name}__say").is_error
    assert address(by_name(entries[name])) in socks.targets


@pytest.mark.parametrize("name", TRANSPORTS)
def test_no_proxy_exempts_a_server_from_socks(under_socks, entries, socks, name):
    assert not under_socks.client.call(f"mcp__exempt_{name}__say").is_error
    assert address(entries[name]) not in socks.targets


def test_socks_by_the_proxy_setting_carries_oauth_too(under_socks, socks):
    assert under_socks.client.call("mcp__oauth__echo").text == "{}"
    assert address(under_socks.oauth) in socks.targets


def test_an_issuers_keys_are_fetched_through_socks(under_socks, socks):
    with serving(Local(IssuerPages)) as issuer:
        issuer.url, issuer.published, issuer.requests = f"http://localhost:{issuer.server_port}/realm", ["first"], 0
        jwt = {"issuer": issuer.url, "audience": "toolq-fleet"}
        gateway = under_socks.start_gateway(config=under_socks.configure({}, under_socks.folder / "jwt.json", jwt=jwt))
        assert ping(gateway, token_from(issuer)).status_code == 200
    assert f"localhost:{issuer.server_port}" in socks.targets


def test_a_skill_index_is_read_through_socks(under_socks, socks):
    assert [skill.name for skill in until(under_socks.client.skills.list)] == ["far"]
    assert address(under_socks.index) in socks.targets


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", TRANSPORTS)
def test_an_exempt_server_ignores_proxies_that_are_dead_or_unusable(with_bad_proxies, name):
    with_bad_proxies.wait_for_state(f"exempt_{name}", "connected")


@pytest.mark.parametrize("name", TRANSPORTS)
@pytest.mark.parametrize(("kind", "source"), [("dead", "HTTP_PROXY"), ("dead_socks", "`proxy`")])
def test_a_dead_proxy_is_named(with_bad_proxies, name, kind, source):
    error = error_of(with_bad_proxies, f"{kind}_{name}")
    assert error.startswith(f"can't connect to the proxy at {with_bad_proxies.dead} (set by {source})")


@pytest.mark.parametrize("name", TRANSPORTS)
def test_a_proxy_that_refuses_the_password_says_so(with_bad_proxies, entries, name):
    error = error_of(with_bad_proxies, f"refused_{name}")
    assert error.startswith(f"can't connect to {address(entries[name])} through the proxy at")
    assert "password" in error


@pytest.mark.parametrize("name", TRANSPORTS)
def test_a_proxy_of_an_unknown_kind_is_named(with_bad_proxies, name):
    assert "`proxy` must be an http://, https:// or socks5:// URL" in error_of(with_bad_proxies, f"unusable_{name}")


@pytest.mark.parametrize(
    ("no_proxy", "url", "is_exempt"),
    [
        ("a.test, *", "http://b.test", True),
        ("Example.test", "https://api.example.test", True),
        ("*.example.test", "wss://api.example.test", True),
        ("example.test", "http://notexample.test", False),
        ("example.test:443", "https://example.test", True),
        ("example.test:81", "http://example.test", False),
        ("http://example.test", "http://example.test", True),
        ("10.0.0.0/8", "ws://10.1.2.3:81", True),
        ("10.0.0.0/8", "http://11.1.2.3", False),
        ("::1", "http://[::1]:81", True),
        (",.", "http://example.test", False),
    ],
)
def test_the_forms_of_no_proxy(monkeypatch, no_proxy, url, is_exempt):
    monkeypatch.setenv("all_proxy", "socks://127.0.0.1")
    monkeypatch.setenv("no_proxy", no_proxy)
    assert (choose_proxy(httpx2.URL(url)) is None) == is_exempt
