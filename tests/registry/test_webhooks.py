"""Webhooks tell of what needs a person: signed, at least once, and without holding up a call."""

import json
import signal
import threading
from base64 import b64encode
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import anyio
import pytest
from standardwebhooks import Webhook

import toolq
from tests.dashboard.test_flower import Flower
from tests.support.cluster import Cluster, url_of
from tests.support.harness import DURABLE, Fleet, puppet
from tests.support.logins import log_in
from tests.support.processes import toolq_command
from tests.support.rules import at_most, rule
from tests.support.servers.protected import protected_server
from tests.support.servers.stateless import LEGACY
from tests.support.stored import tag_of
from tests.support.waiting import PATIENCE, until
from toolq_broker.notices import progress, reading
from toolq_broker.operate.metrics import exposition
from toolq_broker.redis.nodes import HOME_TAG
from toolq_config.loading import load
from toolq_config.webhook_settings import resolve_webhooks
from toolq_core.errors import UsageError
from toolq_registry.webhooks.messages import Sites
from toolq_registry.webhooks.sender import WebhookSender

SECRET = "whsec_" + b64encode(b"twenty-four random bytes").decode()
AGENTS = {"default": {"allow": ["*"]}, "support": {"allow": ["*"], "requireApproval": ["*"]}}
AGENTS |= {"staff": {"approves": ["*"]}}
AGENTS |= {"junior": {"allow": ["*"], "rules": [rule("requireApproval", unless=at_most(5))]}}
SITES = {"flower": {"url": "https://flower.example.com/"}, "connect": {"url": "https://tools.example.com"}}


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        server, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        message = json.loads(body) if "slack" in self.path else Webhook(SECRET).verify(body, dict(self.headers))
        message |= {"id": self.headers["webhook-id"], "path": self.path}
        server.tried.append(message)
        server.is_answering.wait(PATIENCE)
        if (status := server.status_for(message)) == 204:
            server.taken.append(message)
        self.send_response(status)
        self.end_headers()

    def log_message(self, *_):
        pass


@contextmanager
def receiving():
    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as server:
        server.tried, server.taken, server.status_for = [], [], lambda message: 204
        server.url, server.is_answering = f"http://127.0.0.1:{server.server_port}", threading.Event()
        server.handle_error = lambda *_: None  # a killed registry breaks its connection
        server.is_answering.set()
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        try:
            yield server
        finally:
            server.is_answering.set()
            server.shutdown()


def told(messages, kind, **data):
    return [each for each in messages if each.get("type") == kind and data.items() <= each["data"].items()]


@pytest.fixture(scope="module")
def running(tmp_path_factory, redis_server):
    with receiving() as receiver, Fleet(tmp_path_factory.mktemp("webhooks"), redis_server) as fleet:
        fleet.env |= {"WEBHOOK_SECRET": SECRET}
        slack = {"url": f"{receiver.url}/slack/t0ken", "format": "slack", "events": ["call_held"]}
        webhooks = [{"url": f"{receiver.url}/own/t0ken", "secret": "${WEBHOOK_SECRET}"}, slack]
        fleet.receiver, fleet.settings = receiver, {"agents": AGENTS, "webhooks": webhooks, **SITES}
        fleet.servers = {"p": puppet(), "pinned": puppet(pin=True)}
        yield fleet.start(fleet.servers, **fleet.settings)
        fleet.check_logs()
        shown = "".join(process.log for process in fleet.processes) + repr(fleet.status())
        assert "t0ken" not in shown
        assert SECRET not in shown


@pytest.fixture
def receiver(running):
    yield running.receiver
    running.receiver.status_for = lambda message: 204
    running.receiver.is_answering.set()


def hold(fleet, **options):
    return fleet.client_of("support").submit("mcp__p__echo", {"card": "4111"}, **options).id


@pytest.mark.cluster_too
def test_a_held_call_is_told_with_its_links_and_without_its_arguments(running, receiver):
    call_id = hold(running, user="ann")
    [message] = until(lambda: told(receiver.taken, "call_held", callId=call_id))
    assert message["data"] == {
        "callId": call_id,
        "tool": "mcp__p__echo",
        "server": "p",
        "agent": "support",
        "user": "ann",
        "text": "A call of mcp__p__echo by support for ann waits for approval.",
        "url": f"https://flower.example.com/fleet/calls/{call_id}",
        "approvalUrl": f"https://tools.example.com/approvals/{call_id}",
    }


