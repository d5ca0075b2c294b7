"""`toolq skills …`"""

import asyncio
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec
import typer

from toolq import AsyncClient, AsyncSkills
from toolq_cli import options
from toolq_cli.output import print_json, print_table, print_text, say

app = typer.Typer(
    name="skills", help="List, show, push and remove skills.", no_args_is_help=True, rich_markup_mode=None
)

T = TypeVar("T")
Layer = Annotated[str | None, typer.Option("--agent", metavar="NAME", help="That agent's layer, not the global one.")]


def _with_skills(
    work: Callable[[AsyncSkills], Awaitable[T]],
    redis: str | None,
    namespace: str | None,
    data_dir: str | None,
    agent: str | None = None,
) -> T:
    async def main() -> T:
        async with AsyncClient(redis, agent=agent, namespace=namespace, data_dir=data_dir) as fleet:
            return await work(fleet.skills)

    return asyncio.run(main())


@app.command("list")
def list_skills(
    agent: options.Agent = None,
    as_json: options.Json = False,
    redis: options.Redis = None,
    namespace: options.Namespace = None,
    data_dir: options.DataDir = None,
) -> None:
    """List the skills that an agent sees, where each came from, and what it shadows."""
    snapshot = _with_skills(AsyncSkills.snapshot, redis, namespace, data_dir, agent)
    if as_json:
        listed = [msgspec.to_builtins(info) | {"shadows": snapshot.shadowed.get(info.name, [])} for info in snapshot]
        print_json(
            {"digest": snapshot.digest, "complete": snapshot.complete, "problems": snapshot.problems, "skills": listed}
        )
        return
    print_table(
        ("SKILL", "LAYER", "RANK", "SOURCE", "SHADOWS", "DESCRIPTION"),
        (
            (
                info.name,
                info.scope or "global",
                info.rank,
                info.source,
                ", ".join(each.source for each in snapshot.shadowed.get(info.name, ())),
                info.description,
            )
            for info in snapshot
        ),
    )
    for info in snapshot:
        for warning in info.warnings:
            say(f"warning: {info.name}: {warning}")
    for subject, problem in snapshot.problems.items():
        say(f"incomplete: {subject}: {problem}")


@app.command()
def show(
    name: str,
    agent: options.Agent = None,
    as_json: options.Json = False,
    redis: options.Redis = None,
    namespace: options.Namespace = None,
    data_dir: options.DataDir = None,
) -> None:
    """Print a skill's body."""
    skill = _with_skills(lambda skills: skills.get(name, files=as_json), redis, namespace, data_dir, agent)
    if as_json:
        print_json(
            {"name": skill.name, "description": skill.description, "body": skill.body, "files": list(skill.files)}
        )
    else:
        print_text(skill.body)


@app.command()
def push(
    folder: Annotated[Path, typer.Argument(metavar="DIR")],
    agent: Layer = None,
    as_json: options.Json = False,
    redis: options.Redis = None,
    namespace: options.Namespace = None,
    data_dir: options.DataDir = None,
) -> None:
    """Publish one skill, or a tree of them: all or none."""
    pushed = _with_skills(lambda skills: skills.publish(folder, scope=agent), redis, namespace, data_dir)
    for info in pushed:
        say("\n".join([f"Pushed {info.name}", *(f"  warning: {warning}" for warning in info.warnings)]))
    if as_json:
        print_json({"skills": pushed})


@app.command()
def remove(
    name: str,
    agent: Layer = None,
    redis: options.Redis = None,
    namespace: options.Namespace = None,
    data_dir: options.DataDir = None,
) -> None:
    """Remove a pushed skill."""
    _with_skills(lambda skills: skills.remove(name, scope=agent), redis, namespace, data_dir)
