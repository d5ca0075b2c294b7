"""The history's condition, as any machine can read it from Redis, without its database."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

import msgspec

from toolq_broker.operate.audit import START, TrailPlace, places_in
from toolq_broker.redis.link import Link

_BEHIND_SECONDS = 10


class HistoryReport(msgspec.Struct, rename="camel"):
    """What the leading registry says of it."""

    url: str  # without its secrets
    keep_ms: int
    max_bytes: int
    cursor: str = "0"
    bytes: int = 0
    last_gap: int = 0  # when entries last went missing, in milliseconds
    error: str | None = None


class HistoryStatus(HistoryReport):
    """The lag is measured by the reader, so it rises even when no registry reports."""

    lag_entries: int = 0
    lag_seconds: float = 0

    def problem(self) -> tuple[str, str] | None:
        """What is wrong, and what to do about it."""
        lag = f"Entries that wait: {self.lag_entries:,}, the oldest for {self.lag_seconds:,.0f} s."
        if self.error:
            remedy = "Calls go on, and it catches up if it is mended before Redis trims the audit trail."
            return f"The history at {self.url} is down: {self.error}. {lag}", remedy
        if self.lag_seconds >= _BEHIND_SECONDS:
            return (
                f"The history is behind. {lag}",
                "Check that a registry runs, and the load on it and on the database.",
            )
        return None


async def send_report(link: Link, registry: str, report: HistoryReport | None) -> None:
    await link.run("operate/report_history", registry=registry, report=report and msgspec.json.encode(report))


async def read_report(link: Link) -> HistoryReport | None:
    """Returns None if the fleet has no history. A damaged report counts as none, until the registry replaces it."""
    [stored] = await link.command("MGET", link.keys.history)
    with suppress(ValueError):
        return msgspec.json.decode(stored or b"", type=HistoryReport)
    return None


async def read_trail_end(link: Link) -> TrailPlace:
    """The place of the last entry that this partition has written."""
    return TrailPlace(*(await link.run("operate/read_trail_end"))[:2])


async def read_history_status(link: Link, partitions: Sequence[Link]) -> HistoryStatus | None:
    if not (report := await read_report(link)):
        return None
    places = [places_in(report.cursor).get(each.partition, START) for each in partitions]
    asked = (
        each.run("operate/read_trail_end", after=str(place)) for each, place in zip(partitions, places, strict=True)
    )
    status = HistoryStatus(**msgspec.structs.asdict(report))
    for place, (_, last, age_ms) in zip(places, await asyncio.gather(*asked), strict=True):
        status.lag_entries += last - place.number if last >= place.number else last  # Redis has begun a new trail
        status.lag_seconds = max(status.lag_seconds, age_ms / 1000)
    return status
