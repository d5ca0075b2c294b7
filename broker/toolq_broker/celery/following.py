"""Makes Celery's connections follow Sentinel's switch, and their writes wait for the replicas, as a link's do.

redis-py asks one Sentinel when it connects, and then stays with that master until it is turned into a replica, some ten
seconds after a planned failover. All that it writes meanwhile is lost, and it hears no command and no event.
"""

import asyncio
import os
import socket
import threading
import weakref
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import aclosing, suppress
from dataclasses import replace
from typing import Any, TypeVar

import redis

from toolq_broker.redis.address import Address
from toolq_broker.redis.link import Link
from toolq_broker.redis.protocol import Node
from toolq_broker.redis.sender import REPLY_TIMEOUT
from toolq_broker.redis.sentinel import Sentinels
from toolq_core.errors import BrokerUnavailable

T = TypeVar("T")

# With these Celery sends a message, stores an outcome, and counts a chord's parts.
_WRITES = {"LPUSH", "RPUSH", "SET", "SETEX", "ZADD", "EVAL", "EVALSHA"}


class Follower:
    """A link with a thread of its own, from its first use until it is closed. Celery's callers have no event loop."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self._starting = threading.Lock()
        self._thread: _LinkThread | None = None

    def make_pool(self, **options: Any) -> redis.ConnectionPool:
        """Takes the options of a plain pool. Its host and port are ignored."""
        kind = options.pop("connection_class", redis.Connection)
        following = type("Connection", (_FollowingConnection, kind), {"follower": self})
        return _ConfirmingPool(connection_class=following, **options)

    def close(self) -> None:
        thread, self._thread = self._thread, None
        if thread and thread.pid == os.getpid():
            thread.stop()

    @property
    def thread(self) -> "_LinkThread":
        with self._starting:
            if not self._thread or self._thread.pid != os.getpid():  # a fork leaves it behind
                self._thread = _LinkThread(self.address)
            return self._thread


followers: list[Follower] = []  # one for each address; kombu's options must be plain data, so they give its index


def follower_of(address: Address) -> Follower:
    for known in followers:
        if known.address.keys.prefix == address.keys.prefix and replace(known.address, keys=address.keys) == address:
            return known
    followers.append(follower := Follower(address))
    return follower


class _LinkThread:
    def __init__(self, address: Address) -> None:
        self.pid = os.getpid()
        self._sockets: weakref.WeakKeyDictionary[socket.socket, Node] = weakref.WeakKeyDictionary()
        self._link = Link(address, outage_timeout=REPLY_TIMEOUT)
        if not self._link.nodes.sentinels:
            raise ValueError(f"{address} isn't a Sentinel's address")
        self._sentinels: Sentinels = self._link.nodes.sentinels
        self._sentinels.on_change.append(self._leave_old_master)
        self._loop, self._stopping = asyncio.new_event_loop(), asyncio.Event()
        self._thread = threading.Thread(target=self._run, name="toolq-sentinel", daemon=True)
        self._thread.start()

    def connect(self, connect_to: Callable[[Node], socket.socket]) -> socket.socket:
        async def locate() -> Node:
            self._sentinels.watch()
            return await self._sentinels.locate()

        async def note() -> None:
            self._sockets[connected] = master
            self._leave_old_master()

        connected = connect_to(master := self._call(locate()).result())
        self._call(note()).result()
        return connected

    def confirm(self, written_to: Node) -> None:
        async def is_confirmed() -> bool:
            await self._link.confirm()
            return self._sentinels.master == written_to

        try:
            if not self._call(is_confirmed()).result():
                raise redis.ConnectionError("Sentinel has named another master, which may lack this write.")
        except BrokerUnavailable as error:
            raise redis.ConnectionError(error.message) from None

    def stop(self) -> None:
        self._loop.call_soon_threadsafe(self._stopping.set)
        self._thread.join()

    def _call(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def _run(self) -> None:
        async def serve() -> None:
            async with aclosing(self._link):
                await self._stopping.wait()

        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(serve())

    def _leave_old_master(self) -> None:
        """Whoever uses such a socket finds it closed, and connects again."""
        for connected, node in list(self._sockets.items()):
            if node != self._sentinels.master:
                with suppress(OSError):
                    socket.socket.shutdown(connected, socket.SHUT_RDWR)  # TLS's own would touch another thread's state


class _FollowingConnection:
    follower: Follower
    host: str
    port: int
    has_written = False

    def send_command(self, *words: Any, **options: Any) -> None:
        super().send_command(*words, **options)  # type: ignore[misc]
        self.has_written |= words[0] in _WRITES

    def pack_commands(self, commands: Any) -> Any:
        commands = list(commands)
        self.has_written |= any(words[0] in _WRITES for words in commands)
        return super().pack_commands(commands)  # type: ignore[misc]

    def _connect(self) -> socket.socket:
        connect: Callable[[], socket.socket] = super()._connect  # type: ignore[misc]

        def connect_to(master: Node) -> socket.socket:
            self.host, self.port = master
            return connect()

        return self.follower.thread.connect(connect_to)


class _ConfirmingPool(redis.ConnectionPool):
    def release(self, connection: Any) -> None:
        """redis-py calls this after each command or pipeline, before its caller gets the reply."""
        has_written, connection.has_written = connection.has_written, False
        try:
            if has_written:
                connection.follower.thread.confirm((connection.host, connection.port))
        except redis.ConnectionError:
            connection.disconnect()
            raise
        finally:
            super().release(connection)
