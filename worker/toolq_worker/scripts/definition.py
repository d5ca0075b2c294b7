"""The tool `run` as a model sees it. Tests run what the description claims on the real sandbox."""

from toolq_config.script_settings import ScriptSettings
from toolq_core.backend import Json

MODULES = (
    *("asyncio", "base64", "bisect", "collections", "copy", "csv", "dataclasses", "datetime", "decimal", "functools"),
    *("hashlib", "itertools", "json", "math", "random", "re", "statistics", "time", "typing", "unicodedata"),
)

_DESCRIPTION = """\
Runs a Python script that calls other tools. Use it for many calls, or to filter large results: you get back only the \
script's last expression, as JSON, and what it prints.

import asyncio
replies = await asyncio.gather(*[try_call("mcp__SERVER__TOOL", {{"id": n}}) for n in [1, 2]])
[reply["text"] for reply in replies if not reply["is_error"]]

`await call(name, arguments)` takes a tool's whole name and a dict, and gives {{"text": str, "structured": the \
structured result or None, "is_error": bool}}. A tool's own failure only sets "is_error". A call that is refused or \
cut short raises RuntimeError("CODE: message"). `try_call` raises no such error, and adds "error": None or \
{{"code", "message", "may_have_run"}}, so use it to gather calls of which some may fail.

It is a subset of Python, with top-level await, functions, classes, comprehensions, f-strings, try and match. It has \
no files, network or environment, and no yield, del, async for, method decorators such as @property, subclasses of \
built-in types or exceptions, TypedDict, time.sleep, asyncio.Semaphore or gather(return_exceptions=True). \
Parts of these modules can be imported: {modules}.

A script may make {limits.max_steps} calls, {limits.max_steps_at_once} at once, and can't run scripts. No variable is \
kept for the next one. A failed script undoes nothing: its error lists the calls that ran, so don't repeat those."""


def definition(limits: ScriptSettings) -> Json:
    return {
        "name": "run",
        "description": _DESCRIPTION.format(modules=", ".join(MODULES), limits=limits),
        "inputSchema": {
            "type": "object",
            "properties": {"code": {"type": "string", "description": "The script"}},
            "required": ["code"],
            "additionalProperties": False,
        },
    }
