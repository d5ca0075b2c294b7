"""Asking the Redis server about itself."""

import asyncio

from toolq_broker.redis import checks
from toolq_broker.redis.address import Address
from toolq_broker.redis.link import Link
from toolq_broker.redis.protocol import Node, ReplyError
from toolq_broker.redis.sender import REPLY_TIMEOUT
from toolq_core.errors import BrokerUnavailable, describe


async def ping(link: Link) -> None:
    await link.command("PING")


async def read_time(link: Link) -> int:
    """In seconds since the epoch."""
    return int((await link.command("TIME"))[0])


async def read_maxmemory(link: Link) -> int:
    """In bytes. It is 0 if there is no limit, or if a hosted server hides it."""
    try:
        return int(checks.parse_info(await link.command("INFO", "memory")).get("maxmemory", 0))
    except BrokerUnavailable:
        return 0


async def survey(address: Address, node: Node | None = None) -> dict[str, str]:
    """Reads the server's settings on a connection of its own, because a link refuses a server that is unsuitable.

    If no node is given and the URL names several, it reads the first that answers.
    """
    if not node and address.cluster_nodes:
        problems = []
        for each in address.cluster_nodes:
            try:
                return await survey(address, each)
            except BrokerUnavailable as outage:
                problems.append(outage.message)
        raise BrokerUnavailable(" ".join(problems))
    try:
        async with asyncio.timeout(REPLY_TIMEOUT):
            connection = await address.connect(node)
            try:
                return await checks.survey(connection)
            finally:
                connection.abort()
    except (ReplyError, OSError) as error:
        place = f"{node[0]}:{node[1]}" if node else address
        raise BrokerUnavailable(f"Can't reach Redis at {place}: {describe(error).rstrip('.')}.") from None
