"""Remote servers."""

import ssl
import sys
from contextlib import contextmanager

import pytest
import trustme

import toolq
from tests.support.harness import ROOT, is_listening, puppet
from tests.support.mcp_over_http import Wire
from tests.support.ports import free_port
from tests.support.processes import Process
from tests.support.servers.remote import HttpPuppet, Proxy, serving, websocket_puppet
from tests.support.waiting import until

QUICK = puppet()["reconnect"]
GREET_THE_USER = {"as": "welcome", "fixed": {"name": "${user}"}}


@contextmanager
def sdk_server(folder, transport, *tls, port=None):
    port = port or free_port()
    with Process(
        [sys.executable, ROOT / "tests/support/servers/sdk_server.py", transport, port, *tls], folder / "sdk.log"
    ) as process:
        until(lambda: is_listening(port))
        process.port = port
        yield process


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdk")
    with sdk_server(folder, "streamable-http") as http, sdk_server(folder, "sse") as sse:
        yield {
            "http": {"url": f"http://127.0.0.1:{http.port}/mcp", "maxOutputBytes": None, "concurrency": 200},
            "sse": {"url": f"http://127.0.0.1:{sse.port}/sse", "type": "sse", "maxOutputBytes": None},
            "guessed": {"url": f"http://127.0.0.1:{sse.port}/sse"},
            "reshaped": {"url": f"http://127.0.0.1:{http.port}/mcp", "tools": {"greet": GREET_THE_USER}},
        }


@pytest.fixture
def http_puppet(fleet):
    with serving(HttpPuppet(fleet.folder)) as server:
        entry = {"url": f"{server.url}/mcp", "headers": {"X-Key": "${KEY}"}, "reconnect": QUICK}
        fleet.env["KEY"] = "open-sesame"
        fleet.start({"p": entry}, limits={"resultBytes": 1_000_000})
        yield server


@pytest.mark.parametrize(("server", "transport"), [("http", "streamable-http"), ("sse", "sse"), ("guessed", "sse")])
def test_the_sdks_own_servers(running, server, transport):
    call = running.client.submit(f"mcp__{server}__greet", {"name": "Zoë"})
    assert call.result().text == "Hello, Zoë"
    assert [event.progress for event in call.events() if event.progress] == [1]
    assert running.client.tools()[f"mcp__{server}__greet"].transport == transport


@pytest.mark.parametrize("server", ["http", "sse"])
def test_an_event_of_megabytes(running, server):
    assert len(running.client.call(f"mcp__{server}__large", {"size": 3_000_000}).text) == 3_000_000


@pytest.mark.parametrize("server", ["http", "sse"])
def test_cancelling_reaches_the_tool(running, server):
    path = running.folder / server
    call = running.client.submit(f"mcp__{server}__linger", {"path": str(path)})
    until(path.exists)
    call.cancel()
    until(lambda: path.read_text() == "cancelled")


def test_more_than_a_hundred_calls_at_once(running):
    paths = [running.folder / f"many{n}" for n in range(150)]
    calls = [running.client.submit("mcp__http__linger", {"path": str(path)}) for path in paths]
    until(lambda: all(path.exists() for path in paths))
    assert all(call.cancel() for call in calls)


def test_a_2026_servers_subscription(running):
    assert running.server("http")["replicas"][0]["protocol"] == "2026-07-28"
    running.client.call("mcp__http__grow")
    until(lambda: "mcp__http__grown" in running.client.tools())


def test_a_renamed_tools_name_and_fixed_argument_are_repeated_in_headers(running):
    # The SDK's server refuses a call whose headers differ from its body.
    assert running.client.call("mcp__reshaped__welcome", user="ann").text == "Hello, ann"


@pytest.mark.exhaustive
@pytest.mark.parametrize(("transport", "path"), [("streamable-http", "mcp"), ("sse", "sse")])
def test_a_remote_server_that_dies_and_comes_back(fleet, transport, path):
    with sdk_server(fleet.folder, transport) as first:
        fleet.start({"p": {"url": f"http://127.0.0.1:{first.port}/{path}", "transport": transport, "reconnect": QUICK}})
        running = fleet.client.submit("mcp__p__linger", {"path": str(fleet.folder / "mark")})
        until((fleet.folder / "mark").exists)
    with pytest.raises(toolq.Interrupted):
        running.result()
    waiting = fleet.client.submit("mcp__p__greet", {"name": "again"})
    until(lambda: fleet.server("p")["attempt"] > 1)
    with sdk_server(fleet.folder, transport, port=first.port):
        assert waiting.result().text == "Hello, again"
    assert waiting.info().attempt == 1


def test_headers_are_sent_and_results_are_verbatim(fleet, http_puppet):
    raw = '{"content": [{"type": "hologram", "n": 9007199254740993}], "extra": []}'
    assert fleet.client.call("mcp__p__act", {"raw": raw}).raw == {
        "content": [{"type": "hologram", "n": 9007199254740993}],
        "extra": [],
    }
    [(_, headers)] = http_puppet.calls
    assert (headers["X-Key"], headers["MCP-Protocol-Version"]) == ("open-sesame", "2025-11-25")
    raw = r'{"content": [{"type": "text", "text": "\ud83d \ud83d\ude80 \\ud83d"}]}'
    assert fleet.client.call("mcp__p__act", {"raw": raw}).text == "? 🚀 \\ud83d"
    with pytest.raises(toolq.TooLarge):
        fleet.client.call("mcp__p__act", {"size": 3_000_000})


