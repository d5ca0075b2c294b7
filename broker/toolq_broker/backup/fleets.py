"""What each kind of data is given: the fleet that is being saved, or the one that is being restored."""

import asyncio
import sqlite3
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import msgspec

from toolq_broker.catalog.manifests import CatalogCache
from toolq_broker.redis import large_values
from toolq_broker.redis.large_values import Parts
from toolq_broker.redis.link import Link
from toolq_core.errors import BrokerUnavailable
from toolq_core.limits import Retention
from toolq_core.policy import Disclosure

T = TypeVar("T")

# What one run of a script retains is forgotten together, so it shouldn't span more than this.
_SPAN_MS = 60_000


class BackupSummary(msgspec.Struct):
    """The one item that a restore reads before it writes anything. Times are in milliseconds."""

    taken_at: int
    was_working: bool  # workers could have run calls while it was taken
    partitions: int | None
    servers: list[str]  # of the catalog
    other_servers: list[str]  # that only calls name
    generation: int
    audit: Disclosure
    retention: Retention
    counts: dict[str, int]  # of the items of each kind


@dataclass
class OldFleet:
    link: Link
    links: list[Link]  # the home, and each partition in use
    catalog: CatalogCache
    scratch: sqlite3.Connection  # a temporary file, in which ids are sorted, so that they needn't fit in memory
    began_at: int = 0  # since then, calls keep the continuations that they have sent
    servers: set[str] = field(default_factory=set)  # a kind adds each one that its items name

    def is_repeatable(self, tool: str) -> bool:
        return tool in self.catalog.current.tools and self.catalog.current.tools[tool].repeatable


@dataclass
class NewFleet:
    link: Link
    summary: BackupSummary
    was_stopped: bool
    token: str
    partitions: list[Link] = field(default_factory=list)  # all of them; on a plain Redis, the home
    places: dict[str, Link] = field(default_factory=dict)  # by server
    verdicts: Counter[str] = field(default_factory=Counter)  # what became of the open calls

    def places_of(self, server: str | None) -> Iterable[Link]:
        """For what belongs to an unknown server, all the partitions that have one."""
        return [self.places[server]] if server in self.places else set(self.places.values()) or self.partitions[:1]

    def run(self, link: Link, script: str, values: dict[str, Parts] | None = None, /, **fields: Any) -> Awaitable[Any]:
        """Runs a script that uses lib/restoring.lua."""
        return large_values.run(link, script, values or {}, token=self.token, **fields)


async def send_by_time(
    items: list[T], time_of: Callable[[T], int | None], send: Callable[[T], Iterable[Awaitable[Any]]]
) -> list[Any]:
    """Sends items in their order, but never those of very different ages together. Returns the replies."""
    replies, sent, first = list[Any](), list[Awaitable[Any]](), 0
    for item in items:
        if abs((time := time_of(item) or first) - first) > _SPAN_MS:
            replies += await gather(sent)
            sent, first = [], time
        sent += send(item)
    return replies + await gather(sent)


async def gather(requests: Iterable[Awaitable[Any]]) -> list[Any]:
    """Raises only once all have ended."""
    replies = await asyncio.gather(*requests, return_exceptions=True)
    if error := next((reply for reply in replies if isinstance(reply, BaseException)), None):
        raise error
    return replies


async def watch_connections(links: Iterable[Link | None]) -> Callable[[], Awaitable[None]]:
    """Returns a check that none has broken since. Redis may have restarted then, and lost writes and SCAN's cursors."""
    watched = list(filter(None, links))

    async def count() -> list[int]:
        await gather(link.command("PING") for link in watched)
        return [link.connects for link in watched]

    async def check() -> None:
        if await count() != at_first:
            raise BrokerUnavailable("The connection to Redis broke meanwhile, so data may be missing. Run it again.")

    at_first = await count()
    return check
