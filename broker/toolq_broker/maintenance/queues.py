"""Looks after the servers' queues, so that calls which no worker gets to still have records and still end."""

from collections.abc import Callable
from contextlib import suppress

from toolq_broker.celery.inlets import Admission, Bridge
from toolq_broker.partitions import placement
from toolq_broker.redis.link import Link
from toolq_core.errors import Overloaded
from toolq_core.fleet import Manifest
from toolq_core.tools import server_unavailable

_KEYS_PER_SCAN = 500  # a longer SCAN would hold up the calls that come meanwhile


class QueueKeeper:
    def __init__(self, link: Link, admission_to: Callable[[str], Admission]) -> None:
        self._link = link
        self._bridge = Bridge(link, admission_to)
        self._cursor = b"0"
        self._strays: set[str] = set()  # inlets of servers that nobody has configured, as after a typo

    async def adopt_messages(self, manifest: Manifest) -> bool:
        """Like the next, it makes one pass over the queues, and returns whether there is more to do at once."""
        if not (celery := self._link.celery):
            return False
        more = False
        for server in await self._with_messages(celery, set(manifest.servers)):
            with suppress(Overloaded):  # a Cluster has no room for its name, so its messages stay where they are
                more |= await self._bridge.adopt_some(server, celery, is_stray=server in self._strays)
        return more

    async def fail_calls_of_closed_servers(self, manifest: Manifest) -> bool:
        more = False
        for server, closed in manifest.closed.items():
            link, error = await placement.of_server(self._link, server), server_unavailable(server, closed.reason)
            failing = link.run("maintenance/fail_waiting", server=server, code=error.code, message=error.message)
            more |= bool(await failing)
        return more

    async def _with_messages(self, link: Link, known: set[str]) -> list[str]:
        only_inlets = ("MATCH", link.keys.inlet + "*", "TYPE", "list")
        self._cursor, found = await link.command("SCAN", self._cursor, "COUNT", _KEYS_PER_SCAN, *only_inlets)
        servers = list(known | self._strays | set(filter(str.isprintable, map(link.keys.server_of, found))))
        if not servers or not await link.command("EXISTS", *(name for s in servers for name in link.keys.inlets(s))):
            servers = []
        counts = [link.command("EXISTS", *link.keys.inlets(server)) for server in servers]
        occupied = [server for server, count in zip(servers, counts, strict=True) if await count]
        self._strays = set(occupied) - known
        return occupied
