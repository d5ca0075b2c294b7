"""Each adapter on its real framework. It is one file, so that only one of pytest's workers imports them."""

import asyncio
import base64
import gc
import inspect
import json
from contextlib import aclosing

import pytest

import toolq
from tests.adapters.agents import FRAMEWORKS
from tests.adapters.conftest import TOKEN
from tests.support.connecting import add_personal_server
from tests.support.processes import is_alive
from tests.support.stored import delete_keys
from tests.support.waiting import until

PNG = b"\x89PNG\r\n\x1a\n"
IMAGE = {"type": "image", "mimeType": "image/png", "data": base64.b64encode(PNG).decode()}

# ADK warns, rightly, that a run that loads no events can't be resumed.
may_be_trimmed = pytest.mark.filterwarnings("ignore:A resumed run would load too few events")
each_framework = pytest.mark.parametrize("framework", FRAMEWORKS)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def charge(tag):
    return "mcp__p__echo", {"tag": tag}


def slow_charge(tag):
    return "mcp__p__wait", {"tag": tag}


def answer_with(server="p", **result):
    return f"mcp__{server}__act", {"raw": json.dumps(result)}


async def pid_on(agent, server, **options):
    """Which process serves the conversation."""
    turn = await agent.turn([(f"mcp__{server}__act", {})], **options)
    return json.loads(turn.texts[0])["pid"]


def held_calls(running):
    return running.client.calls(state="held")


# Killed and resumed


@pytest.mark.parametrize(
    ("framework", "variant", "prompt"),
    [
        ("langchain", "slow saver", None),
        slow("langchain", None, None),
        slow("langchain", "tool node", None),
        slow("langchain", "one node", None),
        slow("langchain", "tasks", None),
        slow("langchain", "subagent", None),
        ("pydantic_ai", None, None),
        ("pydantic_ai", "reply not saved", None),
        ("openai_agents", "handoff", "Pay."),
        slow("openai_agents", None, "Pay."),
        slow("openai_agents", None, None),
        slow("openai_agents", "streamed", "Go on."),
        slow("openai_agents", "session from context", None),
        slow("openai_agents", "subagent", None),
        ("adk", "words first", "Pay."),
        slow("adk", None, "Pay."),
        slow("adk", None, None),
        slow("adk", "resumable", None),
        slow("adk", "subagent", None),
        slow("adk", "handoff", "Pay."),
    ],
)
async def test_a_killed_agent_has_the_effect_once_and_gets_the_result(agent, running, tag, variant, prompt):
    agent.kill_when(lambda: running.runs(tag), [slow_charge(tag)], variant=variant)
    running.release(tag)
    resumed = await agent.turn([slow_charge(tag)], prompt=prompt, unless_seen=tag, variant=variant)
    assert running.runs(tag) == 1
    assert resumed.texts[-1] == f"released {tag}"


@pytest.mark.exhaustive
@pytest.mark.parametrize("framework", ["openai_agents", "adk"])
async def test_a_model_that_is_asked_again_may_read_before_it_makes_the_same_call(agent, running, tag):
    agent.kill_when(lambda: running.runs(tag), [slow_charge(tag)])
    running.release(tag)
    running.release(f"{tag}-read")
    await agent.turn([("mcp__p__wait_safely", {"tag": f"{tag}-read"})], [slow_charge(tag)])
    assert (running.runs(f"{tag}-read"), running.runs(tag)) == (1, 1)


async def cancel_when(condition, turn):
    """As Ctrl-C does."""
    running = asyncio.create_task(turn)
    await asyncio.to_thread(until, condition)
    running.cancel()
    await asyncio.wait([running])


