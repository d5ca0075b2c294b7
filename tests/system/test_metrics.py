"""A real Prometheus, set up from deploy/, scrapes two gateways of one fleet, and its Flower."""

import json
import re
import shutil
import subprocess
from contextlib import suppress

import httpx2
import pytest
import yaml
from celery import Celery

import toolq
from tests.dashboard.test_flower import Flower
from tests.support.harness import ROOT, Fleet, puppet
from tests.support.ports import free_port
from tests.support.processes import Process
from tests.support.programs import debian_program
from tests.support.waiting import PATIENCE, until

DEPLOY = ROOT / "deploy/prometheus"
RULES = yaml.safe_load((DEPLOY / "alerts.yml").read_text())["groups"][0]["rules"]
DASHBOARD = json.loads((ROOT / "deploy/grafana/toolq.json").read_text())
PANELS = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]
SCRAPER = {"Authorization": "Bearer scraper"}


def promtool(*arguments, **options):
    done = subprocess.run(
        [debian_program("promtool"), *arguments], cwd=DEPLOY, capture_output=True, text=True, **options
    )
    assert done.returncode == 0, done.stdout + done.stderr


def make_history(fleet):
    """Calls with each ending, and with names that nobody has."""
    client = fleet.client
    for _ in range(3):
        client.call("mcp__p__echo")
    client.call("mcp__p__act", {"sleep": 0.3})
    client.get_prompt("made_up_prompt", server="p")
    client.read_resource("lib://made_up_page", server="p")
    with pytest.raises(toolq.ServerError):
        client.call("mcp__p__act", {"error": "no"})
    fleet.hold("cancelled").cancel()
    with pytest.raises(toolq.Interrupted):
        client.call("mcp__p__crash")
    client.call("mcp__p__echo")

    for name in ("mcp__p__made_up", "mcp__made_up__echo"):
        with pytest.raises(toolq.UnknownTool):
            client.call(name)
    with Celery(broker=fleet.celery_url, set_as_current=False) as app:
        app.conf.broker_transport_options = {"global_keyprefix": fleet.namespace}
        sent = [app.send_task("toolq.call", [name, {}], queue="toolq.p") for name in ("mcp__p__made_up", "made_up")]
    until(lambda: {each.id for each in sent} <= {each.id for each in client.calls(state="failed")})

    fleet.run("pause", "q")
    for priority in (0, 3, 6, 9):
        client.submit("mcp__q__echo", priority=priority)


@pytest.fixture(scope="module")
def running(tmp_path_factory, redis_server):
    with Fleet(tmp_path_factory.mktemp("metrics"), redis_server) as fleet:
        agents = {"default": {"allow": ["*"]}, "triage": {"token": "an agent's"}}
        servers = {"p": puppet(script={"library": "lib"}), "q": puppet(connections=2, concurrency=5)}
        fleet.start(servers, agents=agents, metricsToken="scraper", history={"url": "sqlite:///history.db"})
        fleet.guarded = fleet.start_gateway()
        fleet.config = fleet.configure({}, fleet.folder / "open.json")
        fleet.open = fleet.start_gateway()
        fleet.flower = Flower(fleet)
        make_history(fleet)
        until(lambda: [each["connections"] for name in servers for each in fleet.server(name)["replicas"]] == [1, 2])
        until(lambda: fleet.server("p")["replicas"][0]["reconnects"])
        yield fleet


class Prometheus(httpx2.Client):
    def ask(self, path, **params):
        reply = self.get(f"/api/v1/{path}", params=params).json()
        assert reply["status"] == "success", (params, reply)
        return reply["data"]

    def values(self, query, *labels):
        """By those labels, which must tell the results apart."""
        results = self.ask("query", query=query)["result"]
        found = {" ".join(filter(None, map(each["metric"].get, labels))): float(each["value"][1]) for each in results}
        assert len(found) == len(results), results
        return found

    def of(self, series, *labels):
        """The series as each endpoint gives it."""
        highest, lowest = (self.values(f"{edge} without (instance) ({series})", *labels) for edge in ("max", "min"))
        assert highest == lowest
        return highest

    def has_scraped_twice(self):
        with suppress(httpx2.ConnectError):
            return self.get("/-/ready").is_success and self.values("count(rate(toolq_workers[1h]))") == {"": 3}


@pytest.fixture(scope="module")
def prometheus(running):
    folder, port = running.folder, free_port()
    config = yaml.safe_load((DEPLOY / "prometheus.yml").read_text())
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    [job] = config["scrape_configs"]
    endpoints = running.guarded, running.open, running.flower
    job["static_configs"][0]["targets"] = [f"127.0.0.1:{each.port}" for each in endpoints]
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    (folder / job["authorization"]["credentials_file"]).write_text("scraper\n")
    shutil.copy(DEPLOY / "alerts.yml", folder)
    command = [debian_program("prometheus"), "--config.file=prometheus.yml", "--storage.tsdb.path=tsdb"]
    with (
        Process([*command, f"--web.listen-address=127.0.0.1:{port}"], folder / "prometheus.log", cwd=folder),
        Prometheus(base_url=f"http://127.0.0.1:{port}", timeout=PATIENCE) as client,
    ):
        until(client.has_scraped_twice)
        yield client


def filled(expression):
    return expression.replace("$fleet", "main").replace("$server", ".*").replace("$__rate_interval", "1h")


