"""Long computations, which would hold up every call if they ran on the event loop."""

from collections.abc import Callable
from typing import TypeVar

import anyio
from anyio.lowlevel import RunVar

T = TypeVar("T")

_one_at_a_time = RunVar[anyio.CapacityLimiter]("toolq.computing")


async def compute(work: Callable[[], T]) -> T:
    """Runs `work` on a thread. A loop's computations take turns, since several at once would keep the GIL from it."""
    if (limiter := _one_at_a_time.get(None)) is None:
        _one_at_a_time.set(limiter := anyio.CapacityLimiter(1))
    return await anyio.to_thread.run_sync(work, limiter=limiter)
