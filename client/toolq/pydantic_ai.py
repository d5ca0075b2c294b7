"""The fleet's tools for Pydantic AI."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from toolq._adapters.calls import AnyClient, UserOf, acting_for, call, catalog_of, offers
from toolq._adapters.extras import needs_extra
from toolq._adapters.keys import Place, Run, as_meant, digest, warn_unsaved
from toolq_core.tools import Tool

with needs_extra("pydantic-ai"):
    from pydantic_ai import RunContext
    from pydantic_ai.exceptions import ToolFailed
    from pydantic_ai.messages import (
        BinaryImage,
        ModelResponse,
        RetryPromptPart,
        ToolReturn,
        ToolReturnPart,
        UserPromptPart,
    )
    from pydantic_ai.tools import ToolDefinition
    from pydantic_ai.toolsets import AbstractToolset, ToolsetTool
    from pydantic_core import SchemaValidator, core_schema

__all__ = ["toolset"]

_ANY_OBJECT = SchemaValidator(core_schema.dict_schema(core_schema.str_schema()))  # the worker checks the rest


def toolset(
    fleet: AnyClient, *, save: Callable[[RunContext[Any]], object] | None = None, user: UserOf[RunContext[Any]] = None
) -> AbstractToolset[Any]:
    """Returns the fleet's tools as a Pydantic AI toolset. It reads the catalog at each step of a run.

    Example:
        agent = Agent(model, toolsets=[toolq.pydantic_ai.toolset(fleet, save=save)])

    Args:
        fleet: A `Client` or an `AsyncClient`.
        save: A function, sync or async, that stores `ctx.messages`. It is called before each call of a tool that isn't
            repeatable. To resume, run the agent with those messages as `message_history`, and no prompt.
        user: The person to act for, or a function that finds them from the run's context, such as in `ctx.deps`. By
            default, and if the function returns None, it is the client's user.
    """
    return _PydanticToolset(fleet, save, user)


@dataclass(kw_only=True)
class _PydanticTool(ToolsetTool[Any]):
    tool: Tool


@dataclass(eq=False)
class _PydanticToolset(AbstractToolset[Any]):
    fleet: AnyClient
    save: Callable[[RunContext[Any]], object] | None
    user: UserOf[RunContext[Any]]

    @property
    def id(self) -> str:
        return "toolq"

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        return {
            tool.name: _PydanticTool(
                toolset=self,
                tool_def=ToolDefinition(name=tool.name, description=tool.description, parameters_json_schema=schema),
                max_retries=ctx.max_retries,
                args_validator=_ANY_OBJECT,
                tool=tool,
            )
            for tool, schema in offers(await catalog_of(self.fleet))
        }

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> ToolReturn[Any]:
        assert isinstance(tool, _PydanticTool)
        reply = await call(
            acting_for(self.fleet, self.user, ctx),
            tool.tool,
            tool_args,
            ctx.conversation_id,
            partial(self._locate, ctx, tool.tool_def.parameters_json_schema),
        )
        if reply.is_error:
            raise ToolFailed(reply.text)  # ModelRetry would tell the model to try again
        parts = [reply.value] if reply.text else []
        parts += [BinaryImage(image.data, media_type=image.media_type) for image in reply.images]
        metadata = None if reply.structured is None else {"structured_content": reply.structured}
        return ToolReturn(parts if len(parts) > 1 else parts[0], metadata=metadata)

    async def _locate(self, ctx: RunContext[Any], schema: object) -> Place | None:
        if not (identity := _identity(ctx, schema)):
            warn_unsaved("The call isn't in the model's last reply", "Let the model call this tool itself.")
            return None
        if not self.save:
            warn_unsaved("Pydantic AI saves no messages by itself", "Give toolq.pydantic_ai.toolset a `save` function.")
        elif inspect.isawaitable(saving := self.save(ctx)):
            await saving
        return Place(identity, Run())


def _identity(ctx: RunContext[Any], schema: object) -> object:
    """The time of the part that the model replied to outlives a resume and any trimming. Its message's doesn't."""
    answered, calls, pending = None, [], None
    for message in ctx.messages:
        if isinstance(message, ModelResponse):
            answered, calls, pending = pending or message.timestamp, message.tool_calls, None
            continue
        for part in message.parts:
            if isinstance(part, UserPromptPart | ToolReturnPart | RetryPromptPart):
                pending = part.timestamp
    own = next((each for each in calls if each.tool_call_id == ctx.tool_call_id), None)
    if not own or not answered:
        return None
    asked, alike = as_meant(own.args_as_dict(), schema), [each for each in calls if each.tool_name == own.tool_name]
    equal = [each.tool_call_id for each in alike if digest(as_meant(each.args_as_dict(), schema)) == digest(asked)]
    return [answered.timestamp(), own.tool_name, asked, equal.index(own.tool_call_id)]
