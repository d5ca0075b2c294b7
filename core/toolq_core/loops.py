"""Contains the errors of background work, so that they neither end the process nor fill the log."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVarTuple

import msgspec

from toolq_core.errors import ToolqError, describe, root_cause

log = logging.getLogger("toolq")

Arguments = TypeVarTuple("Arguments")

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.1, 1.0


class OnceAMinute:
    """Keeps a line that is about a lasting trouble from filling the log."""

    def __init__(self) -> None:
        self._quiet_until = -math.inf

    def is_due(self) -> bool:
        """Returns True the first time, and then False for a minute."""
        if is_due := time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + 60
        return is_due


async def keep_running(activity: str, loop: Callable[[*Arguments], Awaitable[object]], *arguments: *Arguments) -> None:
    """Runs `loop` until it returns or is cancelled. Each time that it raises, it is started again after a pause.

    `activity` opens the line in the log, as in "Renewing the lease failed". A loop gets one such line a minute at most.
    Whatever should end the process if it fails at startup has to run before this.
    """
    pause, failures, report = 0.0, 0, OnceAMinute()
    while True:
        started = time.monotonic()
        try:
            await loop(*arguments)
            return
        except Exception as error:
            failures += 1
            if report.is_due():
                _log_failure(activity, root_cause(error), failures)
                failures = 0
        ran_for_a_while = time.monotonic() - started > _LONGEST_PAUSE
        pause = min(2 * pause, _LONGEST_PAUSE) if pause and not ran_for_a_while else _SHORTEST_PAUSE
        await asyncio.sleep(pause)


def silence(done: asyncio.Future[Any]) -> None:
    """A done callback for a future that may never be awaited: asyncio logs any error that nobody has read."""
    if not done.cancelled():
        done.exception()


def _log_failure(activity: str, error: BaseException, failures: int) -> None:
    is_damage = isinstance(error, msgspec.DecodeError)
    cause = f"a value in Redis is damaged ({error})" if is_damage else describe(error)
    times = f" {failures} more times" if failures > 1 else ""
    # Any other error is a bug, and whoever reports it needs the traceback.
    bug = None if is_damage or isinstance(error, ToolqError) else error
    log.error("%s failed%s, and will be tried again: %s", activity, times, cause, exc_info=bug)
