"""Commands that read a config, and start no server unless they are asked to."""

import asyncio
import json
from typing import Annotated

import typer

from toolq_cli import options
from toolq_cli.output import print_json, print_table, print_text, say
from toolq_cli.target import Target, with_target

app = typer.Typer()


@app.command()
@with_target
def check(
    target: Target,
    configs: options.Configs,
    connect: Annotated[
        bool, typer.Option("--connect", help="Start or reach the servers that `tools` and `rules` speak of.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Read the config, and report its servers and its problems."""
    from toolq_cli.diagnosis.of_config import find_problems
    from toolq_config.documents import ConfigError
    from toolq_config.loading import Problem, load

    try:
        config = load(configs)
    except ConfigError as error:
        if as_json:
            print_json({"servers": [], "problems": [Problem(None, "error", str(error))._asdict()]})
        raise
    target.export_data_dir()
    problems, uncompared = asyncio.run(find_problems(config, target, connect=connect))
    servers = [
        {
            "name": name,
            "transport": entry.transport,
            "enabled": entry.enabled,
            "timeout_s": entry.settings and entry.settings.tool_call_timeout_ms / 1000,
            "startup_timeout_s": entry.settings and entry.settings.startup_timeout_ms / 1000,
        }
        for name, entry in config.servers.items()
    ]
    if as_json:
        report = {"servers": servers, "problems": [problem._asdict() for problem in problems]}
        print_json(report | {"uncompared": uncompared} if uncompared else report)
    else:
        rows = []
        for each in servers:
            timeout = each["timeout_s"] and f"{each['timeout_s']:g} s"
            rows.append((each["name"], each["transport"], "yes" if each["enabled"] else "no", timeout))
        print_table(("SERVER", "TRANSPORT", "ENABLED", "TIMEOUT"), rows)
        for problem in problems:
            print_text(f"{problem.level}: {problem}")
        if uncompared:
            advice = "" if connect else " With --connect, they are started and asked."
            say(f"No running fleet lists the tools of {', '.join(uncompared)}, so they weren't compared.{advice}")
    raise typer.Exit(int(any(problem.level == "error" for problem in problems)))


@app.command()
def schema() -> None:
    """Print the config's JSON Schema, for editors."""
    from toolq_config.fleet_settings import json_schema

    print(json.dumps(json_schema(), indent=2))
