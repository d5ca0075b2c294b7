"""What an agent may use and see, by every way in."""

import fnmatch
import json

import httpx2
import pytest
import redis
from hypothesis import given
from hypothesis import strategies as st

import toolq
from tests.gateway.test_gateway import said
from tests.support.guarded import AGENTS, WAYS_IN
from tests.support.harness import puppet
from tests.support.mcp_over_http import TASKS, read_messages
from tests.support.processes import toolq_command
from tests.support.producers import USES_CELERY, producer
from tests.support.stored import keys_like, on_each
from tests.support.waiting import PATIENCE, until
from toolq_config.loading import load
from toolq_core.names import public_name
from toolq_core.policy import AgentPolicy

pytestmark = USES_CELERY

ODD, GREETING = public_name("p", "odd.name"), public_name("vault", "greet.me")


@pytest.mark.parametrize("way_in", WAYS_IN)
@pytest.mark.parametrize(
    ("agent", "tool", "why"),
    [
        ("idle", "mcp__p__look", "matches nothing in `allow`"),
        ("reader", "mcp__p__save", "its risk is `write`"),
        ("editor", "mcp__p__echo", "only by a guess"),
        ("editor", ODD, "`mcp__p__odd.name` in `deny`"),
    ],
)
def test_a_refused_call_never_runs_and_is_audited(guarded, way_in, agent, tool, why):
    tag, audited = f"{way_in} {why}", len(guarded.audit(agent=agent, tool=tool, code="denied"))
    code, message, _ = guarded.attempt(way_in, agent, tool, {"tag": tag})
    assert (code, why in message, guarded.runs(tag)) == ("denied", True, 0)
    assert len(guarded.audit(agent=agent, tool=tool, code="denied")) == audited + 1


@pytest.mark.parametrize("way_in", WAYS_IN)
def test_an_allowed_call_runs(guarded, way_in):
    assert guarded.attempt(way_in, "editor", "mcp__p__save", {"tag": f"saved by {way_in}"}) == (None, None, None)
    assert guarded.runs(f"saved by {way_in}") == 1


@pytest.mark.parametrize("way_in", ["client", "cli", "celery"])
@pytest.mark.parametrize("agent", [None, "stranger"])
def test_an_unknown_or_missing_agent_is_refused(guarded, way_in, agent):
    code, message, _ = guarded.attempt(way_in, agent, "mcp__p__look")
    assert (code, "has no `default`" in message) == ("denied", True)


def test_default_stands_in_for_an_unknown_agent_and_no_other(guarded):
    with guarded.reconfigured({"default": {"allow": ["mcp__p__look"]}}):
        for way_in in ("client", "celery"):
            codes = [guarded.attempt(way_in, agent, "mcp__p__look")[0] for agent in (None, "stranger", "idle")]
            assert codes == [None, None, "denied"]


def test_lists_and_search_have_what_calls_allow(guarded):
    allowed = ["mcp__p__wait_safely", "mcp__p__look"]
    assert [tool.name for tool in guarded.client_of("reader").tools()] == allowed
    assert [tool["name"] for tool in guarded.json("tools", "--agent", "reader")["tools"]] == allowed
    assert list(guarded.client.tools()) == list(guarded.client_of("idle").tools()) == []
    with guarded.wire("reader") as wire, guarded.wire("reader", "/mcp/p") as one_server:
        assert [tool["name"] for tool in wire.ask("tools/list")["tools"]] == allowed
        assert [tool["name"] for tool in one_server.ask("tools/list")["tools"]] == ["wait_safely", "look"]
        assert one_server.call("save")["_meta"]["toolq/error"]["code"] == "denied"
        assert "mcp__p__save" not in wire.call("mcp__p__sav")["message"]
    assert "mcp__p__save" not in guarded.attempt("celery", "reader", "mcp__p__sav")[1]
    with guarded.reconfigured({"reader": AGENTS["reader"] | {"discovery": "search"}}), guarded.wire("reader") as wire:
        until(lambda: len(wire.ask("tools/list")["tools"]) == 3)
        assert [tool["name"] for tool in said(wire.call("search_tools", {"query": "look save"}))["tools"]] == allowed[
            1:
        ]
        for name in ("describe_tool", "call_tool"):
            assert wire.call(name, {"name": "mcp__p__save"})["_meta"]["toolq/error"]["code"] == "denied"


