"""Something that happened in the fleet."""

from typing import Any

import msgspec


class Event(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    """Something that happened in the fleet, as `fleet.events()` and `call.events()` yield it.

    Every event has an `id`, a `type` and a `time`. The other fields are None unless its type has them.
    docs/clients.md lists the types, and the fields of each.

    Example:
        for event in fleet.events():
            if event.type == "tool_result":
                print(event.tool, event.state, event.run_ms)

    Attributes:
        id: Its position in the stream. Pass it as `after` to resume from there.
        type: What happened, such as `"tool_start"`, `"tool_result"` or `"server_state"`.
        time: When it happened, in seconds since the epoch on Redis's clock.
        call_id: The call that it is about.
        tool: The public name of that call's tool.
        server: The server that it is about.
        agent: The agent that made the call, or that an operator acted on.
        worker: The worker that runs the call or the server.
        state: The call's final state in a `tool_result`, or the server's new state in a `server_state`.
        code: The error code of a call that ended without a result.
        level: The level of a `tool_log`.
        message: The text of a progress report or a log entry, a server's error, or an operator's reason.
        attempt: Which attempt a `tool_start` begins, counting from 1.
        run_ms: How long the call ran, in milliseconds.
        progress: How far the tool has got, in its own units.
        total: The value of `progress` at which the tool will be done, if it says.
        generation: The new generation, in a `tools_changed` or a `skills_changed`.
        by: The operator who acted.
        user: The user that the call was made for, or whose login or secret it is about.
        is_error: True in the `tool_result` of a call whose tool reported its own failure.
    """

    id: str
    type: str
    time: float
    call_id: str | None = None
    tool: str | None = None
    server: str | None = None
    agent: str | None = None
    worker: str | None = None
    state: str | None = None
    code: str | None = None
    level: str | None = None
    message: str | None = None
    attempt: int | None = None
    run_ms: int | None = None
    progress: float | None = None
    total: float | None = None
    generation: int | None = None
    by: str | None = None
    user: str | None = None
    is_error: bool | None = None

    def to_json(self) -> dict[str, Any]:
        """Returns the event as a JSON-ready dict, with camelCase keys and without the fields that are None."""
        return dict(msgspec.to_builtins(self))
