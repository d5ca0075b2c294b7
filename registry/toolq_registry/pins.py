"""Withholds a pinned server's new and changed tools from the catalog, until an operator accepts them."""

import logging
from collections.abc import Collection, Mapping

from msgspec.structs import replace

from toolq_broker.catalog import manifests
from toolq_broker.catalog.pins import read_pins, set_pin
from toolq_broker.redis.link import Link
from toolq_core.fleet import Listing
from toolq_core.names import first_few
from toolq_core.policy import by_remote_name, is_withheld

log = logging.getLogger("toolq.registry")


class Pins:
    def __init__(self, link: Link, by: str) -> None:
        self._link = link
        self._by = by
        self._compared: dict[str, tuple[str, str, tuple[str, ...]]] = {}

    async def apply(
        self, listed: Mapping[str, Listing], configured: Collection[str]
    ) -> tuple[dict[str, Listing], dict[str, str]] | None:
        """Returns the listings, each with its withheld tools, and the pins. Returns None if Redis changed meanwhile.

        A server is pinned if the registry's config or any worker's says so. Its first tool list needs no review.
        """
        wanted = {server for server, listing in listed.items() if listing.is_pinned or server in configured}
        pins = await read_pins(self._link)
        if unsettled := wanted ^ (pins.keys() & listed.keys()):
            for server in unsettled:
                first = listed[server].digest if server in wanted else None
                await set_pin(self._link, server, first, replaces=pins.get(server), by=self._by)
            pins = await read_pins(self._link)
        self._compared = {server: compared for server, compared in self._compared.items() if server in wanted}
        for server in wanted:
            if server not in pins or not await self._compare(server, pins[server], listed[server].digest):
                return None
        withheld = {server: compared[2] for server, compared in self._compared.items()}
        return {server: replace(each, withheld=withheld.get(server, ())) for server, each in listed.items()}, pins

    async def _compare(self, server: str, pin: str, digest: str) -> bool:
        if self._compared.get(server, ())[:2] != (pin, digest):
            accepted, offered = [await manifests.read_tool_list(self._link, each) for each in (pin, digest)]
            if accepted is None or offered is None:
                return False
            accepted = by_remote_name(accepted)
            withheld = tuple(name for name, tool in offered.items() if is_withheld(tool, accepted))
            self._compared[server] = (pin, digest, withheld)
            if withheld:
                log.warning("%s: new or changed tools wait for `toolq accept`: %s", server, first_few(withheld, 10))
        return True
