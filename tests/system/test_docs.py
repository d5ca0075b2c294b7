"""The manual's examples run, and its links lead somewhere."""

import re
import subprocess
import sys

import pytest
import typer

from tests.support.harness import ROOT, Fleet
from tests.support.processes import clean_environment, toolq_command
from tests.support.waiting import PATIENCE
from toolq_cli.main import app

PAGES = [
    ROOT / "README.md",
    ROOT / "CONTRIBUTING.md",
    ROOT / "client-ts/README.md",
    *sorted((ROOT / "docs").glob("*.md")),
]


def examples(language):
    found = {page: re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL) for page in PAGES}
    return [pytest.param(text, id=f"{page.stem}-{number}") for page in PAGES for number, text in enumerate(found[page])]


@pytest.fixture(scope="module")
def running(tmp_path_factory, redis_server):
    with Fleet(tmp_path_factory.mktemp("docs"), redis_server.url.replace("/0", "/1"), namespace="") as fleet:
        fleet.gateway = fleet.start({"time": {"command": "mcp-server-time"}}, scripts={}).start_gateway()
        fleet.wait_for("scripts")
        yield fleet


@pytest.mark.parametrize("program", examples("python"))
@pytest.mark.plain_only("the examples use no namespace, so they get a database of their own")
def test_python_examples_run(running, program):
    program, env = (
        program.replace("https://tools.example.com", running.gateway.url),
        running.env | {"TRIAGE_TOKEN": "t", "FINANCE_TOKEN": "t"},
    )
    output = subprocess.check_output([sys.executable, "-c", program], env=env, text=True, timeout=PATIENCE)
    assert ("datetime" in output) == ("print(" in program)


@pytest.mark.parametrize("config", examples("yaml"))
def test_config_examples_have_no_problem(tmp_path, config):
    (tmp_path / "example.yaml").write_text(config)
    env = clean_environment(SLACK_WEBHOOK_URL="https://slack.example.com/hook", WEBHOOK_SECRET="whsec_" + "A" * 32)
    assert '"problems": []' in toolq_command("check", "--json", tmp_path / "example.yaml", env=env).stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_commands_and_flags_exist(page):
    commands = typer.main.get_command(app).commands
    text = page.read_text()
    code = re.findall(r"```(?:sh|console)\n(.*?)```", text, re.DOTALL) + re.findall(r"`(toolq [^`]+)`", text)
    for name, rest in re.findall(r"^(?:\$ )?toolq ([a-z-]+)([^#\n]*)", "\n".join(code), re.MULTILINE):
        command = getattr(commands[name], "commands", {}).get((rest.split() or [""])[0], commands[name])
        flags = {flag for parameter in command.params for flag in parameter.opts}
        assert set(re.findall(r"--[a-z-]+", rest.partition(" -- ")[0])) <= flags, f"toolq {name}{rest}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
