"""A server's `tools`: what it takes, what it refuses, and which of its fixed values are secrets."""

import json

import pytest

from toolq_config.launch import LaunchError, resolve
from toolq_config.loading import load


@pytest.fixture
def read(tmp_path):
    def read(text, name="c.yaml"):
        (tmp_path / name).write_text(text)
        return load([tmp_path / name])

    return read


@pytest.fixture
def with_tools(read):
    return lambda tools, **more: read(json.dumps({"mcpServers": {"s": {"command": "sh", "tools": tools, **more}}}))


@pytest.mark.parametrize(
    ("tools", "cause"),
    [
        ({"a": {"as": "c"}, "b": {"as": "c"}}, "offers both 'a' and 'b' as 'c'"),
        ({"a": {"as": "two words"}}, "tools.a.as"),
        ({"a": {"fixd": {}}}, "did you mean `fixed`?"),
        ({"a": {"fixed": ["x"]}}, "tools.a.fixed"),
        ({"a": {"fixed": {"x": 1}, "defaults": {"x": 2}}}, "under both"),
        ({"a": {"fixed": {"x": ["${user.name}"]}}}, "must start"),
        ({"a": {"fixed": {"x": "${user:-nobody}"}}}, "take no default"),
        ({"a": {"defaults": {"x": "${TOKEN}"}}}, "only a `fixed` value can have a placeholder"),
        ({"a": {"fixed": {"pin": "1234"}, "secrets": ["pim"]}}, "`secrets` names 'pim'"),
        ({"a": {"fixed": {"pin": 1234}, "secrets": ["pin"]}}, "put a number in quotes"),
        ({"a": {"description": "${user:token}"}}, "`tools` can't have"),
    ],
)
def test_a_server_with_a_mistake_in_its_tools_isnt_offered(with_tools, tools, cause):
    entry = with_tools(tools).servers["s"]
    assert entry.settings is None
    assert cause in entry.error


def test_a_tool_that_is_given_twice_is_a_mistake(read):
    config = read("mcpServers: {s: {command: sh, tools: {a: {fixed: {x: 1}}, a: {as: b}}}}")
    assert "'a' twice" in config.servers["s"].error


def test_a_value_that_json_lacks_is_a_mistake(read):
    config = read('[mcp_servers.s]\ncommand = "sh"\ntools.a.fixed.since = 2026-01-01', "c.toml")
    assert "put a date in quotes" in config.servers["s"].error


def test_values_keep_their_types(read):
    config = read("mcpServers: {s: {command: sh, tools: {a: {defaults: {x: [1.5, 2, no, true, null, '$${a}']}}}}}")
    assert repr(config.servers["s"].settings.tools["a"].defaults) == "{'x': [1.5, 2, 'no', True, None, '${a}']}"


def test_codexs_settings_for_a_tool_are_ignored(read):
    text = '[mcp_servers.s]\ncommand = "sh"\n[mcp_servers.s.tools.a]\napproval_mode = "approve"\noutput_token_limit = 9'
    config = read(text, "config.toml")
    assert (config.problems, config.servers["s"].settings.tools["a"].reshapes) == ([], False)


@pytest.mark.parametrize(("tools", "included"), [(["*"], None), (["a"], ["a"])])
def test_a_list_of_tools_is_a_filter(with_tools, tools, included):
    assert with_tools(tools).servers["s"].settings.include_tools == included


def test_reshaping_a_tool_that_is_left_out_gets_a_warning(with_tools):
    [problem] = with_tools({"a": {"as": "b"}}, includeTools=["b"]).problems
    assert "`tools.a` does nothing" in problem.message


def test_the_workers_own_user_gets_a_warning(with_tools):
    [problem] = with_tools({"a": {"fixed": {"who": "${USER}"}}}).problems
    assert "the call's user is `${user}`" in problem.message


def test_an_unset_variable_keeps_the_server_down(with_tools):
    with pytest.raises(LaunchError, match="NEVER_SET"):
        resolve(with_tools({"a": {"fixed": {"x": "${NEVER_SET}"}}}).servers["s"])


@pytest.mark.parametrize(
    ("fixed", "shown", "is_masked"),
    [
        ({"x": "Bearer ${A_TOKEN}"}, "Bearer ${A_TOKEN}", True),
        ({"x": "{env:A_TOKEN}"}, "${env:A_TOKEN}", True),
        ({"x": "${UNSET_TOKEN:-the-value}"}, "${UNSET_TOKEN}", True),
        ({"apiKey": "${PLACE}"}, "${PLACE}", True),
        ({"password": "the-value"}, "${secret:1}", True),
        ({"x": {"Authorization": "Bearer the-value"}}, {"Authorization": "${secret:1}"}, True),
        ({"x": "postgres://ann:the-value@db/shop"}, "${secret:1}", True),
        ({"x": "${PLACE}"}, "${PLACE}", False),
        ({"project_key": "the-value"}, "the-value", False),
        ({"author": "the-value"}, "the-value", False),
    ],
)
def test_variables_are_placeholders_and_secrets_are_masked_too(with_tools, monkeypatch, fixed, shown, is_masked):
    monkeypatch.setenv("A_TOKEN", "the-value")
    monkeypatch.setenv("PLACE", "the-value")
    launch = resolve(with_tools({"a": {"fixed": fixed}}).servers["s"])
    assert [value.shown for value in launch.fixed["a"].values()] == [shown]
    assert (launch.result_mask("the-value") == "***") == is_masked


@pytest.mark.parametrize(
    ("value", "is_masked"),
    [
        ("shop_4f9Qx27LmZ81pRt0", True),
        ("https://hooks.example.com/T01/a8Xk29fLq0Zr7Ub3", True),
        ("acme-production-2026-eu", False),
        ("/srv/builds/4f9a27c81b03d5e6", False),
    ],
)
def test_a_variable_that_looks_like_a_key_is_masked_under_any_name(with_tools, monkeypatch, value, is_masked):
    monkeypatch.setenv("SHOP", value)
    launch = resolve(with_tools({"a": {"fixed": {"x": "${SHOP}"}}}).servers["s"])
    assert (launch.result_mask(value) == "***") == is_masked


@pytest.mark.parametrize(("written", "shown"), [("${PLACE}", "${PLACE}"), ("open sesame", "${secret:1}")])
def test_an_argument_can_be_declared_a_secret(with_tools, monkeypatch, written, shown):
    monkeypatch.setenv("PLACE", "open sesame")
    launch = resolve(with_tools({"a": {"fixed": {"x": written}, "secrets": ["x"]}}).servers["s"])
    assert (launch.fixed["a"]["x"].shown, launch.result_mask("open sesame")) == (shown, "***")


def test_a_reload_notices_a_new_value_of_a_variable(with_tools, monkeypatch):
    entry = with_tools({"a": {"fixed": {"x": "${PLACE}"}}}).servers["s"]
    monkeypatch.setenv("PLACE", "eu")
    before = resolve(entry)
    assert resolve(entry) == before
    monkeypatch.setenv("PLACE", "us")
    assert resolve(entry) != before


def test_a_reload_tells_one_from_true(with_tools):
    before, after = (resolve(with_tools({"a": {"defaults": {"x": value}}}).servers["s"]) for value in (1, True))
    assert before != after
