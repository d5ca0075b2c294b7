"""The search tool of `discovery: code`, which gives tools as the Python that calls them from a script."""

from toolq_core.apps import is_visible_to
from toolq_core.fleet_catalog import FleetCatalog
from toolq_core.names import RUN_SCRIPT
from toolq_core.ranking import Similarities
from toolq_core.results import text_block
from toolq_core.schemas.signatures import signature
from toolq_core.tools import Tool
from toolq_gateway.exchange import Json

SEARCH = "search_tools"

_USUALLY_FOUND, _MOST_FOUND = 5, 20
_LONGEST_AMONG_OTHERS, _LONGEST_ALONE = 3000, 30_000  # characters of a signature
_ARGUMENTS = {
    "type": "object",
    "properties": {
        "query": {"type": "string", "description": "A few words, a sentence, or one tool's whole name"},
        "limit": {"type": "integer", "minimum": 1, "maximum": _MOST_FOUND, "default": _USUALLY_FOUND},
    },
    "required": ["query"],
}


def search_tool(description: str) -> Json:
    return {
        "name": SEARCH,
        "description": description,
        "inputSchema": _ARGUMENTS,
        "annotations": {"readOnlyHint": True},
    }


def search_tool_beside(run_tool: str) -> Json:
    return search_tool(
        f"Finds tools by what they do, and gives for each the Python that calls it from a script of {run_tool}. "
        "Write a value in the place of each type. A key that is NotRequired may be left out."
    )


def why_unusable(catalog: FleetCatalog, agent: str | None) -> str:
    """For an agent that doesn't have the tool that runs scripts."""
    cause = catalog.refusal(agent, RUN_SCRIPT).message
    return f"No tool can be used yet. This agent has `discovery: code`, which needs {RUN_SCRIPT}. {cause}"


async def search(
    catalog: FleetCatalog, agent: str | None, query: str, limit: object, near: Similarities | None
) -> Json:
    if not catalog.find(agent, RUN_SCRIPT):
        return {"content": [text_block(why_unusable(catalog, agent))], "isError": True}
    if (named := catalog.find(agent, query.strip())) and _is_for_scripts(named):
        return {"content": [text_block(signature(named.name, named.mended_definition, _LONGEST_ALONE))]}
    most = min(limit, _MOST_FOUND) if isinstance(limit, int) and limit > 0 else _USUALLY_FOUND
    found = [tool for tool in await catalog.search(agent, query, most + 1, near) if _is_for_scripts(tool)][:most]
    advice = "Search for the tool's whole name to see more."
    text = "\n\n".join(signature(tool.name, tool.mended_definition, _LONGEST_AMONG_OTHERS, advice) for tool in found)
    return {"content": [text_block(text or "# No tool matches. Try other words.")]}


def _is_for_scripts(tool: Tool) -> bool:
    return tool.name != RUN_SCRIPT and not tool.header_fault and is_visible_to(tool.definition, "model")
