"""Claude Code's ~/.claude.json, which has the user's servers at its top, and each project's under `projects`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from toolq_core.names import first_few


def is_claude_code(document: dict[str, Any], path: Path) -> bool:
    return path.name == ".claude.json" or any("mcpServers" in project for project in _projects(document).values())


def for_this_folder(document: dict[str, Any], path: Path, warn: Callable[[str], None]) -> dict[str, Any]:
    """Returns the document with the current project's servers added to the user's, which they replace by name."""
    projects = _projects(document)
    folder = next((str(each) for each in _project_folders() if str(each) in projects), str(Path.cwd()))
    project = projects.get(folder, {})
    shared, own = (_servers(each) for each in (document, project))
    if not shared and not own and (others := [name for name, each in projects.items() if _servers(each)]):
        warn(f"{path} has no servers for {folder}. Run toolq in a folder that has some: {first_few(others, 5)}")
    # Claude Code starts a project's servers in the project's folder.
    own = {
        name: {"cwd": folder} | each if isinstance(each, dict) and "command" in each else each
        for name, each in own.items()
    }
    return document | {"mcpServers": shared | own, "disabledMcpServers": project.get("disabledMcpServers")}


def _projects(document: dict[str, Any]) -> dict[str, dict[str, Any]]:
    projects = document.get("projects")
    return (
        {name: each for name, each in projects.items() if isinstance(each, dict)} if isinstance(projects, dict) else {}
    )


def _servers(holder: dict[str, Any]) -> dict[str, Any]:
    return servers if isinstance(servers := holder.get("mcpServers"), dict) else {}


def _project_folders() -> list[Path]:
    """The current folder, and then the root of its git repository, under which Claude Code files a project."""
    here = Path.cwd()
    return [here, *[folder for folder in here.parents if (folder / ".git").exists()][:1]]
