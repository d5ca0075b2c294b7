"""The state of one call while a worker has it."""

import asyncio
import time

import anyio

from toolq_broker.delivery.deliveries import Delivery
from toolq_core.calls import State
from toolq_core.errors import ToolqError
from toolq_core.tools import Tool
from toolq_worker.mcp.conversation import Conversation


class Job:
    """The pool's event loop writes a job, and Celery's thread reads it to send events. So `ended_at` is set last."""

    def __init__(self, delivery: Delivery, owner: asyncio.Task[object]) -> None:
        self.delivery = delivery
        self.owner = owner  # the dispatcher's task, which is cancelled only when the worker stops
        self.scope = anyio.CancelScope()
        self.admitting: anyio.CancelScope | None = None  # while it waits for its user's connection
        self.received_at = time.time()
        self.conversation: Conversation | None = None
        self.tool: Tool | None = None
        self.started_at: float | None = None
        self.abandoned: str | None = None  # why the worker gave the call up
        self.result_bytes = 0
        self.is_error = False  # its result has `isError`
        self.state: State | None = None
        self.shown: dict[str, str] = {}  # the start of its `arguments` and `results`, if Flower may show them
        self.error: ToolqError | None = None
        self.ended_at: float | None = None

    def abandon(self, cause: str) -> None:
        """Stops work on the call. If the request was sent, the server is told to cancel it."""
        self.abandoned = cause
        self.scope.cancel()
        if self.admitting:
            self.admitting.cancel()

    def end(self) -> None:
        self.delivery.arguments, self.delivery.record.arguments = b"", None  # Celery's thread may keep the job a while
        self.ended_at = time.time()