@pytest.mark.parametrize("framework", ["openai_agents", "adk"])
@pytest.mark.parametrize("change", ["none", "one by one", "a mistake first", "another write first", "numbers"])
async def test_a_model_that_is_asked_again_after_a_cancel_may_go_about_it_otherwise(agent, running, tag, change):
    def pay(amount):
        return "mcp__p__wait_for_payment", {"tag": tag, "amount": amount}

    await cancel_when(lambda: running.runs(tag) == 3, agent.turn([pay(1), pay(2), pay(2)]))
    running.release(tag)
    replies = {
        "none": [[pay(1), pay(2), pay(2)]],
        "one by one": [[pay(2)], [pay(1)], [pay(2)]],
        "a mistake first": [[pay("much")], [pay(1), pay(2), pay(2)]],
        "another write first": [[charge("other")], [pay(1), pay(2), pay(2)]],
        "numbers": [[pay(1.0), pay("2"), pay(2)]],
    }[change]
    resumed = await agent.turn(*replies, [pay(2)])
    assert (running.runs(tag), resumed.texts[-4:]) == (4, [f"released {tag}"] * 4)


@pytest.mark.parametrize("framework", ["langchain"])
@pytest.mark.filterwarnings("ignore:An InMemorySaver")
async def test_a_threads_id_may_be_a_number(agent, running, tag):
    await agent.turn([charge(tag)], conversation=int(tag, 16), variant="in memory")
    assert running.runs(tag) == 1


@pytest.mark.exhaustive
@pytest.mark.parametrize("framework", ["openai_agents", "adk"])
async def test_a_call_that_was_never_resumed_is_not_reused_in_a_later_turn(agent, running, tag):
    agent.kill_when(lambda: running.runs(tag), [slow_charge(tag)])
    running.release(tag)
    await agent.turn(prompt="Never mind.")
    await agent.turn([slow_charge(tag)])
    assert running.runs(tag) == 2


@pytest.mark.exhaustive
@each_framework
@pytest.mark.parametrize("is_trimmed", [False, True])
async def test_a_kill_in_a_later_turn_and_step_repeats_neither_of_two_equal_calls(agent, running, tag, is_trimmed):
    earlier, pair = [charge(f"{tag}-earlier")], [slow_charge(tag)] * 2
    await agent.turn(earlier)
    agent.kill_when(lambda: running.runs(tag) == 2, earlier, pair, is_trimmed=is_trimmed and agent.framework != "adk")
    running.release(tag)
    resumed = await agent.turn(pair, prompt=None, unless_seen="released")
    assert (running.runs(f"{tag}-earlier"), running.runs(tag)) == (2, 2)
    assert resumed.texts[-2:] == [f"released {tag}"] * 2


@pytest.mark.exhaustive
@pytest.mark.parametrize("framework", ["langchain", "adk"])
async def test_parallel_branches_each_resume_their_own_call(agent, running, tag):
    agent.kill_when(lambda: running.runs(tag) == 2, [slow_charge(tag)], variant="branches")
    running.release(tag)
    resumed = await agent.turn([slow_charge(tag)], prompt=None, unless_seen=tag, variant="branches")
    assert running.runs(tag) == 2
    assert resumed.texts == [f"released {tag}"] * 2


@pytest.mark.exhaustive
@pytest.mark.parametrize("framework", ["openai_agents", "adk"])
async def test_a_subagent_that_starts_over_repeats_none_of_its_calls(agent, running, tag):
    replies = [charge(f"{tag}-earlier")], [charge(f"{tag}-earlier")], [slow_charge(tag)]
    agent.kill_when(lambda: running.runs(tag), *replies, variant="subagent")
    running.release(tag)
    resumed = await agent.turn(*replies, prompt=None, variant="subagent")
    assert (running.runs(f"{tag}-earlier"), running.runs(tag)) == (2, 1)
    assert resumed.texts[-1] == f"released {tag}"


