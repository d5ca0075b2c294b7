"""Commands that read a config, and start no server unless they are asked to."""

import asyncio
import json
from pathlib import Path
from typing import Annotated

import typer

from toolq_cli import options
from toolq_cli.output import print_json, print_table, print_text, say
from toolq_cli.target import Target, with_target
from toolq_core.errors import UsageError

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
    from toolq_cli.diagnosis.of_tools import compare_tools
    from toolq_config.documents import ConfigError
    from toolq_config.history import history_of
    from toolq_config.launch import LaunchError, resolve
    from toolq_config.loading import Problem, load
    from toolq_config.webhook_settings import resolve_webhooks

    try:
        config = load(configs)
    except ConfigError as error:
        if as_json:
            print_json({"servers": [], "problems": [Problem(None, "error", str(error))._asdict()]})
        raise
    target.export_data_dir()
    problems = list(config.problems)
    launches = {}
    for name, entry in config.enabled.items():
        launch = None
        try:
            launch = resolve(entry) if entry.settings else None
            if launch and launch.transport == "stdio":
                launch.program()
            if launch and launch.settings.sandbox:
                from toolq_worker.sandbox.bubblewrap import try_sandbox

                for note in try_sandbox(launch):
                    problems.append(Problem(name, "warning", note))
            if launch:
                launches[name] = launch
        except LaunchError as error:
            # A missing program or sandbox is only a warning, since it may exist where the worker runs.
            problems.append(Problem(name, "warning" if launch else "error", str(error)))
    if any(launch.settings.sandbox for launch in launches.values()):
        from toolq_cli.diagnosis.of_sandboxes import writable_programs

        problems += writable_programs(launches)
    mismatched, uncompared = asyncio.run(compare_tools(config, launches, target, connect=connect))
    problems += mismatched
    for read in (lambda: history_of(config), lambda: resolve_webhooks(config.fleet.webhooks, config.plugin_folder)):
        try:
            read()
        except UsageError as error:
            problems.append(Problem(None, "error", str(error)))
    if config.fleet.jwt:
        from toolq_gateway.issuer_keys import IssuerKeys

        try:
            IssuerKeys(config.fleet.jwt)
        except UsageError as error:  # like a program, the file may exist where the gateway runs
            problems.append(Problem(None, "warning", str(error)))
    if isinstance(folder := config.fleet.search.source, Path) and not folder.is_dir():
        # It may exist where the registry runs.
        problems.append(Problem(None, "warning", f"search.model: {folder} is no folder, so search would go by words"))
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
