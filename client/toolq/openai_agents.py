"""The fleet's tools for the OpenAI Agents SDK."""

import re
import sqlite3
import time
from collections.abc import Callable, Coroutine
from contextlib import closing
from functools import partial
from typing import Any, overload
from weakref import WeakKeyDictionary

from toolq._adapters.calls import AnyClient, Offer, ToolsAtHand, UserOf, acting_for, call, offers, on_thread
from toolq._adapters.extras import needs_extra
from toolq._adapters.keys import Place, Run, as_meant, digest, run_of, warn_unsaved
from toolq._adapters.openai_runs import running_session
from toolq._async_client import AsyncClient
from toolq._sync_client import Client
from toolq_core.tools import Catalog

with needs_extra("openai-agents"):
    import agents
    from agents.tool_context import ToolContext

__all__ = ["tools"]

_SessionOf = agents.Session | Callable[[ToolContext[Any]], agents.Session] | None
_UserOf = UserOf[ToolContext[Any]]
_EVERY_ITEM = 2**31 - 1
_HANDOFF = re.compile(r'\{"assistant": ".*"\}')  # the output that the SDK gives one

# The SDK asks for a call's custom data after the tool has returned.
_custom_data: WeakKeyDictionary[ToolContext[Any], dict[str, Any]] = WeakKeyDictionary()
_sessions: WeakKeyDictionary[Run, agents.Session | None] = WeakKeyDictionary()


@overload
def tools(
    fleet: AsyncClient, *, session: _SessionOf = None, user: _UserOf = None
) -> Coroutine[Any, Any, list[agents.Tool]]: ...
@overload
def tools(fleet: Client, *, session: _SessionOf = None, user: _UserOf = None) -> ToolsAtHand[agents.Tool]: ...
def tools(
    fleet: AnyClient, *, session: _SessionOf = None, user: _UserOf = None
) -> Coroutine[Any, Any, list[agents.Tool]] | list[agents.Tool]:
    """Returns the tools that the fleet now offers, as `FunctionTool`s.

    Example:
        agent = Agent(name="support", tools=await toolq.openai_agents.tools(fleet))
        await Runner.run(agent, "Refund order 17.", session=session)

    Args:
        fleet: With an `AsyncClient`, await this. A `Client` needs no `await`.
        session: The `Session` that the `Runner` gets, or a function that finds it from the tool's context. By default
            the tools look it up in the Runner, which relies on the SDK's internals.
        user: The person to act for, or a function that finds them from the tool's context, such as in `ctx.context`.
            By default, and if the function returns None, it is the client's user.
    """

    def convert(catalog: Catalog) -> list[agents.Tool]:
        return [
            agents.FunctionTool(
                tool.name,
                tool.description,
                schema,
                partial(_invoke, fleet, catalog, Offer(tool, schema), session, user),
                strict_json_schema=False,  # few servers' schemas meet the rules of strict mode
                custom_data_extractor=lambda done: _custom_data.pop(done.tool_context, None),
            )
            for tool, schema in offers(catalog)
        ]

    async def fetch(client: AsyncClient) -> list[agents.Tool]:
        return convert(await client.tools())

    return fetch(fleet) if isinstance(fleet, AsyncClient) else ToolsAtHand(convert(fleet.tools()))


async def _invoke(
    fleet: AnyClient,
    catalog: Catalog,
    offer: Offer,
    session_of: _SessionOf,
    user: _UserOf,
    ctx: ToolContext[Any],
    arguments: str,
) -> object:
    session = session_of(ctx) if callable(session_of) else session_of
    if session is None:
        session = _running_session(ctx)
    group = ctx.run_config and ctx.run_config.group_id
    conversation = (group or run_of(ctx.usage)) if session is None else session.session_id
    locate = partial(_locate, session, ctx, catalog, offer, arguments)
    reply = await call(acting_for(fleet, user, ctx), offer.tool, arguments, conversation, locate)
    if reply.structured is not None:
        _custom_data[ctx] = {"structured_content": reply.structured}
    if not reply.images:
        return reply.text
    urls = [f"data:{image.media_type};base64,{image.base64}" for image in reply.images]
    text = [agents.ToolOutputText(text=reply.text)] if reply.text else []
    return [*text, *(agents.ToolOutputImage(image_url=url) for url in urls)]