@pytest.mark.exhaustive
@pytest.mark.parametrize("framework", ["adk"])
async def test_a_subagent_that_is_killed_in_its_second_job_resumes_that_one(agent, running, tag):
    second_job = [charge(f"{tag}-earlier")], [slow_charge(tag)]
    agent.kill_when(lambda: running.runs(tag), second_job[0], [], *second_job, variant="subagent twice")
    running.release(tag)
    resumed = await agent.turn(*second_job, prompt=None, variant="subagent twice")
    assert (running.runs(f"{tag}-earlier"), running.runs(tag)) == (2, 1)
    assert resumed.texts[-1] == f"released {tag}"


@pytest.mark.exhaustive
@each_framework
async def test_a_resumed_conversation_keeps_its_session(agent, running, tag):
    agent.kill_when(lambda: running.runs(tag), [("mcp__browser__wait", {"tag": tag})])
    running.release(tag)
    replies = [("mcp__browser__wait", {"tag": tag})], [("mcp__browser__act", {"tag": tag})]
    await agent.turn(*replies, prompt=None, unless_seen=tag)
    first, second = (entry["pid"] for entry in running.journal("tools/call") if tag in str(entry))
    assert first == second


@pytest.mark.exhaustive
@each_framework
async def test_an_agent_killed_while_its_call_is_held_asks_for_no_second_approval(agent, running, tag):
    reply = [("mcp__p__typed", {"count": 1, "tag": tag})]
    agent.kill_when(lambda: held_calls(running), reply)
    held = running.client.get(held_calls(running)[0].id)
    held.approve()
    resumed = await agent.turn(reply, prompt=None, unless_seen=tag)
    assert resumed.texts[0].count(tag) == running.runs(tag) == 1


@pytest.mark.parametrize("framework", ["langchain"])
async def test_a_node_that_langgraph_retries_gets_the_results_of_its_first_attempt(agent, running, tag):
    turn = await agent.turn([charge(tag)], [charge(tag)], variant="retried node")
    assert (len(turn.seen), running.runs(tag)) == (4, 2)


@pytest.mark.parametrize("framework", ["openai_agents"])
async def test_an_unreachable_fleet_stops_the_run_so_that_it_can_be_resumed(agent, running, tag):
    lost = agent.client
    turn = asyncio.create_task(agent.turn([slow_charge(tag)]))
    await asyncio.to_thread(until, lambda: running.runs(tag))
    await lost.aclose()
    with pytest.raises(Exception, match="Error running tool") as raised:
        await turn
    assert isinstance(raised.value.__cause__, toolq.BrokerUnavailable)
    running.release(tag)
    agent.client = running.client_of("clerk")
    assert (await agent.turn([slow_charge(tag)])).texts == [f"released {tag}"]
    assert running.runs(tag) == 1


@pytest.mark.parametrize("framework", ["pydantic_ai"])
async def test_a_resumed_call_whose_result_is_gone_does_not_run_again(agent, running, tag):
    agent.kill_when(lambda: running.runs(tag), [slow_charge(tag)])
    (call,) = running.client.calls(state="running")
    running.release(tag)
    running.client.get(call.id).result()
    delete_keys(running.redis, f"*:record:{call.id}")  # as a full budget does
    (text,) = (await agent.turn(prompt=None)).texts
    assert text.startswith("Error (expired)")
    assert "The tool may have run." in text
    assert running.runs(tag) == 1


# Repeated on purpose


@each_framework
@pytest.mark.parametrize("options", [{}, {"is_trimmed": True, "reuses_ids": True}], ids=["plain", "trimmed"])
@may_be_trimmed
async def test_a_call_that_is_repeated_in_the_next_turn_runs_again(agent, running, tag, options):
    for _ in range(3):
        await agent.turn([charge(tag)], **options)
    assert running.runs(tag) == 3


@pytest.mark.parametrize(
    ("framework", "options"),
    [
        *((each, {"is_trimmed": True, "reuses_ids": each != "openai_agents"}) for each in FRAMEWORKS),
        ("langchain", {"variant": "one node", "reuses_ids": True}),
        ("langchain", {"variant": "subagent"}),
        ("openai_agents", {"variant": "subagent"}),
        ("openai_agents", {"variant": "streamed"}),
        ("adk", {"variant": "subagent"}),
    ],
    ids=str,
)
@may_be_trimmed
async def test_a_call_that_is_repeated_in_the_next_step_runs_again(agent, running, tag, options):
    await agent.turn(*[[charge(tag)]] * 3, **options)
    assert running.runs(tag) == 3


