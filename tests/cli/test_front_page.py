"""What `toolq` says before it is given a command."""

from importlib.metadata import version

import typer

from tests.support.processes import clean_environment, toolq_command
from toolq_cli.main import app


def test_the_version():
    done = toolq_command("--version")
    assert (done.returncode, done.stdout) == (0, f"toolq {version('toolq')}\n")


def test_every_command_is_listed_with_its_whole_summary_in_a_narrow_terminal():
    page = " ".join(toolq_command("--help", env=clean_environment(COLUMNS="60")).stdout.split())
    for name, command in typer.main.get_command(app).commands.items():
        assert " ".join([name, *command.help.partition("\n\n")[0].split()]) in page


def test_commands_are_grouped_by_what_they_are_for():
    sections = {block.partition(":")[0]: block for block in toolq_command("--help").stdout.split("\n\n")}
    assert "\n  up " in sections["Run a fleet"]
    assert "\n  pause " in sections["Steer the fleet"]
