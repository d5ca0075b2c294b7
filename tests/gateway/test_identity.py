"""JWTs at the gateway, from a real issuer's keys."""

import json

import httpx2
import pytest
from cryptography.hazmat.primitives.asymmetric import rsa
from mcp.shared.auth import ProtectedResourceMetadata

from tests.support.issuer import KEYS, running_issuer, token_from
from tests.support.mcp_over_http import Wire, read_messages
from tests.support.ports import free_port
from tests.support.waiting import until

UNPUBLISHED = rsa.generate_private_key(65537, 2048)


@pytest.fixture(scope="module")
def issuer():
    with running_issuer() as server:
        yield server


@pytest.fixture(scope="module")
def gateway(guarded, issuer):
    """A second gateway to the shared fleet, with a config of its own."""

    def configure(token="token-of-root", **changes):
        settings = {"issuer": issuer.url, "audience": "toolq-fleet"} | changes
        return guarded.configure({}, guarded.folder / "gateway.json", jwt=settings, agents={"root": {"token": token}})

    with guarded.start_gateway(config=configure()) as process:
        process.configure = configure
        yield process


def ping(gateway, token):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    return httpx2.post(f"{gateway.url}/mcp", json={"jsonrpc": "2.0", "id": 1, "method": "ping"}, headers=headers)


def test_a_jwt_names_the_agent_and_goes_no_further(guarded, gateway, issuer):
    token = token_from(issuer)
    with Wire(f"{gateway.url}/mcp", headers={"Authorization": f"Bearer {token}"}) as wire:
        assert not wire.call("mcp__p__look").get("isError")
        assert wire.call("mcp__p__save")["_meta"]["toolq/error"]["code"] == "denied"
    assert guarded.audit()[-1]["agent"] == "reader"
    assert token not in gateway.log + json.dumps([guarded.journal(), guarded.audit()])
    assert ping(gateway, "token-of-root").status_code == 200


def test_a_401_leads_to_the_issuer(gateway, issuer):
    refused = ping(gateway, None)
    where = f"{gateway.url}/.well-known/oauth-protected-resource/mcp"
    assert (refused.status_code, refused.headers["WWW-Authenticate"]) == (401, f'Bearer resource_metadata="{where}"')
    metadata = ProtectedResourceMetadata.model_validate(httpx2.get(where).json())
    assert (str(metadata.resource), [*map(str, metadata.authorization_servers)]) == (f"{gateway.url}/mcp", [issuer.url])


@pytest.mark.parametrize(
    "changes",
    [
        {"exp": 1000},
        {"exp": None},
        {"nbf": 4_000_000_000},
        {"aud": "another-service"},
        {"aud": None},
        {"iss": "https://another.example"},
        {"sub": None},
        {"sub": "two\nlines"},
        {"key": UNPUBLISHED},
        {"key": KEYS["next"], "algorithm": "ES256"},
        {"key": "a shared secret, of thirty-two bytes", "algorithm": "HS256"},
        {"key": None, "algorithm": "none"},
    ],
    ids=lambda changes: "-".join(changes),
)
def test_a_bad_token_is_invalid_token(gateway, issuer, changes):
    refused = ping(gateway, token_from(issuer, **changes))
    assert (refused.status_code, 'error="invalid_token"' in refused.headers["WWW-Authenticate"]) == (401, True)


@pytest.mark.parametrize("token", ["garbage", "a.b.c", "e30.e30.", "W10.W10.x"])
def test_what_isnt_a_jwt_is_refused(gateway, token):
    assert ping(gateway, token).status_code == 401


def test_a_good_token_of_an_unknown_agent_is_forbidden(gateway, issuer):
    assert ping(gateway, token_from(issuer, sub="stranger")).status_code == 403


def test_keys_rotate_and_a_withdrawn_one_stops_working(gateway, issuer):
    old, new = token_from(issuer), token_from(issuer, KEYS["next"], "next", "ES256")
    assert ping(gateway, old).status_code == 200
    issuer.published = ["next"]
    until(lambda: ping(gateway, new).status_code == 200)
    assert ping(gateway, old).status_code == 401
    issuer.published = ["first"]
    until(lambda: ping(gateway, old).status_code == 200)


def test_a_stream_ends_with_its_token(guarded, gateway):
    with (
        Wire(gateway.url, headers={"Authorization": "Bearer token-of-root"}) as wire,
        wire.stream("GET", f"{gateway.url}/events") as events,
    ):
        gateway.configure(token="replaced")
        until(lambda: ping(gateway, "replaced").status_code == 200)
        call_id = guarded.client_of("root").call("mcp__p__look").call_id
        assert call_id not in json.dumps(list(read_messages(events)))


def test_another_claim_a_public_url_and_an_issuer_that_is_down(gateway, issuer):
    gateway.configure(agentClaim="azp", jwksUrl=f"{issuer.url}/keys", resource="https://tools.example/mcp")
    until(lambda: ping(gateway, token_from(issuer, sub="stranger", azp="reader")).status_code == 200)
    assert "https://tools.example/.well-known/" in ping(gateway, None).headers["WWW-Authenticate"]
    gateway.configure(jwksUrl=f"http://127.0.0.1:{free_port()}/keys")
    until(lambda: ping(gateway, token_from(issuer)).status_code == 503)
    assert ping(gateway, "token-of-root").status_code == 200
