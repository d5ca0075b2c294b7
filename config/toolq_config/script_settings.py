"""The config's `scripts` block."""

from typing import Annotated

from pydantic import Field

from toolq_config.server_settings import Reconnect, ServerSettings
from toolq_config.values import Block, Count, Milliseconds
from toolq_core.limits import MIB, QueueLimits
from toolq_core.risk import Risk


class ScriptSettings(Block):
    """The limits of each script, and of the server that runs them."""

    cpu_ms: Milliseconds = 10_000
    """How long a script may compute, in all."""
    sleep_ms: Milliseconds = 3_600_000
    """How long it may sleep, in all."""
    memory_bytes: Annotated[Count, Field(ge=MIB, le=16_384 * MIB)] = 128 * MIB
    max_steps: Annotated[Count, Field(le=10_000)] = 1000
    """The most calls that a script may make."""
    max_steps_at_once: Annotated[Count, Field(le=1000)] = 100
    """The most calls that it may have begun and not yet had the results of."""
    state_bytes: Annotated[Count, Field(le=64 * MIB)] = 8 * MIB
    """The most that it may hold when it is saved, which is before each step."""
    output_bytes: Annotated[Count, Field(le=64 * MIB)] = MIB
    """The most that it may print and return, together."""
    concurrency: Annotated[Count, Field(le=256)] = 8
    """How many scripts each worker runs at once, each in a process. One that waits for its steps doesn't count."""
    tool_call_timeout_ms: Milliseconds = 60_000
    """How long a script may run. The time in which it sleeps or waits for its steps doesn't count."""
    queue_timeout_ms: Milliseconds = QueueLimits().queue_timeout_ms
    """How long a new script may wait for a worker."""
    max_queued: Count = QueueLimits().max_queued
    risk: Risk = "execute"
    """The risk of the tool `run` itself. Each step is judged by its own tool's."""

    @property
    def server(self) -> "ScriptServerSettings":
        own = self.model_dump(
            by_alias=True, include={"concurrency", "tool_call_timeout_ms", "queue_timeout_ms", "max_queued"}
        )
        # If it can't start, a package or the key is missing, and trying again won't help.
        fixed = {"python": "toolq_worker.scripts.server:server", "reconnect": Reconnect(enabled=False)}
        return ScriptServerSettings.model_validate(own | fixed | {"scripts": self})


class ScriptServerSettings(ServerSettings):
    """The server that a `scripts` block stands for."""

    scripts: ScriptSettings

    @property
    def is_resumable(self) -> bool:
        return True
