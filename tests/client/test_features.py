"""Sessions, questions, resources, prompts and the catalog's changes, on both of the client's backends."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

import toolq
from tests.support.harness import puppet
from tests.support.mcp_over_http import MODERN
from tests.support.processes import is_alive
from tests.support.waiting import PATIENCE, until

SERVERS = {
    "p": puppet(script={"library": "p"}),
    "new": puppet(script={"library": "new", "revision": MODERN}),
    "s": puppet(sessions=True),
}
SAMPLING = {"question": {"method": "sampling/createMessage", "params": {"messages": [], "maxTokens": 1}}}


@pytest.fixture(scope="module")
def servers():
    return SERVERS


def pid_of(result):
    return json.loads(result.text)["pid"]


@pytest.mark.parametrize("name", ["plain", "..", "a/b?c#d %2F é"])
def test_a_session_keeps_its_process_until_it_is_closed(running, name):
    session = running.client.session(name)
    pid = pid_of(session.call("mcp__s__act"))
    assert pid_of(running.client.call("mcp__s__act", session=name)) == pid
    assert session.close()
    until(lambda: not is_alive(pid))


def test_a_stateful_server_wants_a_session(running):
    with pytest.raises(toolq.SessionRequired):
        running.client.call("mcp__s__act")


@pytest.mark.parametrize("server", ["p", "new"])
def test_a_question_is_answered_once_and_its_time_is_not_the_tools(running, server):
    call = running.client.submit(f"mcp__{server}__act", SAMPLING, answers=["sampling"], timeout=1)
    [(name, question)] = call.questions().items()
    assert (question["method"], call.state()) == ("sampling/createMessage", "input_required")
    running.client.call("mcp__s__act", {"sleep": 1.2}, session="slow")
    assert [call.answer(name, {"model": "m"}), call.answer(name, {"model": "other"})] == [True, False]
    assert (call.result().text, call.questions()) == ('{"model": "m"}', {})


@pytest.mark.parametrize(
    ("answer", "sent"),
    [
        ({"action": "accept", "content": {"seats": 0}}, {"action": "accept", "content": {"seats": 0, "aisle": False}}),
        ({"action": "accept"}, {"action": "accept", "content": {"seats": 2, "aisle": False}}),
        ({"action": "decline"}, {"action": "decline"}),
    ],
)
@pytest.mark.parametrize("server", ["p", "new"])
def test_an_accepted_form_gets_the_defaults_that_it_leaves_out(running, server, answer, sent):
    fields = {"seats": {"default": 2}, "aisle": {"default": False}, "note": {"default": None}, "name": {}}
    form = {"method": "elicitation/create", "params": {"message": "Book?", "requestedSchema": {"properties": fields}}}
    call = running.client.submit(f"mcp__{server}__act", {"question": form}, answers=["elicitation"])
    [name] = call.questions()
    call.answer(name, answer)
    assert json.loads(call.result().text) == sent


def test_a_question_that_comes_late_ends_the_wait_for_it(running):
    call = running.client.submit("mcp__p__act", SAMPLING | {"then": "ask", "tag": "late"}, answers=["sampling"])
    with ThreadPoolExecutor(2) as threads:
        result, questions = threads.submit(call.result), threads.submit(call.questions)
        until(lambda: running.runs("late"))
        running.release("ask")
        [name] = questions.result(PATIENCE)
        assert call.answer(name, {"model": "m"})
        assert result.result(PATIENCE).text == '{"model": "m"}'


def test_resources_prompts_and_completions(running):
    fleet = running.client
    assert [each["_meta"]["toolq/server"] for each in fleet.resources()] == ["new", "p"]
    assert fleet.resource_templates("p") == [{"name": "page", "uriTemplate": "p://pages/{number}"}]
    assert fleet.read_resource("new://notes")["contents"][0]["text"] == "from new"
    assert fleet.get_prompt(fleet.prompts()[1]["name"])["messages"][0]["content"]["text"] == "p greet.me"
    completed = fleet.complete({"type": "ref/resource", "uri": "p://pages/{number}"}, "number", "4")
    assert completed["completion"]["values"] == ["p 4"]
    assert [info.tool for info in fleet.calls(server="p", limit=1)] == ["completion/complete"]
    with pytest.raises(toolq.InvalidArguments, match="No prompt"):
        fleet.get_prompt("mcp__p__absent")


def test_a_key_names_one_call(running):
    first = running.client.call("mcp__p__echo", {"tag": "keyed"}, key="once")
    assert running.client.call("mcp__p__echo", {"tag": "keyed"}, key="once").call_id == first.call_id
    assert running.client.submit("mcp__p__echo", {"tag": "keyed"}, key="once").id == first.call_id
    assert running.runs("keyed") == 1
    with pytest.raises(toolq.KeyConflict) as caught:
        running.client.call("mcp__p__echo", {"tag": "other"}, key="once")
    assert caught.value.call_id == first.call_id


def test_an_interrupted_call_is_retried_once(running):
    call = running.client.submit("mcp__new__crash", {"n": 1})
    with pytest.raises(toolq.Interrupted) as caught:
        call.result()
    assert (caught.value.call_id, caught.value.may_have_run) == (call.id, True)
    assert (call.late_result(), call.arguments()) == (None, {"n": 1})
    again = call.retry()
    assert call.retry().id == again.id == call.info().retried_as
    with pytest.raises(toolq.Interrupted):
        again.result()


def test_large_arguments_and_results_pass_beside_small_ones(running):
    sizes = [10, 3_000_000, 10, 3_000_000, 3_000_000, 10]
    calls = [running.client.submit("mcp__p__echo", {"text": "x" * size}) for size in sizes]
    with ThreadPoolExecutor(len(calls)) as threads:
        assert [len(each.structured["arguments"]["text"]) for each in threads.map(toolq.Call.result, calls)] == sizes


@pytest.mark.parametrize("megabytes", [9, 20])
def test_arguments_past_the_limit_are_refused(running, megabytes):
    with pytest.raises(toolq.TooLarge, match=r"limits\.argumentsBytes") as caught:
        running.client.call("mcp__p__echo", {"text": "x" * megabytes * 2**20})
    assert not caught.value.may_have_run


def test_anything_will_do_as_the_arguments_of_a_tool_that_has_none(running):
    assert running.client.call("mcp__p__echo", "no JSON").text == "{}"


def test_a_bad_event_id_is_named(running):
    with pytest.raises(ValueError, match="isn't an event's id"):
        next(running.client.events(after="yesterday"))


def test_watch_yields_each_new_generation(running):
    catalogs = running.client.watch()
    assert "mcp__more__echo" not in next(catalogs)
    running.configure(SERVERS | {"more": puppet()})
    assert next(catalog for catalog in catalogs if "mcp__more__echo" in catalog) is running.client.tools()


@pytest.mark.cluster_too
def test_a_key_whose_tool_has_gone_isnt_said_never_to_have_run(running):
    running.configure(SERVERS | {"brief": puppet()})
    running.wait_for("brief")
    first = running.client.call("mcp__brief__echo", key="before it went")
    running.configure(SERVERS)
    until(lambda: "mcp__brief__echo" not in running.client.tools())
    errors = []
    for key in ("before it went", "never used"):
        with pytest.raises((toolq.UnknownTool, toolq.ServerUnavailable)) as caught:
            running.client.call("mcp__brief__echo", key=key)
        errors.append((caught.value.call_id == first.call_id, caught.value.may_have_run))
    assert errors == [(True, True), (False, False)]


@pytest.mark.exhaustive
def test_the_command_line_makes_finds_and_cancels_calls(running):
    assert running.run("call", "mcp__p__typed", "count=2").stdout == '{"count": 2}\n'
    assert "mcp__p__typed" in running.run("tools", "typed").stdout
    call_id = running.run("call", "mcp__p__wait", "tag=cli", "--no-wait").stdout.strip()
    assert [each["state"] for each in running.json("cancel", call_id)["calls"]] == ["cancelled"]
    assert running.json("result", call_id)["error"]["code"] == "cancelled"
    assert [each["id"] for each in running.json("calls", "--state", "cancelled")["calls"]] == [call_id]
