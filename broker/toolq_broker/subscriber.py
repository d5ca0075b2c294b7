"""A connection that listens: to channels, and for writes to the queues.

Pub/sub drops messages, so every listener also rechecks what it waits for: now and then, and on each connect.
"""

import asyncio
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NoReturn

from toolq_broker.address import Address
from toolq_broker.link import REPLY_TIMEOUT, reconnect_delay
from toolq_broker.wire import Refusal, Wire, pack_command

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

    async def run(self) -> NoReturn:
        failures = 0
        while True:
            wire = None
            try:
                async with asyncio.timeout(REPLY_TIMEOUT):
                    wire = await self._address.connect()
                    await self._subscribe(wire)
                failures = 0
                self._on_connect()
                await _keep_alive(wire)
            except (OSError, Refusal):
                failures += 1
            finally:
                self.tracking = False
                if wire:
                    wire.hang_up()
            await asyncio.sleep(reconnect_delay(failures))

    async def _subscribe(self, wire: Wire) -> None:
        wire.on_message = self._on_message
        if self._on_queue_write:
            # A script can't block, and a plain producer's LPUSH notifies nobody. Tracking reports it.
            # Where the server forbids it, the listener's rechecks find the writes.
            with suppress(Refusal):
                own_id, prefix = await wire.ask("CLIENT", "ID"), self._address.keys.queue
                await wire.ask("CLIENT", "TRACKING", "ON", "REDIRECT", own_id, "BCAST", "PREFIX", prefix)
                await wire.ask("SUBSCRIBE", _INVALIDATIONS)
                self.tracking = True
        for channel in self._channels:
            await wire.ask("SUBSCRIBE", channel)

    def _on_message(self, channel: bytes, message: Any) -> None:
        if handler := self._channels.get(channel):
            handler(message)
        elif self._on_queue_write:
            for name in message or ():
                self._on_queue_write(self._address.keys.server_of_list(name))


async def _keep_alive(wire: Wire) -> NoReturn:
    """A cut cable closes no socket. Any message is a sign of life, since the answer may wait behind many."""
    while True:
        asked_at = time.monotonic()
        wire.exchange([pack_command(("PING",))]).cancel()
        with suppress(TimeoutError):
            await asyncio.wait_for(wire.closed.wait(), REPLY_TIMEOUT)
        if wire.closed.is_set() or wire.heard_at < asked_at:
            raise ConnectionError
