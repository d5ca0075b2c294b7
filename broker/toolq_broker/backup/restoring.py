"""Loads a backup into an empty Redis or Cluster.

The key `restoring` is written first and deleted last. While it is there, no other process connects, and another
restore may delete all that this one has written.
"""

import secrets
from collections.abc import Iterator
from contextlib import aclosing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import msgspec

from toolq_broker.backup import file, paging
from toolq_broker.backup.calls import SavedCall
from toolq_broker.backup.fleets import BackupSummary, NewFleet, gather, watch_connections
from toolq_broker.backup.kinds import KINDS, SUMMARY
from toolq_broker.backup.values import COPIED, SavedValue
from toolq_broker.partitions import copies, placement
from toolq_broker.redis.address import Address
from toolq_broker.redis.keys import Key
from toolq_broker.redis.link import Link
from toolq_core.errors import BrokerUnavailable, UsageError

_OUTAGE_SECONDS = 30


class CheckedBackup(NamedTuple):
    reader: file.BackupReader
    summary: BackupSummary
    was_stopped: bool


@contextmanager
def checked(path: Path, *, was_stopped: bool) -> Iterator[CheckedBackup]:
    """`was_stopped` is the operator's word that the old fleet has run no call since the backup began."""
    with file.reading(path, [SUMMARY, *KINDS]) as reader:
        [[summary]] = reader.read(SUMMARY, BackupSummary)
        if was_stopped and summary.was_working:
            raise UsageError(
                f"Workers were running when {path} was taken, so its open calls may have run since. "
                "Leave out --stopped, or stop the old fleet and take another backup."
            )
        yield CheckedBackup(reader, summary, was_stopped)


async def restore(address: Address, backup: CheckedBackup, *, partitions: int | None, by: str) -> dict[str, int]:
    """Returns how many of the open calls are still `open`, were `interrupted`, and were `refused`."""
    async with aclosing(Link(replace(address, is_for_restore=True), outage_timeout=_OUTAGE_SECONDS)) as link:
        is_cluster = await placement.is_cluster(link)
        if not is_cluster and partitions not in (None, 1):
            raise UsageError(f"Redis at {address} isn't a Cluster, so it has one partition. Leave out --partitions.")
        if not link.celery and _has_celerys_work(backup.reader):
            raise UsageError(
                "The backup has Celery's tasks or chords, and Celery can't use a Cluster. "
                "Set TOOLQ_CELERY_URL to a plain Redis."
            )
        count = (partitions or backup.summary.partitions or placement.DEFAULT_COUNT) if is_cluster else 0
        new = NewFleet(link, backup.summary, backup.was_stopped, secrets.token_hex(12))
        await _claim(new, count)
        try:
            await _load(new, backup.reader, count, by)
        except BrokerUnavailable as error:
            is_full = "OOM" in error.message
            cause = "Redis is out of memory. Raise its maxmemory." if is_full else error.message
            raise BrokerUnavailable(f"The restore is unfinished, and can be run again. {cause}") from None
        return new.verdicts


def _has_celerys_work(reader: file.BackupReader) -> bool:
    calls = (call for kind in ("messages", "calls") for some in reader.read(kind, SavedCall) for call in some)
    values = (value for some in reader.read("values", SavedValue) for value in some)
    return any(COPIED[value.key].place == "celery" for value in values) or any(
        call.fields.get("is_task") for call in calls
    )


def _all_partitions(link: Link, count: int) -> list[Link]:
    link.directory.count = count
    return [link.to_partition(number) for number in range(count)]


def _own_prefix(link: Link) -> Key:
    return Key(link.keys.format.removesuffix("format"))


async def _claim(new: NewFleet, count: int) -> None:
    """Refuses a Redis that has anything of a fleet, and empties one that has an unfinished restore."""
    home, keys = new.link, new.link.keys
    is_unfinished = await home.command("SET", keys.restoring, new.token, "XX")
    if is_unfinished:
        for link in (*_all_partitions(home, int(await home.command("GET", keys.partitions) or 0)), home):
            await _empty(link)
    for link in (*_all_partitions(home, count), *[home] * (not is_unfinished)):
        async for _ in paging.names_under(link, _own_prefix(link)):
            raise UsageError(
                f"Redis at {home.address} already has a fleet's data, and a restore needs an empty place. "
                "Give another --redis, --namespace or --data-dir, and start the fleet only after the restore."
            )
    await home.command("SET", keys.restoring, new.token)


async def _empty(link: Link) -> None:
    prefix, keys = _own_prefix(link), link.keys
    if link.partition is not None:
        await link.command("DEL", keys.restoring)  # which stops the other restore, if that still runs
    async for suffixes in paging.names_under(link, prefix):
        names = [name for suffix in suffixes if (name := prefix + suffix) != keys.restoring]
        outcomes = [keys.outcome + name.removeprefix(keys.record) for name in names if name.startswith(keys.record)]
        await link.command("UNLINK", keys.absent, *outcomes, *names)


async def _load(new: NewFleet, reader: file.BackupReader, count: int, by: str) -> None:
    home, summary = new.link, new.summary
    new.partitions = _all_partitions(home, count) or [home]
    links = list(dict.fromkeys([*new.partitions, home]))
    check_connections = await watch_connections([*links, home.celery])
    await placement.settle_count(home, count or None)
    for server in (*summary.servers, *summary.other_servers):
        new.places[server] = await placement.place(home, server, is_stray=server in summary.other_servers)
    await gather(_begin(new, link) for link in links)
    for name, kind in KINDS.items():
        for items in reader.read(name, kind.item_type):
            await kind.load(new, items)
    await copies.copy_pauses(home)
    await gather(link.confirm() for link in links)
    await check_connections()
    for link in links:  # the home is the last
        await new.run(link, "backup/finish", by=by if link is home else None, taken_at=summary.taken_at)


async def _begin(new: NewFleet, link: Link) -> None:
    summary = new.summary
    if link is not new.link:
        await link.command("SET", link.keys.restoring, new.token)
    retention = msgspec.structs.asdict(await copies.retention_of(link, summary.retention))
    await new.run(
        link,
        "backup/begin",
        retention=msgspec.json.encode(retention),
        generation=summary.generation,
        servers="\n".join(name for name in summary.servers if link in (new.link, new.places[name])),
        switches=[f"audit_{name}" for name in ("arguments", "results") if getattr(summary.audit, name)],
    )
