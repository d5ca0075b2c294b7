"""Damaged values and refused commands, which a service's background loops log and outlive."""

from contextlib import contextmanager

import pytest

import toolq
from tests.dashboard.test_flower import Flower
from tests.support.harness import Fleet, puppet
from tests.support.mcp_over_http import Wire
from tests.support.stored import on_each, redis_of
from tests.support.waiting import until

ECHO = "mcp__p__echo"
GARBAGE = {"manifest": "{garbage", "stamp": "another"}


@pytest.fixture
def redis_server(tmp_path, redis_kind):
    """Its own, because these tests change the ACL."""
    with redis_kind(tmp_path) as server:
        yield server


@contextmanager
def damaged(fleet, key, fields):
    """Overwrites fields of one of toolq's hashes, and puts their values back afterwards."""
    name = f"{fleet.namespace}toolq:{key}"
    before = dict(zip(fields, redis_of(fleet).hmget(name, list(fields)), strict=True))
    redis_of(fleet).hset(name, mapping=fields)
    yield
    redis_of(fleet).hset(name, mapping=before)


@contextmanager
def refused(redis_server, command):
    on_each(redis_server, "ACL", "SETUSER", "default", f"-{command}")
    yield
    on_each(redis_server, "ACL", "SETUSER", "default", f"+{command}")


def refusals(redis_server, command):
    counts = (node.client.info("commandstats").get(f"cmdstat_{command}", {}) for node in redis_server.nodes)
    return sum(each.get("rejected_calls", 0) for each in counts)


def damaged_report(fleet):
    return damaged(fleet, f"reports:{fleet.server('p')['replicas'][0]['lease']}", {"p": "{garbage"})


def test_the_registry_outlives_a_damaged_report(fleet):
    with damaged_report(fleet.start({"p": puppet()})):
        until(lambda: "a value in Redis is damaged" in fleet.registry.log)
    fleet.configure({"p": puppet(), "q": puppet()})
    assert fleet.wait_for("q")


@pytest.mark.exhaustive
def test_flower_outlives_a_damaged_report(fleet):
    flower = Flower(fleet.start({"p": puppet()}))
    with damaged_report(fleet):
        until(lambda: "Following the fleet failed" in flower.process.log)
    flower.see_a_call()


@pytest.mark.exhaustive
@pytest.mark.plain_only("on a Cluster, calls are checked against their partition's copy, which is still sound")
def test_a_worker_runs_no_call_while_the_policy_is_damaged(fleet):
    worker = fleet.start({"p": puppet()}).workers[0]
    fleet.client.call(ECHO)
    with damaged(fleet, "policy", {"document": "{garbage", "stamp": "another"}):
        call = fleet.client.submit(ECHO, {"tag": "guarded"}, queue_timeout=600)
        until(lambda: "Reading the policy failed" in worker.log)
        with pytest.raises(toolq.Expired):
            fleet.client.call(ECHO, queue_timeout=1)
        assert fleet.runs("guarded") == 0
    assert not call.result().is_error


@pytest.mark.exhaustive
def test_a_gateway_and_the_registry_outlive_a_damaged_manifest(fleet):
    gateway = fleet.start({"p": puppet()}).start_gateway()
    with damaged(fleet, "catalog", GARBAGE):
        until(lambda: "Publishing the tools failed" in fleet.registry.log)
        until(lambda: "Following the registry failed" in gateway.log)
    fleet.configure({"p": puppet(), "q": puppet()})
    with Wire(f"{gateway.url}/mcp") as wire:
        until(lambda: "mcp__q__echo" in str(wire.ask("tools/list")))


def test_a_client_refuses_for_as_long_as_the_manifest_is_damaged(fleet):
    fleet.start({"p": puppet()}).registry.stop()
    with damaged(fleet, "catalog", GARBAGE):
        for _ in range(2):
            with pytest.raises(toolq.BrokerUnavailable, match="damaged"):
                fleet.client.tools()
    assert ECHO in fleet.client.tools()


@pytest.mark.exhaustive
def test_the_registry_outlives_a_damaged_manifest_of_skills(fleet):
    fleet.start({"p": puppet()}).client.skills.publish(toolq.Skill("first", "The first.", "Do it."))
    until(lambda: "first" in fleet.client.skills.snapshot())
    with damaged(fleet, "skills", GARBAGE):
        until(lambda: "Publishing the skills failed" in fleet.registry.log)
    fleet.client.skills.publish(toolq.Skill("second", "The second.", "Do it again."))
    until(lambda: "second" in fleet.client.skills.snapshot())


def test_a_worker_and_the_registry_outlive_a_redis_that_refuses_their_scripts(fleet, redis_server):
    worker = fleet.start({"p": puppet()}).workers[0]
    with refused(redis_server, "evalsha"):
        until(lambda: "Renewing the lease failed" in worker.log and "Sweeping failed" in fleet.registry.log)
    assert not fleet.client.call(ECHO).is_error
    assert fleet.registry.poll() is None


def test_a_report_that_redis_refused_is_sent_again(fleet, redis_server):
    worker = fleet.start({"p": puppet(), "q": puppet()}, leaseMs=600_000).workers[0]
    with refused(redis_server, "evalsha"):
        fleet.configure({"p": puppet()}, leaseMs=600_000)
        until(lambda: "Reporting on the servers failed" in worker.log)
    until(lambda: not fleet.server("q"))


@pytest.mark.exhaustive
def test_a_session_keeps_its_state_while_redis_refuses_scripts(fleet, redis_server):
    worker = fleet.start({"p": puppet(sessions=True)}, leaseMs=600_000).workers[0]
    session = fleet.client.session()
    session.call(ECHO)
    with refused(redis_server, "evalsha"), refused(redis_server, "eval"):  # a new connection starts with EVAL
        until(lambda: "Checking on a session failed" in worker.log)
    assert not session.call(ECHO).is_error


def test_an_error_that_repeats_is_logged_once(fleet, redis_server):
    fleet.start({})
    with refused(redis_server.celery, "scan"):
        until(lambda: refusals(redis_server.celery, "scan") >= 5)
    assert fleet.registry.log.count("Tending the queues failed") == 1


def test_a_worker_that_may_not_subscribe_says_so_once_and_polls(tmp_path, redis_server):
    verb = "ssubscribe" if len(redis_server.nodes) > 1 else "subscribe"
    with refused(redis_server, verb), Fleet(tmp_path, redis_server) as fleet:
        worker = fleet.start({"p": puppet()}).workers[0]
        fleet.registry.stop()
        before = refusals(redis_server, verb)
        until(lambda: refusals(redis_server, verb) >= before + 3)
        assert not fleet.client.call(ECHO).is_error
        assert worker.log.count("refused a subscription") == 1
        fleet.check_logs()