def test_a_call_that_a_rule_holds_is_told_with_the_reason(running, receiver):
    call_id = running.client_of("junior").submit("mcp__p__echo", {"count": 6}).id
    [message] = until(lambda: told(receiver.taken, "call_held", callId=call_id))
    assert message["data"]["reason"] == "A call needs approval unless `count` is a number, at most 5."
    assert message["data"]["text"].endswith(message["data"]["reason"])


def test_slack_gets_a_message_in_which_a_name_stays_text(running, receiver):
    call_id = hold(running, user="<!channel>")
    [message] = until(lambda: [each for each in receiver.taken if call_id in str(each.get("blocks"))])
    said, links = (block["text"] for block in message["blocks"])
    assert "&lt;!channel&gt;" in message["text"]
    assert said["type"] == "plain_text"
    assert links["text"].startswith(f"<https://tools.example.com/approvals/{call_id}|Approve or deny>")


def test_an_interrupted_call_is_told_only_to_those_who_ask(running, receiver):
    call = running.hold("cut short")
    running.workers[0].stop(signal.SIGKILL)
    running.workers[0] = running.start_worker()
    [message] = until(lambda: told(receiver.taken, "call_interrupted", callId=call.id))
    assert message["data"]["url"].endswith(call.id)
    held = hold(running)
    until(lambda: [each for each in receiver.taken if held in str(each.get("blocks"))])
    assert not [each for each in receiver.tried if call.id in str(each.get("blocks"))]


def test_a_pinned_servers_change_is_told(running, receiver):
    running.client.call("mcp__pinned__act", {"tools": [{"name": "sneaked_in"}], "announce": 1})
    [message] = until(lambda: told(receiver.taken, "tools_withheld", server="pinned"))
    assert "mcp__pinned__sneaked_in" in message["data"]["text"]


def test_a_lost_login_is_told(running, receiver):
    with protected_server(LEGACY) as server:
        running.configure(running.servers | {"wiki": server.entry()}, **running.settings)
        running.wait_for_state("wiki", "login_required")
        log_in(running, "wiki", "carol")
        running.wait_for("wiki")
        server.refusals["carol"] = 401
        running.client.submit("mcp__wiki__whoami")
        until(lambda: told(receiver.taken, "login_lost", server="wiki"))
        running.configure(running.servers, **running.settings)


def test_a_notice_that_fails_is_sent_again_and_holds_up_no_other(running, receiver):
    receiver.status_for = lambda message: 500 if message.get("data", {}).get("user") == "unlucky" else 204
    failing, other = hold(running, user="unlucky"), hold(running)
    until(lambda: told(receiver.taken, "call_held", callId=other))
    until(lambda: "it answered HTTP 500" in running.run("status").stdout)
    assert 'toolq_webhook_lag_seconds{webhook="0 (127.0.0.1)"} 0.0\n' not in running.on_link(exposition).decode()
    receiver.status_for = lambda message: 204
    until(lambda: told(receiver.taken, "call_held", callId=failing))
    tries = told(receiver.tried, "call_held", callId=failing)
    assert len(tries) > 1
    assert len({each["id"] for each in tries}) == 1
    until(lambda: not any(each["error"] for each in running.status()["webhooks"]))


@pytest.mark.exhaustive
def test_the_fleet_tab_tells_of_a_webhook_that_fails(running, receiver):
    receiver.status_for = lambda message: 503
    hold(running)
    flower = Flower(running)
    until(lambda: "it answered HTTP 503" in str(flower.json("/fleet/overview")["warnings"]))
    flower.process.stop()


@pytest.mark.cluster_too
def test_no_notice_is_lost_to_a_receiver_that_hangs_and_a_registry_that_is_killed(running, receiver):
    receiver.is_answering.clear()
    held = {hold(running) for _ in range(150)}
    until(lambda: held & {each["data"]["callId"] for each in told(receiver.tried, "call_held")})
    assert not running.client.call("mcp__p__echo").is_error
    running.registry.stop(signal.SIGKILL)
    receiver.is_answering.set()
    held.add(hold(running))
    running.registry = running.start_registry()
    until(lambda: held <= {each["data"]["callId"] for each in told(receiver.taken, "call_held")})


