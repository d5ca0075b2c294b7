"""The `oauth` block, and other clients' ways of writing one."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.config.test_config import URL, check, launch_of, messages
from toolq_config.loading import load

CLIENT = {"clientId": "c", "clientSecret": "s"}
ISSUER = "https://id.example.test/realm"
CALLBACK = "http://localhost:7777/done"
LOGINS = {
    "claude-code": (
        {"oauth": {"clientId": "c", "callbackPort": 8080, "scopes": "a b"}},
        {"clientId": "c", "callbackPort": 8080, "scopes": ["a", "b"]},
    ),
    "claude-code-metadata": (
        {"oauth": {"authServerMetadataUrl": f"{ISSUER}/.well-known/openid-configuration"}},
        {"issuer": ISSUER},
    ),
    "cursor": ({"auth": {"CLIENT_ID": "c", "CLIENT_SECRET": "s", "scopes": ["a"]}}, CLIENT | {"scopes": ["a"]}),
    "gemini": (
        {"oauth": CLIENT | {"enabled": True, "issuer": ISSUER, "redirectUri": CALLBACK}},
        CLIENT | {"login": "shared", "issuer": ISSUER, "redirectUri": CALLBACK},
    ),
    "opencode": ({"oauth": CLIENT | {"scope": "a b"}}, CLIENT | {"scopes": ["a", "b"]}),
    "commas": ({"oauth": {"scopes": "a, b c,d"}}, {"scopes": ["a", "b", "c,d"]}),
    "vscode": ({"oauth": {"clientId": "c"}}, {"clientId": "c"}),
    "codex": (
        {
            "auth": "oauth",
            "scopes": ["a"],
            "oauth_resource": URL,
            "oauth": {"client_id": "c", "callback_url": CALLBACK},
        },
        {"clientId": "c", "scopes": ["a"], "resource": URL, "redirectUri": CALLBACK},
    ),
}


def config_with(folder, keys):
    (path := folder / "mcp.json").write_text(json.dumps({"mcpServers": {"s": {"url": URL} | keys}}))
    return path


@pytest.mark.parametrize(("written", "meant"), LOGINS.values(), ids=LOGINS)
def test_other_clients_logins_are_read(tmp_path, written, meant):
    path = config_with(tmp_path, written)
    settings = launch_of(path).settings
    assert settings.oauth.model_dump(by_alias=True, exclude_defaults=True) == meant
    assert settings.takes_login
    assert check(path)["problems"] == []


@pytest.mark.parametrize(
    "keys",
    [
        {"oauth": CLIENT | {"issuer": ISSUER}},
        {"oauth": False},
        {"oauth": {"enabled": False, "clientId": "c"}},
        {"oauth": {"clientId": "${UNSET}"}, "headers": {"authorization": "Bearer t"}},
        {"url": "https://user:password@example.test/mcp"},
    ],
)
def test_these_take_no_login(tmp_path, keys):
    assert not launch_of(config_with(tmp_path, keys)).settings.takes_login


def test_another_clients_endpoints_are_ignored_with_a_warning(tmp_path):
    report = check(config_with(tmp_path, {"oauth": {"clientId": "c", "tokenUrl": f"{ISSUER}/token"}}))
    assert "`oauth.tokenUrl` is not a setting (toolq finds endpoints in" in messages(report, "warning")
    assert messages(report, "error") == ""


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"oauth": {"login": "each"}}, "mcpServers.s.oauth.login: should be 'shared' or 'user'"),
        ({"oauth": {"Login": "user"}}, "did you mean `login`?"),
        ({"login": "user"}, "write `oauth: {login: user}`"),
        ({"auth": {"login": "user"}}, "write `oauth: {login: user}`"),
        ({"oauth": {"login": "user", "issuer": "id.example.test"}}, "oauth.issuer: should be a whole URL"),
        ({"oauth": {"redirectUri": "localhost:7777/done"}}, "oauth.redirectUri: should be a whole URL"),
        ({"oauth": {"login": "user", "clientid": "c"}}, "did you mean `clientId`?"),
        ({"oauth": {"login": "user", "clientSecret": "s"}}, "`clientSecret` needs a `clientId`"),
        ({"oauth": CLIENT | {"privateKeyFile": "key.pem"}}, "is in place of a `clientSecret`"),
        ({"oauth": CLIENT | {"keyId": "k"}}, "`keyId` needs a `privateKeyFile`"),
        ({"oauth": CLIENT | {"issuer": ISSUER, "callbackPort": 1}}, "add `login: shared`"),
        ({"oauth": {"login": "user"}, "headers": {"Authorization": "t"}}, "remove one of the two"),
        ({"oauth": {"login": "user"}, "url": None, "command": "sh"}, "`oauth.login` needs a `url`"),
    ],
)
def test_a_block_that_cannot_work_is_an_error(tmp_path, keys, words):
    assert words in messages(check(config_with(tmp_path, keys)), "error")


KEYS = st.sampled_from(["login", "enabled", "issuer", "scope", "scopes", "CLIENT_ID", "authServerMetadataUrl", *CLIENT])
SCALARS = st.sampled_from([None, True, False, 0, 1, "", "user", "oauth", ISSUER, [], ["a"]])
VALUES = SCALARS | st.dictionaries(KEYS, SCALARS, max_size=4)


@given(keys=st.dictionaries(st.sampled_from(["oauth", "auth", "scopes", "oauth_resource", "headers"]), VALUES))
def test_any_block_gives_settings_or_an_error(tmp_path_factory, keys):
    entry = load([config_with(tmp_path_factory.getbasetemp(), keys)]).servers["s"]
    assert bool(entry.settings) != bool(entry.error)
