"""Celery's workflows and Flower under the manual's ACL, and a fleet under the one that format 1 was released with."""

import json
import re
from contextlib import contextmanager

import pytest
from celery import chord

from tests.dashboard.test_flower import Flower
from tests.support.cluster import Cluster
from tests.support.harness import ROOT, Fleet, RedisServer, puppet
from tests.support.processes import toolq_command
from tests.support.producers import USES_CELERY, producer
from tests.support.waiting import PATIENCE, until
from toolq.celery import signature

pytestmark = USES_CELERY

[CURRENT] = re.findall(r"^user toolq (.*)$", (ROOT / "docs/security.md").read_text(), re.MULTILINE)
RELEASED = (
    "on >PASSWORD ~team:* &team:* &team:/0.celeryev/* -@all +@read +@write +@pubsub +@transaction +client -@dangerous "
    "+eval +evalsha +time +info +ping"
)


@contextmanager
def confined(folder, rules):
    """The producer isn't confined, since it is no part of the fleet."""
    with (
        RedisServer(folder, "--user", "toolq", *rules.split()) as server,
        Fleet(folder, server.url.replace("//", "//toolq:PASSWORD@"), "team:") as fleet,
    ):
        fleet.celery_url, fleet.redis = server.url, server
        with producer(fleet) as fleet.app:
            yield fleet.start({"p": puppet()})
        fleet.check_logs()


def start_chord(fleet):
    *header, body = (signature("mcp__p__echo", {"n": number}, server="p", app=fleet.app) for number in range(3))
    return chord(header, body, app=fleet.app)()


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with confined(tmp_path_factory.mktemp("acl"), CURRENT) as fleet:
        yield fleet


def test_a_chord_completes(running):
    assert start_chord(running).get(PATIENCE)["structuredContent"]["arguments"] == {"n": 2}


def test_flower_lists_tasks(running):
    Flower(running).see_a_call()


def test_doctor_finds_nothing_lacking(running):
    assert "Redis allows all that toolq uses" in running.run("doctor").stdout


def test_a_fleet_on_the_released_acl_runs_calls_and_doctor_names_what_it_lacks(tmp_path):
    with confined(tmp_path, RELEASED) as fleet:
        assert not fleet.client.call("mcp__p__echo", key="k").is_error
        said = fleet.run("doctor").stdout
    assert [rule for rule in set(CURRENT.split()) - set(RELEASED.split()) if rule not in said] == ["+cluster|slots"]


@pytest.mark.parametrize(
    "rule",
    [
        pytest.param(rule, marks=[pytest.mark.exhaustive] * (rule != "+evalsha"))
        for rule in CURRENT.split()
        if rule.startswith(("~", "&", "+")) and rule != "+cluster|slots"
    ],
)
def test_doctor_names_each_rule_of_the_manuals_acl_that_is_missing(tmp_path, rule):
    with RedisServer(tmp_path, "--user", "toolq", *(each for each in CURRENT.split() if each != rule)) as server:
        assert rule in remedies(server)


@pytest.mark.on_cluster
def test_doctor_names_the_rule_that_only_a_cluster_needs(tmp_path):
    with Cluster(tmp_path, "--user", "toolq", *RELEASED.split(), shards=1) as cluster:
        assert "+cluster|slots" in remedies(cluster)


def remedies(redis):
    url = redis.url.replace("//", "//toolq:PASSWORD@")
    report = json.loads(toolq_command("doctor", "--json", "--redis", url, "--namespace", "team").stdout)
    return [word.strip("`.") for check in report["checks"] for word in (check["remedy"] or "").split()]


@pytest.mark.exhaustive
def test_a_workflow_step_that_redis_refuses_is_logged_and_sent_once_it_is_allowed(tmp_path):
    with confined(tmp_path, RELEASED) as fleet:
        result = start_chord(fleet)
        until(lambda: any("script|load" in each.log and "was not sent" in each.log for each in fleet.processes))
        fleet.redis.client.execute_command("ACL", "SETUSER", "toolq", *CURRENT.split())
        assert result.get(PATIENCE)["structuredContent"]["arguments"] == {"n": 2}
