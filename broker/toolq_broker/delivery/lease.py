"""A worker's leases. Each is one heartbeat that covers all of its calls and reports in one partition."""

import asyncio
import itertools
import logging
import secrets
import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from functools import partial

from toolq_broker.redis.address import Address
from toolq_broker.redis.link import Link
from toolq_core.limits import DEFAULT_LEASE_MS

log = logging.getLogger("toolq.worker")

LIFE = DEFAULT_LEASE_MS / 1000

_BEATS_PER_LIFE = 6
# A heartbeat is also how a worker learns that Redis has lost its lease, so a long lease is renewed no less often.
_SLOWEST_BEAT_SECONDS = 1.0
_ENDING_SECONDS = 3.0

# It is given a function that can be pickled, for another process to call if this one dies, or None to take that back.
SetLastTask = Callable[[Callable[[], None] | None], None]


class Leases:
    """A worker has one in the home, and one in each partition that has a server of its own."""

    def __init__(self, link: Link, life: float = LIFE, set_last_task: SetLastTask = lambda task: None) -> None:
        self.life = life  # in seconds; a change applies from the next heartbeat
        # A worker gets a new lease when it loses one, and keeps its inbox.
        self.inbox = secrets.token_hex(8)
        self.has_resigned = False
        self._set_last_task = set_last_task
        self._numbers = itertools.count(1)
        self._by_link: dict[Link, Lease] = {}
        self.home = self.of(link)

    @property
    def renew_every(self) -> float:
        return min(self.life / _BEATS_PER_LIFE, _SLOWEST_BEAT_SECONDS)

    def of(self, link: Link) -> "Lease":
        if link not in self._by_link:
            self._by_link[link] = Lease(link, self)
        return self._by_link[link]

    def new_id(self) -> str:
        return f"{self.inbox}.{next(self._numbers)}"

    def tell_warden(self) -> None:
        """A lease that was replaced needs no ending: Redis has forgotten it, or the sweep is already recovering it."""
        ids, link = {each.partition: lease.id for each, lease in self._by_link.items() if lease.id}, self.home.link
        self._set_last_task(partial(end_for_dead_worker, link.address, link.directory.count, ids))

    async def resign(self) -> None:
        self.has_resigned = True  # or a heartbeat that finds a lease gone would open another
        await asyncio.gather(*(_end(link, lease.id) for link, lease in self._by_link.items() if lease.id))
        self._set_last_task(None)

    async def aclose(self) -> None:
        await asyncio.gather(*(lease.aclose() for lease in self._by_link.values()))


class Lease:
    def __init__(self, link: Link, owner: Leases) -> None:
        self.id = ""
        self.link = link
        self.workers = 1  # how many have a lease here, as of the last heartbeat
        self._owner = owner
        # Heartbeats get their own connection, or the lease could expire while one waits behind large results.
        self._heartbeat_link = link.another()
        self._good_until = 0.0

    def covers(self, lease_id: str) -> bool:
        """Whether this lease is surely still alive. It may not be if, say, the process was frozen for a while."""
        return lease_id == self.id and time.monotonic() < self._good_until

    async def renew(self) -> bool:
        """Sends a heartbeat. Returns True if it had to open a new lease, so the worker must report its servers anew."""
        if (self.id and await self._heartbeat(self.id, is_new=False)) or self._owner.has_resigned:
            return False
        if self.id:
            log.warning("Redis no longer knows this worker's lease; opening a new one")
        fresh = self._owner.new_id()
        await self._heartbeat(fresh, is_new=True)
        self.id = fresh
        self._owner.tell_warden()
        return True

    async def call_ids(self, lease_id: str) -> set[str]:
        return {call_id.decode() for call_id in await self.link.command("SMEMBERS", self.link.keys.taken + lease_id)}

    async def count_calls(self, lease_id: str) -> int:
        return int(await self.link.command("SCARD", self.link.keys.taken + lease_id))

    def disown(self, lease_id: str, call_id: str) -> Awaitable[object]:
        """Gives up a call that Redis lists under this lease, but that the worker doesn't have.

        The request is queued before this returns, so it reaches Redis ahead of any later claim.
        """
        return self.link.run("delivery/release", id=call_id, lease=lease_id, cause="Redis lost track of its answer")

    async def aclose(self) -> None:
        await self._heartbeat_link.aclose()

    async def _heartbeat(self, lease_id: str, *, is_new: bool) -> bool:
        life_ms, good_until = int(self._owner.life * 1000), time.monotonic() + self._owner.life
        self._good_until = min(self._good_until, good_until)  # a shorter life may take effect without a reply
        opens = 1 if is_new else None
        renewed = await self._heartbeat_link.run("delivery/heartbeat", lease=lease_id, life_ms=life_ms, is_new=opens)
        if renewed:
            self._good_until, self.workers = good_until, renewed
        return bool(renewed)


def inbox_of(lease_id: str) -> str:
    """What the ids of one worker's leases have in common."""
    return lease_id.partition(".")[0]


async def has_lease(link: Link, inbox: str) -> bool:
    """Whether the worker with this inbox has a lease that hasn't expired."""
    seconds, _ = await link.command("TIME")
    leases = await link.command("ZRANGE", link.keys.leases, int(seconds) * 1000, "+inf", "BYSCORE")
    return any(inbox_of(lease.decode()) == inbox for lease in leases)


def end_for_dead_worker(address: Address, partitions: int, ids: dict[int | None, str]) -> None:
    """Passes on a dead worker's calls at once. If Redis doesn't answer soon, they wait for the lease to expire."""

    async def end() -> None:
        async with aclosing(Link(address)) as link, asyncio.timeout(_ENDING_SECONDS):
            link.directory.count = partitions
            links = {link if number is None else link.to_partition(number): each for number, each in ids.items()}
            await asyncio.gather(*(_end(*each, "its worker died") for each in links.items()), return_exceptions=True)

    with suppress(TimeoutError):
        asyncio.run(end())


async def _end(link: Link, lease_id: str, cause: str | None = None) -> None:
    while await link.run("delivery/resign", lease=lease_id, cause=cause):
        pass
