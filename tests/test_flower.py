import json
import urllib.error
import urllib.request

import pytest

import toolq
from tests.harness import PATIENCE, puppet, until
from toolq_cli.stack.ports import free_port


class Flower:
    def __init__(self, fleet):
        self.fleet, self.port = fleet, free_port()
        self.process = fleet.spawn("flower", "--port", self.port)
        until(lambda: "Flower is at" in self.process.log)

    def page(self, path, data=None, **headers):
        request = urllib.request.Request(f"http://127.0.0.1:{self.port}{path}", data, headers)
        try:
            with urllib.request.urlopen(request, timeout=PATIENCE) as response:
                return response.read().decode()
        except urllib.error.HTTPError as error:
            error.close()
            return str(error.code)

    def task(self, call_id):
        return json.loads(self.page("/api/tasks")).get(call_id, {})

    def see_a_call(self):
        """Events aren't stored, so it calls until Flower is listening."""
        ids = []

        def is_seen():
            ids.append(self.fleet.client.call("mcp__p__echo").call_id)
            return json.loads(self.page("/api/tasks?state=SUCCESS")).keys() & ids

        until(is_seen)


@pytest.fixture(scope="module")
def servers():
    return {"p": puppet(), "narrow": puppet(concurrency=1)}


@pytest.fixture(scope="module")
def flower(running):
    (flower := Flower(running)).see_a_call()
    return flower


def test_each_call_is_listed_under_its_tools_name(running, flower):
    done = running.client.call("mcp__p__act", {"sleep": 0.2, "secret": "hunter2"})
    task = until(lambda: (task := flower.task(done.call_id)).get("state") == "SUCCESS" and task)
    assert (task["name"], task["runtime"] >= 0.2) == ("mcp__p__act", True)
    page = flower.page(f"/task/{done.call_id}")
    assert "mcp__p__act" in page
    assert "hunter2" not in page
    refused = running.client.submit("mcp__p__typed")
    assert until(lambda: flower.task(refused.id).get("exception")) == "invalid_arguments"


def test_workers_and_queues_are_listed(running, flower):
    [worker] = running.status()["workers"]
    until(lambda: worker["name"] in flower.page("/workers?json=1"))
    until(lambda: "toolq.narrow" in flower.page(f"/worker/{worker['name']}"))
    running.hold("ahead", "mcp__narrow__wait")
    for priority in (0, 9):
        running.client.submit("mcp__narrow__echo", priority=priority)
    assert {"name": "toolq.narrow", "messages": 2} in json.loads(flower.page("/api/queues/length"))["active_queues"]
    assert "toolq.narrow" in flower.page("/broker")


def test_terminate_cancels_a_call(running, flower):
    call = running.hold("doomed")
    until(lambda: flower.task(call.id).get("state") == "STARTED")
    flower.page(f"/api/task/revoke/{call.id}", b"terminate=true")
    with pytest.raises(toolq.Cancelled):
        call.result()
    until(lambda: flower.task(call.id)["state"] == "REVOKED")


def test_no_other_site_can_use_it(flower):
    assert flower.page("/api/task/revoke/x", b"", Origin="http://other.test") == "403"
    assert flower.page("/api/tasks", Host="rebound.test") == "403"


def test_it_needs_a_free_port_and_beyond_loopback_a_login(running, flower):
    for arguments, complaint in [
        (["--port", flower.port], "Choose another --port"),
        (["--host", "0.0.0.0"], "needs a login"),
    ]:
        done = running.run("flower", *arguments)
        assert (done.returncode, complaint in done.stderr) == (2, True)
