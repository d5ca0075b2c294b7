"""Probes a connection whose server has served nothing for a while, and ends it if the server is broken."""

import time
from collections.abc import Callable
from typing import NoReturn, Protocol

import anyio

from toolq_config.server_settings import HealthCheck
from toolq_core.errors import LoginRequired, describe
from toolq_worker.mcp.interface import Connection, Lost
from toolq_worker.pools.rest import Rest

_TIMEOUT_STEPS = 10


class Workload(Protocol):
    """What may keep a single-threaded server from answering a probe."""

    busy: int  # calls in flight
    listing_seconds: float  # how long the server takes to list its tools
    rest: Rest

    async def until_idle(self) -> None:
        """Returns when no call is in flight."""


class HealthWatch:
    def __init__(
        self, connection: Connection, check: HealthCheck, workload: Workload, on_change: Callable[[], None]
    ) -> None:
        self.is_in_doubt = False  # whether a probe is overdue or was refused
        self._connection = connection
        self._interval = check.interval_ms / 1000
        self._timeout = check.timeout_ms / 1000
        self._workload = workload
        self._on_change = on_change
        self._refusal: str | None = None

    async def run(self) -> NoReturn:
        """Raises `Lost` when the server has failed a probe."""
        while True:
            while (left := self._connection.answered_at + self._interval - time.monotonic()) > 0:  # noqa: ASYNC110
                await anyio.sleep(left)
            self._refusal = None
            async with self._workload.rest.check(), anyio.create_task_group() as tasks:
                tasks.start_soon(self._give_up_in_time)
                await self._probe_until_answered()
                tasks.cancel_scope.cancel()
            self._set_doubt(False)

    async def _probe_until_answered(self) -> None:
        """A refusal may pass, as when a proxy is reloaded. Until it has, calls wait rather than fail."""
        while True:
            try:
                return await self._connection.probe()
            except Exception as error:
                if isinstance(error, LoginRequired) and not self._workload.busy:
                    raise  # this refusal won't pass, and the calls that wait should be told of it
                self._refusal = describe(error)
                self._set_doubt(True)
            await anyio.sleep(self._timeout / 4)

    async def _give_up_in_time(self) -> NoReturn:
        """Raises `Lost` if the server serves nothing for the timeout, with no call in flight.

        A single-threaded server can't answer a probe during a call. So a silent server that has calls is given no new
        ones, and is checked again when they have finished.
        """
        while True:
            answered_at = self._connection.answered_at
            # In steps, so that a stall of this worker, in which it reads no answer, uses up only one of them.
            for _ in range(_TIMEOUT_STEPS):
                await anyio.sleep((self._timeout + self._workload.listing_seconds) / _TIMEOUT_STEPS)
            is_failing = self._connection.answered_at == answered_at
            if is_failing and not self._workload.busy:
                silence = f"it didn't answer a health probe within {self._timeout:g} s"
                raise Lost(f"it refused a health probe: {self._refusal}" if self._refusal else silence)
            self._set_doubt(is_failing)
            if is_failing:
                await self._workload.until_idle()

    def _set_doubt(self, is_in_doubt: bool) -> None:
        if is_in_doubt != self.is_in_doubt:
            self.is_in_doubt = is_in_doubt
            self._on_change()
