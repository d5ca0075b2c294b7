"""Copies to each partition what its scripts read of the home: the pauses, the policy and the budget."""

import asyncio
import logging
from collections import Counter
from contextlib import aclosing, suppress
from typing import Any

import msgspec
from msgspec.structs import replace

from toolq_broker.catalog import manifests, publishing
from toolq_broker.partitions import placement, quotas
from toolq_broker.redis import server
from toolq_broker.redis.link import Link
from toolq_core.errors import BrokerUnavailable
from toolq_core.fleet import Manifest
from toolq_core.limits import Retention

log = logging.getLogger("toolq.registry")

# The rest is for Redis's own buffers and scripts, for large values on their way in, and for other users of Redis.
_SHARE_OF_MAXMEMORY = 0.5
# A partition that takes longer is probably down. The registry goes on without it, and it catches up when it is back.
_WAIT_SECONDS = 1.0
_CATCHING_UP_SECONDS = 2.0  # well within a lease's life


async def copy_pauses(link: Link, of_server: str | None = None) -> None:
    """Returns once this server's partition, or with none every partition, has the home's pauses."""
    links = [await placement.of_server(link, of_server)] if of_server else await placement.in_use(link)
    if partitions := [each for each in links if each.partition is not None]:
        pauses = await _read_pauses(link)
        await asyncio.gather(*(each.run("partitions/copy", **pauses) for each in partitions))


async def catch_up(link: Link) -> None:
    """A partition that was down may have missed a pause, so a worker brings it those before it uses a new connection.

    The home may be down now, and that mustn't stop this partition's calls.
    """
    async with aclosing(link.another()) as own:
        with suppress(BrokerUnavailable, TimeoutError):
            async with asyncio.timeout(_CATCHING_UP_SECONDS):
                await own.run("partitions/copy", **await _read_pauses(link))


async def stand_in(link: Link) -> None:
    """While no registry serves a partition, a worker gives it the home's policy and pauses."""
    now, has_registry, stamp = await asyncio.gather(
        server.read_time(link), manifests.has_registry(link), link.command("HGET", link.keys.policy, "stamp")
    )
    if has_registry:
        return
    fields = await _read_pauses(link)
    stamp, policy = await manifests.read_policy(link.home, unless=(stamp or b"").decode()) or ("", None)
    if stamp and policy:
        staged = await publishing.stage_policy(link, policy, stamp)
        fields |= {"policy_stamp": stamp, "policy_fields": staged, "read_at": now * 1000}
    await link.run("partitions/copy", **fields)


async def retention_of(link: Link, fleets: Retention) -> Retention:
    """A link's part of the budget. The home and the partitions in use share the fleet's, and each node's memory."""
    sharers = [link.home, *map(link.to_partition, set(link.directory.servers.values()))]
    on_node = Counter(link.nodes.master_of(each.tag) for each in sharers)[link.nodes.master_of(link.tag)]
    of_node = int(await server.read_maxmemory(link) * _SHARE_OF_MAXMEMORY / max(1, on_node))
    return replace(fleets, max_bytes=min(fleets.max_bytes // len(sharers), of_node or 2**63))


class Copier:
    """The leading registry's. Each partition is served by a task of its own, so that none holds up another."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._tasks: dict[Link, asyncio.Task[None]] = {}
        self._failing: set[Link] = set()

    async def copy(self, manifest: Manifest, retention: Retention) -> None:
        if not (partitions := (await placement.in_use(self._link))[1:]):
            return
        fields = await _read_pauses(self._link) | {"policy_stamp": publishing.stamp_of(manifest.policy)}
        idle = [each for each in partitions if each not in self._tasks or self._tasks[each].done()]
        self._tasks |= {each: asyncio.create_task(self._copy_to(each, manifest, retention, fields)) for each in idle}
        if idle:
            await asyncio.wait([self._tasks[each] for each in idle], timeout=_WAIT_SECONDS)

    async def wait(self) -> None:
        """Returns once the slow partitions are served too."""
        await asyncio.gather(*self._tasks.values())

    async def _copy_to(self, link: Link, manifest: Manifest, retention: Retention, fields: dict[str, Any]) -> None:
        own = (name for name in manifest.servers if link.directory.servers.get(name) == link.partition)
        fields = fields | {"generation": manifest.generation, "servers": "\n".join(own)}
        try:
            fields["retention"] = msgspec.json.encode(msgspec.structs.asdict(await retention_of(link, retention)))
            if not await link.run("partitions/copy", **fields):
                staged = await publishing.stage_policy(link, manifest.policy, fields["policy_stamp"])
                await link.run("partitions/copy", **fields, policy_fields=staged)
            await quotas.copy_pending(link, manifest.policy)
            self._failing.discard(link)
        except BrokerUnavailable as error:
            if link not in self._failing:
                log.warning("Partition %d lacks the policy, so its calls wait: %s", link.partition, error)
            self._failing.add(link)


async def _read_pauses(link: Link) -> dict[str, Any]:
    """The version is read first. So the pauses are at least that new, and a later copy mends any that were newer."""
    if not (version := int(await link.home.command("GET", link.keys.pauses_version) or 0)):
        # If the home has lost its data, the partitions must lose their pauses too, since nobody could resume those.
        version = (await server.read_time(link.home) - 1) * 1000
        await link.home.command("SET", link.keys.pauses_version, version, "NX")
    pauses = await link.home.command("ZRANGE", link.keys.pauses, 0, -1, "WITHSCORES")
    return {"pauses_version": version, "pauses": [word.decode(errors="replace") for word in pauses]}
