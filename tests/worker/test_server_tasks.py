"""Tools that run as tasks of their servers."""

import json
import secrets

import pytest

import toolq
from tests.support.harness import ROOT, puppet
from tests.support.ports import free_port
from tests.support.programs import PATH_WITH_NODE
from tests.support.servers.stateless import LEGACY, MODERN, Stateless, hosting
from tests.support.servers.task_server import TaskServer
from tests.support.waiting import until

RESEARCH = "mcp__everything__simulate-research-query"
ACCEPTED = {"action": "accept", "content": {"interpretation": "snake"}}

both_revisions = pytest.mark.parametrize("server", [LEGACY, MODERN])


@pytest.fixture(scope="module")
def hosted():
    servers = {f"http-{revision}": Stateless(revision) for revision in (LEGACY, MODERN)}
    for server in servers.values():
        server.answer = TaskServer(server.revision).answer
    return servers


@pytest.fixture(scope="module")
def servers(hosted):
    program = str(ROOT / "tests/support/servers/task_server.py")
    everything = "mcp-server-everything stdio | tee everything.jsonl"
    with hosting(hosted) as entries:
        yield {
            **entries,
            **{revision: puppet(args=["-S", program, revision]) for revision in (LEGACY, MODERN)},
            "everything": {"command": "sh", "args": ["-c", everything], "env": {"PATH": PATH_WITH_NODE}},
        }


@pytest.fixture
def tag():
    """Names a call, and is its task's id."""
    return secrets.token_hex(4)


def submit(fleet, server, tag, options=(), **orders):
    return fleet.client.submit(f"mcp__{server}__job", {"tag": tag, **orders}, **dict(options))


def about(fleet, method, tag):
    return [entry for entry in fleet.journal(method) if entry["params"]["taskId"] == tag]


def progress_of(call):
    return [event for event in call.events() if event.type == "tool_progress"]


@pytest.mark.exhaustive
def test_server_everything_does_its_research(running):
    call = running.client.submit(RESEARCH, {"topic": "python", "ambiguous": True}, answers=["elicitation"])
    [(name, question)] = call.questions().items()
    assert "multiple interpretations" in question["params"]["message"]
    call.answer(name, ACCEPTED)
    assert "# Research Report: python (snake)" in call.result().text
    assert any("python" in event.message for event in progress_of(call))


def test_server_everything_cancels_its_task(running):
    call = running.client.submit(RESEARCH, {"topic": "python", "ambiguous": True}, answers=["elicitation"])
    assert call.questions()
    call.cancel()
    until(lambda: '"status":"cancelled"' in (running.folder / "everything.jsonl").read_text())


@both_revisions
def test_a_tasks_result_is_the_calls(running, server, tag):
    raw = submit(running, server, tag).result().raw
    assert raw == {"content": [{"type": "text", "text": f'"{tag}"'}], "extra": 9007199254740993}
    assert (running.runs(tag), about(running, "tasks/cancel", tag)) == (1, [])


@both_revisions
def test_a_server_may_answer_without_a_task(running, server, tag):
    assert submit(running, server, tag, atOnce=True).result().text == '"at once"'


@both_revisions
def test_each_new_status_message_is_progress(running, server, tag):
    call = submit(running, server, tag, steps=["Reading", "Reading", "Writing"])
    assert [event.message for event in progress_of(call)] == ["Reading", "Writing"]


def test_a_2025_tasks_own_progress_arrives(running, tag):
    call = submit(running, LEGACY, tag, progress=0.5, steps=["Reading", "Writing"])
    assert [event.progress for event in progress_of(call)] == [0.5]


@both_revisions
def test_a_task_isnt_polled_sooner_than_its_server_asks(running, server, tag):
    slow = submit(running, server, tag, {"timeout": 3600}, interval=600_000)
    until(lambda: running.runs(tag))
    submit(running, server, f"{tag}-quick", steps=["Working"] * 12, interval=0).result()
    assert about(running, "tasks/get", tag) == []
    slow.cancel()


@both_revisions
def test_each_question_reaches_its_own_caller_once(running, server, tag):
    tags = [f"{tag}-{number}" for number in range(3)]
    calls = [submit(running, server, each, {"answers": ["elicitation"]}, ask=True) for each in tags]
    asked = [call.questions() for call in calls]
    for each, call, [name] in zip(tags, calls, asked, strict=True):
        call.answer(name, {"action": "accept", "content": {"for": each}})
    assert [json.loads(call.result().text)["content"]["for"] for call in calls] == tags


