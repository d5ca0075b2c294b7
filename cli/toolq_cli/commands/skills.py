"""`toolq skills …`"""

from pathlib import Path
from typing import Annotated

import msgspec
import typer

from toolq_broker.catalog.manifests import has_registry
from toolq_cli import options
from toolq_cli.output import print_json, print_table, print_text, say
from toolq_cli.target import AgentTarget, Target, with_target

app = typer.Typer(
    name="skills", help="List, show, push and remove skills.", no_args_is_help=True, rich_markup_mode=None
)

Layer = Annotated[str | None, typer.Option("--agent", metavar="NAME", help="That agent's layer, not the global one.")]


@app.command("list")
@with_target
async def list_skills(
    target: AgentTarget,
    query: Annotated[str, typer.Argument(help="Words to rank the skills by.")] = "",
    agent: options.Agent = None,
    as_json: options.Json = False,
) -> None:
    """List the skills that an agent sees, where each came from, and what it shadows."""
    skills = target.client(agent).skills
    snapshot = await skills.snapshot()
    found = await skills.search(query, None) if query else list(snapshot)
    if as_json:
        listed = [msgspec.to_builtins(info) | {"shadows": snapshot.shadowed.get(info.name, [])} for info in found]
        summary = {"digest": snapshot.digest, "complete": snapshot.complete, "problems": snapshot.problems}
        print_json(summary | {"skills": listed})
        return
    rows = []
    for info in found:
        shadows = ", ".join(each.source for each in snapshot.shadowed.get(info.name, ()))
        rows.append((info.name, info.scope or "global", info.rank, info.source, shadows, info.description))
    print_table(("SKILL", "LAYER", "RANK", "SOURCE", "SHADOWS", "DESCRIPTION"), rows)
    for info in found:
        for warning in info.warnings:
            say(f"warning: {info.name}: {warning}")
    for subject, problem in snapshot.problems.items():
        say(f"incomplete: {subject}: {problem}")


@app.command()
@with_target
async def show(target: AgentTarget, name: str, agent: options.Agent = None, as_json: options.Json = False) -> None:
    """Print a skill's body."""
    skill = await target.client(agent).skills.get(name, files=as_json)
    if as_json:
        files = list(skill.files)
        print_json({"name": skill.name, "description": skill.description, "body": skill.body, "files": files})
    else:
        print_text(skill.body)


@app.command()
@with_target
async def push(
    target: Target,
    folder: Annotated[Path, typer.Argument(metavar="DIR")],
    agent: Layer = None,
    as_json: options.Json = False,
) -> None:
    """Publish one skill, or a tree of them: all or none."""
    pushed = await target.backend.skills.publish(folder, agent)
    for info in pushed:
        say("\n".join([f"Pushed {info.name}", *(f"  warning: {warning}" for warning in info.warnings)]))
    await _warn_if_unpublished(target)
    if as_json:
        print_json({"skills": pushed})


@app.command()
@with_target
async def remove(target: Target, name: str, agent: Layer = None) -> None:
    """Remove a pushed skill."""
    await target.backend.skills.remove(name, agent)
    await _warn_if_unpublished(target)


async def _warn_if_unpublished(target: Target) -> None:
    if not await has_registry(target.link):
        say("The change is stored, but agents see it only once a registry runs. Start `toolq registry CONFIG`.")
