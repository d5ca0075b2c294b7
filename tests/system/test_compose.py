"""No engine is needed: Compose itself reads the file, and the services' commands run as processes.

The pods of deploy/kubernetes have the same commands and config, so their probes run against the same processes.
"""

import json
import os
import re
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx2
import psutil
import pytest

import toolq
from tests.support.deployments import MOUNT, SECRETS, compose_services, pods, secret, specs
from tests.support.harness import ROOT, is_listening
from tests.support.mcp_over_http import Wire
from tests.support.ports import free_port
from tests.support.postgres import FAST, Postgres
from tests.support.processes import SCRIPTS, Process, clean_environment, toolq_command
from tests.support.programs import debian_program, redis_program
from tests.support.waiting import PATIENCE, until

SHARDS = ["shard-1", "shard-2", "shard-3"]


class Machine(ExitStack):
    """Stands in for the containers: one machine, with free ports on loopback."""

    def __init__(self, folder, on_cluster=False):
        super().__init__()
        self.folder, self.services = folder, compose_services(on_cluster)
        self._port = None
        self.passed = set()  # most probes are the same few commands, and each costs a process
        self.ports = {port: free_port() for port in (6379, 5432, 5555, 8720)}
        self._local = {str(port): str(free) for port, free in self.ports.items()}
        self._local |= {"@redis:": "@127.0.0.1:", "gateway.toolq.svc": "127.0.0.1", "0.0.0.0": "127.0.0.1"}
        self._local |= {MOUNT: str(ROOT / "examples"), "/etc/form-cluster.sh": str(ROOT / "deploy/form-cluster.sh")}
        self._listening = {"redis": ("127.0.0.1", self.ports[6379]), "postgres": ("127.0.0.1", self.ports[5432])}
        self._local |= {"@postgres:": "@127.0.0.1:"}

    def give_addresses(self, network):
        """Each shard gets a host of its own, as a container would. The Cluster's bus is 10,000 ports above."""
        self._port = self._port or free_port() - 10_000
        self._listening |= {name: (f"127.0.{network}.{name[-1]}", self._port) for name in SHARDS}
        self._local = {f"{name}:6379": f"127.0.{network}.{name[-1]}:{self._port}" for name in SHARDS} | {
            given: local for given, local in self._local.items() if not given.startswith("shard")
        }

    def localize(self, text):
        return re.sub("|".join(map(re.escape, self._local)), lambda found: self._local[found[0]], text)

    def environment(self, name):
        folders = SCRIPTS, redis_program("redis-8").parent, Path(debian_program("pg_isready")).parent
        path = os.pathsep.join([*map(str, folders), os.environ["PATH"]])
        given = self.services[name]["environment"]
        return clean_environment(PATH=path, **{key: self.localize(value) for key, value in given.items()})

    def start(self, name):
        if name == "postgres":  # as its image's entry point would
            user, password = (self.environment(name)[f"POSTGRES_{each}"] for each in ("USER", "PASSWORD"))
            server = self.enter_context(Postgres(*FAST, user=user, password=password, port=self.ports[5432]))
            server.new_database(user)
            return server.process
        command = list(map(self.localize, self.services[name]["command"]))
        if name in self._listening:
            host, port = self._listening[name]
            command += ["--port", port, "--bind", host, "--bind-source-addr", host]
        (home := self.folder / name).mkdir(exist_ok=True)
        return self.enter_context(Process(command, self.folder / f"{name}.log", cwd=home, env=self.environment(name)))

    def succeeds(self, name, command):
        program, *arguments = map(self.localize, command)
        host, port = self._listening.get(name, (None, None))
        command = [program, *(["-h", host, "-p", str(port)] if host else []), *arguments]
        if (probe := tuple(command)) not in self.passed:
            if subprocess.run(command, env=self.environment(name), capture_output=True).returncode:
                return False
            self.passed.add(probe)
        return True

    def is_healthy(self, name):
        return self.succeeds(name, self.services[name]["healthcheck"]["test"][1:])

    def passes(self, name, kind):
        pod = pods()[name]
        match pod.probes[kind]:
            case {"exec": {"command": command}}:
                return self.succeeds(name, command)
            case {"tcpSocket": {"port": port}}:
                return is_listening(self.ports[pod.ports[port]])
            case {"httpGet": {"path": path, "port": port}}:
                with suppress(httpx2.ConnectError):
                    # The kubelet names the pod by its address, and has no token.
                    url = f"http://127.0.0.1:{self.ports[pod.ports[port]]}{path}"
                    return httpx2.get(url, headers={"Host": "10.1.2.3"}, timeout=PATIENCE).status_code == 200
        return False


@pytest.fixture
def machine(tmp_path):
    with Machine(tmp_path) as machine:
        yield machine


