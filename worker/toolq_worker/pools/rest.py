"""Puts off a connection's routine checks while nobody uses it, so that a thousand idle ones cost no requests."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager


class Rest:
    """A connection that never rests, such as a shared one, makes each check when it is due."""

    def __init__(self, on_caught_up: Callable[[], None]) -> None:
        self.overdue = 0  # the checks that were put off, and must end before the next call is sent
        self._on_caught_up = on_caught_up
        self._awake = asyncio.Event()
        self._awake.set()

    def begin(self) -> None:
        self._awake.clear()

    def end(self) -> None:
        self._awake.set()

    @asynccontextmanager
    async def check(self) -> AsyncIterator[None]:
        """Surrounds a check that has come due. During a rest, it waits for the rest to end."""
        if self._awake.is_set():
            yield
            return
        self.overdue += 1
        await self._awake.wait()
        yield  # a check that raises ends the connection, so it stays overdue
        self.overdue -= 1
        self._on_caught_up()
