import asyncio
import base64
import sqlite3
from contextlib import asynccontextmanager, closing
from dataclasses import replace
from itertools import takewhile
from typing import Any

from langchain.agents import create_agent
from langchain.agents.middleware import before_model
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import tool
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.func import entrypoint, task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.runtime import get_runtime
from langgraph.types import RetryPolicy

import toolq
from tests.adapters.agents import Seen, Turn


class Scripted(BaseChatModel):
    turn: Any
    schemas: dict = {}  # noqa: RUF012
    _llm_type = "scripted"

    def bind_tools(self, tools, **_):
        functions = [convert_to_openai_tool(each)["function"] for each in tools]
        return self.model_copy(update={"schemas": {each["name"]: each["parameters"] for each in functions}})

    def _generate(self, messages, *_, **__):
        results = list(takewhile(lambda each: isinstance(each, ToolMessage), reversed(messages)))[::-1]
        self.turn.structured += [each.artifact["structured_content"] for each in results if each.artifact]
        calls = self.turn.ask([seen_in(each) for each in results], self.schemas)
        calls = [{"id": call_id, "name": name, "args": arguments} for call_id, name, arguments in calls]
        return ChatResult(generations=[ChatGeneration(message=AIMessage("" if calls else "Done.", tool_calls=calls))])


def seen_in(message):
    images = [each for each in message.content_blocks if each["type"] == "image"]
    images = [(each["mime_type"], base64.b64decode(each["base64"])) for each in images]
    return Seen(message.text, images, message.status == "error")


class SlowSaver(AsyncSqliteSaver):
    """Falls several steps behind the graph, as one across a network does."""

    async def aput(self, *arguments):
        await asyncio.sleep(0.2)
        return await super().aput(*arguments)

    async def aput_writes(self, *arguments, **options):
        await asyncio.sleep(0.5)
        return await super().aput_writes(*arguments, **options)


@before_model
def trim(state, runtime):
    keep = 2 if isinstance(state["messages"][-1], ToolMessage) else 1
    return {"messages": [RemoveMessage(each.id) for each in state["messages"][:-keep]]}


@asynccontextmanager
async def saver_for(turn):
    path = turn.folder / f"{turn.conversation}.db"
    if turn.conversation is None or turn.variant == "in memory":
        yield turn.conversation and InMemorySaver()
    elif turn.variant == "invoke":
        with closing(sqlite3.connect(path, check_same_thread=False)) as connection:
            yield SqliteSaver(connection)
    else:
        kind = SlowSaver if turn.variant in ("slow saver", "subagent") else AsyncSqliteSaver
        async with kind.from_conn_string(path) as saver:
            yield saver


def with_agent(model, tools, saver):
    return create_agent(model, tools, checkpointer=saver, middleware=[trim] if model.turn.is_trimmed else [])


def with_tool_node(model, tools, saver):
    """Unlike in an agent, a reply's calls share one task."""
    graph = StateGraph(MessagesState)
    graph.add_node("model", lambda state: {"messages": [model.bind_tools(tools).invoke(state["messages"])]})
    graph.add_node("tools", ToolNode(tools))
    graph.add_edge(START, "model").add_conditional_edges("model", tools_condition).add_edge("tools", "model")
    return graph.compile(saver)


def with_one_node(model, tools, saver):
    """The node asks the model and calls the tools, so its reply is never saved, and a resumed run asks again."""
    by_name, script, failures = {each.name: each for each in tools}, model.turn.replies, []

    async def work(state):
        messages, model.turn.replies = state["messages"], script
        while calls := (await model.ainvoke(messages)).tool_calls:
            messages = [await by_name[call["name"]].ainvoke(call) for call in calls]
        if model.turn.variant == "retried node" and not failures:
            failures.append(ConnectionError())
            raise failures[0]

    graph = StateGraph(MessagesState).add_node(work, retry_policy=RetryPolicy(initial_interval=0, jitter=False))
    return graph.add_edge(START, "work").compile(saver)


def with_subagent(model, tools, saver):
    subagent = create_agent(model, tools, checkpointer=False if model.turn.variant == "unsaved subagent" else None)

    @tool
    async def delegate() -> str:
        """Hands the work on."""
        return (await subagent.ainvoke({"messages": [HumanMessage("Pay.")]}))["messages"][-1].text

    lead = Turn(None, None, [[("delegate", {})]], unless_seen="Done.")
    return create_agent(Scripted(turn=lead), [delegate], checkpointer=saver)


def with_branches(model, tools, saver):
    """Two agents get the same messages, and each makes the turn's calls with the same call ids."""
    graph = StateGraph(MessagesState)
    for name in ("left", "right"):
        own = replace(model.turn, reuses_ids=True)
        graph.add_node(name, create_agent(Scripted(turn=own), tools)).add_edge(START, name)
    return graph.compile(saver)


def with_tasks(model, tools, saver):
    """The functional API."""
    by_name = {each.name: each for each in tools}

    @task
    async def use(call):
        return await by_name[call["name"]].ainvoke(call)

    @entrypoint(checkpointer=saver)
    async def work(state):
        messages = state["messages"]
        while calls := (await model.ainvoke(messages)).tool_calls:
            messages = [await use(call) for call in calls]

    return work


GRAPHS = {
    "tasks": with_tasks,
    "tool node": with_tool_node,
    "one node": with_one_node,
    "retried node": with_one_node,
    "subagent": with_subagent,
    "unsaved subagent": with_subagent,
    "branches": with_branches,
}


async def converse(fleet, turn):
    tools = await toolq.langchain.tools(fleet, user=turn.user and (lambda _: get_runtime().context))
    given = turn.prompt and {"messages": [HumanMessage(turn.prompt)]}
    config = {"configurable": {"thread_id": turn.conversation}} if turn.conversation else None
    async with saver_for(turn) as saver:
        graph = GRAPHS.get(turn.variant, with_agent)(Scripted(turn=turn), tools, saver)
        if turn.variant == "invoke":
            await asyncio.to_thread(graph.invoke, given, config, context=turn.user)
        else:
            durability = "exit" if turn.variant == "saved on exit" else None
            await graph.ainvoke(given, config, context=turn.user, durability=durability)
