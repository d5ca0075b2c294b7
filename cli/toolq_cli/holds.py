"""Tells whoever made a call on the command line that it waits for approval."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from toolq import AsyncCall, State, ToolqError
from toolq_cli.output import say

_POLL_SECONDS = 0.5


def say_how_to_approve(call_id: str, reason: str | None = None) -> None:
    say(f"toolq: the call needs approval: `toolq approve {call_id}`" + (f". {reason}" if reason else ""))


@contextmanager
def telling_if_held(call: AsyncCall) -> Iterator[None]:
    """Watches the call until it leaves the queue, since only a worker can tell whether a rule holds it."""

    async def watch() -> None:
        with suppress(ToolqError):  # whoever waits for the result reports it
            while True:
                await asyncio.sleep(_POLL_SECONDS)
                if (info := await call.info()).state is not State.QUEUED:
                    break
            if info.state is State.HELD and info.held_reason:
                say_how_to_approve(call.id, info.held_reason)

    watching = asyncio.create_task(watch())
    try:
        yield
    finally:
        watching.cancel()
