"""The manual's Python and YAML examples work, its commands exist, and its links lead somewhere."""

import re
import subprocess
import sys

import pytest
import typer

import toolq
from tests.support.harness import ROOT, Fleet
from tests.support.manual import PAGES, blocks_of, name_of
from tests.support.processes import clean_environment, toolq_command
from tests.support.waiting import PATIENCE
from toolq_cli.main import app


def examples(language):
    """Without the files that a walkthrough saves, which test_shell_examples.py runs."""
    return [
        pytest.param(block.text, id=f"{name_of(page)}-{number}")
        for page in PAGES
        for number, block in enumerate(each for each in blocks_of(page) if each.language == language and not each.file)
    ]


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


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_the_commands_and_flags_exist(page):
    commands = typer.main.get_command(app).commands
    code = [command.text for block in blocks_of(page) for command in block.commands]
    code += re.findall(r"`(toolq [^`]+)`", page.read_text())
    command_line = re.compile(r"(?:^|\$\(|-- |exec \w+ )toolq ([a-z-]+)([^#\n]*)", re.MULTILINE)
    for name, rest in command_line.findall("\n".join(code)):
        command = getattr(commands[name], "commands", {}).get((rest.split() or [""])[0], commands[name])
        flags = {flag for parameter in command.params for flag in parameter.opts}
        assert set(re.findall(r"--[a-z-]+", rest.partition(" -- ")[0])) <= flags, f"toolq {name}{rest}"


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_api_page_has_every_public_name():
    listed = re.findall(r"^::: toolq\.(\w+)$", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    assert set(toolq.__all__) - set(listed) == set()
