"""Commands that read a config and start nothing."""

import json

import typer

from toolq_cli import options
from toolq_cli.output import print_json, print_table, print_text
from toolq_core.errors import UsageError

app = typer.Typer()


@app.command()
def check(configs: options.Configs, as_json: options.Json = False) -> None:
    """Read the config, and report its servers and its problems."""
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
    problems = list(config.problems)
    for name, entry in config.enabled.items():
        launch = None
        try:
            launch = resolve(entry) if entry.settings else None
            if launch and launch.transport == "stdio":
                launch.program()
        except LaunchError as error:
            # A missing program is only a warning, since it may exist where the worker runs.
            problems.append(Problem(name, "warning" if launch else "error", str(error)))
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
        print_json({"servers": servers, "problems": [problem._asdict() for problem in problems]})
    else:
        rows = []
        for each in servers:
            timeout = each["timeout_s"] and f"{each['timeout_s']:g} s"
            rows.append((each["name"], each["transport"], "yes" if each["enabled"] else "no", timeout))
        print_table(("SERVER", "TRANSPORT", "ENABLED", "TIMEOUT"), rows)
        for problem in problems:
            print_text(f"{problem.level}: {problem}")
    raise typer.Exit(int(any(problem.level == "error" for problem in problems)))


@app.command()
def schema() -> None:
    """Print the config's JSON Schema, for editors."""
    from toolq_config.fleet_settings import json_schema

    print(json.dumps(json_schema(), indent=2))
