"""Tells Redis how each server is doing, and what it wrote to stderr."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import NoReturn

import anyio
from msgspec.structs import replace

from toolq_broker.catalog import reports
from toolq_broker.catalog.reports import ToolList
from toolq_broker.delivery.lease import Lease
from toolq_broker.mcp_clients import changes
from toolq_broker.operate import logs
from toolq_broker.partitions import placement
from toolq_broker.redis.link import Link
from toolq_core.errors import Overloaded
from toolq_core.fleet import Replica, ServerState
from toolq_core.text import printable
from toolq_core.wakeup import Wakeup

log = logging.getLogger("toolq.worker")

ReportSource = Callable[[], tuple[Replica, ToolList | None]]

_LINES_KEPT = 200
# For each server. They go out on the link that calls use, so a flood of them is spread over many reports.
_ANNOUNCEMENTS_KEPT = 10_000
_ANNOUNCEMENTS_AT_ONCE = 100
_LONGEST_LINE = 2000
# What changes in this time goes in one report, however fast a server flaps or logs.
_PACE_SECONDS = 0.05


class Reporter:
    def __init__(self, lease: Lease, worker: str, on_report: Callable[[Link, str, Replica | None], None]) -> None:
        self.sources: dict[str, ReportSource] = {}
        self._link = lease.link
        self._on_report = on_report
        self._lease = lease
        self._worker = worker
        self._wakeup = Wakeup()
        self._changed: set[str] = set()
        self._sent: dict[str, Replica] = {}
        self._sent_as_of = ("", 0)
        self._refused: set[str] = set()  # the servers whose tool lists found no room
        self._announcements: dict[str, dict[tuple[str, str | None], None]] = {}  # by server, oldest first
        self._lines: dict[str, deque[str]] = {}

    def changed(self, server: str) -> None:
        self._changed.add(server)
        self._wakeup.set()

    def logged(self, server: str, text: str) -> None:
        lines = self._lines.setdefault(server, deque(maxlen=_LINES_KEPT))
        lines.append(printable(text.rstrip()[:_LONGEST_LINE]))
        self._wakeup.set()

    def announced(self, server: str, method: str, uri: str | None) -> None:
        if len(waiting := self._announcements.setdefault(server, {})) < _ANNOUNCEMENTS_KEPT:
            waiting[method, uri] = None
            self._wakeup.set()

    async def watched_resources(self, server: str) -> frozenset[str]:
        """The URIs whose updates some gateway wants announced."""
        return await changes.read_watched(self._link, server)

    def check(self) -> None:
        """Under a new lease, or after a reconnect to a Redis that may have lost writes, every report is sent again."""
        if self._sent_as_of != (self._lease.id, self._link.connects):
            self._wakeup.set()
        for server in self._refused:
            self.changed(server)

    async def run(self) -> NoReturn:
        while True:
            await self._wakeup.wait()
            await self.flush()
            await anyio.sleep(_PACE_SECONDS)

    async def flush(self) -> None:
        again = self._sent_as_of != (self._lease.id, self._link.connects)
        self._sent_as_of = (self._lease.id, self._link.connects)
        changed, self._changed = self._changed | (self.sources.keys() if again else set()), set()
        lines, self._lines = self._lines, {}
        announcements = self._take_announcements()
        outcomes = await asyncio.gather(
            *(changes.announce(self._link, server=name, method=method, uri=uri) for name, method, uri in announcements),
            *(logs.write(self._link, name, self._worker, "\n".join(written)) for name, written in lines.items()),
            *(self._report(name, again=again) for name in changed),
            return_exceptions=True,
        )
        if errors := [outcome for outcome in outcomes if isinstance(outcome, BaseException)]:
            # Have the next `check` send the reports again. Lines and announcements aren't worth keeping.
            self._changed |= changed
            self._sent_as_of = ("", 0)
            raise errors[0]

    def _take_announcements(self) -> list[tuple[str, str, str | None]]:
        taken = []
        for server, waiting in list(self._announcements.items()):
            for method, uri in list(islice(waiting, _ANNOUNCEMENTS_AT_ONCE)):
                del waiting[method, uri]
                taken.append((server, method, uri))
            if waiting:
                self._wakeup.set()
            else:
                del self._announcements[server]
        return taken

    async def _report(self, server: str, *, again: bool) -> None:
        # The server must have its partition before a caller can learn of it.
        is_placed = server in self._sent and not again
        partition = await (placement.of_server if is_placed else placement.place)(self._link, server)
        before = self._sent.pop(server, None)
        was_refused = server in self._refused
        self._refused.discard(server)
        if server not in self.sources:
            self._on_report(partition, server, None)
            await reports.withdraw(self._link, self._lease.id, server)
            return
        report, tools = self.sources[server]()
        self._sent[server] = report
        self._on_report(partition, server, report)
        if report == before and not again and not was_refused:
            return
        is_state_change = before is None or (before.state, before.attempt) != (report.state, report.attempt)
        if is_state_change:
            _log(report)
        for problem in set(report.problems) - set(before.problems if before else ()):
            log.warning("%s: %s", server, problem)
        reconnects = max(0, report.reconnects - (before.reconnects if before else 0))
        announce = partial(
            reports.announce, self._link, self._lease.id, is_state_change=is_state_change, new_reconnects=reconnects
        )
        try:
            await announce(report, tools)
        except Overloaded as error:
            self._refused.add(server)
            problem = f"its tool list isn't published: {error.message}"
            if not was_refused:
                log.warning("%s: %s", server, problem)
            # Without a digest, the registry keeps the list that it has published.
            await announce(replace(report, digest=None, last_error=problem, problems=(*report.problems, problem)), None)


def _log(report: Replica) -> None:
    if report.state in (ServerState.BACKOFF, ServerState.DISABLED):
        log.warning("%s: %s (attempt %d): %s", report.server, report.state, report.attempt, report.last_error)
    elif report.state is ServerState.LOGIN_REQUIRED:
        log.warning("%s: %s", report.server, report.last_error)
    else:
        log.info("%s: %s", report.server, report.state)
