"""Which partition has a server, or a call. On a plain Redis each function gives the home, and asks Redis nothing."""

import asyncio
import logging
from typing import Any

from toolq_broker.redis.link import Link
from toolq_broker.redis.nodes import HOME_TAG, tag_of
from toolq_core.errors import BrokerUnavailable, Overloaded
from toolq_core.loops import silence

log = logging.getLogger("toolq.redis")

DEFAULT_COUNT = 16

_PROBE_SECONDS = 3.0


async def is_cluster(link: Link) -> bool:
    if link.nodes.is_cluster is None:
        await link.home.command("PING")
    return bool(link.nodes.is_cluster)


async def refresh(link: Link) -> None:
    """Reads where the servers lie."""
    if await is_cluster(link):
        home, directory = link.home, link.directory
        placed, count = await asyncio.gather(
            home.read_hash(link.keys.placements), home.command("GET", link.keys.partitions)
        )
        directory.count = int(count or directory.count)
        numbers = {server: int(place.removesuffix(" stray")) for server, place in placed.items()}
        # A new fleet's count may have been read just before it was set, and without it a place means nothing.
        directory.servers |= {server: number for server, number in numbers.items() if number < directory.count}


async def in_use(link: Link) -> list[Link]:
    """The home, and each partition that has a server."""
    await refresh(link)
    return [link.home, *map(link.to_partition, sorted(set(link.directory.servers.values())))]


async def settle_count(link: Link, wanted: int | None) -> None:
    """Gives a new fleet on a Cluster its number of partitions, and warns if the config's isn't the one in force."""
    count = 1
    if await is_cluster(link):
        count = link.directory.count = await link.home.run("partitions/place", count=wanted or DEFAULT_COUNT)
    if wanted not in (None, count):
        why = "Only `toolq restore` changes that" if link.tag else "Its Redis isn't a Cluster"
        log.warning("The config has `partitions: %d`, and the fleet has %d. %s", wanted, count, why)


async def place(link: Link, server: str, *, is_stray: bool = False) -> Link:
    """Returns the server's partition, and first gives it one if it has none.

    A stray is a name that only calls have, such as a mistyped Celery queue's. It gets no partition of its own.
    """
    if not await is_cluster(link):
        return link.home
    home, directory = link.home, link.directory
    directory.count = count = await home.run("partitions/place", count=directory.count or DEFAULT_COUNT)
    tags = [HOME_TAG, *(tag_of(number, count) for number in range(count))]
    shards, wanted = [str(link.nodes.master_of(tag)) for tag in tags], directory.servers.get(server)
    fields = {"count": count, "server": server, "shards": shards, "wanted": wanted, "is_stray": is_stray or None}
    if (number := await home.run("partitions/place", **fields)) is None:
        raise Overloaded(f"The Cluster has no room for the server {server!r}: too many names have been placed on it.")
    directory.servers[server] = number
    return link.to_partition(number)


async def of_server(link: Link, server: str) -> Link:
    """A server that was never placed gets the home, which has no calls."""
    if server not in link.directory.servers and link.nodes.is_cluster is not False:
        await refresh(link)
    return last_known(link, server)


def last_known(link: Link, server: str) -> Link:
    """Like `of_server`, as of the last refresh."""
    number = link.directory.servers.get(server)
    return link.home if number is None else link.to_partition(number)


def note_call(link: Link, call_id: str) -> None:
    if link.partition is not None:
        link.directory.note_call(call_id, link.partition)


def known_place(link: Link, call_id: str) -> Link | None:
    """The call's partition, if that is known without asking."""
    if link.partition is not None or link.nodes.is_cluster is False:
        return link
    number = link.directory.calls.get(call_id)
    return None if number is None else link.to_partition(number)


async def of_call(link: Link, call_id: str) -> Link:
    """The partition that has the call's record, or else the home.

    An id says nothing of its partition, since Celery's producers choose their own and a restore may move a call. So all
    are asked at once, and the first that has it wins. A shard that is down then hides only its own calls.
    """
    if known := known_place(link, call_id):
        return known
    if not await is_cluster(link):
        return link
    asked = {each.command("EXISTS", link.keys.record + call_id): each for each in (await in_use(link))[1:]}
    if not (found := await first_to_answer(asked)):
        return link
    note_call(found[0], call_id)
    return found[0]


async def first_to_answer(asked: dict[asyncio.Future[Any], Link]) -> tuple[Link, Any] | None:
    """The first reply that is true, with its link. If there is none and a request has failed, it raises that error."""
    for reply in asked:
        reply.add_done_callback(silence)
    waiting, failure = set(asked), None
    while waiting:
        done, waiting = await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)
        for reply in done:
            if isinstance(error := reply.exception(), BrokerUnavailable):
                failure = error
            elif reply.result():
                return asked[reply], reply.result()
    if failure:
        raise failure
    return None


async def probe(link: Link) -> list[Link]:
    """Returns the home and the partitions that answer. It notes the others, so that a report can leave them out."""
    links = await in_use(link)
    pings = {each.partition: each.command("EXISTS", link.keys.format) for each in links[1:]}
    for ping in pings.values():
        ping.add_done_callback(silence)
    if pings:
        await asyncio.wait(pings.values(), timeout=_PROBE_SECONDS)
    link.directory.down = {number for number, ping in pings.items() if not ping.done() or ping.exception()}
    return list(filter(is_up, links))


def is_up(link: Link) -> bool:
    """As of the last probe."""
    return link.partition not in link.directory.down


async def that_are_up(link: Link) -> list[Link]:
    return list(filter(is_up, await in_use(link)))
