"""Agents share the gateway's selections of tools, its search index and its skills, and each still sees just its own."""

import pytest

import toolq
from tests.support.harness import Fleet, puppet
from tests.support.mcp_over_http import Wire
from tests.support.waiting import until
from toolq_config.loading import load

RULES = {
    "everything": {"allow": ["*"]},
    "one-server": {"allow": ["mcp__p__*"]},
    "all-but-one": {"allow": ["*"], "deny": ["mcp__p__echo"]},
    "all-but-another": {"allow": ["*"], "deny": ["mcp__odd.name__echo"]},
    "by-public-name": {"allow": ["*"], "deny": ["mcp__odd_name__wait*"]},
    "by-suffix": {"allow": ["*"], "deny": ["*_safely"]},
    "reader": {"allow": ["*"], "risks": ["read"]},
    "nothing": {"allow": []},
}


@pytest.fixture(scope="module")
def shared(tmp_path_factory, redis_server):
    agents = {name: rules | {"token": f"token-to-list-{name}"} for name, rules in RULES.items()}
    for name in RULES:
        agents[f"searching-{name}"] = {"extends": name, "discovery": "search", "token": f"token-to-search-{name}"}
    with Fleet(tmp_path_factory.mktemp("agents"), redis_server) as fleet:
        fleet.gateway = fleet.start({"p": puppet(), "odd.name": puppet()}, agents=agents).start_gateway()
        yield fleet
        fleet.check_logs()


def wire_with(fleet, token):
    return Wire(f"{fleet.gateway.url}/mcp", headers={"Authorization": f"Bearer {token}"})


def test_each_agent_is_listed_the_tools_that_the_policy_allows_it(shared):
    tools, policy = shared.client_of("everything").tools(), load([shared.config]).policy
    allowed = {name: [tool.name for tool in tools if policy.decide(name, tool).is_allowed] for name in RULES}
    assert len(set(map(tuple, allowed.values()))) == len(RULES)
    for name in RULES:
        with wire_with(shared, f"token-to-list-{name}") as wire:
            assert [tool["name"] for tool in wire.ask("tools/list")["tools"]] == allowed[name]


@pytest.mark.parametrize("query", ["echo", "wait crash safely", "odd back act"])
def test_a_search_ranks_as_if_there_were_only_the_agents_tools(shared, query):
    for name in RULES:
        with wire_with(shared, f"token-to-search-{name}") as wire:
            found = wire.call("search_tools", {"query": query})["structuredContent"]["tools"]
        assert [tool["name"] for tool in found] == [tool.name for tool in shared.client_of(name).tools().search(query)]


@pytest.mark.parametrize("agent", ["all-but-one", "one-server", "reader"])
def test_an_agent_cant_reach_a_tool_that_another_has_just_used(shared, agent):
    allowed = shared.client_of(agent).tools()
    forbidden = next(tool.name for tool in shared.client_of("everything").tools() if tool.name not in allowed)
    with wire_with(shared, "token-to-search-everything") as wire:
        assert wire.call("describe_tool", {"name": forbidden})["structuredContent"]["name"] == forbidden
    with wire_with(shared, f"token-to-search-{agent}") as wire:
        assert "may not use" in str(wire.call("describe_tool", {"name": forbidden}))


def listed(wire):
    return {tool["name"]: tool.get("description") for tool in wire.ask("tools/list")["tools"]}


@pytest.mark.exhaustive
def test_agents_are_listed_their_own_tools_when_there_are_too_many_to_remember(fleet):
    denied = {f"agent-{number}": ["mcp__p__echo", "mcp__p__wait"][number % 2] for number in range(300)}
    agents = {
        name: {"allow": ["*"], "deny": [tool, f"*{name}"], "token": f"a-long-token-of-{name}"}
        for name, tool in denied.items()
    }
    fleet.gateway = fleet.start({"p": puppet()}, agents=agents).start_gateway()
    with Wire(f"{fleet.gateway.url}/mcp") as wire:
        for name in [*denied, "agent-0", "agent-1"]:
            wire.headers["Authorization"] = f"Bearer a-long-token-of-{name}"
            assert {"mcp__p__echo", "mcp__p__wait"} - listed(wire).keys() == {denied[name]}


def test_a_changed_rule_replaces_what_the_gateway_remembers(fleet):
    def agents(**rules):
        return {"a": {"allow": ["*"], "token": "a-long-token-of-a", **rules}}

    fleet.gateway = fleet.start({"p": puppet()}, agents=agents()).start_gateway()
    with wire_with(fleet, "a-long-token-of-a") as wire:
        assert "mcp__p__echo" in listed(wire)
        fleet.configure({"p": puppet()}, agents=agents(deny=["mcp__p__echo"]))
        until(lambda: "mcp__p__echo" not in listed(wire))


def test_an_agents_first_skill_is_hidden_from_those_that_it_shared_a_list_with(fleet):
    agents = {name: {"allow": ["*"], "token": f"a-long-token-of-{name}"} for name in ("a", "b")}
    fleet.gateway = fleet.start({}, agents=agents).start_gateway()
    skills = fleet.client_of("a").skills
    skills.publish(toolq.Skill("common", "For all.", "Do it."))
    with wire_with(fleet, "a-long-token-of-a") as a, wire_with(fleet, "a-long-token-of-b") as b:
        before = until(lambda: listed(a).get("skill"))
        skills.publish(toolq.Skill("private", "For one.", "Do it."), scope="a")
        until(lambda: "private" in listed(a)["skill"])
        assert listed(b)["skill"] == before
