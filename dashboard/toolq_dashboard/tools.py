"""The Fleet tab's list of tools."""

import msgspec

from toolq_core.backend import Json
from toolq_core.fleet_catalog import FleetCatalog
from toolq_core.ranking import Similarities
from toolq_core.text import one_line
from toolq_core.tools import Catalog, Tool
from toolq_dashboard.excerpts import Search, document


def list_tools(current: FleetCatalog, skill_tool: Tool | None, search: Search, near: Similarities | None) -> Json:
    """A search ranks the offered tools just as `toolq tools` does. The withheld ones that match follow them."""
    offered = current.whole.with_tool(skill_tool)
    withheld = Catalog(offered.generation, (tool for name, tool in current.tools.items() if name not in offered), {})
    if search.text.strip():
        found = [tool for each in (offered, withheld) for tool in each.search(search.text, None, similarities=near)]
    else:
        found = sorted([*offered, *withheld], key=lambda tool: tool.name)
    page = search.page_of(found)
    items = [_describe(tool) | {"isWithheld": tool.name in withheld} for tool in page["items"]]
    return page | {"items": items, "all": len(offered) + len(withheld)}


def _describe(tool: Tool) -> Json:
    return {
        "name": tool.name,
        "description": one_line(str(tool.definition.get("description") or "")),
        "risk": tool.risk,
        "riskSource": tool.risk_source,
        "repeatable": tool.repeatable,
        "schema": document(msgspec.json.encode(tool.input_schema)),
    }
