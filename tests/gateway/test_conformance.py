"""The official suite, through a gateway, Redis and a worker, to its own fixture server."""

import json
import os
import subprocess
import sys

import pytest

import toolq
from tests.support.conformance import required_scenarios
from tests.support.harness import ROOT, is_listening
from tests.support.ports import free_port
from tests.support.processes import Process
from tests.support.programs import CONFORMANCE_FIXTURE, PATH_WITH_NODE
from tests.support.waiting import PATIENCE, until

TASKS = [
    *("lifecycle", "capability-negotiation", "wire-fields", "request-state-removal", "mrtr-input"),
    *("request-headers", "dispatch-and-envelope", "mrtr-composition"),
]


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    port, folder = free_port(), tmp_path_factory.mktemp("fixture")
    with Process([sys.executable, CONFORMANCE_FIXTURE, "--port", port, "--log-level", "ERROR"], folder / "log"):
        until(lambda: is_listening(port))
        yield {
            "fixture": {"url": f"http://127.0.0.1:{port}/mcp"},
            "tasks": {"command": sys.executable, "args": [str(ROOT / "tests/support/servers/tasks_fixture.py")]},
        }


@pytest.fixture(scope="module")
def gateway(running):
    return running.start_gateway()


def conformance(gateway, endpoint, folder, *selection):
    """The suite's exit status, and the checks of each scenario."""
    command = ["conformance", "server", "--url", f"{gateway.url}{endpoint}", "--output-dir", folder, *selection]
    environment = os.environ | {"PATH": PATH_WITH_NODE}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=2 * PATIENCE)
    checks = {path.parent.name: json.loads(path.read_text()) for path in folder.glob("**/checks.json")}
    for scenario, own in checks.items():
        for check in own:
            if check["status"] in ("FAILURE", "WARNING"):
                print(scenario, check["status"], check["id"], check.get("errorMessage"))
    return done.returncode, checks


def has_passed(checks):
    statuses = {check["status"] for check in checks}
    return "SUCCESS" in statuses and "FAILURE" not in statuses


@pytest.mark.parametrize(("revision", "count"), [("2025-11-25", 30), ("2026-07-28", 37)])
def test_every_required_scenario_passes(gateway, tmp_path, revision, count):
    status, checks = conformance(gateway, "/mcp/fixture", tmp_path, "--requirements", revision)
    passed = [
        scenario
        for scenario in required_scenarios(revision, "server")
        if any(name.startswith(f"server-{scenario}-20") and has_passed(own) for name, own in checks.items())
    ]
    assert (len(passed), status) == (count, 0), set(required_scenarios(revision, "server")) - set(passed)


@pytest.mark.exhaustive
@pytest.mark.parametrize("scenario", TASKS)
def test_the_tasks_extension(gateway, tmp_path, scenario):
    status, checks = conformance(gateway, "/mcp/tasks", tmp_path, "--scenario", f"tasks-{scenario}")
    assert (status, list(map(has_passed, checks.values()))) == (0, [True])


@pytest.mark.exhaustive
@pytest.mark.parametrize("scenario", ["enumeration", "manifest", "directory"])
def test_the_skills_extension(running, gateway, tmp_path, scenario):
    files = {"references/style.md": b"Be brief.", "scripts/deep/run.sh": b"true", "logo.png": b"\x89PNG\xff"}
    running.client.skills.publish(toolq.Skill("release-notes", "Writes release notes.", "# Notes\n", files))
    until(running.client.skills.list)
    status, checks = conformance(gateway, "/mcp", tmp_path, "--scenario", f"sep-2640-skills-{scenario}")
    assert (status, list(map(has_passed, checks.values()))) == (0, [True])
