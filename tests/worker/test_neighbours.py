"""A server that misbehaves costs only its own calls."""

import json

import pytest

import toolq
from tests.support.harness import puppet
from tests.support.processes import is_alive
from tests.support.servers.puppet import FLOODS, PING
from tests.support.waiting import until

CONNECTIONS = 4
LARGE = "x" * 2_000_000  # more than a pipe holds


@pytest.fixture(scope="module")
def servers():
    return {
        "p": puppet(),
        "loud": puppet(connections=CONNECTIONS, concurrency=1),
        "single": puppet(script={"oneThread": True}),
    }


@pytest.fixture
def bystander(running, request):
    """Checks that an unrepeatable call to another server outlasts the test, under the same lease."""

    def lease():
        return running.server("p")["replicas"][0]["lease"]

    tag = f"beside {request.node.name}"
    call, before = running.hold(tag), lease()
    yield
    running.release(tag)
    assert call.result().text == f"released {tag}"
    assert (running.runs(tag), lease()) == (1, before)


def pid_of(result):
    return json.loads(result.text)["pid"]


def submit_behind(fleet, tag, text=""):
    """A call to the single-threaded server, which the worker has sent or is trying to send."""
    call = fleet.client.submit("mcp__single__echo", {"tag": tag, "text": text})
    until(lambda: call.state() == "running")
    return call


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", FLOODS)
def test_a_flood_on_four_connections_stops_no_call(running, bystander, kind):
    floods = [running.client.submit("mcp__loud__act", {"tag": kind, "flood": FLOODS[kind]}) for _ in range(CONNECTIONS)]
    until(lambda: sum(entry["tag"] == kind for entry in running.journal("flooding")) == CONNECTIONS)
    for _ in range(20):
        assert running.client.call("mcp__p__echo").text == "{}"
    assert {call.state() for call in floods} == {"running"}
    running.release(kind)
    assert len({pid_of(call.result()) for call in floods}) == CONNECTIONS


def test_a_reply_behind_a_flood_is_read_though_its_server_has_exited(running):
    orders = {"raw": '{"content": [{"type": "text", "text": "bye"}]}', "lastWords": 20_000}
    assert running.client.call("mcp__loud__act", orders).text == "bye"


def test_a_server_that_pings_and_doesnt_read_is_replaced_and_unsent_calls_go_again(running, bystander):
    old = pid_of(running.client.call("mcp__single__act"))
    pinging = running.client.submit("mcp__single__act", {"tag": "deaf", "then": "pings", "flood": {"line": PING}})
    until(lambda: running.runs("deaf"))
    half_sent, unsent = submit_behind(running, "half sent", LARGE), submit_behind(running, "unsent")
    running.release("pings")
    with pytest.raises(toolq.Interrupted, match="stopped reading its stdin"):
        pinging.result()
    assert half_sent.result().structured["arguments"]["text"] == LARGE
    assert not unsent.result().is_error
    assert (running.runs("half sent"), running.runs("unsent"), is_alive(old)) == (1, 1, False)


def test_a_call_whose_length_kills_its_server_fails_unrun_and_the_server_lives_on(fleet):
    fleet.start({"p": puppet(script={"longestLine": 65_536})})
    with pytest.raises(toolq.ServerError, match="The line is too long") as caught:
        fleet.client.call("mcp__p__echo", {"text": "x" * 4_000_000})
    assert not caught.value.may_have_run
    assert fleet.client.call("mcp__p__echo").text == "{}"


def test_a_busy_server_that_pings_is_kept_however_much_waits_for_it(running):
    old = pid_of(running.client.call("mcp__single__act"))
    busy = running.client.submit("mcp__single__act", {"tag": "busy", "flood": {"line": PING, "pause": 0.01}})
    until(lambda: running.runs("busy"))
    waiting = [submit_behind(running, "behind", LARGE) for _ in range(3)]
    running.release("busy")
    assert pid_of(busy.result()) == old
    assert all(call.result().structured["arguments"]["text"] == LARGE for call in waiting)
    assert pid_of(running.client.call("mcp__single__act")) == old


def test_a_call_that_times_out_before_it_is_written_never_reaches_the_server(running):
    busy = running.hold("slow", "mcp__single__wait")
    filling = submit_behind(running, "filling", LARGE)
    with pytest.raises(toolq.Timeout):
        running.client.call("mcp__single__echo", {"tag": "late"}, timeout=0.2)
    running.release("slow")
    assert not busy.result().is_error
    assert not filling.result().is_error
    assert not running.client.call("mcp__single__echo").is_error
    assert running.runs("late") == 0
