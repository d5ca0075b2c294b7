"""A worker's copy of what the catalog says of each server."""

import asyncio

from toolq_broker.catalog import manifests
from toolq_broker.redis.link import Link
from toolq_core.fleet import Listing
from toolq_core.tools import Tool


class Listings:
    """Unlike a `CatalogCache`, it reads only the tool lists that are asked for."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._stamp: bytes | None = None
        self._listed: dict[str, Listing] = {}
        self._reading = asyncio.Lock()

    async def of(self, server: str) -> Listing | None:
        async with self._reading:
            if (stamp := await self._link.command("HGET", self._link.keys.catalog, "stamp")) != self._stamp:
                self._listed, self._stamp = (await manifests.read_manifest(self._link)).listed, stamp
        return self._listed.get(server)

    async def tools_in(self, listing: Listing) -> dict[str, Tool] | None:
        return await manifests.read_tool_list(self._link, listing.digest)