def _running_session(ctx: ToolContext[Any]) -> agents.Session | None:
    if (run := run_of(ctx.usage)) not in _sessions:
        _sessions[run] = running_session(ctx.usage)
    return _sessions[run]


async def _locate(
    session: agents.Session | None, ctx: ToolContext[Any], catalog: Catalog, offer: Offer, arguments: str
) -> Place | None:
    """The SDK saves a run's input at its start, and a reply once its tools have answered. Items have no ids."""
    if session is None:
        warn_unsaved("The run has no Session", "Give the Runner one. If it has one, pass it to the tools as `session`.")
        return None
    is_limited = getattr(getattr(session, "session_settings", None), "limit", None) is not None
    items = list(await session.get_items(_EVERY_ITEM if is_limited else None))
    if not items:
        warn_unsaved("The tools' Session is empty", "Give the same one to the Runner.")
        return None
    point, answered = _since_settled(items, catalog)
    database = getattr(session, "db_path", None) if hasattr(session, "sessions_table") else None
    if str(database) == ":memory:":
        warn_unsaved("This SQLiteSession ends with its process", "Give it a db_path.")
        point = [run_of(session).name, point]  # another with the same id and items is another conversation
    elif database:
        point = [await on_thread(partial(_time_of_creation, session)), point]
    asked = digest([offer.tool.name, as_meant(arguments, offer.schema)])
    equal = sum(digest([each["name"], as_meant(each.get("arguments"), offer.schema)]) == asked for each in answered)
    # An agent that is used as a tool shares its parent's usage, so its calls count as part of the parent's step.
    return Place([point, asked], run_of(ctx.usage), equal)


def _time_of_creation(session: Any) -> object:
    """Tells a session from what it was before it was cleared, or before its file was deleted.

    The time is in whole seconds. So that no later session has the same, this returns only once that second is over.
    """
    query = f"SELECT created_at, created_at = CURRENT_TIMESTAMP FROM {session.sessions_table} WHERE session_id = ?"
    with closing(sqlite3.connect(session.db_path)) as database:
        created, is_now = database.execute(query, [session.session_id]).fetchone() or (None, False)
    time.sleep(1.01 - time.time() % 1 if is_now else 0)
    return created


def _since_settled(items: list[Any], catalog: Catalog) -> tuple[list[Any], list[Any]]:
    """Returns the items that no resumed run could add anew, and the fleet's calls that were answered after them.

    A resumed run may add prompts, handoffs and the fleet's calls, in any order. Any other tool may be an agent, whose
    own calls the session doesn't show, so its output is a point to count from.
    """
    calls: dict[str, Any] = {}
    end, answered, is_between_turns = 0, list[Any](), True
    for count, item in enumerate(items, 1):
        match item:
            case {"role": "assistant"}:
                is_between_turns = True  # unless a call follows
            case {"role": "user"} if is_between_turns:
                end, answered, is_between_turns = count, [], False
            case {"role": _} | {"type": "reasoning"}:
                pass
            case {"type": "function_call", "call_id": call_id}:
                calls[call_id], is_between_turns = item, False
            case {"type": "function_call_output", "call_id": call_id} if calls.get(call_id, {}).get("name") in catalog:
                answered.append(calls[call_id])
            case {"type": "function_call_output", "output": str(output)} if _HANDOFF.fullmatch(output):
                pass
            case _:
                end, answered = count, []
    # A session that keeps only its last items may have lost the start of the turn.
    return (items[:end], answered) if end and not is_between_turns else (items, [])
