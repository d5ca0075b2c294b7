"""Checks the format of what Redis holds before a connection is used, and upgrades an older one."""

import asyncio
import logging
import time
from contextlib import aclosing
from typing import Any

from toolq_broker.redis import scripts
from toolq_broker.redis.address import Address
from toolq_broker.redis.checks import UnsuitableRedis
from toolq_broker.redis.keys import FORMAT, Keys
from toolq_broker.redis.protocol import RedisProtocol, ReplyError, Value, pack_command
from toolq_broker.upgrade.steps import OldProcesses, steps

log = logging.getLogger("toolq.redis")

# A worker of format 1 that was killed keeps its lease for 6 s, so only a longer wait shows that one lives.
_OLD_LEASE_SECONDS = 8.0
_POLL_SECONDS = 0.2
_STEP_SECONDS = 60.0


async def is_current(connection: RedisProtocol, address: Address, tag: str) -> bool:
    """Returns False if what Redis holds needs an upgrade, or is in the middle of one.

    Raises if it is newer, or is only a part of a backup.
    """
    keys = Keys(address.keys.prefix, tag)
    try:
        stored = int(await connection.ask("GET", keys.format) or FORMAT)
        is_upgrading = await connection.ask("EXISTS", keys.upgrade)
        is_partial = not address.is_for_restore and await connection.ask("EXISTS", keys.restoring)
    except ReplyError as error:
        message = f"Redis at {address} refused toolq's keys: {error}. Check its ACL and --namespace."
        raise UnsuitableRedis(message) from None
    if stored > FORMAT:
        raise UnsuitableRedis(
            f"Redis at {address} holds toolq format {stored}, and this toolq reads format {FORMAT}. Upgrade toolq."
        )
    if is_partial:
        raise UnsuitableRedis(
            f"Redis at {address} holds only a part of a backup. Wait for `toolq restore` to end, or run it again."
        )
    return stored == FORMAT and not is_upgrading


async def upgrade(connection: RedisProtocol, address: Address, *, is_patient: bool) -> None:
    """Returns once the upgrade is complete. While older processes live it waits, or raises unless `is_patient`."""
    give_up_at, last_said = time.monotonic() + _OLD_LEASE_SECONDS, ""
    async with aclosing(steps(Upgrader(connection, address))) as progress:
        async for alive in progress:
            news = f"Upgrading what Redis at {address} holds to format {FORMAT}."
            if alive:
                news = _why_it_waits(address, alive) if any(alive) else last_said
                if not is_patient and time.monotonic() > give_up_at:
                    raise UnsuitableRedis(news)
                await asyncio.sleep(_POLL_SECONDS)
            if news != last_said:
                log.warning("%s", last_said := news)


class Upgrader:
    """Sends the upgrade's requests on a connection that no link uses yet."""

    def __init__(self, connection: RedisProtocol, address: Address) -> None:
        self._connection = connection
        self._address = address

    async def run(self, script: str, /, **fields: bytes | list[bytes]) -> Any:
        built = scripts.build(script, self._address.keys.prefix)
        request = {
            name: scripts.as_text(value) if isinstance(value, bytes) else list(map(scripts.as_text, value))
            for name, value in fields.items()
        }
        [[reply]] = await self.ask_each(("EVAL", built.source, 0, scripts.encode([request])))
        if isinstance(reply, ReplyError):
            raise self._stopped(built.locate(str(reply)))
        return reply

    async def ask_each(self, *commands: tuple[Value, ...]) -> list[Any]:
        async with asyncio.timeout(_STEP_SECONDS):
            replies = await self._connection.exchange(list(map(pack_command, commands)), len(commands))
        for reply in replies:
            if isinstance(reply, ReplyError):
                reply.raise_if_transient()
                raise self._stopped(str(reply))
        return replies

    def _stopped(self, error: str) -> UnsuitableRedis:
        return UnsuitableRedis(f"The upgrade of Redis at {self._address} has stopped, and can be run again: {error}")


def _why_it_waits(address: Address, alive: OldProcesses) -> str:
    workers = [f"{alive.workers} worker{'s' if alive.workers > 1 else ''}"] * bool(alive.workers)
    return (
        f"Redis at {address} holds toolq format 1, and the upgrade to format {FORMAT} waits for the old processes "
        f"to stop: {' and '.join(workers + ['a registry'] * alive.registries)}."
    )
