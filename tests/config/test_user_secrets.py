"""`${user:NAME}` in a config: where it may stand, and what fills it."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from toolq_config.documents import ConfigError
from toolq_config.launch import LaunchError, resolve
from toolq_config.loading import load
from toolq_core.fleet import UserNeeds

URL = "https://example.test/mcp"


@pytest.fixture(scope="module")
def entry_of(tmp_path_factory):
    path = tmp_path_factory.mktemp("config") / "mcp.json"

    def entry_of(server, **fleet):
        path.write_text(json.dumps({"mcpServers": {"s": server}, **fleet}))
        return load([path]).servers["s"]

    return entry_of


def test_a_server_needs_each_secret_that_it_names(entry_of):
    entry = entry_of({"url": URL, "headers": {"A": "${user:b} ${user:a}", "B": "${user:a}", "C": "$${user:c}"}})
    assert resolve(entry).user_needs == UserNeeds(secrets=("a", "b"))


@pytest.mark.parametrize(
    ("server", "cause"),
    [
        ({"command": "sh", "args": ["${user:a}"]}, "`args` can't have `${user:NAME}`"),
        ({"command": "sh", "envFile": "${user:a}"}, "`envFile` can't have"),
        ({"command": "sh", "env": {"${user:a}": "1"}}, "`env` can't have"),
        ({"url": URL + "?key=${user:a}"}, "`url` can't have"),
        ({"url": URL, "tls": {"keyFile": "${user:a}"}}, "`tls` can't have"),
        ({"url": URL, "env": {"A": "${user:a}"}}, "needs a server that has a `command`"),
        ({"python": "tools", "env": {"A": "${user:a}"}}, "needs a server that has a `command`"),
        ({"command": "sh", "headers": {"A": "${user:a}"}}, "needs a server that has a `url`"),
        ({"command": "sh", "env": {"A": "${user:a:-shared}"}}, "with no default"),
        ({"url": URL, "headers": {"A": "${user:a}"}, "oauth": {"login": "shared"}}, "a login that all users share"),
        ({"command": "sh", "env": {"A": "${user:}"}}, "must be 1 to 64"),
        ({"command": "sh", "env": {"A": "${B:-${user:a}}"}}, "inside another placeholder"),
    ],
)
def test_a_misplaced_or_malformed_secret_is_an_error(entry_of, server, cause):
    assert cause in entry_of(server).error


@pytest.mark.parametrize("written", ["${USER:a}", "${users:a}", "${user.a}", "${ user:a }"])
def test_a_misspelt_secret_gets_a_warning(tmp_path, written):
    env = {"A": f"Bearer {written}", "B": "${user:a} ${USER:-b} $${USER:c} ${USER:0:3}"}
    (path := tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": {"s": {"command": "sh", "env": env}}}))
    [problem] = load([path]).problems
    assert problem.message == f"`{written}` is sent as it is; a user's secret is `${{user:NAME}}`"


def test_a_secret_outside_a_server_is_an_error(entry_of):
    with pytest.raises(ConfigError, match="`agents` can't have"):
        entry_of({"command": "sh"}, agents={"bot": {"allow": ["*"], "token": "${user:a}"}})


def test_the_workers_environment_never_stands_in_for_a_user(entry_of, monkeypatch):
    for name in ("a", "user:a", "TOKEN"):
        monkeypatch.setenv(name, "the worker's")
    launch = resolve(entry_of({"command": "sh", "passEnv": ["TOKEN"], "env": {"TOKEN": "${user:a}"}}))
    assert launch.for_user("ann", {"a": "ann's"}).environment["TOKEN"] == "ann's"


PIECES = st.lists(st.sampled_from(["${user:a}", "${user:b}", "${V}", "$${", "$", "{", "}", "user:a", "x"])).map("".join)


@given(variable=PIECES, a=PIECES, b=PIECES)
def test_no_value_is_expanded_again(entry_of, variable, a, b):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("V", variable)
        launch = resolve(entry_of({"command": "sh", "env": {"A": "${V}${user:a}$${user:b}${user:b}", "B": "${V}"}}))
    assert launch.for_user("ann", {"a": a, "b": b}).settings.env == {"A": variable + a + "${user:b}" + b, "B": variable}


@pytest.mark.parametrize("secret", ["one\r\nX-Admin: 1", "caf\xe9"])
def test_a_secret_that_does_not_fit_a_header_is_named_and_not_shown(entry_of, secret):
    launch = resolve(entry_of({"url": URL, "headers": {"Authorization": "Bearer ${user:key}"}}))
    with pytest.raises(LaunchError, match=r"^the secret 'key' must be one line of ASCII text$"):
        launch.for_user("ann", {"key": secret})


@pytest.mark.parametrize(("given", "ms"), [({}, 300_000), ({"pin": True}, 50_000), ({"toolsRefreshMs": 900}, 900)])
def test_a_users_connection_lists_its_tools_less_often_by_default(entry_of, given, ms):
    launch = resolve(entry_of({"command": "sh", "env": {"A": "${user:a}"}} | given))
    assert launch.for_user("ann", {"a": "hers"}).tools_refresh_ms == ms
