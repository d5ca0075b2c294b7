"""The fleet's tools for Google's Agent Development Kit."""

from functools import partial
from typing import Any

from toolq._adapters.calls import Fleet, Offer, call, catalog_of, is_repeatable_in, offers
from toolq._adapters.extras import needs_extra
from toolq._adapters.keys import Place, run_of, warn_unsaved
from toolq_core.tools import Catalog

with needs_extra("adk"):
    from google.adk.agents.readonly_context import ReadonlyContext
    from google.adk.events.event import Event
    from google.adk.sessions.in_memory_session_service import InMemorySessionService
    from google.adk.tools.base_tool import BaseTool
    from google.adk.tools.base_toolset import BaseToolset, ToolPredicate
    from google.adk.tools.tool_context import ToolContext
    from google.genai import types

__all__ = ["toolset"]


def toolset(fleet: Fleet, *, tool_filter: ToolPredicate | list[str] | None = None) -> BaseToolset:
    """Returns the fleet's tools as an ADK toolset. It reads the catalog at each invocation.

    Example:
        agent = LlmAgent(name="support", model=model, tools=[toolq.adk.toolset(fleet)])

    Args:
        fleet: A `Client` or an `AsyncClient`. Closing the toolset leaves it open.
        tool_filter: The names of the tools to offer, or a predicate. By default all are offered.
    """
    return _FleetToolset(fleet, tool_filter)


class _FleetToolset(BaseToolset):
    def __init__(self, fleet: Fleet, tool_filter: ToolPredicate | list[str] | None) -> None:
        super().__init__(tool_filter=tool_filter)
        self._fleet = fleet

    async def get_tools(self, readonly_context: ReadonlyContext | None = None) -> list[BaseTool]:
        catalog = await catalog_of(self._fleet)
        every = [_FleetTool(self._fleet, catalog, offer) for offer in offers(catalog)]
        return [tool for tool in every if self._is_tool_selected(tool, readonly_context)]


class _FleetTool(BaseTool):
    def __init__(self, fleet: Fleet, catalog: Catalog, offer: Offer) -> None:
        super().__init__(name=offer.tool.name, description=offer.tool.description)
        self._fleet = fleet
        self._catalog = catalog
        self._tool, self._schema = offer

    def _get_declaration(self) -> types.FunctionDeclaration:
        return types.FunctionDeclaration(
            name=self.name, description=self.description, parameters_json_schema=self._schema
        )

    async def run_async(self, *, args: dict[str, Any], tool_context: ToolContext) -> dict[str, Any]:
        session = tool_context.session
        conversation = f"{session.app_name}/{session.user_id}/{session.id}"
        reply = await call(self._fleet, self._tool, args, conversation, partial(_locate, tool_context, self._catalog))
        if reply.is_error:
            return {"error": reply.text}
        response: dict[str, Any] = {"result": reply.value} if reply.text else {}
        if reply.images:  # ADK moves them to the parts of the FunctionResponse
            response["images"] = [
                types.Part.from_bytes(data=each.data, mime_type=each.media_type) for each in reply.images
            ]
        return response


async def _locate(context: ToolContext, catalog: Catalog) -> Place | None:
    """ADK saves each event before it goes on. A resumed run may leave an unanswered reply, and ask the model again."""
    invocation = context.get_invocation_context()
    if isinstance(invocation.session_service, InMemorySessionService):
        warn_unsaved(
            "The session is in memory, as an AgentTool's always is",
            "Use a session service that has a database, and sub_agents in place of an AgentTool.",
        )
    elif context.branch and not invocation.is_resumable:
        warn_unsaved("An agent on a branch of its own starts over", "Give the App a ResumabilityConfig.")
    events = context.session.events
    settled, found = 0, None
    for index, event in enumerate(events):
        if (event.author, event.branch) != (context.agent_name, context.branch):
            continue  # the order of other agents' events isn't the same after a resume
        calls = event.get_function_calls()
        if own := next((each for each in calls if each.id == context.function_call_id), None):
            equal = [each.id for each in calls if (each.name, each.args) == (own.name, own.args)]
            found = settled, event, [own.name, own.args, equal.index(own.id)]
        elif _is_settled(event, catalog):
            settled = index
    if not found:
        warn_unsaved("The call isn't among the session's events", "Let the model call this tool itself.")
        return None
    settled, reply, asked = found
    window = context.run_config and context.run_config.get_session_config
    if window and window.num_recent_events is not None and window.num_recent_events < len(events) - settled:
        warn_unsaved("A resumed run would load too few events to find this call", "Raise num_recent_events.")
    return Place([context.agent_name, context.branch, events[settled].id, asked], run_of(reply))


def _is_settled(event: Event, catalog: Catalog) -> bool:
    """Whether it is a final answer, or the result of a call that a resumed run wouldn't simply make anew."""
    if responses := event.get_function_responses():
        return not all(is_repeatable_in(catalog, each.name) for each in responses)
    return bool(event.content) and not event.get_function_calls()