@both_revisions
def test_a_question_is_declined_for_a_caller_that_takes_none(running, server, tag):
    assert json.loads(submit(running, server, tag, ask=True).result().text) == {"action": "decline"}


def test_a_2026_task_may_end_while_its_question_is_open(running, tag):
    call = submit(running, MODERN, tag, {"answers": ["elicitation"]}, ask=True, hold=True)
    assert call.questions()
    running.release(tag)
    assert json.loads(call.result().text) == tag


def test_a_2026_task_may_follow_a_round_of_questions(running, tag):
    assert json.loads(submit(running, MODERN, tag, askFirst=True).result().text) == tag


@both_revisions
@pytest.mark.parametrize(
    ("orders", "words"),
    [
        ({"end": "failed"}, "The disk is full"),
        ({"end": "cancelled", "fields": {"statusMessage": "An admin did it"}}, "cancelled.*An admin did it"),
        ({"end": "paused"}, "unknown status 'paused'"),
        ({"fields": {"status": None}}, "can't read"),
    ],
)
def test_a_task_that_ends_badly_fails_its_call(running, server, tag, orders, words):
    with pytest.raises(toolq.ServerError, match=words) as caught:
        submit(running, server, tag, **orders).result()
    assert caught.value.may_have_run


@both_revisions
def test_a_timeout_cancels_the_task(running, server, tag):
    with pytest.raises(toolq.Timeout):
        submit(running, server, tag, {"timeout": 1.5}, hold=True).result()
    until(lambda: about(running, "tasks/cancel", tag))


@both_revisions
def test_cancelling_the_call_cancels_the_task(running, server, tag):
    call = submit(running, server, tag, hold=True)
    until(lambda: about(running, "tasks/get", tag))
    call.cancel()
    until(lambda: about(running, "tasks/cancel", tag))


def test_a_task_that_is_created_just_after_its_call_was_cancelled_is_cancelled(running, tag):
    call = submit(running, LEGACY, tag, hold=True, slowStart=True)
    until(lambda: running.runs(tag))
    call.cancel()
    submit(running, LEGACY, f"{tag}-later", atOnce=True).result()  # by now the worker has heard of it
    (running.folder / f"start-{tag}").touch()
    until(lambda: about(running, "tasks/cancel", tag))


@both_revisions
@pytest.mark.parametrize("fault", ["crash", "forget"])
def test_a_task_that_is_lost_isnt_started_again(running, server, tag, fault):
    with pytest.raises(toolq.Interrupted) as caught:
        submit(running, server, tag, **{fault: True}).result()
    assert (caught.value.may_have_run, running.runs(tag)) == (True, 1)


@both_revisions
def test_polls_outlast_passing_http_errors(running, hosted, server, tag):
    assert json.loads(submit(running, f"http-{server}", tag, refusals=[429] * 6 + [502, 500]).result().text) == tag
    assert [call["params"]["arguments"]["tag"] for call in hosted[f"http-{server}"].received("tools/call")].count(
        tag
    ) == 1


@pytest.mark.exhaustive
@both_revisions
@pytest.mark.parametrize("status", [401, 502])
def test_a_task_that_cant_be_polled_may_have_run(running, hosted, server, tag, status):
    with pytest.raises(toolq.Interrupted, match=str(status)):
        submit(running, f"http-{server}", tag, refusals=[status] * 100).result()
    assert hosted[f"http-{server}"].received("tasks/cancel")[-1]["params"]["taskId"] == tag


def test_a_2026_poll_is_routed_by_its_task(running, hosted, tag):
    submit(running, f"http-{MODERN}", tag).result()
    headers = hosted[f"http-{MODERN}"].received("tasks/get")[-1]["headers"]
    assert (headers["Mcp-Method"], headers["Mcp-Name"]) == ("tasks/get", tag)


@pytest.mark.exhaustive
def test_a_task_outlives_a_refused_connection(fleet, tag):
    server, port = Stateless(), free_port()
    server.answer = TaskServer(LEGACY, fleet.folder).answer
    with hosting({"p": server}, port) as entries:
        call = submit(fleet.start(entries), "p", tag, hold=True, interval=4000)
        until(lambda: server.count("tasks/get"))
    with pytest.raises(toolq.ToolqError, match="can't connect"):
        submit(fleet, "p", f"{tag} other", {"queue_timeout": 2}).result()
    with hosting({"p": server}, port):
        fleet.release(tag)
        assert json.loads(call.result().text) == tag
