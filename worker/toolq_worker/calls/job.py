"""The state of one call while a worker has it."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable

import anyio
import msgspec

from toolq_broker.delivery.deliveries import Delivery
from toolq_core.calls import State
from toolq_core.errors import ToolqError
from toolq_core.tools import Tool
from toolq_worker.mcp.conversation import Conversation

Recording = Callable[[], Awaitable[State | None]]  # stores what became of a job, and returns the call's state


class HandBack(Exception):
    """This worker won't run the call. `step` returns it to Redis, for another worker or to await approval."""

    def __init__(self, step: Recording) -> None:
        self.step = step


class Job(msgspec.Struct, eq=False):
    """The pool's event loop writes a job, and Celery's thread reads it to send events. So `ended_at` is set last."""

    delivery: Delivery
    owner: asyncio.Task[object]  # the dispatcher's task, which is cancelled only when the worker stops
    scope: anyio.CancelScope = msgspec.field(default_factory=anyio.CancelScope)
    received_at: float = msgspec.field(default_factory=time.time)
    admitting: anyio.CancelScope | None = None  # while it waits for its user's connection
    conversation: Conversation | None = None
    tool: Tool | None = None
    started_at: float | None = None
    abandoned: str | None = None  # why the worker gave the call up
    result_bytes: int = 0
    is_error: bool = False  # its result has `isError`
    state: State | None = None
    shown_arguments: str | None = None  # the start of them, if Flower may show them
    shown_result: str | None = None
    error: ToolqError | None = None
    ended_at: float | None = None
    _joins: deque["Job"] | None = None

    __repr__ = object.__repr__  # which shows no arguments

    def abandon(self, cause: str) -> None:
        """Stops work on the call. If the request was sent, the server is told to cancel it."""
        self.abandoned = cause
        self.scope.cancel()
        if self.admitting:
            self.admitting.cancel()

    def join_when_ended(self, ended: deque["Job"]) -> None:
        """For Celery's thread. If the job ends just then, it may be added twice."""
        self._joins = ended
        if self.ended_at:
            ended.append(self)

    def end(self) -> None:
        self.delivery.arguments, self.delivery.record.arguments = b"", None  # Celery's thread may keep the job a while
        self.ended_at = time.time()
        if self._joins is not None:
            self._joins.append(self)
