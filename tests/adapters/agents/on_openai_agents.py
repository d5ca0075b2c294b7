import base64
import json
from contextlib import closing
from itertools import takewhile

from agents import Agent, Model, ModelResponse, Runner, SessionSettings, SQLiteSession, Usage
from openai.types.responses import (
    Response,
    ResponseCompletedEvent,
    ResponseFunctionToolCall,
    ResponseOutputMessage,
    ResponseOutputText,
)

import toolq
from tests.adapters.agents import Seen, Turn


class Scripted(Model):
    def __init__(self, turn):
        self.turn = turn

    async def get_response(self, system_instructions, input, model_settings, tools, *_, **__):
        results = list(takewhile(lambda item: item.get("type") == "function_call_output", reversed(input)))[::-1]
        schemas = {tool.name: tool.params_json_schema for tool in tools}
        calls = [
            ResponseFunctionToolCall(type="function_call", call_id=call_id, name=name, arguments=json.dumps(arguments))
            for call_id, name, arguments in self.turn.ask([seen_in(item["output"]) for item in results], schemas)
        ]
        text = ResponseOutputText(type="output_text", text="One moment." if calls else "Done.", annotations=[])
        words = ResponseOutputMessage(
            id="__fake_id__", type="message", role="assistant", status="completed", content=[text]
        )
        return ModelResponse([words, *calls], Usage(), None)

    async def stream_response(self, *arguments, **options):
        output = (await self.get_response(*arguments, **options)).output
        response = Response.model_construct(id="__fake_id__", output=output, usage=None, status="completed")
        yield ResponseCompletedEvent(type="response.completed", response=response, sequence_number=0)


def seen_in(output):
    if isinstance(output, str):
        return Seen(output, [], None)
    urls = [part["image_url"].removeprefix("data:").split(";base64,") for part in output if "image_url" in part]
    text = "".join(part.get("text", "") for part in output)
    return Seen(text, [(kind, base64.b64decode(data)) for kind, data in urls], None)


async def converse(fleet, turn):
    path = ":memory:" if turn.variant == "in memory" else turn.folder / f"{turn.conversation}.db"
    settings = SessionSettings(limit=1) if turn.is_trimmed else None
    with closing(SQLiteSession(str(turn.conversation), path, session_settings=settings)) as stored:
        session = stored if turn.conversation else None
        if turn.variant == "cleared":
            await session.clear_session()
        given = {"session from context": lambda ctx: ctx.context, "session not run": session}.get(turn.variant)
        tools = await toolq.openai_agents.tools(fleet, session=given, user=turn.user and (lambda ctx: ctx.context))
        agent = Agent("clerk", model=Scripted(turn), tools=tools)
        if turn.variant == "subagent":
            lead = Scripted(Turn(None, None, [[("delegate", {"input": "Pay."})]]))
            agent = Agent("lead", model=lead, tools=[agent.as_tool("delegate", "Hands the work on.")])
        if turn.variant == "handoff":
            agent = Agent("triage", model=Scripted(Turn(None, None, [[("transfer_to_clerk", {})]])), handoffs=[agent])
        options = {"session": None if turn.variant == "session not run" else session, "context": turn.user or session}
        if turn.variant == "streamed":
            done = Runner.run_streamed(agent, turn.prompt or [], **options)
            async for _ in done.stream_events():
                pass
        else:
            done = await Runner.run(agent, turn.prompt or [], **options)
    kept = [getattr(item, "custom_data", None) for item in done.new_items]
    turn.structured += [each["structured_content"] for each in kept if each]
