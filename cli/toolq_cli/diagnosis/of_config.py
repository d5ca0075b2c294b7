"""Finds what loading a config doesn't show: missing variables, programs and files, and tools that don't exist."""

from collections.abc import Iterator
from pathlib import Path

from toolq_cli.diagnosis.of_tools import compare_tools
from toolq_cli.target import Target
from toolq_config.history import history_of
from toolq_config.launch import Launch, LaunchError, resolve
from toolq_config.loading import Config, Problem
from toolq_config.webhook_settings import resolve_webhooks
from toolq_core.errors import UsageError


async def find_problems(config: Config, target: Target, *, connect: bool) -> tuple[list[Problem], list[str]]:
    """Returns them after those that loading found. Also returns the servers whose tools couldn't be compared."""
    launches, of_servers = _try_launches(config)
    mismatched, uncompared = await compare_tools(config, launches, target, connect=connect)
    return [*config.problems, *of_servers, *mismatched, *_of_services(config)], uncompared


def _try_launches(config: Config) -> tuple[dict[str, Launch], list[Problem]]:
    """Returns the servers that could start on this machine, and what stands in the way of the others."""
    launches, problems = {}, []
    for name, entry in config.enabled.items():
        if not entry.settings:
            continue
        try:
            launch = resolve(entry)
        except LaunchError as error:
            problems.append(Problem(name, "error", str(error)))
            continue
        try:
            problems += [Problem(name, "warning", note) for note in _try_launch(launch)]
            launches[name] = launch
        except LaunchError as error:  # the program or the sandbox may exist where the worker runs
            problems.append(Problem(name, "warning", str(error)))
    if any(launch.settings.sandbox for launch in launches.values()):
        from toolq_cli.diagnosis.of_sandboxes import writable_programs

        problems += writable_programs(launches)
    return launches, problems


def _try_launch(launch: Launch) -> list[str]:
    """Finds its program, and makes its sandbox. Returns the sandbox's notes."""
    if launch.transport == "stdio":
        launch.program()
    if not launch.settings.sandbox:
        return []
    from toolq_worker.sandbox.bubblewrap import try_sandbox

    return try_sandbox(launch)


def _of_services(config: Config) -> Iterator[Problem]:
    """A missing file is only a warning, since it may exist where the gateway or the registry runs."""
    for read in (lambda: history_of(config), lambda: resolve_webhooks(config.fleet.webhooks, config.plugin_folder)):
        try:
            read()
        except UsageError as error:
            yield Problem(None, "error", str(error))
    if config.fleet.jwt:
        from toolq_gateway.issuer_keys import IssuerKeys

        try:
            IssuerKeys(config.fleet.jwt)
        except UsageError as error:
            yield Problem(None, "warning", str(error))
    if isinstance(folder := config.fleet.search.source, Path) and not folder.is_dir():
        yield Problem(None, "warning", f"search.model: {folder} is no folder, so search would go by words")
