"""Flower's own pages and API, and the events behind them."""

import asyncio
import json
import signal
import time
import urllib.error
import urllib.request
from base64 import b64encode
from collections import Counter

import pytest
from celery.events import get_exchange
from prometheus_client.parser import text_string_to_metric_families

import toolq
from tests.support.harness import Fleet, puppet
from tests.support.ports import free_port
from tests.support.rules import rule
from tests.support.waiting import PATIENCE, until
from toolq_broker.catalog.manifests import read_manifest
from toolq_broker.celery.app import make_app
from toolq_broker.redis.address import Address

AGENTS = {"default": {"allow": ["*"]}, "watched": {"allow": ["*"], "requireApproval": ["*"]}}
AGENTS["watched"]["rules"] = [rule("requireApproval", ["*__echo"], when={"required": ["card"]})]


class Flower:
    def __init__(self, fleet, login=None, **variables):
        self.fleet, self.port, self.login = fleet, free_port(), login
        self.url = f"http://127.0.0.1:{self.port}{variables.get('FLOWER_URL_PREFIX', '')}"
        self.headers = {"Authorization": f"Basic {b64encode(login.encode()).decode()}"} if login else {}
        variables |= {"FLOWER_BASIC_AUTH": login} if login else {}
        self.process = fleet.spawn("flower", "--port", self.port, env=variables)
        until(lambda: "Flower is at" in self.process.log)

    def page(self, path, data=None, **headers):
        request = urllib.request.Request(self.url + path, data, self.headers | headers)
        try:
            with urllib.request.urlopen(request, timeout=PATIENCE) as response:
                return response.read().decode()
        except urllib.error.HTTPError as error:
            error.close()
            return str(error.code)

    def json(self, path, data=None):
        return json.loads(self.page(path, data))

    def task(self, call_id):
        found = self.page(f"/api/task/info/{call_id}")
        return {} if found == "404" else json.loads(found)

    def wait_for(self, call_id, state):
        return until(lambda: (task := self.task(call_id)).get("state") == state and task)

    def see_a_call(self):
        """Events aren't stored, so it calls until Flower is listening."""
        ids = []

        def is_seen():
            ids.append(self.fleet.client.call("mcp__p__echo").call_id)
            return json.loads(self.page("/api/tasks?state=SUCCESS")).keys() & ids

        until(is_seen)


def reconfigure(fleet, **flower):
    """Changes the config's `flower` block. A worker takes no further call until it has the new policy."""
    before = fleet.on_link(read_manifest).policy
    config = json.loads(fleet.config.read_text())
    fleet.configure(config.pop("mcpServers"), **config | {"flower": flower})
    until(lambda: fleet.on_link(read_manifest).policy != before)


@pytest.fixture(scope="module")
def running(tmp_path_factory, redis_server):
    with Fleet(tmp_path_factory.mktemp("fleet"), redis_server) as fleet:
        yield fleet.start({"p": puppet(), "narrow": puppet(concurrency=1)}, agents=AGENTS)
        fleet.check_logs()


@pytest.fixture(scope="module")
def flower(running):
    (flower := Flower(running)).see_a_call()
    return flower


@pytest.mark.cluster_too
def test_each_call_is_listed_under_its_tools_name(running, flower):
    done = running.client.call("mcp__p__act", {"sleep": 0.2, "secret": "hunter2"})
    task = until(lambda: (task := flower.task(done.call_id)).get("state") == "SUCCESS" and task)
    assert (task["name"], task["runtime"] >= 0.2) == ("mcp__p__act", True)
    page = flower.page(f"/fleet/data/calls/{done.call_id}")
    assert "mcp__p__act" in page
    assert "hunter2" not in page
    refused = running.client.submit("mcp__p__typed")
    assert until(lambda: flower.task(refused.id).get("exception")) == "invalid_arguments"


@pytest.mark.cluster_too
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
    assert running.audit(type="call_cancelled", callId=call.id, by="anonymous via Flower")


def test_a_plain_revoke_spares_a_running_call(running, flower):
    call = running.hold("spared")
    reply = flower.json(f"/api/task/revoke/{call.id}", b"terminate=false")
    assert (reply["cancelled"], "wasn't cancelled: it is running" in reply["message"]) == (False, True)
    running.release("spared")
    assert call.result().text == "released spared"
    assert not running.audit(type="call_cancelled", callId=call.id)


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


@pytest.mark.parametrize("logins", ["", "admin:secret,"])
def test_an_empty_login_is_refused(running, logins):
    process = running.spawn("flower", "--port", free_port(), env={"FLOWER_BASIC_AUTH": logins})
    assert (process.wait(PATIENCE), "neither empty" in process.log, "secret" in process.log) == (2, True, False)


