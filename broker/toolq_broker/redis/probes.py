"""Tries each thing that toolq needs of Redis, since an ACL or a hosted service may refuse any. Nothing is stored."""

import asyncio
import hashlib
from typing import Literal

from toolq_broker.redis.link import Link
from toolq_broker.redis.protocol import ReplyError, Value
from toolq_broker.redis.sender import REPLY_TIMEOUT
from toolq_core.errors import BrokerUnavailable, describe

Need = Literal[
    "keys", "ping", "info", "scripts", "channels", "tracking", "wait", "script load", "transactions", "events"
]

# Like toolq's own, it has a flag and uses a key that it wasn't given.
_SCRIPT = "#!lua flags=allow-oom\nreturn {redis.call('TIME'), redis.call('EXISTS', ARGV[1] .. ':other')}"


async def refusals(link: Link, *needs: Need) -> dict[Need, str]:
    """Returns Redis's error for each of these that it refuses."""
    try:
        found = {need: await _refusal(link, need) for need in needs}
    except OSError as error:
        raise BrokerUnavailable(f"Can't reach Redis at {link.address}: {describe(error).rstrip('.')}.") from None
    return {need: error for need, error in found.items() if error}


def events_pattern(link: Link) -> str:
    """Flower's subscription, which an ACL must spell out."""
    return f"{link.keys.prefix}/{link.address.db}.celeryev/*"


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
    sha = hashlib.sha1(_SCRIPT.encode(), usedforsecurity=False).hexdigest()
    arguments: tuple[Value, ...] = (1, key, key) if link.tag else (0, key)
    commands: dict[Need, list[tuple[Value, ...]]] = {
        "keys": [("EXISTS", key), ("DEL", key)],
        "ping": [("PING",)],
        "info": [("INFO", "replication")],
        "scripts": [("EVAL", _SCRIPT, *arguments), ("EVALSHA", sha, *arguments)],
        "channels": [(f"{sharded}PUBLISH", channel, ""), (f"{sharded}SUBSCRIBE", channel)],
        "tracking": [("HELLO", 3), ("CLIENT", "TRACKING", "ON")],
        "script load": [("SCRIPT", "LOAD", "return 1"), ("SCRIPT", "EXISTS", sha)],
        "transactions": [("MULTI",), ("EXEC",)],
        "events": [("PSUBSCRIBE", events_pattern(link))],
        "wait": [("WAIT", 0, 1)],
    }
    return commands[need]
