from pydantic_ai import Agent
from pydantic_ai.capabilities import ProcessHistory
from pydantic_ai.messages import ModelMessagesTypeAdapter, ModelResponse, TextPart, ToolCallPart, ToolReturnPart
from pydantic_ai.models.function import FunctionModel

import toolq
from tests.adapters.agents import Seen


def scripted(turn):
    def reply(messages, info):
        results = [part for part in messages[-1].parts if isinstance(part, ToolReturnPart)]
        turn.structured += [part.content for part in results if isinstance(part.content, dict)]
        schemas = {tool.name: tool.parameters_json_schema for tool in info.function_tools}
        calls = turn.ask([seen_in(part) for part in results], schemas)
        parts = [ToolCallPart(name, arguments, call_id) for call_id, name, arguments in calls]
        return ModelResponse(parts or [TextPart("Done.")])

    return FunctionModel(reply)


def seen_in(part):
    is_error = part.outcome == "failed"
    text = part.content if is_error else part.model_response_str()
    return Seen(text, [(file.media_type, file.data) for file in part.files], is_error)


def trim(messages):
    return messages[-2:] if isinstance(messages[-1].parts[0], ToolReturnPart) else messages[-1:]


async def converse(fleet, turn):
    path = turn.folder / f"{turn.conversation}.json"

    def store(messages):
        draft = path.with_suffix(".draft")
        draft.write_bytes(ModelMessagesTypeAdapter.dump_json(messages))
        draft.replace(path)

    async def save(ctx):
        store(ctx.messages[:-1] if turn.variant == "reply not saved" else ctx.messages)

    agent = Agent(
        scripted(turn),
        toolsets=[
            toolq.pydantic_ai.toolset(fleet, save=save if turn.conversation else None, user=lambda ctx: ctx.deps)
        ],
        capabilities=[ProcessHistory(trim)] if turn.is_trimmed else [],
    )
    history = ModelMessagesTypeAdapter.validate_json(path.read_bytes()) if path.exists() else None
    done = await agent.run(turn.prompt, message_history=history, conversation_id=turn.conversation, deps=turn.user)
    if turn.conversation:
        store(done.all_messages())
