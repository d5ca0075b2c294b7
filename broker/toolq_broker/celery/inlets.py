"""The bridge from Celery's lists to toolq's queues. Workers and the registry move each message into a call's record.

A message may be large, so it is read by a plain command and never enters a script. The script must still know that the
front of the list is the message that was read. So each removal leaves a new mark in Redis, and the next must name it.
Of several processes that read the same messages, one adopts them, and the others are refused.

If Celery has a Redis of its own, a message can't leave its list in that same step. The mark then has the digests of the
messages that were adopted, and whoever finds one of those still in the list removes it.
"""

import asyncio
import hashlib
import secrets
import time
import zlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn

from toolq_broker.celery.messages import TaskMessage, read_message
from toolq_broker.partitions import placement, quotas
from toolq_broker.redis import large_values
from toolq_broker.redis.keys import PRIORITY_STEPS, Key
from toolq_broker.redis.link import BULK_BYTES, Link
from toolq_broker.redis.replication import Needs
from toolq_broker.redis.subscriber import Subscriber
from toolq_core.limits import Limits, QueueLimits
from toolq_core.policy import Policy
from toolq_core.wakeup import Wakeup

# Inlets share this many marks. A mark is never deleted, or a reader that was frozen could find its old one again.
_SLOTS = 256
_MOST_MESSAGES = 64
_LONGEST_KEPT = 4096
_RECHECK_SECONDS = 1.0


class Admission(NamedTuple):
    """What a server's messages are judged by."""

    queue_limits: QueueLimits
    limits: Limits
    policy: Policy