def test_workers_can_be_scaled_and_nothing_runs_as_root_or_listens_in_public():
    services = compose_services()
    for name in json.loads((ROOT / "examples/mcp.json").read_text())["mcpServers"]:
        assert not services[f"worker-{name}"].keys() & {"ports", "container_name", "hostname"}
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", ())} == {"127.0.0.1"}
    assert re.findall(r"^USER (\S+)", (ROOT / "Dockerfile").read_text(), re.MULTILINE) == ["10001"]
    mounts = {
        (each["source"], each["target"])
        for name in services.keys() - {"redis", "postgres"}
        for each in services[name]["volumes"]
    }
    assert mounts == {(str(ROOT / "examples"), MOUNT)}


def test_the_cluster_profile_publishes_no_port_and_keeps_each_shards_data():
    added = {name: each for name, each in compose_services(on_cluster=True).items() if name not in compose_services()}
    assert (sorted(added), [name for name in added if "ports" in added[name]]) == (["cluster", *SHARDS], [])
    assert len({volume["source"] for name in SHARDS for volume in added[name]["volumes"]}) == 3


def start_cluster(machine, network):
    machine.give_addresses(network)
    shards = list(map(machine.start, SHARDS))
    until(lambda: all(map(machine.is_healthy, SHARDS)))
    assert not machine.is_healthy("cluster")
    joiner = machine.start("cluster")
    # It is healthy a moment before the script has done, and a stop would then leave redis-cli behind.
    until(lambda: machine.is_healthy("cluster") and psutil.Process(joiner.pid).name() == "sleep")
    return [*shards, joiner]


@pytest.mark.on_cluster
@pytest.mark.cluster_too
@pytest.mark.exhaustive
def test_the_cluster_profile_makes_a_healthy_fleet(tmp_path):
    with Machine(tmp_path, on_cluster=True) as machine:
        machine.start("redis")
        start_cluster(machine, network=1)
        for name in (others := compose_services().keys() - {"redis"}):
            machine.start(name)
        until(lambda: all(map(machine.is_healthy, others)))
        shell = machine.environment("registry")
        call = ["call", "--agent", "assistant", "mcp__time__get_current_time", "timezone=UTC"]
        until(lambda: "UTC" in toolq_command(*call, env=shell).stdout)
        servers = json.loads(toolq_command("status", "--json", env=shell).stdout)["servers"]
        assert len({server["node"] for server in servers}) == 2


@pytest.mark.on_cluster
@pytest.mark.cluster_too
def test_the_cluster_forms_again_when_its_containers_get_other_addresses(tmp_path):
    with Machine(tmp_path, on_cluster=True) as machine:
        for process in start_cluster(machine, network=1):
            process.stop()
        start_cluster(machine, network=2)
        assert (tmp_path / "cluster.log").read_text().count("Performing hash slots allocation") == 1


def test_the_services_own_commands_make_a_healthy_fleet(machine, tmp_path):
    assert not machine.is_healthy("redis")
    assert machine.passes("worker-git", "livenessProbe"), "an outage of Redis would restart the workers"
    machine.passed.clear()
    machine.start("redis")
    until(lambda: machine.is_healthy("redis"))
    assert not machine.is_healthy("registry")
    assert not machine.is_healthy("flower")
    assert not machine.passes("worker-git", "livenessProbe")
    for name in compose_services().keys() - {"redis"}:
        machine.start(name)

    shell = machine.environment("registry")
    with toolq.Client(shell["TOOLQ_REDIS_URL"], agent="assistant") as client:
        until(lambda: len(list(client.tools())) == 14)
    for name, pod in pods().items():
        for kind in pod.probes:
            until(lambda name=name, kind=kind: machine.passes(name, kind))
        assert machine.is_healthy(name)

    call = ["call", "mcp__time__get_current_time", "timezone=UTC"]
    assert "UTC" in toolq_command(*call, "--agent", "assistant", env=shell).stdout
    with toolq.Client(shell["TOOLQ_REDIS_URL"]) as nobody, pytest.raises(toolq.Denied):
        nobody.call(call[1], {"timezone": "UTC"})
    bearer = {"Authorization": f"Bearer {SECRETS['GATEWAY_TOKEN']}"}
    with Wire(machine.localize("http://127.0.0.1:8720/mcp"), headers=bearer) as agent:
        assert "UTC" in agent.call(call[1], {"timezone": "UTC"})["content"][0]["text"]
    assert (tmp_path / "redis/appendonlydir").is_dir()
    shown = toolq_command("calls", "--code", "denied", env=shell)
    assert ("mcp__time__get_current_time" in shown.stdout, shown.stderr) == (True, ""), (
        "only the history lists refusals"
    )

    for [trigger] in (scaled["triggers"] for scaled in specs("ScaledObject").values()):
        [token] = specs("TriggerAuthentication")[trigger["authenticationRef"]["name"]]["secretTargetRef"]
        url, series = machine.localize(trigger["metadata"]["url"]), trigger["metadata"]["valueLocation"]
        assert f"\n{series} 0.0\n" in httpx2.get(url, headers={"Authorization": f"Bearer {secret(token)}"}).text
        assert httpx2.get(url).status_code == 401
