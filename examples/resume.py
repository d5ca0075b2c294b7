"""Kills a LangGraph agent in the middle of a payment, and resumes it. The model is scripted, so it needs no API key.

It needs the extra `langchain`, and `langgraph-checkpoint-sqlite`:

toolq up examples/shop.yaml -- python examples/resume.py
"""

import multiprocessing
import tempfile
import time
import uuid

from langchain_core.messages import AIMessage, ToolMessage
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

import toolq


def run_agent(database, order, given):
    def model(state):
        if isinstance(last := state["messages"][-1], ToolMessage):
            return {"messages": [AIMessage(f"The shop says: {last.text}")]}
        call = {"id": str(uuid.uuid4()), "name": "mcp__shop__charge", "args": {"order": order, "euros": 40}}
        return {"messages": [AIMessage("", tool_calls=[call])]}

    with toolq.Client() as fleet, SqliteSaver.from_conn_string(database) as saver:
        graph = StateGraph(MessagesState).add_node(model).add_node("tools", ToolNode(toolq.langchain.tools(fleet)))
        graph.add_edge(START, "model").add_conditional_edges("model", tools_condition).add_edge("tools", "model")
        return graph.compile(saver).invoke(given, {"configurable": {"thread_id": order}})["messages"][-1].text


def main(database):
    order = str(uuid.uuid4())
    first = multiprocessing.Process(target=run_agent, args=(database, order, {"messages": "Pay for my order."}))
    first.start()
    with toolq.Client() as fleet:

        def charges():
            return int(fleet.call("mcp__shop__count_charges", {"order": order}).text)

        while first.is_alive() and not charges():
            time.sleep(0.05)
        first.kill()
        first.join()
        print(f"The agent was killed with SIGKILL while it waited for its receipt. Charges: {charges()}")
        print(f"It is resumed in another process. {run_agent(database, order, None)} Charges: {charges()}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(f"{folder}/checkpoints.db")
