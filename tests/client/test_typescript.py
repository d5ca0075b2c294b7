"""The TypeScript package in client-ts/, on a real fleet. This also runs the tests in client-ts/test/."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress

import httpx2
import pytest
from playwright.sync_api import sync_playwright

from tests.support.browsing import OFFLINE
from tests.support.connecting import add_personal_server
from tests.support.harness import ROOT, Fleet, is_listening, puppet
from tests.support.ports import free_port
from tests.support.processes import SCRIPTS, Process
from tests.support.programs import PATH_WITH_NODE, debian_program
from tests.support.scripts import start_with_scripts
from tests.support.skill_files import write
from tests.support.typescript_types import TYPES_FILE, typescript_types
from tests.support.waiting import PATIENCE, until

PACKAGE = ROOT / "client-ts"
SERVERS = {
    "p": puppet(),
    "asking": puppet(script={"revision": "2026-07-28"}),
    "narrow": puppet(concurrency=1, maxOutputBytes=100),
    "stateful": puppet(sessions=True),
}
AGENTS = {
    "root": {"allow": ["*"], "token": "token-of-root", "actsFor": ["*"]},
    "slow": {"allow": ["*"], "token": "token-of-slow", "rate": "1/h"},
    "careful": {"allow": ["*"], "token": "token-of-careful", "requireApproval": ["*"]},
    "staff": {"token": "token-of-staff", "approves": ["*"]},
}
BLOCKS = [
    {"type": "text", "text": "plain"},
    {"type": "text", "text": ""},
    {"type": "text", "text": 7},
    {"type": "text", "text": "a" + "😀" * 30},
    {"type": "image", "mimeType": "image/png", "data": "AAAA"},
    {"type": "audio"},
    {"type": "resource", "resource": {"uri": "a:b", "text": "inside"}},
    {"type": "resource", "resource": {"uri": "a:b", "text": ""}},
    {"type": "resource", "uri": "a:b"},
    {"type": "resource_link", "uri": "a:b"},
    {"type": "resource_link", "resource": {"uri": "a:b"}},
    {"type": "hologram"},
    {"type": 7},
    "text",
    None,
]

pytestmark = pytest.mark.plain_only("the package speaks only to the gateway, and a test puts a relay before one Redis")


def run(fleet, *command, cwd=PACKAGE):
    """Returns what the command printed. Whatever it has started ends with it."""
    env = fleet.env | {"PATH": PATH_WITH_NODE, "PATIENCE": str(PATIENCE), "FLEET_FOLDER": str(fleet.folder)}
    env |= {"TOOLQ_URL": fleet.gateway.url, "TOOLQ_TOKEN": "token-of-root", "TOOLQ_PROGRAM": str(SCRIPTS / "toolq")}
    log = fleet.folder / "node.log"
    log.unlink(missing_ok=True)
    with Process(command, log, cwd=cwd, env=env, start_new_session=True) as process:
        try:
            with suppress(subprocess.TimeoutExpired):
                process.wait(170)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    if process.returncode:
        pytest.fail(process.log, pytrace=False)
    return process.log


@pytest.fixture(scope="module")
def running(tmp_path_factory, redis_server):
    with Fleet(tmp_path_factory.mktemp("fleet"), redis_server) as fleet:
        write(fleet.folder / "skills", "notes", "Write notes.")
        fleet.gateway = start_with_scripts(fleet, SERVERS, agents=AGENTS, skills=[{"path": "skills"}]).start_gateway()
        run(fleet, "npm", "run", "build")
        yield fleet
        fleet.check_logs()


@pytest.mark.parametrize(
    "name", ["client", "faults", "ai", "approvals", pytest.param("outages", marks=pytest.mark.exhaustive)]
)
def test_in_node(running, name):
    print(run(running, "node", "--test", "--test-reporter=spec", f"test/{name}.test.ts"))


def test_the_types_are_those_of_the_gateway(running):
    description = httpx2.get(f"{running.gateway.url}/v1/openapi.json", timeout=PATIENCE).json()
    assert TYPES_FILE.read_text() == typescript_types(description), "Run `make schema`."


def test_a_result_has_the_same_text_as_in_python(running):
    results = [{"content": [block]} for block in BLOCKS] + [{"content": BLOCKS[:5]}]
    results += [{"content": [], "structuredContent": value} for value in ({"é": [1]}, {}, 0, None)]
    calls = [["mcp__narrow__act", {"raw": json.dumps(result)}] for result in results]
    program = f"""import {{ Client }} from "toolq-client";
        const fleet = new Client(), results = await Promise.all({json.dumps(calls)}.map((call) => fleet.call(...call)));
        console.log(JSON.stringify(results.map((result) => result.text)));"""
    texts = json.loads(run(running, "node", "--input-type=module", "--eval", program))
    assert texts == [running.client_of("root").call(*call).text for call in calls]


@pytest.mark.exhaustive
def test_it_works_in_a_browser(running, tmp_path):
    origin = f"http://127.0.0.1:{(port := free_port())}"
    gateway = running.start_gateway("--allow-origin", origin)
    program = """async (url) => {
        const fleet = new (await import("./index.js")).Client(url, { token: "token-of-root" });
        const call = await fleet.submit("mcp__p__act", { sleep: 0.2, size: 3 });
        return [(await call.result()).text, await call.state(), (await fleet.tools()) === (await fleet.tools())];
    }"""
    files = [sys.executable, "-m", "http.server", "--bind", "127.0.0.1", "--directory", PACKAGE / "dist", port]
    with Process(files, tmp_path / "log"), sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=debian_program("chromium"), args=OFFLINE).new_page()
        until(lambda: is_listening(port))
        page.goto(origin)
        assert page.evaluate(program, gateway.url) == ["xxx", "completed", True]


@pytest.mark.exhaustive
@pytest.mark.parametrize("way", ["folder", "pack"])
def test_it_installs_from_a_fresh_clone(running, tmp_path, way):
    source = shutil.copytree(PACKAGE, tmp_path / "client-ts", ignore=shutil.ignore_patterns("node_modules", "dist"))
    (project := tmp_path / "project").mkdir()
    (project / "package.json").write_text("{}")
    if way == "pack":
        run(running, "npm", "pack", "--prefer-offline", source, cwd=project)
        [source] = project.glob("*.tgz")
    run(running, "npm", "install", "--prefer-offline", "--no-audit", source, cwd=project)
    program = 'import { Client } from "toolq-client"; console.log((await new Client().call("mcp__p__echo")).text);'
    assert run(running, "node", "--input-type=module", "--eval", program, cwd=project) == "{}\n"
    assert not (project / "node_modules/ai").exists()


def test_accounts_in_node(running):
    """It comes last, because it adds a server to the fleet."""
    running.env["GATEWAY_FOR_MODELS"] = add_personal_server(running, "root").url
    print(run(running, "node", "--test", "--test-reporter=spec", "test/accounts.test.ts"))
