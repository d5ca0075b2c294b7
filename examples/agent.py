"""A Pydantic AI agent that gets the whole fleet from one URL. It needs `pydantic-ai` and a model's API key.

toolq up examples/mcp.json -- python examples/agent.py PROVIDER:MODEL "What time is it in Tokyo?"
"""

import asyncio
import os
import sys

from pydantic_ai import Agent
from pydantic_ai.mcp import MCPToolset


async def ask(question, model):
    agent = Agent(model, toolsets=[MCPToolset(os.environ["TOOLQ_GATEWAY_URL"])])
    async with agent:
        return (await agent.run(question)).output


if __name__ == "__main__":
    print(asyncio.run(ask(sys.argv[2], model=sys.argv[1])))