@pytest.mark.parametrize(("framework", "variant"), [*((each, None) for each in FRAMEWORKS), ("langchain", "tool node")])
async def test_equal_calls_in_one_reply_all_run(agent, running, tag, variant):
    await agent.turn([charge(tag)] * 3, variant=variant)
    assert running.runs(tag) == 3


@pytest.mark.parametrize("framework", ["openai_agents"])
async def test_a_cleared_session_shares_no_call_with_its_past(agent, running, tag):
    await agent.turn([charge(tag)])
    await agent.turn([charge(tag)], variant="cleared")
    assert running.runs(tag) == 2


@pytest.mark.parametrize("framework", ["openai_agents"])
@pytest.mark.filterwarnings("ignore::toolq.ResumeWarning")
async def test_sessions_in_memory_share_no_call_though_their_ids_are_the_same(agent, running, tag):
    for _ in range(2):
        await agent.turn([charge(tag)], variant="in memory")
    assert running.runs(tag) == 2


@pytest.mark.parametrize("framework", ["openai_agents"])
async def test_a_subagent_that_asks_again_after_an_error_makes_a_new_call(agent, running, tag):
    failing = [("mcp__p__act", {"tag": tag, "error": "Out of order"})]
    await agent.turn(failing, failing, variant="subagent")
    assert running.runs(tag) == 2


@pytest.mark.parametrize("framework", ["adk"])
async def test_a_subagent_that_gets_the_same_job_under_the_same_call_id_runs_again(agent, running, tag):
    await agent.turn([charge(tag)], [], [charge(tag)], variant="subagent twice")
    assert running.runs(tag) == 2


@pytest.mark.parametrize("framework", ["langchain", "adk"])
async def test_equal_calls_of_parallel_branches_both_run(agent, running, tag):
    await agent.turn([charge(tag)], variant="branches")
    assert running.runs(tag) == 2


@each_framework
async def test_equal_conversations_share_no_call(agent, running, tag):
    for conversation in (f"{tag}-1", f"{tag}-2"):
        await agent.turn([charge(tag)], conversation=conversation, reuses_ids=True)
    assert running.runs(tag) == 2


@each_framework
@pytest.mark.filterwarnings("ignore::toolq.ResumeWarning")
async def test_equal_runs_without_a_conversation_share_no_call(agent, running, tag):
    for _ in range(2):
        await agent.turn([charge(tag)], conversation=None, reuses_ids=True)
    assert running.runs(tag) == 2


@pytest.mark.parametrize("framework", ["openai_agents", slow("langchain"), slow("adk")])
async def test_a_repeatable_tool_takes_no_key_and_so_is_read_afresh_after_a_resume(agent, running, tag):
    read = [("mcp__p__wait_safely", {"tag": tag})]
    agent.kill_when(lambda: running.runs(tag), read)
    running.release(tag)
    await agent.turn(read, prompt=None, unless_seen=tag)
    assert running.runs(tag) == 2


# Warnings


