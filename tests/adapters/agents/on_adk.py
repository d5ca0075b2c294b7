import json
import secrets
import warnings
from dataclasses import replace
from itertools import takewhile
from typing import Any

from google.adk.agents import LlmAgent, RunConfig
from google.adk.apps import App, ResumabilityConfig
from google.adk.models import BaseLlm, LlmResponse
from google.adk.runners import Runner
from google.adk.sessions import InMemorySessionService
from google.adk.sessions.base_session_service import GetSessionConfig
from google.adk.sessions.sqlite_session_service import SqliteSessionService
from google.adk.tools.agent_tool import AgentTool
from google.adk.workflow import Workflow
from google.genai import types

import toolq
from tests.adapters.agents import Seen, Turn


class Scripted(BaseLlm):
    model: str = "scripted"
    turn: Any

    async def generate_content_async(self, llm_request, stream=False):
        news = list(takewhile(lambda content: content.role != "model", reversed(llm_request.contents)))[::-1]
        results = [part.function_response for content in news for part in content.parts if part.function_response]
        self.turn.structured += [value for each in results if isinstance(value := each.response.get("result"), dict)]
        declared = [each for tool in llm_request.config.tools or () for each in tool.function_declarations]
        schemas = {each.name: each.parameters_json_schema for each in declared}
        parts = [
            types.Part(function_call=types.FunctionCall(id=call_id, name=name, args=arguments))
            for call_id, name, arguments in self.turn.ask([seen_in(each) for each in results], schemas)
        ]
        if parts and self.turn.variant == "words first":
            yield LlmResponse(content=types.Content(role="model", parts=[types.Part(text="One moment.")]))
        yield LlmResponse(content=types.Content(role="model", parts=parts or [types.Part(text="Done.")]))


def seen_in(result):
    value = result.response.get("error") or result.response.get("result", "")
    images = [(part.inline_data.mime_type, part.inline_data.data) for part in result.parts or ()]
    return Seen(value if isinstance(value, str) else json.dumps(value), images, "error" in result.response)


def agent_for(fleet, turn):
    def clerk(name, turn, **options):
        tools = toolq.adk.toolset(fleet, user=turn.user and (lambda context: context.user_id))
        return LlmAgent(name=name, model=Scripted(turn=turn), tools=[tools], **options)

    lead = Scripted(turn=Turn(None, None, [[("clerk", {"request": "Pay."})]], unless_seen="Done."))
    match turn.variant:
        case "agent tool":
            return LlmAgent(name="lead", model=lead, tools=[AgentTool(clerk("clerk", turn))])
        case "subagent" | "subagent that starts over":
            return LlmAgent(name="lead", model=lead, sub_agents=[clerk("clerk", turn, mode="single_turn")])
        case "subagent twice":
            lead.turn = Turn(None, None, [[("clerk", {"request": "Pay."})]] * 2, reuses_ids=True)
            if not turn.prompt:
                lead.turn.replies = []
            return LlmAgent(name="lead", model=lead, sub_agents=[clerk("clerk", turn, mode="single_turn")])
        case "handoff":
            triage = Turn(None, None, [[("transfer_to_agent", {"agent_name": "clerk"})]])
            return LlmAgent(name="triage", model=Scripted(turn=triage), sub_agents=[clerk("clerk", turn)])
        case "branches":
            both = tuple(clerk(name, replace(turn, reuses_ids=True)) for name in ("left", "right"))
            return Workflow(name="both", edges=[("START", both, clerk("last", turn=Turn(None, None, [])))])
    return clerk("clerk", turn)


async def converse(fleet, turn):
    warnings.filterwarnings("ignore", r"\[EXPERIMENTAL\]")
    warnings.filterwarnings("ignore", "The `plugins` argument is deprecated")  # AgentTool itself passes it
    is_stored = turn.conversation and turn.variant != "in memory"
    path = str(turn.folder / f"{turn.conversation}.db")
    service = SqliteSessionService(path) if is_stored else InMemorySessionService()
    is_resumable = turn.variant in ("resumable", "subagent", "subagent twice", "branches")
    resumability = ResumabilityConfig(is_resumable=True) if is_resumable else None
    app = App(name="shop", root_agent=agent_for(fleet, turn), resumability_config=resumability)
    run = {"user_id": turn.user or "ann", "session_id": turn.conversation or secrets.token_hex()}
    if turn.prompt:
        run["new_message"] = types.Content(role="user", parts=[types.Part(text=turn.prompt)])
    else:
        run["invocation_id"] = (await service.get_session(app_name="shop", **run)).events[-1].invocation_id
    if turn.is_trimmed:
        run["run_config"] = RunConfig(get_session_config=GetSessionConfig(num_recent_events=0))
    async with Runner(app=app, session_service=service, auto_create_session=True) as runner:
        async for _ in runner.run_async(**run):
            pass
