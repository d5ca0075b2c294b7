"""compose.yaml and deploy/kubernetes, as their engines would read them."""

import json
import os
import re
import subprocess
from functools import cache

import yaml

from tests.support.harness import ROOT
from tests.support.programs import HOME

SECRETS = {
    "REDIS_PASSWORD": "redis-secret",
    "POSTGRES_PASSWORD": "postgres-secret",
    "FLOWER_PASSWORD": "flower-secret",
    "GATEWAY_TOKEN": "t0ken",
    "METRICS_TOKEN": "scraper",
    "TOOLQ_SECRET_KEY": "the key of a deployment",
}
CLUSTER_PROFILE = {"COMPOSE_PROFILES": "cluster", "REDIS_HOST": "shard-1"}
MOUNT = "/etc/toolq"


@cache
def compose_services(on_cluster=False):
    [compose] = {path.resolve() for path in (HOME / "tools").glob("**/docker-compose") if path.is_file()}
    env = os.environ | SECRETS | (CLUSTER_PROFILE if on_cluster else {})
    output = subprocess.check_output([compose, "config", "--format", "json"], cwd=ROOT, env=env)
    return json.loads(output)["services"]


@cache
def manifests(folders=(".", "keda")):
    """By default, those of the fleet itself."""
    paths = sorted(path for folder in folders for path in (ROOT / "deploy/kubernetes" / folder).glob("*.yaml"))
    return [document for path in paths for document in yaml.safe_load_all(path.read_text())]


def specs(*kinds):
    return {each["metadata"]["name"]: each["spec"] for each in manifests() if each["kind"] in kinds}


def pods():
    return {name: Pod(spec["template"]) for name, spec in specs("Deployment", "StatefulSet").items()}


def secret(reference):
    assert reference["name"] == "toolq"
    return SECRETS[reference["key"]]


class Pod:
    def __init__(self, template):
        self.labels, self.spec = template["metadata"]["labels"], template["spec"]
        [self.container] = self.spec["containers"]
        self.ports = {port["name"]: port["containerPort"] for port in self.container.get("ports", ())}
        self.probes = {kind: probe for kind, probe in self.container.items() if kind.endswith("Probe")}
        self.environment = {}
        for entry in self.container["env"]:
            value = self._expand(entry["value"]) if "value" in entry else secret(entry["valueFrom"]["secretKeyRef"])
            self.environment[entry["name"]] = value
        self.command = list(map(self._expand, self.container["command"]))

    def _expand(self, text):
        """A reference sees only the variables that come before it."""
        return re.sub(r"\$\((\w+)\)", lambda found: self.environment[found[1]], text)
