"""Finding the server that has a hash tag: a Cluster's master of its slot, Sentinel's master, or the only one."""

import asyncio
import itertools
import time
from binascii import crc_hqx
from functools import cache, partial
from typing import Any
from weakref import WeakKeyDictionary

from toolq_broker.redis.address import Address
from toolq_broker.redis.checks import UnsuitableRedis
from toolq_broker.redis.protocol import BadLogin, Loading, Node, Redirected, RedisProtocol, ReplyError
from toolq_broker.redis.sentinel import Sentinels, require_master

SLOTS = 16_384
HOME_TAG = "{toolq}"

_ASKING_SECONDS = 1.0
# Many links reconnect at the same moment, and can share one answer.
_FRESH_SECONDS = 0.05


def slot_of(tag: str) -> int:
    return crc_hqx(tag.strip("{}").encode(), 0) % SLOTS


@cache
def tag_of(partition: int, count: int) -> str:
    """A short tag near the middle of the partition's equal part of the slots, so that shards get equal numbers."""
    tags = (f"{{{number}}}" for number in itertools.count())
    return next(tag for tag in tags if 0.25 <= slot_of(tag) * count / SLOTS - partition < 0.75)


class Nodes:
    def __init__(self, address: Address) -> None:
        self.is_cluster: bool | None = None  # until the first connection shows it
        self._address = address
        self._named: list[Node | None] = [*address.cluster_nodes] or [None]  # None is a URL's only node
        self._known = self._named.copy()
        self._masters: list[tuple[range, Node]] = []
        self._replicas: dict[Node, list[Node]] = {}
        # The replicas as their masters name them. If a master dies, a new one may be the only node that can be asked.
        self._heard_of: dict[Node, list[Node]] = {}
        self._read_at = 0.0
        self._reading = asyncio.Lock()
        self._connected: WeakKeyDictionary[RedisProtocol, Node] = WeakKeyDictionary()
        self.sentinels = address.make_sentinels()
        if self.sentinels:
            self.is_cluster = False
            self.sentinels.on_change.append(self._leave_old_master)

    async def connect(self, tag: str) -> RedisProtocol:
        """Tries once."""
        if self.sentinels:
            return await self._connect_to_named_master(self.sentinels)
        if not self.is_cluster and not self._address.cluster_nodes:
            connection = await self._address.connect()
            try:
                if self.is_cluster is None:  # another connection may have found out meanwhile
                    self.is_cluster = await self._is_a_cluster(connection)
            except BaseException:
                connection.abort()
                raise
            if not self.is_cluster:
                return connection
            connection.abort()
        await self.refresh()
        self.is_cluster = True
        if not self._masters:
            raise ConnectionError("it is a Redis Cluster that has no slots yet; see `redis-cli --cluster create`")
        if not (master := self.master_of(tag)):
            raise Redirected(f"no node of the Cluster serves slot {slot_of(tag)}")
        self._connected[connection := await self._address.connect(master)] = master
        return connection

    async def is_still_master(
        self, connection: RedisProtocol, tag: str, healthy: list[Node], missing: list[Node]
    ) -> bool:
        """Asks those who would know sooner than the node itself. False means that it is too early to say.

        `healthy` are its replicas, and the `missing` ones were among them. It raises if another node has taken over.
        """
        if not (node := self._connected.get(connection)):
            return True
        if self.sentinels:
            if await self.sentinels.survey() != node:
                raise ConnectionError("Sentinel has named another master")
            return not self.sentinels.is_promoting
        self._heard_of[node] = healthy
        self._known = list(dict.fromkeys([*self._known, *healthy]))
        await self.refresh()
        listed = self._replicas.get(node, [])  # a new replica is listed only after some seconds
        suspects = {*missing, *(listed if len(healthy) < len(listed) else ())}
        masters = {self.master_of(tag), *await asyncio.gather(*(self._master_known_to(each, tag) for each in suspects))}
        if masters - {None} != {node}:
            raise Redirected(f"slot {slot_of(tag)} has another master")
        return True

    async def aclose(self) -> None:
        if self.sentinels:
            await self.sentinels.aclose()

    @property
    def masters(self) -> list[Node]:
        """Those that have slots, as of the last refresh."""
        return list(dict.fromkeys(master for _, master in self._masters))

    def master_of(self, tag: str) -> Node | None:
        """As of the last refresh."""
        slot = slot_of(tag)
        return next((master for slots, master in self._masters if slot in slots), None)

    async def refresh(self) -> None:
        """Asks the first node that answers which master has which slots."""
        async with self._reading:
            tries_left = len(self._known)
            while time.monotonic() > self._read_at + _FRESH_SECONDS:
                # A node that is down, or cut off from the others, is asked last next time.
                self._known.append(node := self._known.pop(0))
                tries_left -= 1
                try:
                    slots = await self._ask_for_slots(node)
                except OSError as error:
                    if isinstance(error, BadLogin) or tries_left <= 0:
                        raise
                    continue
                if slots or tries_left <= 0:  # a node that has yet to join the Cluster knows of none
                    self._learn(slots, node or (self._address.hosts or [("localhost", 0)])[0])

    async def _connect_to_named_master(self, sentinels: Sentinels) -> RedisProtocol:
        master = await sentinels.locate()
        sentinels.watch()
        self._connected[connection := await self._address.connect(master)] = master
        try:
            self._leave_old_master()  # the switch may have come meanwhile
            await require_master(connection)
            if sentinels.is_promoting:  # if it died and is back already, it may have lost what its replicas have
                raise Loading("Sentinel is promoting a replica in its place")
        except BaseException:
            connection.abort()
            raise
        return connection

    def _leave_old_master(self) -> None:
        for connection, node in list(self._connected.items()):
            if self.sentinels and node != self.sentinels.master:
                connection.abort()

    async def _master_known_to(self, replica: Node, tag: str) -> Node | None:
        """After a forced failover, the replica that has taken over knows it before the others."""
        try:
            async with asyncio.timeout(_ASKING_SECONDS):
                slots = await self._ask_for_slots(replica)
        except (OSError, UnsuitableRedis):
            return None
        masters = (master for first, last, master, *_ in slots if first <= slot_of(tag) <= last)
        return next((_as_node(master, replica) for master in masters), None)

    async def _is_a_cluster(self, connection: RedisProtocol) -> bool:
        """Only a Cluster refuses keys of two slots. Unlike INFO and CLUSTER, no ACL for toolq forbids this."""
        try:
            await connection.ask("EXISTS", *(self._address.keys.absent + tag for tag in ("{a}", "{b}")))
        except ReplyError as error:
            return str(error).startswith("CROSSSLOT")
        except Redirected:
            return True
        return False

    async def _ask_for_slots(self, node: Node | None) -> list[Any]:
        async with asyncio.timeout(_ASKING_SECONDS if len(self._known) > 1 else None):
            connection = await self._address.connect(node)
            try:
                return list(await connection.ask("CLUSTER", "SLOTS"))
            except ReplyError as error:
                if "cluster support disabled" in str(error):
                    problem = f"The Redis URL names several nodes, {self._address}, and they aren't a Cluster."
                    raise UnsuitableRedis(f"{problem} Name one, or use Sentinel for a master with replicas.") from None
                problem = f"The Cluster at {self._address} won't say where its slots are: {error}."
                raise UnsuitableRedis(f"{problem} Give toolq's user +cluster|slots.") from None
            finally:
                connection.abort()

    def _learn(self, slots: list[Any], asked: Node) -> None:
        as_node = partial(_as_node, asked=asked)
        self._masters = [(range(first, last + 1), as_node(master)) for first, last, master, *_ in slots]
        self._replicas = {as_node(master): list(map(as_node, replicas)) for _, _, master, *replicas in slots}
        self._heard_of = {master: nodes for master, nodes in self._heard_of.items() if master in self._replicas}
        listed = (as_node(each) for _, _, *nodes in slots for each in nodes)
        present = dict.fromkeys([*self._named, *listed, *itertools.chain(*self._heard_of.values())])
        self._known = list(dict.fromkeys([*(node for node in self._known if node in present), *present]))
        self._read_at = time.monotonic()


def _as_node(described: list[Any], asked: Node) -> Node:
    host = (described[0] or b"").decode().strip("?")  # none means the host that was asked
    return host or asked[0], described[1]
