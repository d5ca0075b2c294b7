"""No Docker engine is needed: Compose itself reads the file, and the services' commands run as processes."""

import json
import os
import re
import subprocess
from contextlib import ExitStack

import pytest

from tests.harness import ROOT, SCRIPTS, Process, clean_environment, toolq_command, until
from tests.programs import HOME, redis_program
from toolq_cli.stack.ports import free_port


@pytest.fixture(scope="module")
def services():
    [compose] = {path.resolve() for path in (HOME / "tools").glob("**/docker-compose") if path.is_file()}
    environment = os.environ | {
        "REDIS_PASSWORD": "redis-secret",
        "FLOWER_PASSWORD": "flower-secret",
        "GATEWAY_TOKEN": "t0ken",
    }
    return json.loads(subprocess.check_output([compose, "config", "--format", "json"], cwd=ROOT, env=environment))[
        "services"
    ]


def test_workers_can_be_scaled_and_nothing_runs_as_root_or_listens_in_public(services):
    for name in json.loads((ROOT / "examples/mcp.json").read_text())["mcpServers"]:
        assert not services[f"worker-{name}"].keys() & {"ports", "container_name", "hostname"}
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", ())} == {"127.0.0.1"}
    assert re.findall(r"^USER (\S+)", (ROOT / "Dockerfile").read_text(), re.MULTILINE) == ["10001"]


def test_the_services_own_commands_make_a_healthy_fleet(services, tmp_path):
    redis_port = str(free_port())
    local = {
        "@redis:6379": f"@127.0.0.1:{redis_port}",
        "5555": str(free_port()),
        "8720": str(free_port()),
        "0.0.0.0": "127.0.0.1",
    }
    path = os.pathsep.join([str(SCRIPTS), str(redis_program("redis-8").parent), os.environ["PATH"]])
    (tmp_path / "examples").symlink_to(ROOT / "examples")

    def localize(text):
        return re.sub("|".join(map(re.escape, local)), lambda found: local[found[0]], text)

    def environment(name):
        return clean_environment(
            PATH=path, **{key: localize(value) for key, value in services[name]["environment"].items()}
        )

    def is_healthy(name):
        program, *arguments = map(localize, services[name]["healthcheck"]["test"][1:])
        command = [program, *(["-p", redis_port] if name == "redis" else []), *arguments]
        return subprocess.run(command, env=environment(name), capture_output=True).returncode == 0

    with ExitStack() as stack:
        for name in ("redis", *services.keys() - {"redis"}):
            if name in ("redis", "registry", "flower"):
                assert not is_healthy(name)
            on_loopback = ["--port", redis_port, "--bind", "127.0.0.1"] if name == "redis" else []
            command = [*map(localize, services[name]["command"]), *on_loopback]
            stack.enter_context(Process(command, tmp_path / f"{name}.log", cwd=tmp_path, env=environment(name)))
            until(lambda name=name: is_healthy(name))
        shell = environment("registry")
        until(lambda: len(json.loads(toolq_command("tools", "--json", env=shell).stdout)["tools"]) == 14)
        assert "UTC" in toolq_command("call", "mcp__time__get_current_time", "timezone=UTC", env=shell).stdout
        assert (tmp_path / "appendonlydir").is_dir()
