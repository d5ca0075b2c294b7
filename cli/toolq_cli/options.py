"""The options that commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from toolq_core.calls import State, tool_pattern
from toolq_core.names import checked_name

Configs = Annotated[list[Path], Argument(metavar="CONFIG...", help="Config files; later ones win, key by key.")]
RedisUrl = Annotated[str | None, Option(metavar="URL", help="Or TOOLQ_REDIS_URL. By default, the local stack's.")]
GatewayUrl = Annotated[
    str | None, Option("--url", metavar="URL", help="Or TOOLQ_URL. A gateway to use, with the token in TOOLQ_TOKEN.")
]
Namespace = Annotated[str | None, Option(metavar="NAME", help="Or TOOLQ_NAMESPACE. Lets fleets share a Redis.")]
DataDir = Annotated[str | None, Option(metavar="DIR", help="Or TOOLQ_DATA_DIR. Where the local stack keeps its data.")]
DryRun = Annotated[bool, Option("--dry-run", help="Show what it applies to, and change nothing.")]
CallId = Annotated[str, Argument(metavar="ID")]
By = Annotated[str | None, Option(metavar="NAME", help="Who acts, for the audit trail. By default, USER@HOST.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Agent = Annotated[str | None, Option(metavar="NAME")]
ForUser = Annotated[str | None, Option("--user", metavar="NAME", help="The person that the agent acts for.")]
Server = Annotated[str | None, Option(metavar="NAME")]
LogLevel = Annotated[str, Option(envvar="TOOLQ_LOG_LEVEL", metavar="LEVEL", help="debug, info, warning or error.")]
ServerName = Annotated[str, Argument(metavar="SERVER")]
Follow = Annotated[bool, Option("--follow", "-f", help="Go on printing new entries.")]
InState = Annotated[State | None, Option("--state")]
ToolPattern = Annotated[
    str | None,
    Option(
        "--tool", metavar="PATTERN", callback=tool_pattern, help="A public name, or a word in it; * matches anything."
    ),
]
Code = Annotated[str | None, Option("--code", metavar="CODE", help="An error's, such as denied.")]
ToolErrors = Annotated[bool, Option("--tool-errors", help="Only calls whose tool reported its own failure.")]
Since = Annotated[str | None, Option(metavar="WHEN", help="An age such as 90s, 15m, 2h or 1d, or an ISO time.")]


def checked_agent(name: str | None) -> str | None:
    return None if name is None else checked_name("agent", name)
