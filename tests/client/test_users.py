"""A client that acts for users, on Redis and through a gateway."""

import json
import secrets
from contextlib import closing

import pytest

import toolq
from tests.support.harness import puppet
from tests.support.waiting import until

ZOE = "zoë 100% {x}/y"  # its characters mean something in a header, a URL or a Cluster's key
QUESTION = {"method": "elicitation/create", "params": {"message": "Sure?", "requestedSchema": {"type": "object"}}}


@pytest.fixture(scope="module")
def servers():
    return {
        "p": puppet(script={"library": "books"}),
        "q": puppet(script={"library": "maps"}),
        "stateful": puppet(sessions={"max": 8}),
    }


@pytest.fixture
def tag():
    return secrets.token_hex(6)


def pid_in(session, **options):
    return json.loads(session.call("mcp__stateful__act", **options).text)["pid"]


def test_a_calls_user_overrides_the_clients(running):
    with running.new_client(user=ZOE) as client:
        calls = [client.submit("mcp__p__echo"), client.submit("mcp__p__echo", user="bob")]
        assert [call.result().text and call.info().user for call in calls] == [ZOE, "bob"]


@pytest.mark.cluster_too
def test_a_key_is_each_users_own(running, tag):
    users = [None, "ann", ZOE]
    first, again = (
        [running.client.call("mcp__p__echo", {"tag": tag}, key=tag, user=u).call_id for u in users] for _ in "12"
    )
    assert first == again
    assert running.runs(tag) == len(set(first)) == 3


def test_a_refusal_mentions_no_other_users_key(running, tag):
    running.client.call("mcp__p__echo", key=tag, user="ann")
    for user in ("bob", None, "ann"):
        with pytest.raises(toolq.UnknownTool) as refusal:
            running.client.call("mcp__p__gone", key=tag, user=user)
        assert refusal.value.may_have_run == (user == "ann")


def test_a_session_is_each_users_own(running, tag):
    nobodys, anns, zoes = (
        client.session(tag) for client in (running.client, *map(running.client.for_user, ["ann", ZOE]))
    )
    with nobodys, anns:
        pids = [pid_in(session) for session in (nobodys, anns, zoes)]
        assert len(set(pids)) == 3
        assert zoes.close()
        assert [pid_in(nobodys), pid_in(anns)] == pids[:2]


def test_closing_a_session_ends_it_for_the_users_that_its_calls_named(running, tag):
    with running.client.session(tag) as session:
        first = pid_in(session, user="ann")
    with running.client.session(tag) as session:
        assert pid_in(session, user="ann") != first


def test_only_the_calls_user_answers_its_question(running):
    call = running.client.submit("mcp__p__act", {"question": QUESTION}, user=ZOE, answers=["elicitation"])
    [name] = call.questions()
    assert not running.client.for_user("bob").get(call.id).answer(name, {"action": "accept"})
    assert call.answer(name, {"action": "decline"})
    assert "decline" in call.result().text


@pytest.mark.parametrize("method", ["info", "result", "questions", "cancel", "retry", "events"])
def test_to_a_client_that_has_a_user_anothers_call_is_unknown(running, tag, method):
    call = running.hold(tag, user="ann")
    with pytest.raises(toolq.UnknownCall):
        list(getattr(running.client.for_user("bob").get(call.id), method)())
    running.release(tag)
    assert running.client.for_user("ann").get(call.id).result().text == f"released {tag}"


def test_a_client_that_has_a_user_reads_no_others_arguments(running, tag):
    call = running.hold(tag, user="ann")
    assert [running.client.for_user(user).get(call.id).arguments() for user in ("ann", "bob")] == [{"tag": tag}, None]
    running.release(tag)


def test_a_retry_is_for_the_same_user(running):
    call = running.client.submit("mcp__p__act", {"error": "no"}, user="ann")
    until(lambda: call.state().final)
    assert call.retry().info().user == "ann"


def test_calls_are_found_by_their_user(running, tag):
    own = running.client.submit("mcp__p__echo", user=f"{ZOE} {tag}")
    running.client.submit("mcp__p__echo", user="bob")
    assert [info.id for info in running.client.calls(user=f"{ZOE} {tag}")] == [own.id]
    assert [info.id for info in running.client.for_user(f"{ZOE} {tag}").calls()] == [own.id]


def test_a_users_events_are_about_no_other_call(running, tag):
    calls = [running.client.call("mcp__p__echo", user=user) for user in (None, "bob", tag)]
    with closing(running.client.for_user(tag).events("0")) as events:
        about_calls = (event for event in events if event.call_id)
        first = [(event.type, event.call_id, event.user) for event in (next(about_calls), next(about_calls))]
    assert first == [("tool_start", calls[2].call_id, tag), ("tool_result", calls[2].call_id, tag)]


def test_resources_and_prompts_are_asked_for_as_the_user(running, tag):
    client = running.client.for_user(tag)
    client.prompts("p")
    client.read_resource("books://notes", server="p")
    assert len(running.audit(user=tag, state="completed")) == 2


def test_one_users_list_of_resources_is_not_remembered_for_another(running, tag):
    def lists_for(user):
        before = len(running.journal("resources/templates/list"))
        running.client.for_user(user).read_resource("maps://notes")
        return len(running.journal("resources/templates/list")) - before

    assert [lists_for(user) for user in (f"ann {tag}", f"ann {tag}", f"bob {tag}")] == [2, 0, 2]


def test_a_link_routes_only_the_reads_of_the_user_who_got_it(running, tag):
    link = {"content": [{"type": "resource_link", "name": "x", "uri": f"file:///{tag}"}]}
    running.client.call("mcp__q__act", {"raw": json.dumps(link)}, user="ann")
    assert running.client.for_user("ann").read_resource(f"file:///{tag}")["contents"][0]["text"] == "from maps"
    for other in (running.client, running.client.for_user("bob")):
        with pytest.raises(toolq.InvalidArguments, match="No server lists"):
            other.read_resource(f"file:///{tag}")


def test_a_refusal_is_audited_with_its_user(running, tag):
    with pytest.raises(toolq.UnknownTool):
        running.client.call("mcp__p__gone", user=tag)
    assert [entry["code"] for entry in running.audit(user=tag)] == ["unknown_tool"]


@pytest.mark.parametrize("user", ["", "a\tb", "x" * 201, 17])
def test_an_unusable_name_is_refused(running, user):
    with pytest.raises(toolq.InvalidArguments, match="The user must be"):
        running.client.call("mcp__p__echo", user=user)


def test_closing_a_users_client_leaves_the_shared_connections_open(running):
    running.client.for_user("ann").close()
    assert running.client.call("mcp__p__echo").text == "{}"