@pytest.mark.parametrize(
    "route",
    [
        *("worker/queue/cancel-consumer/WORKER", "worker/pool/grow/WORKER", "worker/pool/shrink/WORKER"),
        *("worker/pool/restart/WORKER", "worker/pool/autoscale/WORKER", "task/rate-limit/toolq.call"),
        *("task/timeout/toolq.call", "task/abort/any", "task/async-apply/celery.accumulate"),
    ],
)
def test_controls_that_dont_apply_are_refused(running, flower, route):
    [worker] = running.status()["workers"]
    assert flower.page(f"/api/{route.replace('WORKER', worker['name'])}", b"queue=toolq.p&min=1&max=2") == "404"
    assert running.client.call("mcp__p__echo").text == "{}"


def test_a_consumer_cant_be_added_for_a_server_that_the_worker_lacks(running, flower):
    [worker] = running.status()["workers"]
    assert flower.page(f"/api/worker/queue/add-consumer/{worker['name']}", b"queue=toolq.nothing") == "403"


def test_terminate_says_that_a_call_had_completed(running, flower):
    reply = flower.json(f"/api/task/revoke/{running.client.call('mcp__p__echo').call_id}", b"terminate=true")
    assert (reply["cancelled"], "wasn't cancelled: it is completed already" in reply["message"]) == (False, True)


def send_events(fleet, events):
    with make_app(Address.parse(fleet.celery_url, fleet.namespace)) as app, app.connection() as connection:
        exchange = get_exchange(connection)
        connection.Producer().publish(events, exchange=exchange, routing_key="task.multi", declare=[exchange])


def test_an_event_that_comes_twice_counts_once(running, flower):
    event = {"type": "task-received", "hostname": "twice@test", "timestamp": time.time(), "name": "theirs"}
    send_events(running, [event | {"uuid": "twice"}, event | {"uuid": "twice"}, event | {"uuid": "last"}])
    flower.wait_for("last", "RECEIVED")
    assert 'flower_events_total{task="theirs",type="task-received",worker="twice@test"} 2.0' in flower.page("/metrics")


def test_another_apps_task_keeps_flowers_own_page(running, flower):
    event = {"type": "task-received", "hostname": "other@test", "timestamp": time.time(), "name": "send_mail"}
    send_events(running, [event | {"uuid": "theirs"}])
    flower.wait_for("theirs", "RECEIVED")
    assert "send_mail" in flower.page("/task/theirs")


@pytest.mark.exhaustive
def test_a_worker_is_shut_down_on_the_record_and_then_forgotten(fleet):
    def mentions():
        return [worker["name"] in flower.page(path) for path in ("/metrics", "/api/workers", "/workers?json=1")]

    flower = Flower(fleet.start({"p": puppet()}), FLOWER_PURGE_OFFLINE_WORKERS="1")
    [worker] = fleet.status()["workers"]
    until(lambda: all(mentions()))
    assert flower.page("/api/worker/shutdown/nobody", b"") == "404"
    flower.page(f"/api/worker/shutdown/{worker['name']}", b"")
    assert fleet.workers[0].wait(PATIENCE) == 0
    [entry] = fleet.audit(type="worker_shut_down")
    assert (entry["worker"], entry["by"]) == (worker["name"], "anonymous via Flower")
    until(lambda: not any(mentions()))


def test_a_server_that_failed_before_flower_started_comes_first_and_a_callers_mistake_is_no_fault(fleet):
    fleet.start({"misused": puppet(), "failing": puppet()})
    with pytest.raises(toolq.InvalidArguments):
        fleet.client.call("mcp__misused__typed")
    with pytest.raises(toolq.ServerError):
        fleet.client.call("mcp__failing__act", {"error": "no"})
    servers = Flower(fleet).json("/fleet/overview")["servers"]["items"]
    assert [(each["name"], each["isTroubled"]) for each in servers] == [("failing", True), ("misused", False)]


@pytest.mark.cluster_too
def test_held_calls_are_paged_and_counted_by_agent_across_servers(running, flower):
    running.release("ahead")  # which has the only slot of `narrow`
    watched = running.client_of("watched")
    calls = [watched.submit(tool) for _ in range(15) for tool in ("mcp__p__echo", "mcp__narrow__echo")]
    until(lambda: running.status()["held"] == len(calls))
    pages = [flower.json(f"/fleet/overview?heldStart={start}")["held"]["items"] for start in (0, 25)]
    assert sorted(each["id"] for page in pages for each in page) == sorted(call.id for call in calls)
    [agent] = flower.json("/fleet/data/agents?agents=watched")["items"]
    assert agent["open"] == len(calls)
    assert all(call.cancel() for call in calls)


def test_a_held_call_is_no_task_until_it_runs(running, flower):
    call = running.client_of("watched").submit("mcp__p__echo")
    until(lambda: call.state() == "held")
    flower.wait_for(running.client.call("mcp__p__echo").call_id, "SUCCESS")
    assert flower.task(call.id) == {}
    call.approve()
    assert flower.wait_for(call.id, "SUCCESS")["retried"] is None