def test_explain_says_why_each_tool_is_in_or_out(guarded):
    found = {tool["name"]: tool for tool in guarded.json("tools", "--agent", "editor", "--explain")["tools"]}
    assert (found["mcp__p__save"]["allowed"], found["mcp__p__save"]["reason"]) == (
        True,
        "it matches `mcp__p__*` in `allow`",
    )
    assert (found["mcp__vault__echo"]["allowed"], found[ODD]["allowed"]) == (False, False)
    lines = guarded.run("tools", "typed", "--agent", "careful", "--explain").stdout.splitlines()
    assert {" held " in line and "`*__typed` in `requireApproval`" in line for line in lines[1:]} == {True}


def test_resources_and_prompts_follow_the_same_rule(guarded):
    editor = guarded.client_of("editor")
    assert [resource["uri"] for resource in editor.resources()] == ["p://notes"]
    assert GREETING in [prompt["name"] for prompt in editor.prompts()]
    assert editor.get_prompt(GREETING)["messages"]
    reader, idle = guarded.client_of("reader"), guarded.client_of("idle")
    assert [prompt["_meta"]["toolq/server"] for prompt in reader.prompts()] == ["p"]
    assert idle.resources() == idle.prompts() == []
    for refused in (
        lambda: editor.read_resource("vault://notes", server="vault"),
        lambda: editor.get_prompt("another", server="vault"),
        lambda: reader.get_prompt("greet.me", server="vault"),
        lambda: reader.complete(
            {"type": "ref/resource", "uri": "vault://pages/{number}"}, "number", "1", server="vault"
        ),
        lambda: idle.read_resource("p://notes"),
    ):
        with pytest.raises(toolq.Denied):
            refused()
    assert guarded.audit(agent="idle", tool="resources/read", code="denied")
    with guarded.wire("editor", "/mcp/vault", revision="2025-11-25") as wire:
        assert wire.ask("resources/list")["resources"] == []
        for method in ("resources/read", "resources/subscribe"):
            assert wire.ask(method, uri="vault://notes")["message"].startswith("denied")


def test_an_agent_isnt_told_of_servers_that_it_cant_reach(guarded):
    with guarded.wire("reader", "/mcp/vault") as wire, guarded.wire("reader", "/mcp/vaul") as typo:
        assert wire.tell(id=1, method="ping").status_code == 404
        assert "vault" not in typo.tell(id=1, method="ping").text
        last = guarded.client_of("reader").call("mcp__p__look").call_id
        seen = []
        with wire.stream("GET", f"{guarded.gateway.url}/events?after=0") as events:
            for event in read_messages(events):
                seen.append(event)
                if event.get("callId") == last:
                    break
    assert {event.get("server") for event in seen if event["type"] == "server_state"} == {"p"}
    assert {event.get("agent") for event in seen if "callId" in event} == {"reader"}


def test_calls_keys_and_questions_are_each_agents_own(guarded):
    question = {"method": "elicitation/create", "params": {"message": "?", "requestedSchema": {"type": "object"}}}
    capabilities = TASKS | {"elicitation": {}}
    with (
        guarded.wire("root", capabilities=capabilities) as mine,
        guarded.wire("capped", capabilities=capabilities) as theirs,
    ):
        key = {"toolq/key": "shared"}
        assert said(mine.call("mcp__p__echo", {"of": "root"}, _meta=key)) == {"of": "root"}
        assert said(theirs.call("mcp__p__echo", {"of": "capped"}, _meta=key)) == {"of": "capped"}

        call = guarded.client_of("root").submit("mcp__narrow__act", {"question": question}, answers=["elicitation"])
        answers = {name: {"action": "accept"} for name in call.questions()}
        for method in ("tasks/get", "tasks/update", "tasks/cancel"):
            assert theirs.ask(method, taskId=call.id, inputResponses=answers)["code"] == -32602
        assert (
            theirs.call("mcp__narrow__act", requestState=f"toolq:{call.id}", inputResponses=answers)["code"] == -32602
        )
        with guarded.wire("capped", revision="2025-11-25") as legacy:
            legacy.tell(id=f"{call.id}/{next(iter(answers))}", result={"action": "accept"})
        assert call.state() == "input_required"
        mine.ask("tasks/update", taskId=call.id, inputResponses={name: {"action": "cancel"} for name in answers})
    assert json.loads(call.result().text) == {"action": "cancel"}


