"""What the rest of the broker says things to Redis through. A link knows where its keys lie, and has one connection.

sender.py batches its requests, and sends them again after a failure.
"""

import asyncio
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any, Literal

from toolq_broker.redis import checks, formats, scripts
from toolq_broker.redis.address import Address
from toolq_broker.redis.directory import Directory
from toolq_broker.redis.keys import Key
from toolq_broker.redis.nodes import HOME_TAG, Nodes, tag_of
from toolq_broker.redis.protocol import Buffer, RedisProtocol, Value
from toolq_broker.redis.replication import NEEDS_OF_SCRIPT, Needs
from toolq_broker.redis.sender import REPLY_TIMEOUT, Sender

BULK_BYTES = 256 * 1024


class Link:
    """A process makes one link, its home. On a Cluster that reaches the catalog, and has a link to each partition."""

    def __init__(
        self,
        address: Address,
        *,
        outage_timeout: float = math.inf,
        home: "Link | None" = None,
        partition: int | None = None,
    ) -> None:
        """In an outage a request fails after `outage_timeout` seconds, or at once if Redis was never reached."""
        self.address = address
        self.keys = address.keys
        self.outage_timeout = outage_timeout
        self.connects: int = home.connects if home else 0
        self.home: Link = home or self
        self.partition = partition
        self.nodes: Nodes = home.nodes if home else Nodes(address)
        self.directory: Directory = home.directory if home else Directory()
        self._tag_on_a_cluster = HOME_TAG if partition is None else tag_of(partition, self.directory.count)
        self.before_use: Callable[[], Awaitable[None]] | None = None  # is awaited whenever it has connected
        self._sender = Sender(self)
        self.owned_links: dict[object, Link] = {}  # these are closed with it

    @property
    def tag(self) -> str:
        """The hash tag of its keys. It is empty on a plain Redis, and until that is known."""
        return self._tag_on_a_cluster if self.nodes.is_cluster else ""

    @property
    def celery(self) -> "Link | None":
        """The link to the Redis that has Celery's own traffic. A Cluster can't be that one."""
        if not (address := self.address.celery):
            return None if self.tag else self.home
        return _made_once(self.home.owned_links, "celery", lambda: Link(address, outage_timeout=self.outage_timeout))

    @property
    def has_replicas(self) -> bool:
        """As of the last step that would have waited for them."""
        return self._sender.confirmer.has_replicas

    @property
    def may_have_replicas(self) -> bool:
        return self._sender.confirmer.is_due

    def to_partition(self, number: int) -> "Link":
        def make() -> Link:
            return Link(self.address, outage_timeout=self.outage_timeout, home=self.home, partition=number)

        return _made_once(self.home.owned_links, (number, self.directory.count), make)

    def another(self) -> "Link":
        """A link to the same keys, with a connection of its own. The caller closes it."""
        return Link(self.address, outage_timeout=self.outage_timeout, home=self.home, partition=self.partition)

    def for_size(self, size: int) -> "Link":
        """A large payload gets a second connection, so that small requests don't wait behind it."""
        return self if size < BULK_BYTES else _made_once(self.owned_links, "bulk", self.another)

    def name_of(self, key: Key) -> str:
        prefix = self.keys.prefix
        return f"{prefix}{self.tag}{key.removeprefix(prefix)}"

    async def open_connection(self) -> RedisProtocol:
        """Tries once to make a bare connection to the server that has this link's keys."""
        return await self.nodes.connect(self._tag_on_a_cluster)

    async def connect(self) -> RedisProtocol:
        """Tries once to make the sender's connection, and checks the server and its data first."""
        async with asyncio.timeout(REPLY_TIMEOUT) as limit:
            connection = await self.open_connection()
        try:
            async with asyncio.timeout_at(limit.when()):
                if not self.connects or self.partition is not None:
                    await checks.check_server(connection, self.address)
                is_current = await formats.is_current(connection, self.address, self.tag)
            if not is_current:
                await formats.upgrade(connection, self.address, is_patient=self.outage_timeout == math.inf)
            if self.before_use:
                await self.before_use()
        except BaseException:
            connection.abort()
            raise
        self.connects += 1
        return connection

    def run(self, script: str, /, **fields: object) -> asyncio.Future[Any]:
        """Runs a script, such as `calls/submit`, even if nobody awaits the reply. Fields that are None are left out."""
        return self.run_with(script, fields)

    def run_with(self, script: str, fields: dict[str, Any]) -> asyncio.Future[Any]:
        """Like `run`, for a caller that has gathered the fields already."""
        given: dict[str, object] = {}
        size = 0
        for name, value in fields.items():
            if type(value) is bytes:
                given[name] = scripts.as_text(value)
                size += len(value)
            elif value is not None:
                given[name] = value
        return self._sender.enqueue(script, fields.get("id"), given, size, NEEDS_OF_SCRIPT.get(script))

    def command(
        self, *words: Value, pieces: Sequence[Buffer] = (), subject: object = None, needs: Needs | None = None
    ) -> asyncio.Future[Any]:
        """Sends a plain command. `pieces` are the parts of a large last argument, which is sent without a copy.

        No later request about the `subject`, which is a call's id, overtakes this one. With `needs`, the reply comes
        once those replicas have all that the command wrote or saw.
        """
        return self._sender.enqueue(None, subject, words, sum(map(len, pieces)), needs, pieces)

    def confirm(self, needs: Needs = Needs.HEALTHY) -> asyncio.Future[Any]:
        """Waits until the replicas have all that anyone has written, unless a failover has lost it. See `connects`."""
        return self.command("PING", needs=needs)

    async def read_hash(self, name: str) -> dict[str, str]:
        return await self.scan("HSCAN", name)

    async def scan(self, command: Literal["HSCAN", "ZSCAN"], name: str) -> dict[str, str]:
        """Reads a whole hash or sorted set."""
        return {
            field.decode(errors="replace"): value.decode(errors="replace")
            async for pairs in self.pages(command, name)
            for field, value in pairs
        }

    async def pages(self, command: Literal["HSCAN", "ZSCAN"], name: str) -> AsyncIterator[list[tuple[bytes, bytes]]]:
        """Yields the pairs of a hash or a sorted set, which may change between two pages."""
        cursor = None
        while cursor != b"0":
            cursor, words = await self.command(command, name, cursor or 0, "COUNT", 500)
            if words:
                yield list(zip(words[::2], words[1::2], strict=True))

    async def aclose(self) -> None:
        await asyncio.gather(*(link.aclose() for link in self.owned_links.values()))
        await self._sender.aclose()
        if self is self.home:
            await self.nodes.aclose()


def _made_once(links: dict[object, Link], role: object, make: Callable[[], Link]) -> Link:
    if role not in links:
        links[role] = make()
    return links[role]
