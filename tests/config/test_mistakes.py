"""What the config reader says about the slips that people make as they type tools' settings, rules and search."""

import pytest

from toolq_config.documents import ConfigError
from toolq_config.loading import load

RULE = "{tools: [mcp__s__a], then: deny, unless: {required: [x]}}"


@pytest.fixture
def read(tmp_path):
    def read(server="", top=""):
        (tmp_path / "c.yaml").write_text(f"mcpServers:\n  s:\n    command: sh\n    {server}\n{top}\n")
        return load([tmp_path / "c.yaml"])

    return read


MISPLACED = [
    (f"rules: [{RULE}]", "agents.NAME.rules"),
    (f"rule: {RULE}", "agents.NAME.rules"),
    ("fixed: {currency: EUR}", "tools.TOOL.fixed"),
    ("refund: {fixed: {currency: EUR}}", "tools.TOOL.fixed"),
    ("Tools: {refund: {fixed: {currency: EUR}}}", "tools.TOOL.fixed"),
]


@pytest.mark.parametrize(("written", "place"), MISPLACED)
def test_a_server_with_a_guard_under_the_wrong_key_isnt_offered(read, written, place):
    entry = read(server=written).servers["s"]
    assert entry.settings is None
    assert place in entry.error


@pytest.mark.parametrize(("written", "place"), MISPLACED)
def test_a_guard_at_the_top_of_the_config_is_refused(read, written, place):
    with pytest.raises(ConfigError, match=place):
        read(top=written)


@pytest.mark.parametrize("written", ["rules: [Be brief, {name: style, rule: Be kind}]", "tools: {web_search: true}"])
def test_another_clients_rules_and_tools_are_still_ignored(read, written):
    config = read(top=written)
    assert config.servers["s"].settings
    assert all(problem.level == "warning" for problem in config.problems)


def test_an_unknown_key_gets_advice_from_its_own_block(read):
    error = read(server="tools: {refund: {rename: pay_back}}").servers["s"].error
    assert "`as`" in error
    assert "`name`" not in error


@pytest.mark.parametrize("value", ["$SHOP_KEY", "$user", "'{{ user }}'", "'{agent}'"])
def test_a_fixed_value_that_is_nearly_a_placeholder_gets_a_warning(read, value):
    [problem] = read(server=f"tools: {{a: {{fixed: {{who: {value}}}}}}}").problems
    assert "`tools.a.fixed.who` is sent as it is written" in problem.message


@pytest.mark.parametrize("value", ["$5", "$.items", "'${user}'"])
def test_other_values_with_a_dollar_sign_get_none(read, value):
    assert not read(server=f"tools: {{a: {{fixed: {{who: {value}}}}}}}").problems


def test_a_new_name_with_the_prefix_gets_a_warning(read):
    [problem] = read(server="tools: {a: {as: mcp__s__b}}").problems
    assert "short name" in problem.message


def test_a_placeholder_that_breaks_the_yaml_is_said_to_need_quotes(read):
    with pytest.raises(ConfigError, match=r"line 4.* in quotes"):
        read(server="tools: {a: {fixed: {who: ${user}}}}")


def test_advice_that_is_a_question_ends_with_its_mark(read):
    with pytest.raises(ConfigError, match=r"Did you mean required\?$"):
        read(top=f"agents: {{a: {{rules: [{RULE.replace('required', 'require')}]}}}}")