@pytest.mark.parametrize(
    ("framework", "options", "cause"),
    [
        ("langchain", {"conversation": None}, "no checkpointer"),
        ("langchain", {"variant": "in memory"}, "InMemorySaver"),
        ("langchain", {"variant": "saved on exit"}, "exit"),
        slow("langchain", {"variant": "unsaved subagent"}, "subgraph saves no checkpoints"),
        ("pydantic_ai", {"conversation": None}, "saves no messages"),
        ("openai_agents", {"conversation": None}, "has no Session"),
        ("openai_agents", {"variant": "in memory"}, "ends with its process"),
        ("openai_agents", {"variant": "session not run"}, "Session is empty"),
        ("adk", {"variant": "in memory"}, "in memory"),
        ("adk", {"is_trimmed": True}, "too few events"),
        ("adk", {"variant": "subagent that starts over"}, "ResumabilityConfig"),
        ("adk", {"variant": "agent tool"}, "AgentTool"),
    ],
)
async def test_a_call_that_could_not_be_resumed_runs_with_a_warning(agent, running, tag, options, cause):
    with pytest.warns(toolq.ResumeWarning, match=cause):
        await agent.turn([charge(tag)], **options)
    assert running.runs(tag) == 1


@each_framework
@pytest.mark.filterwarnings("error::toolq.ResumeWarning")
async def test_a_repeatable_tool_needs_nothing_saved(agent, running, tag):
    running.release(tag)
    turn = await agent.turn([("mcp__p__wait_safely", {"tag": tag})], conversation=None)
    assert turn.texts == [f"released {tag}"]


@pytest.mark.parametrize("framework", ["langchain"])
async def test_a_tool_that_has_stopped_being_repeatable_is_no_longer_taken_for_one(agent, running, tag):
    async def list_it_as(**hints):
        changed = {"name": "fickle", "inputSchema": {"type": "object"}, "annotations": hints}
        await agent.client.call("mcp__brief__act", {"tools": [changed], "announce": 1})
        async with aclosing(agent.client.watch()) as catalogs:
            async for catalog in catalogs:
                if "mcp__brief__fickle" in catalog and catalog["mcp__brief__fickle"].repeatable == bool(hints):
                    return

    await list_it_as(readOnlyHint=True)
    (tool,) = [each for each in await toolq.langchain.tools(agent.client) if each.name == "mcp__brief__fickle"]
    await list_it_as()
    with pytest.warns(toolq.ResumeWarning):
        await tool.ainvoke({"tag": tag})


@pytest.mark.parametrize("framework", ["pydantic_ai"])
@pytest.mark.filterwarnings("error::toolq.ResumeWarning")
async def test_the_warning_as_an_error_refuses_the_call(agent, running, tag):
    with pytest.raises(toolq.ResumeWarning):
        await agent.turn([charge(tag)], conversation=None)
    assert running.runs(tag) == 0


# Sessions


@each_framework
async def test_a_conversation_has_one_session_of_its_own(agent, tag):
    first = await pid_on(agent, "browser")
    assert first == await pid_on(agent, "browser") != await pid_on(agent, "browser", conversation=f"{tag}-other")


@each_framework
@pytest.mark.filterwarnings("ignore::toolq.ResumeWarning")
async def test_a_run_without_a_conversation_has_one_session_of_its_own(agent):
    turns = [await agent.turn(*[[("mcp__shell__act", {})]] * 2, conversation=None) for _ in range(2)]
    a, b, c, d = (json.loads(text)["pid"] for turn in turns for text in turn.texts)
    assert a == b != c == d


@pytest.mark.exhaustive
@pytest.mark.parametrize("framework", ["langchain", "openai_agents"])
@pytest.mark.filterwarnings("ignore::toolq.ResumeWarning")
async def test_the_session_of_a_run_without_a_conversation_ends_with_the_run(agent):
    pid = await pid_on(agent, "browser", conversation=None)
    await asyncio.to_thread(until, lambda: gc.collect() is not None and not is_alive(pid))


@pytest.mark.parametrize("framework", ["pydantic_ai"])
async def test_a_conversation_with_a_long_id_has_a_session(agent):
    assert await pid_on(agent, "shell", conversation="x" * 199) == await pid_on(agent, "shell", conversation="x" * 199)


