"""A connection that listens: to channels, and for writes to the queues.

Pub/sub can drop messages, so whoever uses this must also poll for what it waits for: on a timer, and on each connect.
If Redis refuses a subscription, the subscriber reports a connect twice a second, so its user polls that often.
"""

import asyncio
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NoReturn

from toolq_broker.redis.keys import Key
from toolq_broker.redis.link import Link
from toolq_broker.redis.protocol import RedisProtocol, ReplyError, pack_command
from toolq_broker.redis.sender import REPLY_TIMEOUT, reconnect_delay

log = logging.getLogger("toolq.redis")

_POLL_SECONDS = 0.5

_warned_of: set[tuple[str, str]] = set()  # a process has a subscriber for each partition, and says it once for all


class Subscriber:
    def __init__(
        self,
        link: Link,
        channels: Mapping[Key, Callable[[bytes], object]],
        *,
        on_connect: Callable[[], object] = lambda: None,
        on_queue_write: Callable[[str], object] | None = None,
    ) -> None:
        self.is_listening = False
        self._tracked: RedisProtocol | None = None
        self._link = link
        self._channels = channels
        self._handlers: dict[bytes, Callable[[bytes], object]] = {}  # by the channels' names in Redis
        self._connection: RedisProtocol | None = None
        self._on_connect = on_connect
        self._on_queue_write = on_queue_write

    @property
    def tracking(self) -> bool:
        return self._tracked is not None

    def watch_queue(self, server: str, keys: Sequence[Key], occupied: int) -> None:
        """Arranges one call of `on_queue_write`, at the next write to these keys of a server's queue.

        A script can't block, and a Celery producer's LPUSH notifies nobody. So we use client tracking: we read the
        queue's keys, and Redis tells us once when one of them changes. A worker that is busy with a backlog doesn't
        ask again, so it isn't told of each call.

        `occupied` is how many of those keys existed when the worker last looked. If our read finds another number,
        a write came in between, and we report it at once.
        """

        def compare(replies: asyncio.Future[list[Any]]) -> None:
            if replies.exception() or replies.result() == [occupied] or not self._on_queue_write:
                return
            if isinstance(error := replies.result()[0], ReplyError) and error.is_redirect and self._connection:
                self._connection.abort()
            else:
                self._on_queue_write(server)

        if self._tracked:
            with suppress(OSError):  # the worker checks every queue after a reconnect
                command = pack_command(("EXISTS", *map(self._link.name_of, keys)))
                self._tracked.exchange([command]).add_done_callback(compare)

    async def run(self) -> NoReturn:
        failures = 0
        while True:
            connection = None
            try:
                async with asyncio.timeout(REPLY_TIMEOUT):
                    self._connection = connection = await self._link.open_connection()
                    await self._start_tracking(connection)
                while not await self._subscribe(connection):
                    self._on_connect()
                    await asyncio.sleep(_POLL_SECONDS)
                failures, self.is_listening = 0, True
                self._on_connect()
                await connection.keep_alive(REPLY_TIMEOUT)
            except (OSError, ReplyError):
                failures += 1
            finally:
                self._tracked, self.is_listening = None, False
                if connection:
                    connection.abort()
            await asyncio.sleep(reconnect_delay(failures))

    async def _start_tracking(self, connection: RedisProtocol) -> None:
        connection.on_push = self._on_push
        if self._on_queue_write:
            # If the server forbids either command, the worker polls its queues instead.
            with suppress(ReplyError):
                await connection.ask("HELLO", 3)  # RESP3 lets a subscribed connection run other commands
                await connection.ask("CLIENT", "TRACKING", "ON")
                self._tracked = connection

    async def _subscribe(self, connection: RedisProtocol) -> bool:
        """Returns False if Redis refuses a channel."""
        link = self._link
        try:
            async with asyncio.timeout(REPLY_TIMEOUT):
                self._handlers = {link.name_of(name).encode(): handler for name, handler in self._channels.items()}
                for channel in self._handlers:
                    await connection.ask("SSUBSCRIBE" if link.tag else "SUBSCRIBE", channel)
        except ReplyError as error:
            if (place := (str(link.address), link.keys.prefix)) not in _warned_of:
                log.warning(
                    "Redis at %s refused a subscription (%s), so toolq polls, which is slower. "
                    "Give its user +@pubsub and &%s* in the ACL",
                    *(link.address, error, link.keys.prefix),
                )
            _warned_of.add(place)
            return False
        return True

    def _on_push(self, push: list[Any]) -> None:
        if push[0] in (b"message", b"smessage"):
            self._handlers[push[1]](push[2])
        elif push[0] == b"sunsubscribe" and self._connection:  # the slot has moved to another node
            self._connection.abort()
        elif push[1] is None:  # a flush of any database, after which Redis tracks no key
            self._on_connect()
        elif self._on_queue_write:
            for name in push[1]:
                self._on_queue_write(self._link.keys.server_of(name))
