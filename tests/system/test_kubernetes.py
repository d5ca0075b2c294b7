"""What can be checked without a cluster. test_compose.py runs the commands, the probes and KEDA's request."""

import re
from importlib.metadata import version
from urllib.parse import urlsplit

import kubernetes_validate
import pytest
import yaml

from tests.support.deployments import MOUNT, compose_services, manifests, pods, specs
from tests.support.harness import ROOT
from toolq_config.loading import load
from toolq_gateway.service import _DRAIN_SECONDS
from toolq_worker.runtime import _SHUTDOWN_SECONDS

CONFIG = load([ROOT / "examples/mcp.json"])
PASSWORDS = {"REDIS_PASSWORD", "POSTGRES_PASSWORD", "FLOWER_PASSWORD"}


def selected(labels):
    return [name for name, pod in pods().items() if labels.items() <= pod.labels.items()]


@pytest.mark.parametrize("release", ["1.30", "1.37"])
def test_they_fit_the_schemas_of_kubernetes(release):
    for manifest in manifests(("**",)):
        if not manifest["apiVersion"].startswith("keda.sh/"):
            kubernetes_validate.validate(manifest, release, strict=True)
    misspelt = {"apiVersion": "v1", "kind": "Service", "spec": {"selectors": {}}}
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(misspelt, release, strict=True)


def test_each_pod_runs_what_compose_does():
    [config_map] = (each for each in manifests() if each["kind"] == "ConfigMap")
    for name, text in config_map["data"].items():
        assert yaml.safe_load(text) == yaml.safe_load((ROOT / "examples" / name).read_text())
    assert pods().keys() == compose_services().keys()
    for name, pod in pods().items():
        service = compose_services()[name]
        assert pod.command == service["command"]
        assert pod.environment.items() >= {each for each in service["environment"].items() if each[1]}
        assert pod.environment.keys() - service["environment"].keys() <= PASSWORDS
        assert pod.container["image"] == service.get("image", f"toolq:{version('toolq')}")
        published = [port["target"] for port in service.get("ports", ())]
        assert list(pod.ports.values()) == published + list(map(int, service.get("expose", ())))
        assert pod.spec["enableServiceLinks"] is False  # they would add variables that Compose doesn't
        for folder, _, file in (word.rpartition("/") for word in pod.command if word.startswith(MOUNT)):
            [mount] = (each for each in pod.container["volumeMounts"] if each["mountPath"] == folder)
            assert {"name": mount["name"], "configMap": {"name": config_map["metadata"]["name"]}} in pod.spec["volumes"]
            assert file in config_map["data"]


def test_selectors_and_ports_agree():
    for name, spec in specs("Deployment", "StatefulSet", "PodDisruptionBudget").items():
        assert selected(spec["selector"]["matchLabels"]) == [name]
    assert specs("Service").keys() == {name for name, pod in pods().items() if pod.ports}
    for name, spec in specs("Service").items():
        assert selected(spec["selector"]) == [name]
        assert {port["targetPort"]: port["port"] for port in spec["ports"]} == pods()[name].ports


def test_redis_keeps_its_data_on_its_claim():
    [claim], container = specs("StatefulSet")["redis"]["volumeClaimTemplates"], pods()["redis"].container
    assert container["volumeMounts"] == [{"name": claim["metadata"]["name"], "mountPath": container["workingDir"]}]


def test_only_the_stores_and_the_gateways_take_connections():
    open_ports = {}
    for policy in specs("NetworkPolicy").values():
        assert policy["policyTypes"] == ["Ingress"]
        for name in selected(policy["podSelector"]["matchLabels"]):
            ports = [port["port"] for rule in policy.get("ingress", ()) for port in rule["ports"]]
            open_ports[name] = open_ports.get(name, []) + ports
    assert open_ports == {name: [] for name in pods()} | {"redis": [6379], "postgres": [5432], "gateway": [8720]}
    [rule] = specs("NetworkPolicy")["toolq-redis"]["ingress"]
    assert selected(rule["from"][0]["podSelector"]["matchLabels"]) == list(pods())
    [rule] = specs("NetworkPolicy")["toolq-postgres"]["ingress"]
    admitted = {name for source in rule["from"] for name in selected(source["podSelector"]["matchLabels"])}
    assert admitted == {name for name, pod in pods().items() if "TOOLQ_HISTORY_URL" in pod.environment}


def test_an_isolated_server_has_no_secret_and_meets_only_its_worker():
    deployment, service, policy = (each["spec"] for each in manifests(("isolated",)))
    labels, pod = deployment["template"]["metadata"]["labels"], deployment["template"]["spec"]
    [container], [admitted] = pod["containers"], policy["ingress"]
    assert (
        labels == deployment["selector"]["matchLabels"] == service["selector"] == policy["podSelector"]["matchLabels"]
    )
    assert not container.keys() & {"env", "envFrom"}
    assert [volume.keys() for volume in pod["volumes"]] == [{"name", "emptyDir"}]
    assert pod["automountServiceAccountToken"] is False
    assert policy["policyTypes"] == ["Ingress", "Egress"]
    assert admitted["from"] == [{"podSelector": {"matchLabels": pods()["worker-git"].labels | {"server": "shop"}}}]
    assert admitted["ports"] == [{"port": container["ports"][0]["containerPort"]}]
    assert {port["port"] for rule in policy["egress"] for port in rule["ports"]} == {53, 443}
    [to_redis] = specs("NetworkPolicy")["toolq-redis"]["ingress"]
    assert not to_redis["from"][0]["podSelector"]["matchLabels"].items() <= labels.items()


def test_grace_periods_outlast_the_drains():
    # After the drain, a worker waits once for its servers and once for Redis.
    longest = CONFIG.fleet.drain_timeout_ms / 1000 + 2 * _SHUTDOWN_SECONDS
    for name in (f"worker-{server}" for server in CONFIG.enabled):
        assert pods()[name].spec["terminationGracePeriodSeconds"] > longest
        assert int(compose_services()[name]["stop_grace_period"].removesuffix("s")) > longest
    gateway = pods()["gateway"]
    _, pause = gateway.container["lifecycle"]["preStop"]["exec"]["command"]
    assert gateway.spec["terminationGracePeriodSeconds"] > int(pause) + _DRAIN_SECONDS


def test_keda_scales_each_worker_by_its_own_servers_backlog():
    [namespace] = re.findall(r"kubectl create namespace (\S+)", (ROOT / "docs/deployment.md").read_text())
    assert len(specs("ScaledObject")) == len(CONFIG.enabled)
    for server, entry in CONFIG.enabled.items():
        scaled = specs("ScaledObject")[f"worker-{server}"]
        target, [trigger] = scaled["scaleTargetRef"]["name"], scaled["triggers"]
        assert pods()[target].command[-2:] == ["--server", server]
        assert "replicas" not in specs("Deployment")[target]
        assert trigger["metadata"]["valueLocation"] == f'toolq_backlog{{server="{server}"}}'
        assert trigger["metadata"]["targetValue"] == str(entry.settings.connections * entry.settings.concurrency)
        assert urlsplit(trigger["metadata"]["url"]).netloc == f"gateway.{namespace}.svc:8720"
