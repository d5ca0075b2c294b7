"""What the pipeline does for a tool that the config has reshaped."""

from typing import Any

from toolq_config.launch import Launch
from toolq_core.calls import ToolSummary
from toolq_core.errors import InvalidArguments, ToolqError
from toolq_core.plugins import ToolCall
from toolq_core.reshaping import Reshaping
from toolq_core.tools import Tool, name_has_moved
from toolq_core.validation.argument_check import ArgumentCheck


async def complete(call: ToolCall, reshaping: Reshaping, check: ArgumentCheck, launch: Launch) -> dict[str, Any]:
    """Gives the call its defaults and fixed values, and checks the whole against the server's own schema.

    Hooks, approvers and Redis get the call's arguments, so placeholders stay there. It returns what they stand for.
    """
    shown = reshaping.apply(call.arguments, call.agent, call.user)
    whole = shown | {
        name: reshaping.fixed_value(name, call.agent, call.user, launch.variables_of(call.tool.remote_name, name))
        for name in reshaping.hidden
    }
    whole = await check.fit(whole)
    call.arguments = whole | {name: shown[name] for name in reshaping.hidden}
    return {name: whole[name] for name in reshaping.hidden}


def is_as_called(tool: Tool, called: ToolSummary) -> bool:
    """Whether this is the tool that a call was made for, and does the same to its arguments."""
    return (tool.remote_name, tool.summary.shape) == (called.remote_tool_name, called.shape)


def refusal(tool: Tool, called: ToolSummary) -> ToolqError | None:
    """Says why a call can't run on a tool that has been reshaped since, or that another worker shapes differently."""
    if tool.remote_name != called.remote_tool_name:
        return name_has_moved(tool.name)
    # Its caller left those arguments out, and without them the call might reach more than was meant.
    if not set(called.fixed).issubset(tool.summary.fixed):
        return InvalidArguments(f"{tool.name} was called with fixed arguments that its worker's config lacks.")
    return None
