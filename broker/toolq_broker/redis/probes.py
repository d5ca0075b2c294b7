"""Tries each thing that toolq needs of Redis, since an ACL or a hosted service may refuse any. Nothing is stored."""

import asyncio
from typing import Literal

from toolq_broker.redis.link import Link
from toolq_broker.redis.protocol import ReplyError, Value
from toolq_broker.redis.sender import REPLY_TIMEOUT
from toolq_core.errors import BrokerUnavailable, describe

Need = Literal["scripts", "channels", "tracking", "script load", "wait"]

# Like toolq's own, it has a flag and uses a key that it wasn't given.
_SCRIPT = "#!lua flags=allow-oom\nreturn {redis.call('TIME'), redis.call('EXISTS', ARGV[1] .. ':other')}"


async def refusals(link: Link, *needs: Need) -> dict[Need, str]:
    """Returns Redis's error for each of these that it refuses."""
    try:
        found = {need: await _refusal(link, need) for need in needs}
    except OSError as error:
        raise BrokerUnavailable(f"Can't reach Redis at {link.address}: {describe(error).rstrip('.')}.") from None
    return {need: error for need, error in found.items() if error}


async def _refusal(link: Link, need: Need) -> str | None:
    async with asyncio.timeout(REPLY_TIMEOUT):
        connection = await link.open_connection()
        try:
            for command in _commands(link, need):
                await connection.ask(*command)
        except ReplyError as error:
            return str(error)
        finally:
            connection.abort()
    return None


def _commands(link: Link, need: Need) -> list[tuple[Value, ...]]:
    key, channel = link.name_of(link.keys.absent), link.name_of(link.keys.client_channel + "probe")
    sharded = "S" if link.tag else ""
    commands: dict[Need, list[tuple[Value, ...]]] = {
        "scripts": [("EVAL", _SCRIPT, *((1, key) if link.tag else (0,)), key)],
        "channels": [(f"{sharded}PUBLISH", channel, ""), (f"{sharded}SUBSCRIBE", channel)],
        "tracking": [("HELLO", 3), ("CLIENT", "TRACKING", "ON")],
        "script load": [("SCRIPT", "LOAD", "return 1")],
        "wait": [("WAIT", 0, 1)],
    }
    return commands[need]
