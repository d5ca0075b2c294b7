"""The functions that a script gets from toolq: `call`, `try_call` and `asyncio.sleep`."""

import time
from typing import Any

from pydantic_monty import AsyncFunctionSnapshot

from toolq_config.script_settings import ScriptSettings
from toolq_core.calls import milliseconds
from toolq_core.errors import InvalidArguments
from toolq_core.names import LONGEST_NAME
from toolq_core.text import one_line
from toolq_worker.scripts import values
from toolq_worker.scripts.reports import ScriptFailure
from toolq_worker.scripts.state import OpenStep, ScriptState, StepNote


def call(name: object, arguments: object = None, *, timeout: Any = None) -> tuple[object, object, Any]:
    """Only sorts its arguments. It also stands for the function in a script that passes that around."""
    return name, arguments, timeout


def try_call(name: object, arguments: object = None, *, timeout: Any = None) -> tuple[object, object, Any]:
    return name, arguments, timeout


FUNCTIONS = {"call": call, "try_call": try_call}


def begin_step(asked: AsyncFunctionSnapshot, state: ScriptState, limits: ScriptSettings) -> None:
    """Raises `TypeError` for the script to get, or `ScriptFailure` at a limit."""
    function, line = FUNCTIONS[asked.function_name], state.line_at(asked.position.start)
    name, arguments, timeout = function(*asked.args, **asked.kwargs)
    if not isinstance(name, str) or not isinstance(arguments, dict | None):
        raise TypeError(f"{asked.function_name}() takes a tool's name, and a dict of its arguments")
    if len(state.steps) >= limits.max_steps:
        raise ScriptFailure(f"A script may make {limits.max_steps:,} calls (scripts.maxSteps). Split the work.", line)
    _check_room(state, limits, line)
    room = limits.state_bytes - sum(len(step.arguments or "") for step in state.open.values())
    try:
        milliseconds("timeout", timeout)
        document = values.encode(arguments or {}, room)
    except InvalidArguments as error:
        raise TypeError(error.message) from None
    except values.TooBig:
        raise state_too_large(limits, line) from None
    state.steps.append(StepNote(one_line(name, LONGEST_NAME + 1), line, may_have_run=False))
    state.open[len(state.steps)] = OpenStep(asked.call_id, document.decode(), timeout, raises=function is call)


def begin_sleep(asked: AsyncFunctionSnapshot, state: ScriptState, limits: ScriptSettings) -> None:
    """It counts towards `sleepMs` at once, but for the part that another sleep covers."""
    _check_room(state, limits, line := state.line_at(asked.position.start))
    now = time.time()
    until = now + max(0, asked.args[0])
    state.slept += max(0, until - max([now, *state.sleeps.values()]))
    if round(state.slept * 1000) > limits.sleep_ms:
        raise ScriptFailure(f"A script may sleep for {limits.sleep_ms:,.0f} ms in all (scripts.sleepMs).", line)
    state.sleeps[asked.call_id] = until


def state_too_large(limits: ScriptSettings, line: int | None) -> ScriptFailure:
    message = f"The script holds over {limits.state_bytes:,} bytes (scripts.stateBytes). Keep only what it needs."
    return ScriptFailure(message, line)


def _check_room(state: ScriptState, limits: ScriptSettings, line: int) -> None:
    if len(state.open) + len(state.sleeps) >= (most := limits.max_steps_at_once):
        message = f"A script may have {most:,} calls open at once (scripts.maxStepsAtOnce). Gather them in batches."
        raise ScriptFailure(message, line)