def test_a_change_reaches_queued_calls_and_open_streams_and_is_audited(guarded):
    editor = guarded.client_of("editor")
    guarded.run("pause", "p")
    queued, catalogs = editor.submit("mcp__p__save", {"tag": "revoked"}), editor.watch()
    assert "mcp__p__save" in next(catalogs)
    with (
        guarded.wire("editor") as wire,
        wire.changes(toolsListChanged=True) as changes,
        guarded.reconfigured({"editor": {"extends": "reader"}}),
    ):
        guarded.run("resume", "p")
        with pytest.raises(toolq.Denied):
            queued.result()
        assert next(changes)["method"] == "notifications/tools/list_changed"
        assert "mcp__p__save" not in next(catalogs)
        [(name, change)] = guarded.audit(type="policy_changed")[-1]["changes"].items()
    assert (name, change["before"]["risks"], change["after"]["risks"]) == ("agents.editor", ["read", "write"], ["read"])
    assert guarded.runs("revoked") == 0


def test_a_worker_with_no_policy_waits(fleet):
    fleet.configure({"p": puppet()})
    worker = fleet.start_worker()
    with producer(fleet) as app:
        task = app.send_task("toolq.call", ["mcp__p__echo", {"tag": "early"}], queue="toolq.p")
        until(lambda: "wait until a registry" in worker.log and fleet.server("p")["state"] == "connected")
        until(lambda: fleet.server("p")["queued"] == 1)  # a status can miss a message that is being moved
        assert fleet.runs("early") == 0
        fleet.start_registry(fleet.configure({"p": puppet()}, fleet.folder / "registry.json", agents={}))
        assert str(task.get(PATIENCE, propagate=False)).startswith("denied")


def test_no_token_reaches_redis_a_log_or_a_server(guarded):
    with guarded.wire("root", revision="2025-11-25") as wire, guarded.wire("nobody") as stranger:
        assert "token-of" not in wire.call("mcp__p__act")["content"][0]["text"]
        assert stranger.tell(id=1, method="ping").status_code == 401
    on_each(guarded.redis, "CONFIG SET", "rdbcompression", "no")
    on_each(guarded.redis, "SAVE")
    stored = b"".join((node.folder / "dump.rdb").read_bytes() for node in guarded.redis.nodes)
    assert (b"mcp__p__odd.name" in stored, b"token-of" in stored) == (True, False)
    assert "token-of" not in "".join(process.log for process in guarded.processes) + json.dumps(guarded.journal())


def test_the_manuals_acl_confines_toolq_to_its_namespace(guarded):
    assert guarded.attempt("celery", "root", "mcp__p__look")[0] is None
    assert httpx2.get(f"{guarded.gateway.url}/metrics").status_code == 200
    assert [entry for node in guarded.redis.nodes for entry in node.client.acl_log()] == []
    assert all(name.startswith(b"team:") for name in keys_like(guarded.redis, "*"))
    with redis.Redis.from_url(guarded.url) as confined:
        for command in (
            ("GET", "other:key"),
            ("PUBLISH", "other:channel", "news"),
            ("EVAL", "return redis.call('SET', 'other:key', 1)", 0),
            ("FLUSHALL",),
            ("SELECT", 1),
            ("CONFIG", "SET", "appendonly", "no"),
            ("SCRIPT", "FLUSH"),
        ):
            with pytest.raises(redis.ResponseError, match=r"(?i)permission|can't access"):
                confined.execute_command(*command)
    on_each(guarded.redis, "ACL LOG", "RESET")