def test_an_expired_session_is_renewed_and_its_calls_resent(fleet, http_puppet):
    http_puppet.sessions.clear()
    calls = [fleet.client.submit("mcp__p__echo", {"n": n}) for n in range(20)]
    assert [call.result().structured["arguments"]["n"] for call in calls] == list(range(20))
    assert (len(http_puppet.calls), len(http_puppet.sessions)) == (20, 1)


def test_what_each_http_refusal_means(fleet, http_puppet):
    for status in (429, 503):
        http_puppet.refusals = [(status, {"Retry-After": "1"})]
        assert not fleet.client.call("mcp__p__echo").is_error
        (refused_at, _), (resent_at, _) = http_puppet.calls[-2:]
        assert resent_at - refused_at >= 1
    for refusals, error, words, may_have_run in [
        ([(429, {"Retry-After": "0"})] * 4, toolq.RateLimited, "429", False),
        ([(401, {})], toolq.LoginRequired, "toolq login p", False),
        ([(403, {})], toolq.ServerError, "403", False),
        ([(408, {})], toolq.ServerError, "408", True),
        ([(503, {})], toolq.Interrupted, "503", True),
        ([None], toolq.Interrupted, "broke", True),
        ([(429, {"Retry-After": "3600"})], toolq.RateLimited, "429", False),
    ]:
        http_puppet.refusals = list(refusals)
        with pytest.raises(error, match=words) as caught:
            fleet.client.call("mcp__p__echo")
        assert (caught.value.may_have_run, http_puppet.refusals) == (may_have_run, [])
    assert caught.value.retry_after == 3600


@pytest.mark.exhaustive
def test_oauth_client_credentials_are_exchanged_and_refreshed(fleet):
    with serving(HttpPuppet(fleet.folder, secret="the-client-secret")) as server:

        def entry(secret):
            oauth = {"issuer": server.url, "clientId": "toolq", "clientSecret": secret, "scopes": ["tools"]}
            return {"url": f"{server.url}/mcp", "oauth": oauth}

        fleet.start({"p": entry("the-client-secret")})
        fleet.client.call("mcp__p__echo")
        server.tokens.clear()
        fleet.client.call("mcp__p__echo")
        assert len({headers["Authorization"] for _, headers in server.calls}) == 2
        (token,) = server.tokens
        with pytest.raises(toolq.ServerError, match="can't use") as quoted:
            fleet.client.call("mcp__p__act", {"error": f"can't use {token}"})
        assert token not in str(quoted.value)
        fleet.configure({"wrong": entry("not-the-secret"), "none": {"url": f"{server.url}/mcp", "oauth": False}})
        assert "401" in fleet.wait_for_state("none", "backoff")["lastError"]
        assert "not-the-secret" not in repr(fleet.wait_for_state("wrong", "backoff")) + fleet.workers[0].log


@pytest.mark.exhaustive
def test_a_session_ends_with_the_2025_connection_that_held_its_state(fleet):
    with sdk_server(fleet.folder, "streamable-http") as first:
        fleet.start({"p": {"url": f"http://127.0.0.1:{first.port}/mcp", "sessions": True, "reconnect": QUICK}})
        # A 2025 caller that takes questions is served on a 2025 connection, though the server speaks 2026.
        wire = fleet.enter_context(Wire(f"{fleet.start_gateway().url}/mcp", "2025-11-25", {"elicitation": {}}))
        assert not wire.call("mcp__p__large", {"size": 1}).get("isError")
    with sdk_server(fleet.folder, "streamable-http", port=first.port):
        assert wire.call("mcp__p__large", {"size": 1})["_meta"]["toolq/error"]["code"] == "session_lost"


def test_a_websocket(fleet):
    with serving(websocket_puppet(fleet.folder)) as server:
        url = f"ws://127.0.0.1:{server.socket.getsockname()[1]}"
        fleet.start({"p": {"url": url, "headers": {"X-Key": "k"}, "reconnect": QUICK}})
        with pytest.raises(toolq.Interrupted):
            fleet.client.call("mcp__p__crash")
        assert len(fleet.client.call("mcp__p__act", {"size": 2_000_000}).content[0]["text"]) == 2_000_000
        assert fleet.journal("start")[0]["headers"]["x-key"] == "k"
        fleet.workers[0].stop()


@pytest.mark.exhaustive
def test_tls_is_verified_and_goes_through_a_proxy(fleet):
    authority, folder = trustme.CA(), fleet.folder
    authority.cert_pem.write_to_path(folder / "ca.pem")
    certificate = authority.issue_cert("127.0.0.1")
    certificate.private_key_and_cert_chain_pem.write_to_path(folder / "both.pem")
    certificate.configure_cert(context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))
    with (
        sdk_server(folder, "streamable-http", folder / "both.pem", folder / "ca.pem") as https,
        serving(websocket_puppet(folder, context)) as wss,
        serving(Proxy()) as proxy,
    ):
        targets = [f"127.0.0.1:{https.port}", f"127.0.0.1:{wss.socket.getsockname()[1]}"]
        trusting = {"tls": {"caFile": "ca.pem", "certFile": "both.pem"}, "proxy": proxy.url}
        servers = {"https": {"url": f"https://{targets[0]}/mcp"}, "wss": {"url": f"wss://{targets[1]}"}}
        fleet.start({name: entry | trusting for name, entry in servers.items()})
        assert fleet.client.call("mcp__https__greet", {"name": "TLS"}).text == "Hello, TLS"
        assert fleet.client.call("mcp__wss__echo").text == "{}"
        assert set(proxy.targets) == set(targets)
        fleet.configure(servers)
        for name in servers:
            assert "CERTIFICATE_VERIFY_FAILED" in fleet.wait_for_state(name, "backoff")["lastError"]