@pytest.mark.parametrize("framework", ["pydantic_ai"])
@pytest.mark.parametrize("is_sync", [False, True])
async def test_a_lost_session_is_told_once_and_costs_no_other(agent, running, is_sync):
    agent.client = running.client_of("clerk") if is_sync else agent.client
    browser, shell = await pid_on(agent, "browser"), await pid_on(agent, "shell")
    turn = await agent.turn([("mcp__browser__crash", {})], [("mcp__browser__act", {})])
    assert turn.texts[1].startswith("Error (session_lost)")
    assert "The next call starts afresh" in turn.texts[1]
    assert "Start a new session" not in turn.texts[1]
    assert await pid_on(agent, "browser") != browser
    assert await pid_on(agent, "shell") == shell


@pytest.mark.parametrize("framework", ["langchain"])
async def test_a_session_is_closed_by_the_name_of_its_conversation_and_server(agent, tag):
    await pid_on(agent, "shell")
    assert await agent.client.session(f"{tag}/shell").aclose()


# What the model gets


@each_framework
async def test_the_schemas_suit_every_vendor(agent):
    schema = (await agent.turn()).schemas["mcp__p__awkward"]
    assert "oneOf" not in schema
    assert schema["type"] == "object"
    assert schema["properties"] == {"rows": {"type": "array", "items": {}}, "runtime": {}, "config": {}}


@each_framework
async def test_arguments_may_have_the_names_that_a_framework_uses(agent):
    arguments = dict.fromkeys(["callbacks", "config", "ctx", "run_manager", "runtime", "self", "tool_context"], "x")
    assert json.loads((await agent.turn([("mcp__p__awkward", arguments)])).texts[0]) == arguments


@each_framework
async def test_the_skill_tool_is_offered(agent, running, tmp_path):
    (folder := tmp_path / "refunds").mkdir()
    (folder / "SKILL.md").write_text("---\nname: refunds\ndescription: How to refund\n---\nAsk for the receipt.\n")
    running.client.skills.publish([toolq.read_skill(folder)])
    until(lambda: "skill" in running.client_of("clerk").tools())
    assert "Ask for the receipt." in (await agent.turn([("skill", {"name": "refunds"})])).texts[0]


@each_framework
async def test_an_image_arrives_as_one(agent):
    blob = {"type": "resource", "resource": {"uri": "a:b", "mimeType": "image/png", "blob": IMAGE["data"]}}
    turn = await agent.turn(
        [answer_with(content=[{"type": "text", "text": "A chart"}, IMAGE])], [answer_with(content=[blob])]
    )
    assert [(each.text, each.images) for each in turn.seen] == [
        ("A chart", [("image/png", PNG)]),
        ("", [("image/png", PNG)]),
    ]


@pytest.mark.parametrize("framework", ["pydantic_ai"])
@pytest.mark.parametrize("fault", [{"mimeType": "image/tiff"}, {"data": "not base64!"}, {"data": 5}], ids=str)
async def test_an_image_that_a_vendor_would_refuse_is_only_named(agent, fault):
    (seen,) = (await agent.turn([answer_with(content=[IMAGE | fault])])).seen
    assert "content discarded" in seen.text
    assert seen.images == []


@each_framework
async def test_a_structured_result_arrives_as_one(agent):
    turn = await agent.turn(
        [answer_with(content=[{"type": "text", "text": '{"sum": 5}'}], structuredContent={"sum": 5})]
    )
    assert turn.structured == [{"sum": 5}]


@each_framework
async def test_a_structured_result_is_no_way_past_the_limit_on_output(agent):
    turn = await agent.turn([answer_with("brief", content=[], structuredContent={"rows": "x" * 1000})])
    assert turn.texts == ['{"rows":"xxxxxxxxxxx\n[truncated: 991 more bytes]']


@each_framework
async def test_a_tools_own_failure_reaches_the_model_however_often(agent):
    turn = await agent.turn(*[[answer_with(content=[{"type": "text", "text": "No such order"}], isError=True)]] * 3)
    assert turn.texts == ["No such order"] * 3
    assert False not in [each.is_error for each in turn.seen]