def test_promtool_passes_the_rules_and_each_is_seen_to_fire():
    promtool("check", "rules", "alerts.yml")
    promtool("test", "rules", "alerts.test.yml")
    tests = yaml.safe_load((DEPLOY / "alerts.test.yml").read_text())["tests"]
    fired = {case["alertname"] for test in tests for case in test["alert_rule_test"] if "exp_alerts" in case}
    assert fired == {rule["alert"] for rule in RULES}


def test_promtool_passes_the_metrics_and_the_docs_name_each(running):
    text = httpx2.get(f"{running.open.url}/metrics").text
    promtool("check", "metrics", input=text)
    documented = set(re.findall(r"`([Tt]oolq\w+)`", (ROOT / "docs/metrics.md").read_text()))
    assert documented == {*re.findall(r"^# TYPE (\w+)", text, re.MULTILINE), *(rule["alert"] for rule in RULES)}


def test_a_made_up_name_never_becomes_a_label(running):
    assert "made_up" not in httpx2.get(f"{running.open.url}/metrics").text


def test_only_the_metrics_token_opens_them_and_it_opens_nothing_else(running):
    url = running.guarded.url
    for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": "Bearer an agent's"}):
        refused = httpx2.get(f"{url}/metrics", headers=headers)
        assert (refused.status_code, refused.headers["WWW-Authenticate"][:6]) == (401, "Bearer")
    assert httpx2.get(f"{url}/metrics", headers=SCRAPER).status_code == 200
    assert httpx2.post(f"{url}/mcp", headers=SCRAPER, json={}).status_code == 401


def test_calls_are_counted_exactly(prometheus):
    assert prometheus.of("toolq_calls_total", "server", "tool", "state", "code") == {
        "p mcp__p__echo completed": 4,
        "p mcp__p__act completed": 1,
        "p mcp__p__act failed server_error": 1,
        "p mcp__p__wait cancelled cancelled": 1,
        "p mcp__p__crash interrupted interrupted": 1,
        "p failed unknown_tool": 2,  # from Celery
        "failed unknown_tool": 2,  # refused by the client
        "p prompts/get completed": 1,
        "p resources/read completed": 1,
    }
    totals = prometheus.of("toolq_server_calls_total", "server", "state")
    assert totals == {"p completed": 7, "p failed": 3, "p cancelled": 1, "p interrupted": 1} | {
        f"q {state}": 0 for state in ("completed", "failed", "cancelled", "interrupted")
    }

    assert prometheus.of("toolq_faults_total", "server") == {"p": 2, "q": 0}


def test_the_histograms_have_the_calls_that_were_sent(prometheus):
    for name in ("toolq_wait_seconds", "toolq_run_seconds"):
        assert prometheus.of(f"{name}_count", "server") == {"p": 10, "q": 0}
        buckets = prometheus.of(f'{name}_bucket{{server="p"}}', "le")
        counts = [buckets[bound] for bound in sorted(buckets, key=float)]
        assert (counts, counts[-1]) == (sorted(counts), 10)
    # One of them slept for 0.3 s.
    assert buckets["0.25"] < buckets["300.0"] == 10
    assert prometheus.of("toolq_run_seconds_sum", "server")["p"] >= 0.3


def test_the_gauges(running, prometheus):
    assert prometheus.of("toolq_backlog", "server") == {"p": 0, "q": 4}
    assert prometheus.values("max by (server) (toolq_oldest_wait_seconds) > bool 0", "server") == {"p": 0, "q": 1}
    assert prometheus.of("toolq_server_paused", "server") == {"p": 0, "q": 1}
    assert prometheus.of("toolq_connections", "server") == {"p": 1, "q": 2}
    assert prometheus.of("toolq_slots", "server") == {"p": 64, "q": 10}
    assert prometheus.of("toolq_reconnects_total", "server") == {"p": 1, "q": 0}
    assert prometheus.of("toolq_replicas > 0", "server", "state") == {"p connected": 1, "q connected": 1}
    assert prometheus.of("toolq_generation") == {"": running.client.tools().generation}
    assert prometheus.of("toolq_workers") == prometheus.of("toolq_registry_up") == {"": 1}


def test_every_expression_is_valid_and_names_only_what_exists(prometheus):
    variables = [each["query"] for each in DASHBOARD["templating"]["list"] if each["type"] == "query"]
    variables = [re.sub(r"label_values\((.*), (\w+)\)", r"max by (\2) (\1)", each) for each in variables]
    for expression in map(filled, (*PANELS, *variables, *(rule["expr"] for rule in RULES))):
        prometheus.ask("query", query=expression)
        labels = set()
        for selector in re.findall(r"\b(?:toolq_\w+|up)(?:\{.*?\})?", expression):
            series = prometheus.ask("series", **{"match[]": selector})
            assert series, selector
            labels |= series[0].keys()
        assert set(re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", expression)))) <= labels, expression
    [group] = prometheus.ask("rules")["groups"]
    assert [rule["name"] for rule in group["rules"]] == [rule["alert"] for rule in RULES]


def test_no_expression_adds_up_the_endpoints(prometheus):
    for expression in map(filled, (*PANELS, *(rule["expr"] for rule in RULES))):
        folded = re.findall(r"max(?: by \([\w, ]+\) )?\((?:rate\(|increase\()?toolq_", expression)
        assert len(folded) == expression.count("toolq_"), expression
    [backlog] = (each for each in PANELS if "toolq_backlog" in each)
    assert prometheus.values(filled(backlog), "server") == {"p": 0, "q": 4}
