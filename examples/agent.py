"""A Pydantic AI agent with the fleet's tools. It needs the extra `pydantic-ai`, and a model's package and API key.

toolq up examples/mcp.json -- python examples/agent.py PROVIDER:MODEL "What time is it in Tokyo?"

If it is killed, run it again with no question. It goes on from its saved messages, and no call has its effect twice.
"""

import sys
from pathlib import Path

from pydantic_ai import Agent, ModelMessagesTypeAdapter

import toolq

MESSAGES = Path("agent-messages.json")


def save(ctx):
    draft = MESSAGES.with_suffix(".draft")
    draft.write_bytes(ModelMessagesTypeAdapter.dump_json(ctx.messages))
    draft.replace(MESSAGES)


def ask(model, question=None):
    if question:
        MESSAGES.unlink(missing_ok=True)
    elif not MESSAGES.exists():
        sys.exit("There is no run to resume. Ask a question.")
    history = None if question else ModelMessagesTypeAdapter.validate_json(MESSAGES.read_bytes())
    with toolq.Client() as fleet:
        agent = Agent(model, toolsets=[toolq.pydantic_ai.toolset(fleet, save=save)])
        answer = agent.run_sync(question, message_history=history).output
    MESSAGES.unlink(missing_ok=True)
    return answer


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    print(ask(*sys.argv[1:]))
