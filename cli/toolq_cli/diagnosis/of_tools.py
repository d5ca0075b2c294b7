"""Compares each server's `tools` in a config with the tools that the server has, for `toolq check`."""

from collections.abc import Collection, Mapping
from contextlib import aclosing, suppress

import anyio

from toolq_broker.catalog import manifests
from toolq_broker.redis.link import Link
from toolq_cli.target import Target
from toolq_config.launch import Launch
from toolq_config.loading import Config, Problem
from toolq_config.tool_settings import mismatches
from toolq_core.errors import ToolqError, UsageError, describe, root_cause

_FLEET_SECONDS = 5

Schemas = dict[str, object]  # one server's input schemas, by its own names for its tools


async def compare_tools(
    config: Config, launches: Mapping[str, Launch], target: Target, *, connect: bool
) -> tuple[list[Problem], list[str]]:
    """Returns the warnings, and the servers whose tools aren't known. Without `connect`, it asks only the fleet."""
    wanted = {name: entry.settings for name, entry in config.enabled.items() if entry.settings and entry.settings.tools}
    problems: list[Problem] = []
    known: dict[str, Schemas] = {}
    for name, launch in launches.items() if connect else ():
        if name in wanted and not launch.user_needs and not launch.settings.login:
            try:
                known[name] = await _from_server(launch, config)
            except Exception as error:
                cause = launch.clean(describe(root_cause(error)))
                problems.append(Problem(name, "warning", f"its tools couldn't be listed: {cause}"))
    if missing := wanted.keys() - known.keys():
        # A config may be checked where no fleet runs.
        with suppress(ToolqError, UsageError), anyio.move_on_after(_FLEET_SECONDS):
            known |= await _from_fleet(target, missing)
    for name, settings in wanted.items():
        if name in known:
            offered = {tool: own for tool, own in settings.tools.items() if settings.offers(tool)}
            problems += [Problem(name, "warning", text) for text in mismatches(offered, known[name])]
    return problems, [name for name in wanted if name not in known]


async def _from_server(launch: Launch, config: Config) -> Schemas:
    from toolq_worker.pools.trial import list_tools_once

    listed = await list_tools_once(launch, config.limits)
    return {str(each.get("name")): each.get("inputSchema") for each in listed if isinstance(each, dict)}


async def _from_fleet(target: Target, servers: Collection[str]) -> dict[str, Schemas]:
    known: dict[str, Schemas] = {}
    async with aclosing(Link(target.address, outage_timeout=1)) as link:
        for name, listing in (await manifests.read_manifest(link)).listed.items():
            if name in servers and (tools := await manifests.read_tool_list(link, listing.digest)) is not None:
                known[name] = {tool.remote_name: tool.original.input_schema for tool in tools.values()}
    return known
