"""A change to the config that a running process refuses."""

import json
import signal

import httpx2
import pytest

from tests.support.harness import Fleet, puppet
from tests.support.waiting import until

AGENTS = {"default": {"allow": ["*"]}}


@pytest.fixture(scope="module")
def running(tmp_path_factory, redis_server):
    with Fleet(tmp_path_factory.mktemp("fleet"), redis_server) as fleet:
        fleet.gateway = fleet.start({"p": puppet()}, agents=AGENTS).start_gateway()
        yield fleet
        fleet.check_logs()


@pytest.fixture(autouse=True)
def mend_the_config(running):
    yield
    running.configure({"p": puppet()}, agents=AGENTS)
    until(lambda: not refusers(running))


def refusers(fleet):
    return sorted(each["service"] for each in fleet.status()["refusedConfigs"])


def save_a_typo(fleet):
    fleet.configure({"p": puppet()}, agents={"default": {"allow": ["*"], "denny": ["*"]}})
    until(lambda: refusers(fleet) == ["gateway", "registry", "worker"])


def test_status_doctor_and_the_metrics_name_who_refused_a_typo(running):
    save_a_typo(running)
    [worker] = running.status()["workers"]
    [note] = [line for line in running.run("status").stdout.splitlines() if "did you mean `deny`" in line]
    assert f"the worker {worker['name']}" in note
    assert f"the registry {running.registry.pid}@" in note
    assert f"the gateway {running.gateway.pid}@" in note
    checks = json.loads(running.run("doctor", "--json").stdout)["checks"]
    assert [(each["level"], each["message"]) for each in checks if each["check"] == "config"] == [("fail", note)]
    metrics = httpx2.get(f"{running.gateway.url}/metrics").text
    for service in ("gateway", "registry", "worker"):
        assert f'toolq_refused_configs{{service="{service}"}} 1.0' in metrics


def test_a_server_that_keeps_its_settings_is_named(running):
    running.configure({"p": puppet(concurrency="many")}, agents=AGENTS)
    [refused] = until(lambda: running.status()["refusedConfigs"])
    assert refused["service"] == "worker"
    assert "the server p keeps its running settings: mcpServers.p.concurrency" in refused["error"]


@pytest.mark.exhaustive
def test_a_refusal_lasts_as_long_as_its_process(running):
    save_a_typo(running)
    running.gateway.stop(signal.SIGKILL)
    until(lambda: refusers(running) == ["registry", "worker"])
