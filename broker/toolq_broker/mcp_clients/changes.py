"""How gateways hear that a server's lists or resources have changed, or that an MCP session has."""

from collections.abc import Callable, Collection
from typing import Any

import msgspec

from toolq_broker.redis import pacing
from toolq_broker.redis.link import Link
from toolq_broker.redis.subscriber import Subscriber


async def announce(link: Link, **change: str | None) -> None:
    """A change has a `server`, a `method` and a `uri`, or else a `session`.

    That may come with the session's request that `timed_out`, or with the connect link that it has `elicited`.
    """
    await link.command("PUBLISH", link.keys.changes_channel, msgspec.json.encode(change))


async def listen(link: Link, on_change: Callable[[Any], None], on_connect: Callable[[], None]) -> None:
    channels = {link.keys.changes_channel: lambda message: on_change(msgspec.json.decode(message))}
    await Subscriber(link, channels, on_connect=on_connect).run()


async def watch(link: Link, resources: Collection[tuple[str, str]], life_ms: int) -> None:
    """Asks workers to subscribe to each (server, URI) pair for the next `life_ms`."""
    await pacing.for_each(
        list(resources),
        lambda each: pacing.run(link, "mcp_clients/watch", server=each[0], uri=each[1], life_ms=life_ms),
    )


async def read_watched(link: Link, server: str) -> frozenset[str]:
    return frozenset(await link.scan("ZSCAN", link.keys.watched + server))
