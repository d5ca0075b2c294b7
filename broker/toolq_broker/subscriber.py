"""A connection that listens: to channels, and for writes to the queues.

Pub/sub drops messages, so every listener also rechecks what it waits for: now and then, and on each connect.
"""

import asyncio
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import NoReturn

import anyio
from redis.asyncio.connection import AbstractConnection
from redis.exceptions import ResponseError

from toolq_broker.address import Address, hang_up
from toolq_broker.link import CONNECTION_ERRORS, REPLY_TIMEOUT, reconnect_delay

_INVALIDATIONS = "__redis__:invalidate"


class Subscriber:
    def __init__(
        self,
        address: Address,
        channels: Mapping[str, Callable[[bytes], object]],
        *,
        on_connect: Callable[[], object],
        on_queue_write: Callable[[str], object] | None = None,
    ) -> None:
        self.tracking = False
        self._address = address
        self._channels = {name.encode(): handler for name, handler in channels.items()}
        self._on_connect = on_connect
        self._on_queue_write = on_queue_write
        self._heard_at = 0.0

    async def run(self) -> NoReturn:
        failures = 0
        while True:
            connection = None
            try:
                async with asyncio.timeout(REPLY_TIMEOUT):
                    connection = await self._address.connect()
                    await self._subscribe(connection)
                failures = 0
                self._on_connect()
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(self._keep_alive, connection)
                    await self._listen(connection)
            except* (*CONNECTION_ERRORS, ResponseError):
                failures += 1
            finally:
                self.tracking = False
                if connection:
                    await hang_up(connection)
            await asyncio.sleep(reconnect_delay(failures))

    async def _subscribe(self, connection: AbstractConnection) -> None:
        if self._on_queue_write:
            # A script can't block, and a plain producer's LPUSH notifies nobody. Tracking reports it.
            # Where the server forbids it, the listener's rechecks find the writes.
            with suppress(ResponseError):
                await connection.send_command("CLIENT", "ID")
                own_id = await connection.read_response()
                prefix = self._address.keys.queue
                await connection.send_command("CLIENT", "TRACKING", "ON", "REDIRECT", own_id, "BCAST", "PREFIX", prefix)
                await connection.read_response()
                await connection.send_command("SUBSCRIBE", _INVALIDATIONS)
                await connection.read_response()
                self.tracking = True
        await connection.send_command("SUBSCRIBE", *self._channels)
        while (await connection.read_response())[0] != b"subscribe":
            pass

    async def _listen(self, connection: AbstractConnection) -> NoReturn:
        while True:
            reply = await connection.read_response(disconnect_on_error=False)
            self._heard_at = time.monotonic()
            if reply[0] != b"message":
                continue
            if handler := self._channels.get(reply[1]):
                handler(reply[2])
            elif self._on_queue_write:
                for name in reply[2] or ():
                    self._on_queue_write(self._address.keys.server_of_list(name))

    async def _keep_alive(self, connection: AbstractConnection) -> NoReturn:
        """A cut cable closes no socket."""
        while True:
            asked_at = time.monotonic()
            await connection.send_command("PING")
            await asyncio.sleep(REPLY_TIMEOUT)
            if self._heard_at < asked_at:
                raise TimeoutError
