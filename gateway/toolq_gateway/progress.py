"""A call's progress, for a client that asked for it: the server's own, and in between, what the call waits for."""

import asyncio
import math
from contextlib import suppress

from toolq_broker.calls import waiting
from toolq_core.errors import ToolqError
from toolq_gateway.exchange import Exchange, Json, notification
from toolq_gateway.fleet import Fleet

_SILENCE_SECONDS = 3.0
_REDIS_SECONDS = 1.0
# MCP wants each value above the last. Steps this small leave the server's own values as they are, and no bar moves.
_STEP = 1e-6


class ProgressReports:
    def __init__(self, exchange: Exchange, fleet: Fleet) -> None:
        self._exchange = exchange
        self._fleet = fleet
        self._loop = asyncio.get_running_loop()
        self._sent_at = self._loop.time()
        # Only a timer at first, so that a quick call pays for no task.
        self._telling: asyncio.TimerHandle | asyncio.Task[None] = self._loop.call_later(_SILENCE_SECONDS, self._start)

    def stop(self) -> None:
        self._telling.cancel()

    def pass_on(self, report: Json) -> None:
        """Sends a report of the server's. Its value is raised if one of the gateway's has got there first."""
        self._exchange.total = report.get("total")
        self._send(report["progress"], report.get("message"))

    def _start(self) -> None:
        self._telling = asyncio.create_task(self._tell_while_silent())

    async def _tell_while_silent(self) -> None:
        while True:
            silent_since = self._sent_at
            await asyncio.sleep(silent_since + _SILENCE_SECONDS - self._loop.time())
            if self._sent_at == silent_since:
                reason = await self._reason()
                if reason and self._sent_at == silent_since:
                    self._send(None, reason)
                self._sent_at = self._loop.time()

    async def _reason(self) -> str | None:
        with suppress(TimeoutError, ToolqError):
            if call_id := self._exchange.accepted_id:
                async with asyncio.timeout(_REDIS_SECONDS):
                    return await waiting.describe(self._fleet.link, call_id, self._fleet.manifest)
        return "The gateway waits for Redis."

    def _send(self, value: float | None, message: str | None) -> None:
        exchange, self._sent_at = self._exchange, self._loop.time()
        last, total = exchange.progress, exchange.total
        if value is None or (last is not None and value <= last):
            value = 0.0 if last is None else max(round(last + _STEP, 9), math.nextafter(last, math.inf))
            total = total if total is not None and value <= total else None
        if math.isfinite(value):
            exchange.progress = value
            fields = {"progressToken": exchange.progress_token, "progress": value, "total": total, "message": message}
            params = {name: field for name, field in fields.items() if field is not None}
            exchange.send(notification("notifications/progress", params))
