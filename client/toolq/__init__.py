"""Run MCP tool calls as durable jobs. This package is all of toolq's public API."""

from toolq._adapters.keys import ResumeWarning
from toolq._async_client import AsyncClient
from toolq._async_session import AsyncSession
from toolq._call import AsyncCall
from toolq._skills import AsyncSkills
from toolq._sync_call import Call
from toolq._sync_client import Client
from toolq._sync_session import Session
from toolq._sync_skills import Skills
from toolq_core.accounts import AccountInfo
from toolq_core.calls import CallInfo, State
from toolq_core.errors import (
    BrokerUnavailable,
    Cancelled,
    Denied,
    Expired,
    Interrupted,
    InvalidArguments,
    KeyConflict,
    LoginRequired,
    Overloaded,
    RateLimited,
    ServerError,
    ServerUnavailable,
    SessionLost,
    SessionRequired,
    Timeout,
    TooLarge,
    ToolqError,
    UnknownCall,
    UnknownSkill,
    UnknownTool,
)
from toolq_core.events import Event
from toolq_core.forecast import Forecast
from toolq_core.plugins import PluginScope, ToolCall, plugin, tool
from toolq_core.results import Result
from toolq_core.skill_catalog import SkillInfo, SkillProvider, SkillRef, SkillSnapshot
from toolq_core.skill_folders import read_skill
from toolq_core.skills import Skill
from toolq_core.tools import Catalog, Tool

__all__ = [
    "AccountInfo",
    "AsyncCall",
    "AsyncClient",
    "AsyncSession",
    "AsyncSkills",
    "BrokerUnavailable",
    "Call",
    "CallInfo",
    "Cancelled",
    "Catalog",
    "Client",
    "Denied",
    "Event",
    "Expired",
    "Forecast",
    "Interrupted",
    "InvalidArguments",
    "KeyConflict",
    "LoginRequired",
    "Overloaded",
    "PluginScope",
    "RateLimited",
    "Result",
    "ResumeWarning",
    "ServerError",
    "ServerUnavailable",
    "Session",
    "SessionLost",
    "SessionRequired",
    "Skill",
    "SkillInfo",
    "SkillProvider",
    "SkillRef",
    "SkillSnapshot",
    "Skills",
    "State",
    "Timeout",
    "TooLarge",
    "Tool",
    "ToolCall",
    "ToolqError",
    "UnknownCall",
    "UnknownSkill",
    "UnknownTool",
    "plugin",
    "read_skill",
    "tool",
]


def __getattr__(name: str) -> object:
    """Each of these modules loads a large library, so it is imported when it is first used."""
    if name in ("adk", "celery", "langchain", "openai_agents", "pydantic_ai"):
        import importlib

        return importlib.import_module(f"toolq.{name}")
    raise AttributeError(f"module 'toolq' has no attribute {name!r}")