def test_patterns_add_up_along_extends_and_across_files(tmp_path):
    (first := tmp_path / "a.yaml").write_text(
        "agents:\n  base: {allow: ['mcp__a__*'], deny: [mcp__a__x], risks: [read], rate: 5/s, token: secret}\n"
        "  child: {extends: base, allow: ['mcp__b__*'], risks: [write]}"
    )
    (second := tmp_path / "b.yaml").write_text("agents: {base: {deny: [mcp__a__y]}, child: {allow: ['mcp__c__*']}}")
    config = load([first, second])
    child = config.policy.agents["child"]
    assert (set(child.allow), child.deny) == ({"mcp__a__*", "mcp__b__*", "mcp__c__*"}, ("mcp__a__x", "mcp__a__y"))
    assert (child.risks, child.rate.count, config.fleet.agents["child"].token) == (("write",), 5, None)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("codex.toml", "[mcp_servers.s]\ncommand = 'sh'\n[agents.a]\nrate = '5/s'"),
        ("emptied.yaml", "agents:\n#  a: {allow: ['*']}"),
        ("gemini.json", '{"mcpServers": {"s": {"httpUrl": "http://localhost/"}}, "agents": {"a": {"allow": ["*"]}}}'),
    ],
)
def test_a_block_is_never_skipped(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert not load([tmp_path / name]).policy.admits("stranger")


def test_check_doubts_patterns_that_miss_or_reach_too_far(tmp_path):
    servers = {"a": {"command": "sh"}, "a__b": {"command": "sh"}}
    agents = {"x": {"allow": ["mcp__a__*"], "deny": ["git_reset", "mcp__a", "mcp__typo__*"]}}
    (config := tmp_path / "c.json").write_text(json.dumps({"mcpServers": servers, "agents": agents}))
    output = toolq_command("check", config).stdout
    for doubt in (
        "also matches the tools of server 'a__b'",
        "`git_reset` matches no",
        "`mcp__a` matches no",
        "__*` matches no server",
    ):
        assert doubt in output


def test_check_doubts_approvers_who_cant_sign_in(tmp_path):
    (config := tmp_path / "c.yaml").write_text("agents: {finance: {approves: ['*'], approvers: [ann]}}")
    assert "agents.finance.approvers: nobody can prove such a name" in toolq_command("check", config).stdout


def test_a_yaml_alias_shares_no_earlier_patterns(tmp_path):
    (first := tmp_path / "a.yaml").write_text("agents: {admin: {allow: ['*']}, intern: {allow: []}}")
    (second := tmp_path / "b.yaml").write_text("agents: {admin: &same {allow: [mcp__a__b]}, intern: *same}")
    assert load([first, second]).policy.agents["intern"].allow == ("mcp__a__b",)


@pytest.mark.parametrize("pattern", ["mcp__corp_vault__*", "mcp__corp.vault__*"])
def test_a_deny_covers_a_servers_resources_in_either_spelling(pattern):
    agent = AgentPolicy(("*",), (pattern,))
    assert not agent.decide(toolq.Tool.for_permission("corp.vault", "resources/read", {})).is_allowed
    assert not agent.may_reach("corp.vault")


PATTERNS = st.lists(st.text("ab_*?", max_size=5).map("mcp__".__add__), max_size=3).map(tuple)
NAMES = st.text("ab_", min_size=1, max_size=3)


@given(PATTERNS, PATTERNS, NAMES, NAMES)
def test_allowed_means_in_allow_and_not_in_deny(allow, deny, server, name):
    tool = toolq.Tool(public_name(server, name), server, "stdio", "read", "config", False, {"name": name})
    granted, denied = (any(fnmatch.fnmatchcase(tool.name, each) for each in patterns) for patterns in (allow, deny))
    agent = AgentPolicy(allow, deny)
    assert agent.decide(tool).is_allowed == (granted and not denied)
    assert agent.may_reach(server) or not agent.decide(tool).is_allowed
