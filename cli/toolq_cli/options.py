"""The options that commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Configs = Annotated[list[Path], Argument(metavar="CONFIG...", help="Config files; later ones win, key by key.")]
Redis = Annotated[
    str | None, Option("--redis", metavar="URL", help="Or TOOLQ_REDIS_URL. By default, the local stack's.")
]
Namespace = Annotated[str | None, Option(metavar="NAME", help="Or TOOLQ_NAMESPACE. Lets fleets share a Redis.")]
DataDir = Annotated[str | None, Option(metavar="DIR", help="Or TOOLQ_DATA_DIR. Where the local stack keeps its data.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Agent = Annotated[str | None, Option(metavar="NAME")]
Server = Annotated[str | None, Option(metavar="NAME")]
LogLevel = Annotated[str, Option(envvar="TOOLQ_LOG_LEVEL", metavar="LEVEL", help="debug, info, warning or error.")]
