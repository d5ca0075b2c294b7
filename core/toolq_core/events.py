"""Something that happened in the fleet."""

from typing import Any

import msgspec


class Event(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    """docs/clients.md lists the types, and the fields of each."""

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

    def to_json(self) -> dict[str, Any]:
        return dict(msgspec.to_builtins(self))
