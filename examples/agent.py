"""A Pydantic AI agent with the whole fleet's tools. It needs the extra `pydantic-ai`, and a model's package and API key.

toolq up examples/mcp.json -- python examples/agent.py PROVIDER:MODEL "What time is it in Tokyo?"

If it is killed, run it again with no question. It goes on from its saved messages, and no call has its effect twice.
"""

import asyncio
import sys
from pathlib import Path

from pydantic_ai import Agent, ModelMessagesTypeAdapter

import toolq

MESSAGES = Path("agent-messages.json")


async def save(ctx):
    draft = MESSAGES.with_suffix(".draft")
    draft.write_bytes(ModelMessagesTypeAdapter.dump_json(ctx.messages))
    draft.replace(MESSAGES)


async def ask(model, question=None):
    if question:
        MESSAGES.unlink(missing_ok=True)
    elif not MESSAGES.exists():
        sys.exit("There is no run to resume. Ask a question.")
    history = None if question else ModelMessagesTypeAdapter.validate_json(MESSAGES.read_bytes())
    async with toolq.AsyncClient() as fleet:
        agent = Agent(model, toolsets=[toolq.pydantic_ai.toolset(fleet, save=save)])
        done = await agent.run(question, message_history=history)
    MESSAGES.unlink(missing_ok=True)
    return done.output


if __name__ == "__main__":
    print(asyncio.run(ask(*sys.argv[1:])))
