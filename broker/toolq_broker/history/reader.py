"""Answers an operator's questions about calls, for the CLI and the pages alike.

Redis has the open calls, and the end of the audit trail that the history has yet to get. The history has the rest. If
one of the two can't be reached, the answer is what the other holds, with a warning that says so.
"""

import re
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import aclosing
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from toolq_broker.calls import finding
from toolq_broker.calls.record import Record, read_record
from toolq_broker.history import listing, payloads, steps, trail
from toolq_broker.history.settings import URL_VARIABLE, HistoryUrl
from toolq_broker.history.sources import Sources
from toolq_broker.history.story import CallStory, tell
from toolq_broker.operate import audit
from toolq_broker.operate.audit import AuditFilter
from toolq_broker.operate.history import read_report
from toolq_broker.redis.keys import Keys
from toolq_broker.redis.link import Link
from toolq_core.backend import Json
from toolq_core.calls import CallFilter, CallInfo, State
from toolq_core.errors import BrokerUnavailable, UnknownCall, UsageError
from toolq_core.names import RUN_SCRIPT, checked_name

if TYPE_CHECKING:
    from toolq_broker.history.sql.database import Database

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_SAFE_PREFIX = re.compile(r"[0-9a-f]{8}[0-9a-f-]*")
_IDS_NAMED = 5


class AmbiguousId(UsageError):
    """Several calls' ids start with a prefix. `ids` has the first few."""

    def __init__(self, prefix: str, ids: list[str]) -> None:
        super().__init__(f"Several ids start with {prefix}, such as {', '.join(ids)}. Give more of it.")
        self.ids = ids


class CallPage(NamedTuple):
    calls: list[CallInfo]  # the newest first
    next: str | None  # give it as `before` for the next page, if there is one
    warnings: list[str]


class HistoryReader:
    def __init__(self, link: Link | None, url: HistoryUrl | None = None, namespace: str = "") -> None:
        """Without a `url` it uses the one that the registry reports, which has no password.

        With no link, as when the local stack is stopped, it needs the `namespace`, and reads only the history.
        """
        self._link = link
        self._url = url
        self._namespace = (link.keys if link else Keys(namespace)).prefix
        self._database: Database | None = None

    def close(self) -> None:
        if self._database:
            self._database.close()

    async def show(self, id_or_prefix: str) -> CallStory:
        """Raises `UnknownCall` or `AmbiguousId`."""
        sources = await self._sources()
        call_id = await _whole_id(sources, id_or_prefix)
        record = await sources.ask_redis(lambda link: read_record(link, call_id))
        if not (story := tell(call_id, record, await _entries_of(sources, call_id, record))):
            raise UnknownCall(_why_not_found(sources, call_id), call_id=call_id, may_have_run=True)
        if record:
            await sources.ask_redis(lambda link: payloads.add(link, story, record))
        if story.info.tool == RUN_SCRIPT:
            await steps.add(sources, story, record)
        story.warnings += sources.warnings
        return story

    async def find(self, wanted: CallFilter, limit: int = 100, before: str | None = None) -> CallPage:
        """A page of the matching calls. With a history, refused calls are among them."""
        _require_printable(wanted._replace(key=None))
        if before is not None and not (re.fullmatch(r"[0-9]{1,15}:.{1,400}", before) and before.isprintable()):
            raise UsageError(f"{before[:80]!r} doesn't mark a page. Give the `next` of the page before.")
        start = (int(before.partition(":")[0]), before.partition(":")[2]) if before else None
        sources = await self._sources()
        found = await listing.find(sources, wanted, limit + 1, start)
        following = f"{found[limit - 1].created}:{found[limit - 1].id}" if len(found) > limit else None
        return CallPage(found[:limit], following, sources.warnings)

    async def resolve(self, id_or_prefix: str, *, to_act: bool = False) -> str:
        """The whole id of the one call whose id starts so, or else the text as it is. Raises `AmbiguousId`.

        A prefix that is to be acted on must be the first 8 or more characters of a UUID, and every place must have been
        searched. A Celery producer's own ids may well be prefixes of each other.
        """
        if _UUID.fullmatch(id_or_prefix) or (to_act and not _SAFE_PREFIX.fullmatch(id_or_prefix)):
            return id_or_prefix
        if not id_or_prefix.isprintable() or (self._link and await read_record(self._link, id_or_prefix)):
            return id_or_prefix
        sources = await self._sources()
        call_id = await _whole_id(sources, id_or_prefix)
        if to_act and sources.warnings:
            raise UsageError(f"Give the whole id, since a prefix can't be checked now. {sources.warnings[0]}")
        return id_or_prefix if to_act and not _UUID.fullmatch(call_id) else call_id

    async def audit(
        self, wanted: AuditFilter, warn: Callable[[str], object], *, after: str | None = None, follow: bool = False
    ) -> AsyncGenerator[Json, None]:
        """Yields the matching entries and every gap, the oldest first."""
        _require_printable(wanted)
        audit.check_cursor(after)
        sources, bookmark = await self._sources(warn), trail.Bookmark(after)
        if sources.history:
            with sources.using_history():
                async with aclosing(bookmark.read(sources.history, wanted)) as entries:
                    async for entry in entries:
                        if wanted.matches(entry):
                            yield entry
        if not sources.link and follow:
            raise BrokerUnavailable("The trail can't be followed without Redis.")
        if sources.link:
            async with aclosing(
                audit.read(sources.link, after=bookmark.after, since=wanted.since, follow=follow)
            ) as rest:
                async for entry in rest:
                    if wanted.matches(entry):
                        yield entry

    async def _sources(self, warn: Callable[[str], object] | None = None) -> Sources:
        sources, url, outage = Sources(self._link, warn), self._url, None
        try:
            report = await read_report(self._link) if self._link else None
            url = url or (HistoryUrl.parse(report.url) if report else None)
        except BrokerUnavailable as error:
            # A process that lives long, such as Flower, knows where the history was.
            if not (url := url or (self._database.url if self._database else None)):
                raise
            sources.link, outage = None, error
        if url:
            from toolq_broker.history.sql.database import Database
            from toolq_broker.history.sql.stored import StoredHistory

            if not self._database or self._database.url != url:
                self.close()
                self._database = Database(url, writes=False)
            sources.url = url.public
            sources.advice = "" if self._url or url.file else f" If it needs a password, set {URL_VARIABLE}."
            with sources.using_history():
                sources.history = await StoredHistory.open(self._database, self._namespace)
        if not sources.link:
            sources.drop_redis(outage or "No local stack is running.")
        return sources


