"""Takes the lead if no other registry has it, and then republishes the manifest as the workers' reports change."""

import logging
import secrets
import socket
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version
from typing import NoReturn

import anyio
from msgspec.structs import replace

from toolq_broker.catalog import manifests, publishing, reports
from toolq_broker.partitions.copies import Copier, retention_of
from toolq_broker.redis.link import Link
from toolq_config.loading import Config
from toolq_core.errors import BrokerUnavailable
from toolq_core.fleet import Manifest, Replica, SearchModel
from toolq_core.loops import keep_running
from toolq_core.wakeup import Wakeup
from toolq_registry.manifest import build_manifest
from toolq_registry.pins import Pins
from toolq_registry.rule_warnings import RuleWarnings

log = logging.getLogger("toolq.registry")

_VERSION = version("toolq")
_LEAD_SECONDS = 3.0
_RECHECK_SECONDS = 0.5
_PACE_SECONDS = 0.02


class Publisher:
    def __init__(self, link: Link, config: Config) -> None:
        self.config = config
        self.wakeup = Wakeup()
        self.is_leading = False
        self.on_lead_change: Callable[[], None] = lambda: None
        self.replicas: list[Replica] = []  # the workers' reports, as the leader last read them
        self.search_model: SearchModel | None = None
        self._link = link
        self.id = secrets.token_hex(8)
        self._cache = manifests.CatalogCache(link)
        self._names: dict[str, frozenset[str]] = {}
        self._by = f"registry@{socket.gethostname()}"
        self._copier = Copier(link)
        self._pins = Pins(link, self._by)
        self._rule_warnings = RuleWarnings()

    @property
    def has_published(self) -> bool:
        return bool(self._cache.stamp)

    @property
    def manifest(self) -> Manifest:
        return self._cache.manifest

    async def run(self) -> None:
        try:
            await keep_running("Publishing the tools", self._lead_and_publish)
        finally:
            # If Redis refuses this, the lead runs out by itself.
            with anyio.move_on_after(1, shield=True), suppress(BrokerUnavailable):
                if self.is_leading:
                    await publishing.step_down(self._link, self.id)

    async def _lead_and_publish(self) -> NoReturn:
        while True:
            retention = await retention_of(self._link, self.config.retention)
            leading = await publishing.lead(self._link, self.id, _LEAD_SECONDS, retention)
            if leading != self.is_leading:
                log.info("This registry now publishes" if leading else "Another registry has taken over")
                self.is_leading = leading
                self.on_lead_change()
            if leading:
                await self._publish()
            await anyio.sleep(_PACE_SECONDS)
            await self.wakeup.wait(_RECHECK_SECONDS)

    async def _publish(self) -> None:
        cache = self._cache
        await cache.refresh()
        now, replicas = await reports.read_reports(self._link)
        previous, self.replicas = cache.manifest, replicas
        if not cache.stamp:
            # Redis is new, or restarted empty. Continue from the last generation that readers may have seen.
            previous = Manifest(previous.generation + bool(previous.listed))
        if not await self._cache_names({*previous.digests.values(), *filter(None, (each.digest for each in replicas))}):
            return
        manifest = build_manifest(previous, replicas, self._names, self.config.enabled, self.config.limits, now)
        if not (pinned := await self._pins.apply(manifest.listed, self.config.pinned)):
            return
        listed, pins = pinned
        queues = {name: listing.queue_limits for name, listing in listed.items()} | manifest.unlisted
        stateful = tuple(name for name, limits in queues.items() if limits.has_sessions)
        policy = replace(self.config.policy, pins=pins, stateful=stateful)
        manifest = replace(manifest, listed=listed, policy=policy, version=_VERSION, search=self.search_model)
        manifest = replace(manifest, rule_warnings=self._rule_warnings.about(manifest, cache.lists))
        if manifest.offered != previous.offered:
            manifest = replace(manifest, generation=previous.generation + 1)
        await self._copier.copy(manifest, self.config.retention)  # first, so that what readers see is in force
        if manifest != previous or not cache.stamp:
            changes = manifest.policy.changes_since(previous.policy)
            published = await publishing.publish_tools(
                self._link, self.id, manifest, replaces=cache.stamp, policy_changes=changes, by=self._by
            )
            if published and manifest.generation != previous.generation:
                log.info("Published generation %d", manifest.generation)
            self.wakeup.set()

    async def _cache_names(self, digests: set[str]) -> bool:
        """Caches the tool names in each list. Returns False if a list is gone, which means the reports are stale."""
        self._names = {digest: names for digest, names in self._names.items() if digest in digests}
        for digest in digests - self._names.keys():
            if (tools := await manifests.read_tool_list(self._link, digest)) is None:
                return False
            self._names[digest] = frozenset(tools)
        return True
