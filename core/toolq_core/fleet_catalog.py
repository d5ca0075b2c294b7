"""All of a generation's tools, which of them each agent may use, and why it may not use the others."""

from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from itertools import compress, groupby

from toolq_core.apps import is_visible_to
from toolq_core.computing import compute
from toolq_core.errors import ToolqError
from toolq_core.fleet import Manifest
from toolq_core.names import MAX_LENGTH, could_belong_to
from toolq_core.policy import AgentPolicy, Verdict, withheld_error
from toolq_core.ranking import Index, Similarities
from toolq_core.recent import Recent
from toolq_core.tools import Catalog, Tool, search_index

_MOST_CATALOGS = 8
_MOST_SELECTIONS = 256
_MOST_PARTS = 2048


class FleetCatalog:
    """One generation's tools, the withheld ones among them, under the policy that was published with it.

    A gateway has any number of agents, so nothing is kept by an agent's name. A call asks the policy about its one
    tool. A list or a search uses a *selection*: a byte for each tool, which is 1 if that tool is allowed. Agents with
    the same permissions share a selection. A new one is joined from a part for each server, and agents share a part
    if their permissions on that server are the same, however they differ elsewhere.
    """

    def __init__(self, manifest: Manifest, tools: Iterable[Tool]) -> None:
        self.tools = {tool.name: tool for tool in tools}
        self.manifest = manifest
        self._withheld = {name for listing in manifest.listed.values() for name in listing.withheld}
        offered = (tool for tool in self.tools.values() if tool.name not in self._withheld)
        self.whole = Catalog(manifest.generation, offered, manifest.unavailable)
        self._catalogs: Recent[Catalog] = Recent(_MOST_CATALOGS)
        self._selections: Recent[bytes] = Recent(_MOST_SELECTIONS)
        self._parts: Recent[bytes] = Recent(_MOST_PARTS)

    def find(self, agent: str | None, name: str) -> Tool | None:
        """The tool with this public name, if the agent may use it."""
        tool = None if name in self._withheld else self.tools.get(name)
        return tool if tool and self.manifest.policy.decide(agent, tool).is_allowed else None

    def find_unlisted(self, agent: str | None, name: str) -> Tool | None:
        """A stand-in, if the name could be that of an allowed tool on a server that waits for its first user.

        The call then goes to a worker, which asks its user to log in, or connects and checks it against the real tool.
        """
        tool = self._stand_in(agent, name)
        return tool if tool and self.manifest.policy.decide(agent, tool).is_allowed else None

    def tools_of(self, agent: str | None, *, for_models: bool = False) -> Iterator[Tool]:
        """The tools that the agent may use. `for_models` leaves out those that are only for an MCP App."""
        return compress(self.whole, self._selection_of(agent, for_models))

    async def search(
        self,
        agent: str | None,
        query: str,
        limit: int | None,
        similarities: Similarities | None = None,
        *,
        for_models: bool = True,
    ) -> list[Tool]:
        """Searches the agent's tools, as `tools_of` has them, in an index that all agents share."""
        among = self._selection_of(agent, for_models)
        return await compute(lambda: self._index.search(query, limit, among, similarities))

    def for_agent(self, agent: str | None) -> Catalog:
        """The agent's tools as a `Catalog`, which is large. The few that were asked for last are kept."""
        if self.manifest.policy.agents is None:
            return self.whole
        own = self.manifest.policy.of(agent)

        def build() -> Catalog:
            unavailable = {server: why for server, why in self.whole.unavailable.items() if own.may_reach(server)}
            return Catalog(self.whole.generation, self.tools_of(agent), unavailable)

        return self._catalogs.get(own.permissions, build)

    def explain(self, agent: str | None, tool: Tool) -> Verdict:
        verdict = self.manifest.policy.decide(agent, tool)
        if verdict.is_allowed and tool.name in self._withheld:
            return Verdict(False, f"it is new or has changed, and waits for `toolq accept {tool.server}`")
        return verdict

    def refusal(self, agent: str | None, name: str) -> ToolqError:
        """The error for a name that isn't in the agent's catalog. It reveals no other tool that the agent can't see."""
        policy = self.manifest.policy
        try:
            policy.require_agent(agent)
            if (tool := self._stand_in(agent, name)) and policy.of(agent).may_reach(tool.server):
                policy.require(agent, tool)
            if name not in self.tools:
                return self.for_agent(agent).explain_missing(name)
            policy.require(agent, self.tools[name])
        except ToolqError as error:
            return error
        return withheld_error(name, self.tools[name].server)

    def _stand_in(self, agent: str | None, name: str) -> Tool | None:
        if name in self.tools or len(name) > MAX_LENGTH or not name.isprintable():
            return None
        server = max((each for each in self.manifest.unlisted if could_belong_to(each, name)), key=len, default=None)
        return self.manifest.policy.unlisted_tool(agent, server, name) if server else None

    def _selection_of(self, agent: str | None, for_models: bool) -> bytes:
        own = self.manifest.policy.of(agent)
        return self._selections.get((own.permissions, for_models), partial(self._join_parts, own, for_models))

    def _join_parts(self, own: AgentPolicy, for_models: bool) -> bytes:
        return b"".join(
            self._parts.get((place, own.permissions_on(server), for_models), partial(_select, own, tools, for_models))
            for place, (server, tools) in enumerate(self._by_server)
        )

    @cached_property
    def _by_server(self) -> list[tuple[str, list[Tool]]]:
        return [(server, list(tools)) for server, tools in groupby(self.whole, lambda tool: tool.server)]

    @cached_property
    def _index(self) -> Index[Tool]:
        return search_index(self.whole)


def _select(own: AgentPolicy, tools: list[Tool], for_models: bool) -> bytes:
    return bytes(
        own.decide(tool).is_allowed and (not for_models or is_visible_to(tool.definition, "model")) for tool in tools
    )
