"""Compares a config's `tools` and `rules` with the tools that its servers have, for `toolq check`."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import aclosing, suppress

import anyio

from toolq_broker.catalog import manifests
from toolq_broker.redis.link import Link
from toolq_cli.target import Target
from toolq_config.launch import Launch
from toolq_config.loading import Config, Problem
from toolq_config.server_settings import ServerSettings
from toolq_config.tool_settings import mismatches
from toolq_core.errors import ToolqError, UsageError, describe, root_cause
from toolq_core.names import public_name
from toolq_core.policy import could_match
from toolq_core.reshaping import Reshaping
from toolq_core.tools import Tool

_FLEET_SECONDS = 5

Schemas = dict[str, object]  # one server's input schemas, by its own names for its tools


async def compare_tools(
    config: Config, launches: Mapping[str, Launch], target: Target, *, connect: bool
) -> tuple[list[Problem], list[str]]:
    """Returns the warnings, and the servers whose tools aren't known. Without `connect`, it asks only the fleet."""
    patterns = {each for own in (config.fleet.agents or {}).values() for rule in own.rules for each in rule.tools}
    wanted = {
        name: entry.settings
        for name, entry in config.enabled.items()
        if entry.settings and (entry.settings.tools or any(could_match(pattern, name) for pattern in patterns))
    }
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
    if patterns:
        listed = {name: list(_stand_ins(name, wanted[name], schemas)) for name, schemas in known.items()}
        problems += _about_rules(config, listed)
    return problems, [name for name in wanted if name not in known]


def _about_rules(config: Config, listed: Mapping[str, list[Tool]]) -> list[Problem]:
    from toolq_core.rules.mismatches import rule_mismatches

    servers = {*config.servers, *(plugin.server for plugin in config.fleet.plugins)}
    found = rule_mismatches(config.policy, listed, servers - listed.keys())
    # Loading the config has warned of the patterns that match no server.
    said = tuple(problem.message.partition(" matches no ")[0] for problem in config.problems)
    return [Problem(None, "warning", text) for text in found if not text.startswith(said)]


def _stand_ins(server: str, settings: ServerSettings, schemas: Schemas) -> Iterator[Tool]:
    """The server's tools, with the names that this config gives them."""
    for name in filter(settings.offers, schemas):
        new_name = (name in settings.tools and settings.tools[name].new_name) or name
        definition, reshaping = {"name": new_name}, Reshaping({"name": name, "inputSchema": schemas[name]})
        yield Tool(public_name(server, new_name), server, "", "read", "guess", False, definition, None, reshaping)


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
