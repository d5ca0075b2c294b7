"""The tools as one caller sees them: their names, and whether they are listed or found through a search tool."""

import msgspec

from toolq_core.computing import compute
from toolq_core.fleet_catalog import FleetCatalog
from toolq_core.names import RUN_SCRIPT, public_name
from toolq_core.results import text_block
from toolq_core.skill_catalog import SKILL_TOOL
from toolq_core.tools import Tool
from toolq_gateway import code_discovery
from toolq_gateway.exchange import Json
from toolq_gateway.fleet import Fleet
from toolq_gateway.identity import Identity

SEARCH, DESCRIBE, CALL = code_discovery.SEARCH, "describe_tool", "call_tool"

_OWN_TOOLS = {"search": (SEARCH, DESCRIBE, CALL), "code": (SEARCH,)}
_MOST_FOUND = 50
_NAME = {"type": "string", "description": f"A name that {SEARCH} gave"}
_DISCOVERY_TOOLS = [
    {
        "name": SEARCH,
        "description": (
            f"Finds tools by what they do. Follow it with {DESCRIBE} for a tool's arguments, then {CALL}. "
            f"It also names any skills that fit, which the {SKILL_TOOL} tool loads."
        ),
        "inputSchema": {
            "type": "object",
            "properties": {
                "query": {"type": "string", "description": "A few words, or a sentence"},
                "limit": {"type": "integer", "minimum": 1, "maximum": _MOST_FOUND, "default": 10},
            },
            "required": ["query"],
        },
        "annotations": {"readOnlyHint": True},
    },
    {
        "name": DESCRIBE,
        "description": "Gives a tool's full description and the schema of its arguments.",
        "inputSchema": {"type": "object", "properties": {"name": _NAME}, "required": ["name"]},
        "annotations": {"readOnlyHint": True},
    },
    {
        "name": CALL,
        "description": "Calls a tool, and returns its result.",
        "inputSchema": {
            "type": "object",
            "properties": {"name": _NAME, "arguments": {"type": "object"}},
            "required": ["name"],
        },
    },
]


class View:
    """It is made for one request, so making one mustn't cost more with more tools."""

    def __init__(self, catalog: FleetCatalog, caller: Identity) -> None:
        self._agent, self._server = caller.agent, caller.server
        own = catalog.manifest.policy.of(self._agent)
        self._discovery = own.discovery if self._server is None else "list"
        self._has_short_names = own.short_names
        self._catalog = catalog

    def is_discovery_tool(self, name: object) -> bool:
        return name in _OWN_TOOLS.get(self._discovery, ())

    def find(self, name: str) -> Tool | None:
        tool = self._catalog.find(self._agent, self.public_name_of(name))
        return tool if tool and self._offers(tool) and self._name_of(tool) == name else None

    def by_name(self, *, for_models: bool = False) -> dict[str, Tool]:
        allowed = self._catalog.tools_of(self._agent, for_models=for_models)
        return {self._name_of(tool): tool for tool in allowed if self._offers(tool)}

    def definitions(self, *, is_modern: bool, for_models: bool) -> list[Json]:
        if self._discovery == "search":
            return _DISCOVERY_TOOLS
        if self._discovery == "code":
            if not (run := self._catalog.find(self._agent, RUN_SCRIPT)):
                return [code_discovery.search_tool(code_discovery.why_unusable(self._catalog, self._agent))]
            return [code_discovery.search_tool_beside(self._name_of(run)), self._define(run, is_modern)]
        return [self._define(tool, is_modern) for tool in self.by_name(for_models=for_models).values()]

    async def search(self, fleet: Fleet, query: str, limit: object) -> Json:
        measured = await fleet.meter.measure(self._catalog.manifest, query)
        near = measured.of_tools(fleet.catalog.lists)
        if self._discovery == "code":
            return await code_discovery.search(self._catalog, self._agent, query, limit, near)
        most = min(limit, _MOST_FOUND) if isinstance(limit, int) and limit > 0 else 10
        found = await self._catalog.search(self._agent, query, most, near)
        offered = filter(self._offers, found)
        listed = [{"name": self._name_of(tool), "description": tool.description[:300]} for tool in offered]
        snapshot = await fleet.skills.snapshot(self._agent)
        near = measured.of_skills(fleet.skills.cache.lists)
        skills = await compute(lambda: snapshot.search(query, most, for_model=True, similarities=near))
        to_load = [{"name": info.name, "description": info.description[:300]} for info in skills]
        return _as_result({"tools": listed} | ({"skills": to_load} if to_load else {}))

    def describe(self, tool: Tool) -> Json:
        return _as_result(self._define(tool, is_modern=True))

    def public_name_of(self, name: str) -> str:
        if self._server:
            return public_name(self._server, name)
        return f"mcp__{name}" if self._has_short_names else name

    def _offers(self, tool: Tool) -> bool:
        return self._server in (None, tool.server) and not tool.header_fault

    def _name_of(self, tool: Tool) -> str:
        if self._server:
            return tool.short_name
        return tool.name.removeprefix("mcp__") if self._has_short_names else tool.name

    def _define(self, tool: Tool, is_modern: bool) -> Json:
        definition: Json = tool.mended_definition | {"name": self._name_of(tool)}
        if not self._server:
            definition["description"] = tool.description
        definition.pop("execution", None)  # the gateway provides tasks, whatever the server supports
        if not is_modern and definition.get("outputSchema", {}).get("type") != "object":
            definition.pop("outputSchema", None)
        return definition


def _as_result(value: Json) -> Json:
    return {"content": [text_block(msgspec.json.encode(value).decode())], "structuredContent": value}
