"""What a worker does with calls: take them under its lease, claim them, and finish or release them."""

import asyncio
from dataclasses import dataclass
from typing import NamedTuple

from toolq_broker.calls import encode_facts
from toolq_broker.link import Link
from toolq_core.calls import State
from toolq_core.errors import ToolqError
from toolq_core.tools import Tool


@dataclass(slots=True)
class Delivery:
    """A call in one worker's hands. Once it has passed to another, Redis refuses all of these steps."""

    link: Link
    lease: str
    worker: str
    server: str
    id: str
    turn: int
    earlier_attempts: int
    tool: str
    arguments: bytes
    agent: str | None
    timeout_ms: int | None
    lineage: bytes | None  # its place in a Celery workflow
    has_sequel: bool

    async def claim(self, tool: Tool) -> bool:
        claimed = await self.link.run(
            "claim",
            id=self.id,
            lease=self.lease,
            turn=self.turn,
            worker=self.worker,
            repeatable=int(tool.repeatable),
            facts=encode_facts(tool.facts),
        )
        return bool(claimed)

    def report_progress(self, progress: float, total: float | None, message: str | None) -> asyncio.Future[object]:
        return self.link.run(
            "progress", id=self.id, lease=self.lease, turn=self.turn, progress=progress, total=total, message=message
        )

    async def complete(self, result: bytes) -> State | None:
        return _state(await self.link.run("finish", id=self.id, lease=self.lease, turn=self.turn, result=result))

    async def fail(self, error: ToolqError, tool: Tool | None) -> State | None:
        return _state(
            await self.link.run(
                "finish",
                id=self.id,
                lease=self.lease,
                turn=self.turn,
                worker=self.worker,
                facts=encode_facts(tool.facts) if tool else None,
                code=error.code,
                message=error.message.encode(errors="replace"),
                retry_after=error.retry_after,
                unsent=None if error.may_have_run else 1,
            )
        )

    async def release(self, *, note: str | None = None, to: str | None = None) -> State | None:
        """Hands back a call that didn't reach its server. `note` explains the wait, should it expire."""
        return _state(await self.link.run("release", id=self.id, lease=self.lease, turn=self.turn, note=note, to=to))

    async def abandon(self, cause: str) -> State | None:
        """Gives up on a call that may have reached its server."""
        return _state(await self.link.run("release", id=self.id, lease=self.lease, turn=self.turn, cause=cause))


class Take(NamedTuple):
    more: bool
    deliveries: list[Delivery]
    messages: list[tuple[bytes, int, bytes]]  # Celery messages to adopt: the list, the index, the message


async def take(link: Link, lease: str, worker: str, server: str, count: int) -> Take:
    more, calls, messages = await link.run("take", lease=lease, server=server, count=count)
    deliveries = [
        Delivery(
            link,
            lease,
            worker,
            server,
            call_id.decode(),
            turn,
            attempts,
            tool.decode(),
            arguments,
            agent and agent.decode(),
            timeout_ms,
            lineage,
            bool(has_sequel),
        )
        for call_id, turn, attempts, tool, arguments, agent, timeout_ms, lineage, has_sequel in calls
    ]
    return Take(bool(more), deliveries, messages)


def _state(reply: bytes | None) -> State | None:
    return State(reply.decode()) if reply else None
