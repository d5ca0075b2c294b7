"""The fleet's tools for Google's Agent Development Kit."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

from toolq._adapters.calls import AnyClient, Offer, UserOf, acting_for, call, catalog_of, offers
from toolq._adapters.extras import needs_extra
from toolq._adapters.keys import Place, as_meant, digest, run_of, warn_unsaved

with needs_extra("adk"):
    from google.adk.agents.readonly_context import ReadonlyContext
    from google.adk.events.event import Event
    from google.adk.sessions.in_memory_session_service import InMemorySessionService
    from google.adk.tools.base_tool import BaseTool
    from google.adk.tools.base_toolset import BaseToolset, ToolPredicate
    from google.adk.tools.tool_context import ToolContext
    from google.genai import types

__all__ = ["toolset"]

_ABORTED = "INVOCATION_ABORTED"  # marks the responses that ADK makes up for the open calls of a cancelled run


def toolset(
    fleet: AnyClient, *, tool_filter: ToolPredicate | list[str] | None = None, user: UserOf[ToolContext] = None
) -> BaseToolset:
    """Returns the fleet's tools as an ADK toolset. It reads the catalog at each invocation.

    Example:
        agent = LlmAgent(name="support", model=model, tools=[toolq.adk.toolset(fleet)])

    Args:
        fleet: A `Client` or an `AsyncClient`. Closing the toolset leaves it open.
        tool_filter: The names of the tools to offer, or a predicate. By default all are offered.
        user: The person to act for, or a function that finds them from the tool's context, such as
            `lambda context: context.user_id`. By default, and if the function returns None, it is the client's user.
    """
    return _AdkToolset(fleet, tool_filter, user)


class _AdkToolset(BaseToolset):
    def __init__(
        self, fleet: AnyClient, tool_filter: ToolPredicate | list[str] | None, user: UserOf[ToolContext]
    ) -> None:
        super().__init__(tool_filter=tool_filter)
        self._fleet = fleet
        self._user = user

    async def get_tools(self, readonly_context: ReadonlyContext | None = None) -> list[BaseTool]:
        every = [_AdkTool(self._fleet, offer, self._user) for offer in offers(await catalog_of(self._fleet))]
        return [tool for tool in every if self._is_tool_selected(tool, readonly_context)]


class _AdkTool(BaseTool):
    def __init__(self, fleet: AnyClient, offer: Offer, user: UserOf[ToolContext]) -> None:
        super().__init__(name=offer.tool.name, description=offer.tool.description)
        self._fleet = fleet
        self._user = user
        self._tool, self._schema = offer

    def _get_declaration(self) -> types.FunctionDeclaration:
        return types.FunctionDeclaration(
            name=self.name, description=self.description, parameters_json_schema=self._schema
        )

    async def run_async(self, *, args: dict[str, Any], tool_context: ToolContext) -> dict[str, Any]:
        session = tool_context.session
        conversation = f"{session.app_name}/{session.user_id}/{session.id}"
        fleet = acting_for(self._fleet, self._user, tool_context)
        reply = await call(fleet, self._tool, args, conversation, partial(_locate, tool_context, self._schema))
        if reply.is_error:
            return {"error": reply.text}
        response: dict[str, Any] = {"result": reply.value} if reply.text else {}
        if reply.images:  # ADK moves them to the parts of the FunctionResponse
            response["images"] = [
                types.Part.from_bytes(data=each.data, mime_type=each.media_type) for each in reply.images
            ]
        return response


async def _locate(context: ToolContext, schema: object) -> Place | None:
    """ADK saves each event before it goes on. A resumed run may leave an unanswered reply, and ask the model again."""
    events = context.session.events
    # The order of other agents' events isn't the same after a resume.
    own = [at for at, each in enumerate(events) if (each.author, each.branch) == (context.agent_name, context.branch)]
    replies = [at for at in own if context.function_call_id in [each.id for each in events[at].get_function_calls()]]
    if not replies:
        warn_unsaved("The call isn't among the session's events", "Let the model call this tool itself.")
        return None
    reply, earlier = events[replies[-1]], [at for at in own if at < replies[-1]]
    asked = next(each for each in reply.get_function_calls() if each.id == context.function_call_id)
    meant = digest([asked.name, as_meant(asked.args, schema)])

    def equal_calls(event: Event) -> list[str | None]:
        calls = event.get_function_calls()
        return [each.id for each in calls if digest([each.name, as_meant(each.args, schema)]) == meant]

    rank = equal_calls(reply).index(asked.id)

    # A resume gives a single-turn agent its input again, and its model starts over. So calls count from there.
    inputs = [at for at, each in enumerate(events) if each.author == "user" and _is_same_node(each, reply)]
    if inputs:
        earlier = [at for at in earlier if _is_same_node(events[at], reply)]
        earlier = [at for at in earlier if events[at].invocation_id == reply.invocation_id]
        start = max((at for at in earlier if events[at].node_info.output_for), default=0)  # where its last job ended
        attempt = max([start, *(at for at in inputs if at < replies[-1])])
        rank += sum(len(equal_calls(events[at])) for at in earlier if at >= attempt)
        point = [reply.invocation_id, reply.node_info.path, events[start].id]
    else:
        preambles = _preambles(events, own)  # any other text is a final answer, and calls count from the last
        start = max((at for at in earlier if at not in preambles and _is_text(events[at])), default=0)
        rank += _count_answered([events[at] for at in earlier if at >= start], equal_calls)
        point = [events[start].id]
    _warn_if_unsaved(context, is_subagent=bool(context.branch or inputs), needed_events=len(events) - start)
    return Place([context.agent_name, context.branch, point, meant, rank], run_of(reply))


def _warn_if_unsaved(context: ToolContext, *, is_subagent: bool, needed_events: int) -> None:
    invocation, window = context.get_invocation_context(), context.run_config and context.run_config.get_session_config
    if isinstance(invocation.session_service, InMemorySessionService):
        warn_unsaved(
            "The session is in memory, as an AgentTool's always is",
            "Use a session service that has a database, and sub_agents in place of an AgentTool.",
        )
    elif is_subagent and not invocation.is_resumable:
        warn_unsaved("A resumed run would start this subagent anew", "Give the App a ResumabilityConfig.")
    elif window and window.num_recent_events is not None and window.num_recent_events < needed_events:
        warn_unsaved("A resumed run would load too few events to find this call", "Raise num_recent_events.")


def _is_same_node(one: Event, other: Event) -> bool:
    return bool(one.node_info.path) and (one.node_info.path, one.branch) == (other.node_info.path, other.branch)


def _count_answered(events: list[Event], equal_calls: Callable[[Event], list[str | None]]) -> int:
    """A response belongs to the last reply before it, since a model may reuse its call ids."""
    count, open_ids = 0, list[str | None]()
    for event in events:
        if event.get_function_calls():
            open_ids = equal_calls(event)
        elif event.error_code != _ABORTED:
            count += sum(each.id in open_ids for each in event.get_function_responses())
    return count


def _preambles(events: list[Event], own: list[int]) -> set[int]:
    """Finds the texts that lead up to a call, such as "One moment." A streaming model sends them as events apart."""
    found: set[int] = set()
    for at, following in reversed(list(pairwise(own))):
        is_one_reply = events[at].invocation_id == events[following].invocation_id
        leads_to_call = following in found or events[following].get_function_calls()
        if is_one_reply and leads_to_call and _is_text(events[at]):
            found.add(at)
    return found


def _is_text(event: Event) -> bool:
    return bool(event.content) and not (event.get_function_calls() or event.get_function_responses())
