"""Writes a backup of a fleet, which may be running."""

import asyncio
import sqlite3
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from pathlib import Path
from typing import NoReturn

import msgspec

from toolq_broker.backup import file
from toolq_broker.backup.fleets import BackupSummary, OldFleet, gather, watch_connections
from toolq_broker.backup.kinds import KINDS, SAVED_FIRST, SUMMARY
from toolq_broker.catalog.manifests import CatalogCache
from toolq_broker.partitions import placement
from toolq_broker.redis import server
from toolq_broker.redis.link import Link
from toolq_core.errors import UsageError
from toolq_core.limits import Retention

_MARK_SECONDS = 60


async def back_up(link: Link, path: Path) -> BackupSummary:
    if not await link.command("EXISTS", link.keys.format):
        raise UsageError(f"Redis at {link.address} has no fleet to back up. Check its URL and --namespace.")
    with closing(sqlite3.connect("")) as scratch, file.writing(path) as writer:
        old = OldFleet(link, await placement.in_use(link), CatalogCache(link), scratch)
        check_connections = await watch_connections([*old.links, link.celery])
        await old.catalog.refresh()
        taken_at, was_working = await server.read_time(link) * 1000, await _is_working(old)
        counts, manifest = Counter[str](), old.catalog.manifest
        try:
            async with _keeping_continuations(old):
                for name in dict.fromkeys([*SAVED_FIRST, *KINDS]):
                    async for item in KINDS[name].save(old):
                        writer.add(name, item)
                        counts[name] += 1
        except sqlite3.OperationalError as error:
            raise UsageError(
                f"The backup's temporary file failed: {error}. Set TMPDIR to a folder with room."
            ) from None
        summary = BackupSummary(
            taken_at=taken_at,
            was_working=was_working or await _is_working(old),
            partitions=link.directory.count or None,
            servers=manifest.servers,
            other_servers=sorted(old.servers.difference(manifest.servers)),
            generation=manifest.generation,
            audit=manifest.policy.audit,
            retention=await _read_retention(old),
            counts=counts,
        )
        writer.add(SUMMARY, summary)
        await check_connections()
    return summary


@asynccontextmanager
async def _keeping_continuations(old: OldFleet) -> AsyncIterator[None]:
    """A workflow's next step may be sent after the messages were read. Only the call before it then knows of it."""

    async def mark() -> list[int]:
        return await gather(link.run("backup/keep_continuations", life_ms=_MARK_SECONDS * 1000) for link in old.links)

    async def renew() -> NoReturn:
        while True:
            await asyncio.sleep(_MARK_SECONDS / 6)
            await mark()

    old.began_at = min(await mark())
    renewing = asyncio.create_task(renew())
    try:
        yield
    finally:
        has_failed = not renewing.cancel()
    if has_failed:
        await renewing


async def _is_working(old: OldFleet) -> bool:
    """Whether a worker lives, and some server isn't paused."""
    link = old.link
    pauses = await link.scan("ZSCAN", link.keys.pauses)
    is_paused = all(pauses.get(f"server {name}") == "inf" for name in old.catalog.manifest.servers)
    now_ms = await server.read_time(link) * 1000
    return not is_paused and bool(await link.command("ZCOUNT", link.keys.leases, now_ms, "+inf"))


async def _read_retention(old: OldFleet) -> Retention:
    """On a Cluster, the home and each partition have an equal part of the budget."""
    home = Retention(**msgspec.json.decode(await old.link.command("GET", old.link.keys.retention) or b"{}"))
    return msgspec.structs.replace(home, max_bytes=home.max_bytes * len(old.links))