class Bridge:
    def __init__(self, link: Link, admission_to: Callable[[str], Admission]) -> None:
        self._link = link.home
        self._admission_to = admission_to
        self._count = 4  # how many messages to read at once; it grows while they are small

    async def adopt_some(self, server: str, celery: Link, *, is_stray: bool = False) -> bool:
        """Adopts messages from the front of a server's inlets on this link. Returns True if it should go on at once."""
        if (link := await placement.of_server(self._link, server)) is self._link:
            link = await placement.place(link, server, is_stray=is_stray)
        inlets = zip(link.keys.inlets(server), PRIORITY_STEPS, strict=True)
        adopt = self._adopt_in_place if celery is link else self._adopt_and_remove
        return any(await asyncio.gather(*(adopt(link, celery, server, *each) for each in inlets)))

    async def _adopt_in_place(self, link: Link, celery: Link, server: str, inlet: Key, priority: int) -> bool:
        slot = str((zlib.crc32(server.encode()) + priority) % _SLOTS)
        reading_mark = link.command("HGET", link.keys.inlet_marks, slot)  # it is sent first, as it must be
        last_mark, (messages, may_be_more) = await asyncio.gather(reading_mark, self._read(celery, inlet))
        marks = [last_mark or b"", *(secrets.token_hex(8).encode() for _ in messages)]
        return all(await self._adopt(link, server, priority, messages, marks, slot=slot, inlet=inlet)) and may_be_more

    async def _adopt_and_remove(self, link: Link, celery: Link, server: str, inlet: Key, priority: int) -> bool:
        if not await celery.command("EXISTS", inlet):
            return False
        slot, token = f"{priority} {server}", secrets.token_hex(8).encode()
        # A message may be removed only once the replicas have its adoption.
        marks = [await link.command("HGET", link.keys.inlet_marks, slot, needs=Needs.HEALTHY) or b""]
        messages, _ = await self._read(celery, inlet)
        digests = [hashlib.sha1(each, usedforsecurity=False).hexdigest()[:16].encode() for each in messages]
        if left_over := [each for each, digest in zip(messages, digests, strict=True) if digest in marks[0]]:
            await _remove(celery, inlet, left_over)
            return True
        marks += [b" ".join([token, *digests[: count + 1]]) for count in range(len(messages))]
        if count := sum(await self._adopt(link, server, priority, messages, marks, slot=slot)):
            await _remove(celery, inlet, messages[:count])
            # Forget the digests, so that a producer may send the very same message again later.
            await link.run("celery/adopt", slot=slot, last_mark=marks[count], mark=token)
        return bool(count)

    async def _read(self, celery: Link, inlet: Key) -> tuple[list[bytes], bool]:
        """Returns the first messages, and whether there may be more."""
        count = self._count
        # A script removes them by their places, so whichever master runs it must have them.
        messages = await celery.command("LRANGE", inlet, -count, -1, needs=Needs.HEALTHY)
        if messages:
            is_small = sum(map(len, messages)) < BULK_BYTES
            self._count = min(4 * count, _MOST_MESSAGES) if is_small and len(messages) == count else max(1, count // 2)
        return messages[::-1], len(messages) == count

    async def _adopt(
        self, link: Link, server: str, priority: int, messages: list[bytes], marks: list[bytes], **place: str
    ) -> list[int]:
        """Each message replaces one of the marks with the next. Returns 1 for each that was adopted, and then 0."""
        queue_limits, limits, policy = self._admission_to(server)

        async def charge(read: TaskMessage) -> Mapping[str, Any]:
            own = policy.of(read.call.agent)
            return await quotas.charge(link, read.id, read.call, own) if read.id and not read.error else {}

        reads, adoptions = [read_message(each, server, queue_limits, limits) for each in messages], []
        charges = await asyncio.gather(*map(charge, reads)) if link.tag else [{}] * len(reads)
        for number, (message, read, charged) in enumerate(zip(messages, reads, charges, strict=True)):
            read.call.priority, read.call.is_bridged = priority, "inlet" not in place
            fields: dict[str, Any] = place | dict(charged)
            adoption = large_values.run(
                link,
                "celery/adopt",
                read.payloads,
                server=server,
                last_mark=marks[number],
                mark=marks[number + 1],
                id=read.id,
                call=read.call.as_given(),
                fingerprint=read.fingerprint,
                max_queued=queue_limits.max_queued,
                code=read.error and read.error.code,
                reason=read.error and read.error.message,
                malformed=message[:_LONGEST_KEPT] if read.is_malformed else None,
                **fields,
            )
            adoptions.append(adoption)
        return list(await asyncio.gather(*adoptions))


async def _remove(celery: Link, inlet: Key, messages: list[bytes]) -> None:
    await asyncio.gather(*(celery.command("LREM", inlet, -1, pieces=[message]) for message in messages))


class InletWatcher:
    """Adopts messages as they come to a Redis of Celery's own. Nothing else waits for it, since that may be down."""

    def __init__(self, celery: Link, bridge: Bridge, servers: set[str]) -> None:
        self.subscriber = Subscriber(celery, {}, on_connect=self.recheck, on_queue_write=self._notice)
        self._celery = celery
        self._bridge = bridge
        self._servers = servers
        self._noticed: set[str] = set()
        self._wakeup = Wakeup()

    def recheck(self) -> None:
        self._noticed |= self._servers
        self._wakeup.set()

    async def run(self) -> NoReturn:
        recheck_at = 0.0
        while True:
            await self._wakeup.wait(_RECHECK_SECONDS)
            if time.monotonic() >= recheck_at:  # even while one server is busy, or a new one would never be watched
                self._noticed |= self._servers
                recheck_at = time.monotonic() + _RECHECK_SECONDS
            servers, self._noticed = self._noticed & self._servers, set()
            await asyncio.gather(*map(self._adopt, servers))

    async def _adopt(self, server: str) -> None:
        if await self._bridge.adopt_some(server, self._celery):
            self._notice(server)
        else:
            self.subscriber.watch_queue(server, self._celery.keys.inlets(server), 0)

    def _notice(self, server: str) -> None:
        self._noticed.add(server)
        self._wakeup.set()