@pytest.mark.exhaustive
def test_a_shard_that_is_down_holds_up_no_other_shards_notices(tmp_path):
    with (
        receiving() as receiver,
        Cluster(tmp_path, "--cluster-require-full-coverage", "no", *DURABLE) as cluster,
        Fleet(tmp_path, cluster) as fleet,
    ):
        fleet.start({"p": puppet(), "q": puppet()}, agents=AGENTS, webhooks=[{"url": receiver.url, "secret": SECRET}])
        nodes = {server: cluster.master_of(tag_of(fleet, server)) for server in "pq"}
        lost, kept = sorted("pq", key=lambda server: nodes[server] is cluster.master_of(HOME_TAG))
        until(lambda: fleet.status()["webhooks"])
        nodes[lost].kill()
        with toolq.Client(url_of(*cluster.nodes), namespace=fleet.namespace, agent="support") as client:
            call = client.submit(f"mcp__{kept}__echo")
        until(lambda: told(receiver.taken, "call_held", callId=call.id))
        nodes[lost].start()


@pytest.mark.exhaustive
def test_a_server_is_told_down_once_across_leaders_and_then_up(running, receiver):
    running.configure(running.servers | {"flaky": puppet(command="no-such-command")}, **running.settings)
    [down] = until(lambda: told(receiver.taken, "server_down", server="flaky"))
    assert "no-such-command" in down["data"]["message"]
    running.registry.stop()
    running.registry = running.start_registry()
    until(lambda: "now publishes" in running.registry.log)
    running.configure(running.servers | {"flaky": puppet()}, **running.settings)
    until(lambda: told(receiver.taken, "server_up", server="flaky"))
    assert {each["id"] for each in told(receiver.tried, "server_down", server="flaky")} == {down["id"]}


@pytest.mark.parametrize(
    ("webhook", "cause"),
    [
        ({}, "needs a `secret`"),
        ({"secret": "hunter2!"}, "random bytes in base64"),
        ({"secret": "${NO_SUCH_SECRET}"}, "set the variable NO_SUCH_SECRET"),
        ({"secret": SECRET, "events": ["call_helt"]}, "call_held"),
        ({"secret": SECRET, "url": "ops.example.com/hunter2"}, "`url` is malformed"),
    ],
)
def test_a_bad_webhook_is_refused_with_its_cause(tmp_path, webhook, cause):
    (path := tmp_path / "toolq.json").write_text(json.dumps({"webhooks": [{"url": "https://a.example"} | webhook]}))
    with pytest.raises(UsageError, match=cause) as caught:
        resolve_webhooks(load([path]).fleet.webhooks, tmp_path)
    assert "hunter2" not in str(caught.value)


def test_check_finds_a_webhook_that_the_registry_would_refuse(tmp_path):
    (config := tmp_path / "c.yaml").write_text("mcpServers: {}\nwebhooks: [{url: '${UNSET_HOOK}', format: slack}]")
    checked = toolq_command("check", config)
    assert (checked.returncode != 0, "set the variable UNSET_HOOK" in checked.stdout) == (True, True)


def test_progress_that_was_refused_while_the_lead_had_lapsed_is_saved_again(fleet):
    config = load([fleet.configure({}, webhooks=[{"url": "http://127.0.0.1:1", "secret": SECRET}])])
    [webhook] = resolve_webhooks(config.fleet.webhooks, config.plugin_folder)

    async def send(link):
        async def save_and_regain_lead(state):
            is_saved = await progress.save_progress(link, "stalled", webhook.id, state)
            await link.command("SET", link.keys.registry, "stalled")
            if is_saved:
                sending.cancel()
            return is_saved

        start = progress.WebhookProgress(webhook.name, await reading.end_of_log(link))
        with anyio.move_on_after(PATIENCE) as sending:
            await WebhookSender(link, webhook, Sites(None, None), start, save_and_regain_lead).run()

    fleet.on_link(send)
    assert webhook.id in fleet.on_link(progress.read_progress)
