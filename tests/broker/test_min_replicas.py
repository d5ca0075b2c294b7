"""An explicit `minReplicas`, and what goes on while it is unmet."""

import signal

import pytest

import toolq
from tests.broker.test_replicas import AGENTS, SLOW_SHARD, gauges, started, stored_state
from tests.support.harness import RedisServer, puppet
from tests.support.replicas import Replicated
from tests.support.waiting import until


def refusal(fleet, tag):
    try:
        fleet.client.call("mcp__p__echo", {"tag": tag})
    except toolq.Overloaded as error:
        return error
    return None


@pytest.fixture(scope="module", params=[Replicated, SLOW_SHARD])
def shared(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unmet")
    with started(folder, request.param(folder), minReplicas=1) as fleet:
        yield fleet


@pytest.fixture
def fleet(shared):
    yield shared
    if shared.redis.nodes[1].process.poll() is not None:
        shared.redis.nodes[1].start()
    shared.redis.wait_until_replicated()
    until(lambda: not refusal(shared, "mended"))


def test_a_new_call_is_refused_unrun(fleet):
    fleet.redis.nodes[1].kill()
    error = refusal(fleet, "refused")
    assert "too few healthy replicas: 0, and minReplicas is 1" in error.message
    assert (error.may_have_run, fleet.runs("refused")) == (False, 0)
    assert "New calls are refused" in fleet.run("status").stdout


def test_an_earlier_result_can_be_read(fleet):
    call_id = fleet.client.call("mcp__p__echo").call_id
    fleet.redis.nodes[1].kill()
    assert not fleet.client.get(call_id).result().is_error


def test_an_accepted_call_waits_for_the_replica(fleet):
    fleet.set_paused("server", "p", True)
    call = fleet.client.submit("mcp__p__echo", {"tag": "accepted"})
    fleet.redis.nodes[1].kill()
    fleet.set_paused("server", "p", False)
    until(lambda: stored_state(fleet, call.id) == "running")
    assert (bool(refusal(fleet, "later")), fleet.runs("accepted")) == (True, 0)
    fleet.redis.nodes[1].start()
    assert (call.result().is_error, fleet.runs("accepted")) == (False, 1)


def test_min_replicas_can_be_lowered_while_it_is_unmet(tmp_path):
    with started(tmp_path, RedisServer(tmp_path), minReplicas=1) as fleet:
        assert refusal(fleet, "unmet")
        fleet.configure({"p": puppet()}, agents=AGENTS, minReplicas=0)
        until(lambda: not refusal(fleet, "met"))
        assert fleet.audit(type="policy_changed")[-1]["changes"] == {"minReplicas": {"before": 1, "after": 0}}


def test_min_replicas_below_their_number_waits_for_no_more(tmp_path):
    with started(tmp_path, Replicated(tmp_path, replicas=2), minReplicas=1) as fleet:
        fleet.redis.nodes[1].process.send_signal(signal.SIGSTOP)
        assert not fleet.client.call("mcp__p__echo").is_error
        assert gauges(fleet) == [2, 1], "the call lasted until the frozen replica was found unhealthy"
