"""Finds the `Session` of a run of the OpenAI Agents SDK, which has no public way to show it to a tool.

While a tool runs, its Runner is suspended in a coroutine with the variables `session` and `context_wrapper`. This is
the only place that relies on that. If the SDK changes it, the adapter finds no session and warns, and its tests fail.
"""

import asyncio
from collections.abc import Iterator
from types import FrameType
from typing import Any

_VARIABLES = {"session", "context_wrapper"}


def running_session(usage: object) -> Any:
    """`usage` tells the run from others. An agent that is used as a tool shares it, and its parent's session counts."""
    found = None
    for task in asyncio.all_tasks():
        for frame in _suspended_frames(task):
            if frame.f_globals.get("__name__", "").startswith("agents.") and _has_variables(frame):
                session, context = frame.f_locals.get("session"), frame.f_locals.get("context_wrapper")
                if session is not None and getattr(context, "usage", None) is usage:
                    if not hasattr(context, "tool_call_id"):
                        return session
                    found = session
    return found


def _has_variables(frame: FrameType) -> bool:
    return {*frame.f_code.co_varnames, *frame.f_code.co_cellvars, *frame.f_code.co_freevars} >= _VARIABLES


def _suspended_frames(task: asyncio.Task[Any]) -> Iterator[FrameType]:
    awaited: Any = task.get_coro()
    while frame := getattr(awaited, "cr_frame", None) or getattr(awaited, "gi_frame", None):
        yield frame
        awaited = getattr(awaited, "cr_await", None) or getattr(awaited, "gi_yieldfrom", None)