async def _whole_id(sources: Sources, prefix: str) -> str:
    if _UUID.fullmatch(checked_name("call's id", prefix)):
        return prefix
    ids = set(await sources.ask_history(lambda history: history.ids_starting(prefix, _IDS_NAMED)) or [])
    in_redis = partial(finding.ids_starting, prefix=prefix)
    ids.update(await sources.ask_redis(partial(in_redis, only_open=bool(sources.history))) or [])
    async for entry in sources.uncopied(
        lambda each: each.startswith(prefix) and (len(ids) < _IDS_NAMED or each == prefix)
    ):
        ids.add(entry.get("callId") or entry["id"])
    if not ids and sources.history:  # a record may outlast its entry
        ids.update(await sources.ask_redis(partial(in_redis, only_open=False)) or [])
    if len(ids) > 1 and prefix not in ids:
        raise AmbiguousId(prefix, sorted(ids)[:_IDS_NAMED])
    return min(ids, default=prefix)


def _why_not_found(sources: Sources, call_id: str) -> str:
    if sources.warnings:  # the place that couldn't be searched may have it
        searched = "Redis" if sources.link else "The history"
        return " ".join([f"{searched} has no call {call_id}.", *sources.warnings])
    places = "Neither Redis nor the history has" if sources.history else "There is no"
    return f"{places} call {call_id}: the id is wrong, or the call is no longer kept."


async def _entries_of(sources: Sources, call_id: str, record: Record | None) -> list[Json]:
    stored = await sources.ask_history(lambda history: history.entries_of([call_id])) or []
    start = f"{record.created}-0" if record else "0"
    # Nothing more happens to a completed call.
    until_ms = record.finished + 1000 if record and record.finished and record.state is State.COMPLETED else None
    recent = [entry async for entry in sources.uncopied(lambda each: each == call_id, start, until_ms)]
    # The history may have got some of the recent ones meanwhile.
    return list({(each["time"], each["type"]): audit.with_documents(each) for each in stored + recent}.values())


def _require_printable(values: Iterable[object]) -> None:
    if any(isinstance(value, str) and not value.isprintable() for value in values):
        raise UsageError("A filter must be printable text.")
