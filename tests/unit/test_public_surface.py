import inspect
import subprocess
import sys
from functools import cached_property
from importlib.metadata import metadata
from types import FunctionType

import pytest

import toolq
from toolq_cli.commands import calls
from toolq_core.calls import CallOptions

PAIRS = [
    (toolq.Client, toolq.AsyncClient),
    (toolq.Call, toolq.AsyncCall),
    (toolq.Skills, toolq.AsyncSkills),
    (toolq.Session, toolq.AsyncSession),
]


def public_things():
    yield "celery.app", toolq.celery.app
    yield "celery.signature", toolq.celery.signature
    for name in toolq.__all__:
        yield name, (thing := getattr(toolq, name))
        for member, value in vars(thing).items() if inspect.isclass(thing) else ():
            if member[0] != "_" and isinstance(value, FunctionType | property | cached_property | classmethod):
                yield f"{name}.{member}", getattr(value, "__func__", value)


PUBLIC = dict(public_things())


def parameters(function):
    return inspect.signature(function).parameters


def describe(cls, aspect):
    methods = inspect.getmembers(cls, inspect.isfunction)
    return {name.replace("aclose", "close"): aspect(method) for name, method in methods if name[0] != "_"}


def test_the_public_names():
    assert set(toolq.__all__) == {
        *("AsyncCall", "AsyncClient", "Call", "CallInfo", "Catalog", "Client", "Event", "Result", "State", "Tool"),
        *("PluginScope", "ToolCall", "plugin", "tool"),
        *("AsyncSkills", "Skill", "SkillInfo", "SkillProvider", "SkillRef", "SkillSnapshot", "Skills", "read_skill"),
        *("BrokerUnavailable", "Cancelled", "Denied", "Expired", "Interrupted", "InvalidArguments", "KeyConflict"),
        *("AccountInfo", "LoginRequired"),
        *("Overloaded", "RateLimited", "ServerError", "ServerUnavailable", "Timeout", "TooLarge", "ToolqError"),
        *("UnknownCall", "UnknownSkill", "UnknownTool"),
        *("AsyncSession", "Session", "SessionLost", "SessionRequired"),
        *("Forecast", "ResumeWarning"),
    }


@pytest.mark.parametrize(("sync", "original"), PAIRS)
def test_the_sync_client_has_every_method_of_the_async_one(sync, original):
    assert describe(sync, parameters) == describe(original, parameters)


@pytest.mark.parametrize(("sync", "original"), PAIRS)
def test_the_sync_client_has_the_docstrings_of_the_async_one(sync, original):
    assert describe(sync, inspect.getdoc) == describe(original, inspect.getdoc)


@pytest.mark.parametrize("name", PUBLIC)
def test_a_docstring_is_there_and_names_every_parameter(name):
    thing = PUBLIC[name]
    assert thing.__doc__
    assert not thing.__doc__.startswith(f"{name}("), "a dataclass made this one up"
    if inspect.isfunction(thing):
        assert [each for each in parameters(thing) if each not in ("self", "cls") and each not in thing.__doc__] == []


@pytest.mark.parametrize(
    "method", [toolq.AsyncClient.call, toolq.AsyncClient.submit, toolq.AsyncClient.run, calls.call, calls.run]
)
def test_each_option_of_a_call_is_a_named_parameter(method):
    defaults = {name: parameter.default for name, parameter in parameters(method).items()}
    assert CallOptions(**CallOptions.among(defaults)) == CallOptions()


def test_importing_toolq_loads_neither_celery_nor_the_sdk_nor_a_framework():
    heavy = {"celery", "kombu", "mcp", "pydantic", "agents", "google.adk", "langchain_core", "langgraph", "pydantic_ai"}
    program = f"import sys, toolq; print(*{heavy} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "\n"


@pytest.mark.parametrize(
    ("module", "package", "extra"),
    [
        ("langchain", "langchain_core", "langchain"),
        ("pydantic_ai", "pydantic_ai", "pydantic-ai"),
        ("openai_agents", "agents", "openai-agents"),
        ("adk", "google", "adk"),
    ],
)
def test_an_adapter_without_its_framework_names_its_extra(module, package, extra):
    program = f"import sys, toolq; sys.modules[{package!r}] = None; toolq.{module}"
    error = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr.splitlines()[-1]
    assert error.startswith(f"ModuleNotFoundError: This adapter needs toolq's extra `{extra}`.")
    assert extra in metadata("toolq").get_all("Provides-Extra")
