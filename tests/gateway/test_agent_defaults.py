"""The keys and the session that an agent's config gives to clients which send neither."""

import fastmcp
import pytest

from tests.gateway.test_gateway import said
from tests.support.harness import Fleet, puppet
from tests.support.mcp_over_http import MODERN, Wire

AGENTS = {
    "default": {"allow": ["*"]},
    "coder": {"extends": "default", "token": "token-of-coder", "keysFromCallIds": True, "defaultSession": "desk"},
}
CLAUDE = {"claudecode/toolUseId": "toolu_01A09q90qw90lq917835lq9X"}
CODEX = {"callId": "call_Ab3dEf6hIj9kLm2nOp5rSt8v", "threadId": "019c22a7-0000-7000-8000-000000000001"}


@pytest.fixture(scope="module")
def running(tmp_path_factory, redis_server):
    with Fleet(tmp_path_factory.mktemp("fleet"), redis_server) as fleet:
        fleet.start({"p": puppet(), "stateful": puppet(sessions={"max": 8})}, agents=AGENTS)
        fleet.mcp_url = f"{fleet.start_gateway().url}/mcp"
        yield fleet
        fleet.check_logs()


def as_coder(running, revision=MODERN, **headers):
    return Wire(running.mcp_url, revision, headers={"Authorization": "Bearer token-of-coder", **headers})


def pid_of(wire):
    return said(wire.call("mcp__stateful__act"))["pid"]


@pytest.mark.parametrize(
    ("first", "second", "runs"),
    [
        pytest.param(CLAUDE, CLAUDE, 1, id="Claude Code"),
        pytest.param(CODEX, CODEX, 1, id="Codex"),
        pytest.param(CLAUDE, {"claudecode/toolUseId": "toolu_01B09q90qw90lq917835lq9X"}, 2, id="another id"),
        pytest.param(CODEX, CODEX | {"threadId": "another"}, 2, id="another thread"),
        pytest.param(*[{"callId": CODEX["callId"]}] * 2, 2, id="no thread"),
        pytest.param(*[{"claudecode/toolUseId": "functions.aToolWithALongName:0"}] * 2, 2, id="a counted id"),
        pytest.param(*[{"claudecode/toolUseId": 7}] * 2, 2, id="no text"),
        pytest.param(CLAUDE | {"toolq/key": "a"}, CLAUDE | {"toolq/key": "b"}, 2, id="keys of its own"),
    ],
)
def test_a_request_that_is_sent_again_is_one_call_if_its_id_names_just_that_call(running, request, first, second, runs):
    for meta in (first, second):
        with as_coder(running, "2025-11-25") as wire:
            assert said(wire.call("mcp__p__echo", {"tag": request.node.name}, _meta=meta))
    assert running.runs(request.node.name) == runs


def test_a_call_id_with_other_arguments_is_another_call(running):
    with as_coder(running) as wire:
        assert [said(wire.call("mcp__p__echo", {"n": n}, _meta=CLAUDE))["n"] for n in (1, 2)] == [1, 2]


def test_a_repeatable_tool_takes_no_key(running):
    running.release("repeatable")
    with as_coder(running) as wire:
        for _ in range(2):
            wire.call("mcp__p__wait_safely", {"tag": "repeatable"}, _meta=CLAUDE)
    assert running.runs("repeatable") == 2


def test_call_ids_are_no_keys_unless_the_agent_opts_in(running):
    with Wire(running.mcp_url) as wire:
        for _ in range(2):
            wire.call("mcp__p__echo", {"tag": "not opted in"}, _meta=CLAUDE)
    assert running.runs("not opted in") == 2


async def test_session_required_says_how_to_give_one(running):
    async with fastmcp.Client(running.mcp_url) as client:
        with pytest.raises(fastmcp.exceptions.ToolError, match=r"session_required: .*Toolq-Session.*defaultSession"):
            await client.call_tool("mcp__stateful__echo")


async def test_clients_with_no_mcp_session_share_the_agents_default(running):
    async with fastmcp.Client(running.mcp_url, auth="token-of-coder") as client:
        seen = (await client.call_tool("mcp__stateful__act")).content[0].text
    assert seen == running.client_of("coder").call("mcp__stateful__act", session="desk").text


@pytest.mark.parametrize(("revision", "headers"), [("2025-11-25", {}), (MODERN, {"Toolq-Session": "mine"})])
def test_a_session_of_the_clients_own_comes_before_the_default(running, revision, headers):
    with as_coder(running) as plain, as_coder(running, revision, **headers) as own:
        assert pid_of(plain) != pid_of(own)


def test_a_lost_default_session_is_told_once_and_starts_afresh(running):
    with as_coder(running) as wire:
        before = pid_of(wire)
        wire.call("mcp__stateful__crash")
        assert wire.call("mcp__stateful__act")["_meta"]["toolq/error"]["code"] == "session_lost"
        assert pid_of(wire) != before