def test_arguments_and_results_are_shown_only_when_opted_in(running, flower):
    def call_and_look():
        task = json.dumps({"args": ["mcp__p__echo", {"word": "hunter2"}], "queue": "toolq.p"}).encode()
        call_id = flower.json("/api/task/send-task/toolq.call", task)["task-id"]
        result = flower.json(f"/api/task/result/{call_id}?timeout={PATIENCE}")
        assert result["state"] == "SUCCESS"
        assert flower.page("/api/task/apply/celery.accumulate", json.dumps({"task_id": call_id}).encode()) == "404"
        task = flower.wait_for(call_id, "SUCCESS")
        return ["hunter2" in str(shown) for shown in (task["args"], task["result"], result)]

    assert flower.json("/api/task/result/unknown")["state"] == "PENDING"
    assert call_and_look() == [False, False, False]
    reconfigure(running, arguments=True)
    assert call_and_look() == [True, False, False]
    reconfigure(running, results=True)
    assert call_and_look() == [False, True, True]


def test_past_the_rate_it_gets_every_failure_and_some_successes_and_the_figures_stay_exact(running, flower):
    def exact_figures():
        families = {family.name: family for family in text_string_to_metric_families(flower.page("/metrics"))}
        assert "flower_events" in families
        counted = {
            sample.labels["state"]: sample.value
            for sample in families["toolq_server_calls"].samples
            if sample.labels["server"] == "p"
        }
        [server] = flower.json("/fleet/overview?servers=p")["servers"]["items"]
        return Counter(counted, calls=server["calls"], errors=server["errors"])

    async def submit_all():
        async with running.async_client() as client:
            orders = [{"error": "no"} if number % 10 == 0 else {"size": 1, "sleep": 0.25} for number in range(200)]
            calls = await asyncio.gather(*(client.submit("mcp__p__act", each) for each in orders))
            await asyncio.gather(*(call.result() for call in calls), return_exceptions=True)
            return {call.id for call in calls}

    def succeeded_on_workers():
        return sum(worker.get("task-succeeded", 0) for worker in flower.json("/workers?json=1")["data"])

    def states():
        return Counter(task["state"] for call_id, task in flower.json("/api/tasks").items() if call_id in ids)

    assert flower.json("/fleet/sampling") == {"leftOut": 0, "dropped": 0}
    reconfigure(running, eventsPerSecond=3)
    before, ids = exact_figures(), asyncio.run(submit_all())
    until(lambda: states()["SUCCESS"] + flower.json("/fleet/sampling")["leftOut"] == 180 and states()["FAILURE"] == 20)
    assert states().keys() <= {"SUCCESS", "FAILURE"}
    assert states()["SUCCESS"] < 180
    until(lambda: succeeded_on_workers() == len(running.audit(type="call", state="completed")))
    assert exact_figures() - before == {"completed": 180, "failed": 20, "calls": 200, "errors": 20}
    # A call that lasts is shown as soon as the rate allows, so that it can be terminated.
    call = running.hold("lasting")
    flower.wait_for(call.id, "STARTED")
    running.release("lasting")
    flower.wait_for(call.id, "SUCCESS")
    reconfigure(running)


def test_a_burst_that_is_too_large_to_read_is_estimated_in_full(running, flower):
    async def burst():
        async with running.async_client(agent="loud") as client:
            await asyncio.gather(*(client.call("mcp__p__missing") for _ in range(2000)), return_exceptions=True)

    asyncio.run(burst())
    [agent] = flower.json("/fleet/data/agents?agents=loud")["items"]
    assert agent["ended"] == agent["failed"] == pytest.approx(2000)


def test_a_killed_workers_calls_do_not_stay_started(running, flower):
    lost, repeated = running.hold("lost"), running.hold("repeated", "mcp__p__wait_safely")
    for call in (lost, repeated):
        flower.wait_for(call.id, "STARTED")
    running.workers[0].stop(signal.SIGKILL)
    assert flower.wait_for(lost.id, "FAILURE")["exception"] == "interrupted"
    assert lost.id in flower.json("/api/tasks?state=FAILURE")
    flower.wait_for(repeated.id, "RETRY")
    assert {"name": "toolq.p", "messages": 1} in flower.json("/api/queues/length")["active_queues"]


def test_a_flood_of_failures_is_dropped_rather_than_kept(running, flower):
    failure = {"type": "task-failed", "hostname": "flood@test", "timestamp": time.time(), "name": "mcp__p__act"}
    send_events(running, [failure | {"uuid": f"flood-{number}"} for number in range(30_000)])
    until(lambda: flower.json("/fleet/sampling")["dropped"])
    until(lambda: flower.json("/api/tasks?workername=flood@test&limit=1"))
