"""The command line. Commands import their heavy dependencies when they run, so that the others start quickly."""

import inspect
import io
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from toolq_cli.commands import (
    actions,
    audit,
    backup,
    bulk,
    calls,
    config,
    doctor,
    logins,
    secrets,
    services,
    show,
    skills,
    status,
    tools,
)
from toolq_cli.output import complain
from toolq_core.errors import ToolqError, UsageError, root_cause

_SECTIONS = {
    "Run a fleet": [services],
    "Check a config": [config],
    "Find tools and skills": [tools, skills],
    "Make and handle calls": [calls, bulk, show],
    "See what the fleet is doing": [status, doctor, audit],
    "Steer the fleet": [actions],
    "Log in to servers, and keep users' secrets": [logins, secrets],
    "Back up and restore": [backup],
}


class _FrontPage(TyperGroup):
    """Lists the commands in sections, with their whole summaries.

    Typer can group commands only in its Rich layout, which is slow to load. Its plain layout truncates the summaries.
    """

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        commands = self.commands.items()
        summaries = {name: inspect.cleandoc(each.help or "").partition("\n\n")[0] for name, each in commands}
        width = max(map(len, summaries))
        for title, modules in _SECTIONS.items():
            names = [name for each in modules for name in _names_in(each.app)]
            with formatter.section(title):
                formatter.write_dl([(name.ljust(width), summaries[name]) for name in names])


def _names_in(commands: typer.Typer) -> list[str]:
    group = typer.main.get_group(commands)
    return [group.name] if group.name else list(group.commands)


def _print_version(is_wanted: bool) -> None:
    if is_wanted:
        from importlib.metadata import version

        print(f"toolq {version('toolq')}")
        raise typer.Exit


app = typer.Typer(
    cls=_FrontPage, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)
for modules in _SECTIONS.values():
    for module in modules:
        app.add_typer(module.app)


@app.callback(epilog="`toolq COMMAND --help` describes a command's options.")
def _toolq(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")] = False,
) -> None:
    """Run MCP tool calls as durable jobs."""


def run() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # the locale may lack a character of a result, whose call has run
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="toolq")
    except Exception as error:
        cause = root_cause(error)
        if not isinstance(cause, ToolqError | UsageError):
            raise
        complain(cause)
        sys.exit(2 if isinstance(cause, UsageError) else 1)
