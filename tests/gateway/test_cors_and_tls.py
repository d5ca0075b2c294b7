"""What a gateway needs to serve a browser: CORS headers, and TLS."""

import ssl

import httpx2
import pytest
import trustme
from cryptography.hazmat.primitives import serialization

from tests.support.harness import Fleet, puppet
from tests.support.mcp_over_http import request
from tests.support.waiting import PATIENCE

PAGE = "https://app.test"
TOKEN = {"Authorization": "Bearer token-of-page"}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("tls"), trustme.CA()
    own = authority.issue_cert("127.0.0.1")
    key = serialization.load_pem_private_key(own.private_key_pem.bytes(), None)
    locked = serialization.BestAvailableEncryption(b"password")
    contents = {
        "authority": authority.cert_pem.bytes(),
        "cert": own.cert_chain_pems[0].bytes(),
        "key": own.private_key_pem.bytes(),
        "other-key": authority.private_key_pem.bytes(),
        "locked-key": key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, locked),
        "damaged": b"-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n",
    }
    for name, content in contents.items():
        (folder / name).write_bytes(content)
    return folder


@pytest.fixture(scope="module")
def running(tmp_path_factory, redis_server, files):
    with Fleet(tmp_path_factory.mktemp("fleet"), redis_server) as fleet:
        agents = {"page": {"allow": ["*"], "token": "token-of-page"}}
        # No test sends a JWT, so this issuer is never asked for its keys.
        fleet.start({"p": puppet()}, agents=agents, jwt={"issuer": "http://127.0.0.1:1", "audience": "toolq"})
        tls = ["--tls-cert", files / "cert", "--tls-key", files / "key"]
        fleet.gateway = fleet.start_gateway("--allow-origin", f"{PAGE.upper()}:443/", *tls)
        fleet.address = f"https://127.0.0.1:{fleet.gateway.port}"
        yield fleet
        fleet.check_logs()


@pytest.fixture
def page(running, files):
    trust = ssl.create_default_context(cafile=files / "authority")
    with httpx2.Client(base_url=running.address, verify=trust, headers={"Origin": PAGE}, timeout=PATIENCE) as client:
        yield client


def preflight(page, **headers):
    wanted = {"Access-Control-Request-Method": "DELETE", "Access-Control-Request-Headers": "authorization,mcp-param-a"}
    return page.options("/mcp", headers=wanted | headers)


def test_a_preflight_needs_no_token(page):
    allowed = preflight(page)
    assert (allowed.status_code, allowed.headers["Access-Control-Allow-Origin"]) == (204, PAGE)
    assert "DELETE" in allowed.headers["Access-Control-Allow-Methods"]
    assert allowed.headers["Access-Control-Allow-Headers"] == "authorization,mcp-param-a"


@pytest.mark.parametrize("origin", ["https://other.test", f"{PAGE}.other.test", "http://localhost:3000", "null"])
def test_an_origin_that_is_not_named_gets_no_cors_headers(page, origin):
    refused, sent = (
        preflight(page, Origin=origin),
        page.post("/mcp", json=request(1, "ping"), headers={"Origin": origin}),
    )
    assert refused.status_code == 403
    assert [name for each in (refused, sent) for name in each.headers if name.startswith("access-control")] == []
    assert sent.headers["Vary"] == "Origin"


def test_a_page_may_read_its_sessions_id(page):
    opened = page.post("/mcp", json=request(1, "initialize", protocolVersion="2025-11-25"), headers=TOKEN)
    assert opened.headers["Access-Control-Allow-Origin"] == PAGE
    assert "Mcp-Session-Id" in opened.headers["Access-Control-Expose-Headers"]


def test_a_page_may_read_an_error_and_its_challenge(page):
    refused = page.post("/mcp", json=request(1, "ping"))
    assert (refused.status_code, refused.json()["id"], refused.headers["Access-Control-Allow-Origin"]) == (401, 1, PAGE)
    assert "WWW-Authenticate" in refused.headers["Access-Control-Expose-Headers"]


def test_a_page_may_read_a_stream(page):
    call = request(1, "tools/call", name="mcp__p__act", arguments={"progress": 1}, _meta={"progressToken": 1})
    headers = page.post("/mcp", json=call, headers=TOKEN).headers
    assert (headers["Content-Type"], headers["Access-Control-Allow-Origin"]) == ("text/event-stream", PAGE)


def test_with_tls_it_gives_its_address_as_https(running, page):
    path = "/.well-known/oauth-protected-resource/mcp"
    assert f"The gateway is at {running.address}/mcp" in running.gateway.log
    assert running.address + path in page.post("/mcp", json={}).headers["WWW-Authenticate"]
    assert page.get(path).json()["resource"] == f"{running.address}/mcp"


def test_a_gateway_that_stops_closes_an_idle_tls_connection(running, files):
    gateway = running.start_gateway("--tls-cert", files / "cert", "--tls-key", files / "key")
    with httpx2.Client(verify=ssl.create_default_context(cafile=files / "authority")) as idle:
        assert idle.get(f"https://127.0.0.1:{gateway.port}/healthz").status_code == 200
        assert gateway.stop() == 0


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("--tls-cert absent --tls-key key", "Can't read absent, given as --tls-cert"),
        ("--tls-cert key --tls-key cert", "key holds no certificate"),
        ("--tls-cert cert", "cert holds no private key"),
        ("--tls-cert cert --tls-key other-key", "The key in other-key doesn't belong"),
        ("--tls-cert cert --tls-key locked-key", "The key in locked-key is encrypted"),
        ("--tls-cert damaged --tls-key key", "Can't use the certificate in damaged"),
        ("--tls-key key", "--tls-key needs --tls-cert"),
        ("--tls-cert cert --stdio", "don't go with --stdio"),
    ],
)
def test_bad_tls_files_are_named(running, files, arguments, complaint):
    done = running.run("gateway", *arguments.split(), cwd=files)
    assert done.returncode == 2
    assert complaint in done.stderr
