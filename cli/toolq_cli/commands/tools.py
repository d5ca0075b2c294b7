"""`toolq tools`"""

from collections.abc import Mapping
from typing import Annotated

import typer

from toolq_cli import options
from toolq_cli.output import print_json, print_table, print_text, say
from toolq_cli.target import AgentTarget, with_target
from toolq_core.errors import UsageError
from toolq_core.fleet import Listing
from toolq_core.fleet_catalog import FleetCatalog
from toolq_core.policy import Rule, Verdict
from toolq_core.tools import Catalog, Tool

app = typer.Typer()


@app.command()
@with_target
async def tools(
    target: AgentTarget,
    query: Annotated[str, typer.Argument(help="Words to rank the tools by.")] = "",
    agent: Annotated[str | None, typer.Option(metavar="NAME", help="Only those that this agent may use.")] = None,
    explain: Annotated[bool, typer.Option("--explain", help="Every tool, with why it is in or out.")] = False,
    as_json: options.Json = False,
) -> None:
    """List the tools of the current generation."""
    if target.gateway and explain:
        raise UsageError("--explain shows the whole policy, so it needs the Redis URL, and not a gateway.")
    if target.gateway:
        catalog = await (client := target.client(agent)).tools()
        return _print(catalog, await client.search(query, None) if query else list(catalog), {}, as_json)
    await target.backend.catalog.refresh()
    current, skills = target.backend.catalog.current, await target.backend.skills.snapshot(agent)
    near = (await target.backend.meter.measure(current.manifest, query)).of_tools(target.backend.catalog.lists)

    def matching(catalog: Catalog) -> list[Tool]:
        return catalog.search(query, None, similarities=near) if query else list(catalog)

    if explain:
        every = Catalog(current.whole.generation, current.tools.values(), {})
        return _explain(current, agent, matching(every), as_json)
    if agent is not None:
        current.manifest.policy.require_agent(agent)
    catalog = (current.whole if agent is None else current.for_agent(agent)).with_tool(skills.tool)
    return _print(catalog, matching(catalog), current.manifest.listed, as_json)


def _print(catalog: Catalog, found: list[Tool], listings: Mapping[str, Listing], as_json: bool) -> None:
    if as_json:
        listed = [tool.to_json() for tool in found]
        return print_json({"generation": catalog.generation, "tools": listed, "unavailable": catalog.unavailable})
    rows = ((tool.name, _risk_of(tool), tool.definition.get("description")) for tool in found)
    print_table(("TOOL", "RISK", "DESCRIPTION"), rows)
    for server, reason in catalog.unavailable.items():
        say(f"{server} is unavailable: {reason}")
    for server, listing in listings.items():
        if listing.withheld:
            say(f"{server} has tools that are new or have changed, and wait for `toolq accept {server}`.")
    if not catalog.generation and not catalog.unavailable:
        say("No tools have been published. `toolq status` says whether a registry and workers run.")
    return None


def _risk_of(tool: Tool) -> str:
    return f"{tool.risk} (a guess)" if tool.risk_source == "guess" else tool.risk


def _explain(current: FleetCatalog, agent: str | None, found: list[Tool], as_json: bool) -> None:
    from toolq_core.rules.wording import describe_rule

    def rules_for(tool: Tool, verdict: Verdict) -> list[Rule]:
        return current.manifest.policy.of(agent).rules_for(tool) if verdict.is_allowed else []

    verdicts = [(tool, current.explain(agent, tool)) for tool in found]
    if as_json:
        listed = [
            tool.to_json()
            | {"allowed": each.is_allowed, "needsApproval": each.needs_approval, "reason": each.reason}
            | {"rules": rules_for(tool, each)}
            for tool, each in verdicts
        ]
        print_json({"generation": current.whole.generation, "agent": agent, "tools": listed})
    else:
        rows, shown = [], dict[str, Rule]()
        for tool, each in verdicts:
            shown |= (own := {rule.source: rule for rule in rules_for(tool, each)})
            sources = ", ".join(own)
            verdict = "held" if each.needs_approval else "in" if each.is_allowed else "out"
            rows.append((tool.name, _risk_of(tool), verdict, each.reason + (f"; see {sources}" if sources else "")))
        print_table(("TOOL", "RISK", "VERDICT", "WHY"), rows)
        # Below the table, whose cells are cut to fit the terminal.
        for source, rule in shown.items():
            print_text(f"{source}: a call {describe_rule(rule)}.")
