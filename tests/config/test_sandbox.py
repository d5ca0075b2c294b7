"""The `sandbox` block. No mistake in it leaves a server running without one."""

import ipaddress
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from toolq_config.documents import ConfigError
from toolq_config.hosts import parse_host_rule
from toolq_config.launch import LaunchError, resolve
from toolq_config.loading import load


def config_of(folder, document, name="toolq.json"):
    (folder / name).write_text(json.dumps(document))
    return load([folder / name])


def entry_of(folder, **settings):
    return config_of(folder, {"mcpServers": {"s": settings}}).servers["s"]


@pytest.mark.parametrize("written", [True, {}])
def test_by_default_it_allows_nothing(tmp_path, written):
    sandbox = entry_of(tmp_path, command="sh", sandbox=written).settings.sandbox
    assert (sandbox.read, sandbox.write, sandbox.network, sandbox.unix_sockets) == ([], [], "none", False)


@pytest.mark.parametrize(
    ("settings", "fault"),
    [
        ({"url": "https://example.com/mcp", "sandbox": {}}, "`sandbox` needs a `command`"),
        ({"python": "tools", "sandbox": True}, "`sandbox` needs a `command`"),
        ({"command": "sh", "sandbox": None, "network": "none"}, "is empty"),
        ({"command": "sh", "sandbox": "yes"}, "should be a mapping"),
        ({"command": "sh", "Sandbox": True}, "did you mean `sandbox`?"),
        ({"command": "sh", "sandboxed": True}, "did you mean `sandbox`?"),
        ({"command": "sh", "snadbox": {}}, "did you mean `sandbox`?"),
        ({"command": "sh", "jail": {"network": "none"}}, "did you mean `sandbox`?"),
        ({"command": "sh", "sandbox": {"netwrok": "all"}}, "did you mean `network`?"),
        ({"command": "sh", "sandbox": {"network": "example.com"}}, "`none`, `all` or a list"),
        ({"command": "sh", "sandbox": {"network": ["all"]}}, "with no list"),
        ({"command": "sh", "sandbox": {"network": ["https://example.com"]}}, "with no scheme"),
        ({"command": "sh", "sandbox": {"read": [""]}}, "a path is empty"),
        ({"command": "sh", "sandbox": {"read": ["${user:folder}"]}}, "can't have `${user:NAME}`"),
        ({"command": "sh", "sandbox": {"memoryBytes": 512}}, "memoryBytes"),
    ],
)
def test_a_mistake_keeps_the_server_down(tmp_path, settings, fault):
    entry = entry_of(tmp_path, **settings)
    assert entry.settings is None
    assert entry.is_sandboxed
    assert fault in entry.error


def test_a_sandbox_at_the_top_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="a setting of one server"):
        config_of(tmp_path, {"mcpServers": {"s": {"command": "sh"}}, "sandbox": {"network": "none"}})


def test_vs_codes_sandbox_is_ignored_with_a_warning(tmp_path):
    theirs = {"command": "sh", "sandboxEnabled": True, "sandbox": {"network": {"allowedDomains": ["example.com"]}}}
    config = config_of(tmp_path, {"servers": {"s": theirs}})
    assert config.servers["s"].settings.sandbox is None
    assert "its `sandbox` is VS Code's, and is ignored" in config.problems[0].message


def test_a_variable_cant_turn_a_path_into_the_configs_folder(tmp_path):
    with pytest.raises(LaunchError, match="a path is empty"):
        resolve(entry_of(tmp_path, command="sh", sandbox={"write": ["${NOT_SET:-}"]}))


def test_paths_start_at_the_file_that_lists_them(tmp_path):
    (tmp_path / "site").mkdir()
    first = config_of(tmp_path, {"mcpServers": {"s": {"command": "sh"}}})
    second = config_of(tmp_path / "site", {"mcpServers": {"s": {"sandbox": {"read": ["catalog"]}}}})
    assert load([*first.paths, *second.paths]).servers["s"].settings.sandbox.read == [str(tmp_path / "site/catalog")]


def test_the_private_files_include_other_servers_keys_and_the_history(tmp_path):
    other = {"url": "https://example.com", "enabled": False, "tls": {"keyFile": "a.key"}, "envFile": "a.vars"}
    servers = {"s": {"command": "sh", "sandbox": True}, "other": other}
    config = config_of(tmp_path, {"mcpServers": servers, "history": {"url": "sqlite:///history.db"}})
    names = ("toolq.json", ".env", "a.key", "a.vars", "history.db")
    assert config.servers["s"].private_files >= {tmp_path / name for name in names}


def test_the_private_files_include_the_key_to_redis(tmp_path, monkeypatch):
    monkeypatch.setenv("TOOLQ_REDIS_URL", f"rediss://localhost?ssl_certfile=a.crt&ssl_keyfile={tmp_path}/redis.key")
    config = config_of(tmp_path, {"mcpServers": {"s": {"command": "sh", "sandbox": True}}})
    assert tmp_path / "redis.key" in config.servers["s"].private_files


@pytest.mark.parametrize(
    ("rule", "name", "port", "matches"),
    [
        ("Example.com", "example.com", 443, True),
        ("example.com", "example.com", 22, False),
        ("example.com", "api.example.com", 443, False),
        ("example.com:8443", "example.com", 443, False),
        ("example.com:*", "example.com", 22, True),
        ("*.example.com", "a.b.example.com", 80, True),
        ("*.example.com", "example.com", 80, False),
        ("*.example.com", "notexample.com", 80, False),
        ("*", "example.org", 443, True),
    ],
)
def test_what_a_name_matches(rule, name, port, matches):
    assert parse_host_rule(rule).matches_name(name, port) is matches


@given(st.ip_addresses(), st.integers(1, 65_535))
def test_an_address_matches_only_itself_and_its_port(address, port):
    rule = parse_host_rule(f"[{address}]:{port}")
    assert rule.matches_address(address, port)
    assert not rule.matches_address(address, port + 1)
    assert not rule.matches_address(type(address)(int(address) ^ 1), port)


@given(st.text("a1.*:/[]-", max_size=12))
def test_no_name_or_pattern_lists_a_private_address(text):
    try:
        rule = parse_host_rule(text)
    except ValueError:
        return
    assert not rule.matches_address(ipaddress.ip_address("127.0.0.1"), 80) or "/" in text
