"""The leading registry's work on the history: copying the audit trail into it, pruning it, and reporting on it."""

import importlib
import logging
import math
import time
from contextlib import suppress
from typing import TYPE_CHECKING

import anyio
from msgspec.structs import replace

from toolq_broker.history.copying import TrailCopier
from toolq_broker.history.settings import HistorySettings, HistoryUnavailable, Overtaken
from toolq_broker.operate.history import HistoryReport, read_report, send_report
from toolq_broker.redis.link import Link
from toolq_core.errors import BrokerUnavailable

if TYPE_CHECKING:
    from toolq_broker.history.sql.writing import Writer

log = logging.getLogger("toolq.history")

_PRUNE_SECONDS = 2.0
_RETRY_SECONDS = 1.0
_FINISH_SECONDS = 1.0


class HistoryKeeper:
    def __init__(self, link: Link, registry: str, settings: HistorySettings | None) -> None:
        self.settings = settings
        self._link = link
        self._registry = registry
        self._copier = TrailCopier(link)
        self._writer: Writer | None = None
        self._error: str | None = None
        self._prune_at = -math.inf
        self._retry_at = -math.inf

    async def step(self) -> bool:
        """Does a bounded amount of work, and returns whether more waits. A database's failure doesn't raise."""
        settings = self.settings
        if self._writer and (not settings or settings.url != self._writer.url):
            self.close()
        if not settings:
            await send_report(self._link, self._registry, None)
            return False
        if time.monotonic() < self._retry_at:
            return False
        if not self._writer:
            await self._report(settings)  # now, since the database may be slow to fail
        has_more = False
        try:
            has_more = await self._copy_and_prune(settings)
            self._note(settings, None)
        except Overtaken:
            self.close()
            has_more = True
        except HistoryUnavailable as error:
            self.close()
            self._note(settings, str(error))
            self._retry_at = time.monotonic() + _RETRY_SECONDS
        await self._report(settings)
        return has_more

    async def finish(self) -> None:
        """Copies the last entries, so that the history of a stopped stack is whole. It is quick about it."""
        with anyio.move_on_after(_FINISH_SECONDS, shield=True), suppress(BrokerUnavailable):
            if self._writer:
                self.close()  # its last step may have been cut short
                await self.step()
        self.close()

    def close(self) -> None:
        """The next step starts from what the database holds."""
        writer, self._writer = self._writer, None
        self._copier.close()
        self._copier = TrailCopier(self._link)
        if writer:
            writer.close()

    async def _copy_and_prune(self, settings: HistorySettings) -> bool:
        if not self._writer:
            # In a thread, because SQLAlchemy takes a while to load.
            writing = await anyio.to_thread.run_sync(importlib.import_module, "toolq_broker.history.sql.writing")
            self._writer = await writing.Writer.open(settings.url, self._link.keys.prefix)
        writer = self._writer
        assert writer
        portion = await self._copier.read(writer.fleet.cursor, writer.fleet.recheck_until, writer.fleet.pruned_until)
        if portion.entries:
            await writer.append(portion.entries, portion.cursor, portion.recheck_until)
        if writer.fleet.bytes <= settings.max_bytes and time.monotonic() < self._prune_at:
            return portion.has_more
        has_more = await writer.prune(int(time.time() * 1000) - settings.keep_ms, settings.max_bytes)
        self._prune_at = -math.inf if has_more else time.monotonic() + _PRUNE_SECONDS
        return portion.has_more or has_more

    def _note(self, settings: HistorySettings, error: str | None) -> None:
        if error and error != self._error:
            log.error("The history at %s is down, and will be tried again: %s.", settings.url, error)
        elif self._error and not error:
            log.info("The history is back")
        self._error = error

    async def _report(self, settings: HistorySettings) -> None:
        report = HistoryReport(settings.url.public, settings.keep_ms, settings.max_bytes, error=self._error)
        known = self._writer.fleet if self._writer else await read_report(self._link)
        if known and (not isinstance(known, HistoryReport) or known.url == report.url):
            report = replace(report, cursor=known.cursor, bytes=known.bytes, last_gap=known.last_gap)
        await send_report(self._link, self._registry, report)