@each_framework
async def test_a_refusal_says_what_to_fix_and_that_the_tool_did_not_run(agent):
    (text,) = (await agent.turn([("mcp__p__typed", {"count": 0})])).texts
    assert text.startswith("Error (invalid_arguments)")
    assert "count" in text
    assert text.endswith("The tool didn't run.")


@each_framework
async def test_an_interrupted_call_invites_no_retry(agent, running):
    (text,) = (await agent.turn([("mcp__fragile__crash", {})])).texts
    assert text.startswith("Error (interrupted)")
    assert "The tool may have run. Don't call it again" in text
    assert running.client.calls(state="interrupted", server="fragile")[0].id in text
    assert "retry" not in text


@each_framework
async def test_a_call_waits_for_its_approval(agent, running, tag):
    turn = asyncio.create_task(agent.turn([("mcp__p__typed", {"count": 1, "tag": tag})]))
    (held,) = await asyncio.to_thread(until, lambda: held_calls(running))
    running.client.get(held.id).approve()
    assert tag in (await turn).texts[0]


# The two clients


@pytest.mark.parametrize(("framework", "variant"), [*((each, None) for each in FRAMEWORKS), ("langchain", "invoke")])
async def test_the_sync_client_serves_calls_side_by_side(agent, running, tag, variant):
    agent.client = running.client_of("clerk")
    turn = asyncio.create_task(agent.turn([slow_charge(tag)] * 2, variant=variant))
    await asyncio.to_thread(until, lambda: running.runs(tag) == 2 or turn.done())
    running.release(tag)
    assert (await turn).texts == [f"released {tag}"] * 2


@pytest.mark.parametrize("framework", ["langchain"])
async def test_invoke_with_the_async_client_says_what_to_use(agent, tag):
    with pytest.raises(TypeError, match="Use `ainvoke`"):
        await agent.turn([charge(tag)], variant="invoke")


@each_framework
def test_an_adapter_has_one_function_whose_docstring_names_every_parameter(framework):
    module = getattr(toolq, framework)
    (function,) = (getattr(module, name) for name in module.__all__)
    assert [each for each in inspect.signature(function).parameters if f"{each}:" not in function.__doc__] == []


# Users


@each_framework
async def test_each_runs_calls_are_for_the_user_in_its_context(agent, running, tag):
    for user in (f"ann {tag}", f"bob {tag}"):
        await agent.turn([charge(tag)], user=user)
        assert [call.state for call in running.client.calls(user=user)] == ["completed"]


@pytest.mark.parametrize("framework", ["langchain"])
async def test_a_sync_clients_tools_find_the_user_too(agent, running, tag):
    with toolq.Client(running.gateway.url, token=TOKEN) as agent.client:
        await agent.turn([charge(tag)], user=tag, variant="invoke")
    assert len(running.client.calls(user=tag)) == 1


@pytest.mark.parametrize("framework", ["openai_agents"])
async def test_two_users_conversations_that_look_alike_share_no_call(agent, running, tag):
    for count, user in enumerate(["ann", "bob"], 1):
        await cancel_when(lambda count=count: running.runs(tag) == count, agent.turn([slow_charge(tag)], user=user))
    running.release(tag)
    await agent.turn([slow_charge(tag)], user="ann")
    assert running.runs(tag) == 2


@pytest.mark.parametrize("framework", ["pydantic_ai"])
async def test_a_model_gets_a_connect_link_only_from_a_gateway_that_allows_it(agent, running, tag):
    allowing, replies = add_personal_server(running, "clerk"), [("mcp__own__echo", {})]
    [without] = (await agent.turn(replies, user="ann", conversation=f"first {tag}")).texts
    async with toolq.AsyncClient(allowing.url, token=TOKEN) as agent.client:
        [told] = (await agent.turn(replies, user="ann", conversation=f"second {tag}")).texts
    assert "Ask the user to do so in their application" in without
    assert "/connect/" not in without
    assert f"connect their account at {allowing.url}/connect/" in told
