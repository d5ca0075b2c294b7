"""A caller's copy of the catalog, which follows the registry."""

import asyncio
import time
from collections.abc import AsyncGenerator
from typing import Any

import msgspec

from toolq_broker.calls.listener import Listener
from toolq_broker.calls.rechecks import RECHECK_SECONDS
from toolq_broker.catalog.manifests import CatalogCache, Published
from toolq_broker.partitions import placement
from toolq_broker.redis.link import Link
from toolq_core.errors import BrokerUnavailable
from toolq_core.fleet_catalog import FleetCatalog
from toolq_core.loops import silence

# If a Cluster's home takes longer, its shard may be down, and that mustn't stop the calls on the others.
_HOME_SECONDS = 2.0


class LiveCatalog(CatalogCache):
    def __init__(self, link: Link, listener: Listener) -> None:
        super().__init__(link)
        self._listener = listener
        self._fetching: asyncio.Task[None] | None = None
        self._fetching_since = 0.0
        self._fresh_as_of = (-1, 0.0)

    async def fresh(self, *, recheck: bool = False) -> FleetCatalog:
        """Asks Redis only if a change was announced or a recheck is due. Callers that come together share one fetch."""
        if recheck and self._fetching:
            await asyncio.wait([self._fetching])  # it may have begun before the change that the caller expects
        changes, good_until = self._fresh_as_of
        if recheck or changes != self._listener.catalog_changes or time.monotonic() > good_until:
            if self._fetching is None:
                self._fetching, self._fetching_since = asyncio.create_task(self._fetch()), time.monotonic()
                self._fetching.add_done_callback(silence)
            fetching = self._fetching
            if self.link.tag and self.stamp and not recheck and changes == self._listener.catalog_changes:
                # No change is known of, and the worker checks each call against the policy in any case.
                if (seconds := self._fetching_since + _HOME_SECONDS - time.monotonic()) > 0:
                    await asyncio.wait([fetching], timeout=seconds)
                if not fetching.done():
                    return self.current
            await asyncio.shield(fetching)
        return self.current

    async def publications(self) -> AsyncGenerator[None, None]:
        """Yields at once, and then whenever the registry may have published tools or skills."""
        with self._listener.watching() as changed:
            while not self._listener.is_closed:
                yield
                await changed.wait(RECHECK_SECONDS)

    async def _fetch(self) -> None:
        try:
            changes = self._listener.catalog_changes
            stamp = self.stamp
            await refresh_or_refuse(self, "tools")
            if self.stamp != stamp:
                await placement.refresh(self.link)  # now, or a later call could overtake one that waits for it
            self._fresh_as_of = (changes, time.monotonic() + RECHECK_SECONDS)
        finally:
            self._fetching = None


async def refresh_or_refuse(copy: Published[Any, Any], subject: str) -> None:
    """Refreshes a copy, and raises for as long as what Redis has is damaged. The old copy may allow too much."""
    try:
        await copy.refresh()
    except msgspec.DecodeError as error:
        copy.stamp = ""  # or the next refresh would find nothing new, and pass
        raise BrokerUnavailable(f"The published {subject} are damaged in Redis ({error}).") from None
