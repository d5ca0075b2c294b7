"""Waiting for calls, and for changes to the catalog. One subscription serves all the waits in a partition."""

import asyncio
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import msgspec

from toolq_broker.calls import records
from toolq_broker.calls.submit import Submission, submit
from toolq_broker.partitions import placement
from toolq_broker.redis.link import Link
from toolq_broker.redis.replication import Needs
from toolq_broker.redis.subscriber import Subscriber
from toolq_core.backend import OnUpdate
from toolq_core.calls import ToolSummary
from toolq_core.errors import BrokerUnavailable, Expired
from toolq_core.results import Result
from toolq_core.wakeup import Wakeup

RECHECK_SECONDS = 3.0


@dataclass(slots=True, eq=False)
class Waiter:
    """One wait for a call. `ended` gets what came with the notice of its end: the outcome, its size, or empty bytes."""

    ended: asyncio.Future[bytes]
    on_update: OnUpdate | None
    link: Link
    connects: int  # the link's, when the wait began
    is_known_to_redis: bool = False  # Redis has the request for notice, so the call may be rechecked


class Listener:
    """Subscribes on first use, so a client that never waits opens no connection for notices."""

    def __init__(self, link: Link) -> None:
        self.is_closed = False
        self.subscriptions = 0  # how many times it has subscribed; in between, it may have missed notices
        self._catalog_changes = 0
        self._channel = secrets.token_hex(8)
        self._link = link
        self._waiters: dict[str, list[Waiter]] = {}
        self._watchers: set[Wakeup] = set()
        self._rechecks: dict[Link, Wakeup] = {}
        self._tasks: list[asyncio.Task[None]] = []

    @property
    def catalog_changes(self) -> int:
        """A count that rises whenever the registry may have published something."""
        self._start()
        return self._catalog_changes

    async def submit_and_wait(self, submission: Submission, on_update: OnUpdate | None) -> Result:
        """The submission itself asks for notice of the call's end, so waiting takes no second request."""
        subscriptions, summary = self.subscriptions, submission.summary
        link = await placement.of_server(self._link, submission.tool.server)
        with self._expecting(link, submission.request.id, on_update) as waiter:
            call_id, is_new = await submit(link, submission, self._channel)
            if on_update:
                on_update(call_id, {"type": "accepted"})
            if is_new:
                return await self._result(call_id, waiter, subscriptions, summary)
        return await self.wait(call_id, on_update, summary)

    async def wait(self, call_id: str, on_update: OnUpdate | None, summary: ToolSummary | None) -> Result:
        subscriptions = self.subscriptions
        try:
            link = await placement.of_call(self._link, call_id)
        except BrokerUnavailable as error:
            raise _lost_sight_of(call_id, error.message) from None
        with self._expecting(link, call_id, on_update) as waiter:
            try:
                has_ended = await self._ask(link, call_id)
            except BrokerUnavailable as error:
                raise _lost_sight_of(call_id, error.message) from None
            if has_ended:
                return await _read_end(link, call_id, b"", summary)
            return await self._result(call_id, waiter, subscriptions, summary)

    @contextmanager
    def watching(self) -> Iterator[Wakeup]:
        self._start()
        self._watchers.add(changed := Wakeup())
        try:
            yield changed
        finally:
            self._watchers.remove(changed)

    async def aclose(self) -> None:
        self.is_closed = True
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        for call_id in self._waiters:
            self._give_up(call_id, "The client was closed.")
        self._on_catalog_changed(b"")

    def _start(self) -> None:
        if self.is_closed:
            raise RuntimeError("This client is closed.")
        self._subscribe(self._link)

    def _subscribe(self, link: Link) -> None:
        """Each partition has a subscription and a recheck of its own, so that one which is down holds up no other."""
        if link not in self._rechecks:
            due = self._rechecks[link] = Wakeup()
            channels = {link.keys.client_channel + self._channel: self._on_notices}
            channels |= {link.keys.catalog_channel: self._on_catalog_changed}
            subscriber = Subscriber(link, channels, on_connect=lambda: self._on_connect(due))
            self._tasks += map(asyncio.create_task, (subscriber.run(), self._recheck_waiters(link, due)))

    @contextmanager
    def _expecting(self, link: Link, call_id: str, on_update: OnUpdate | None) -> Iterator[Waiter]:
        self._start()
        self._subscribe(link)
        waiter = Waiter(asyncio.get_running_loop().create_future(), on_update, link, link.connects)
        waiters = self._waiters.setdefault(call_id, [])
        waiters.append(waiter)
        try:
            yield waiter
        finally:
            waiters.remove(waiter)
            if not waiters:
                del self._waiters[call_id]

    async def _ask(self, link: Link, call_id: str) -> bool:
        """Asks for notice of the call's end. If it has ended, or is unknown, this wakes its waiters and is True."""
        if has_ended := await link.run("calls/await", id=call_id, notify=self._channel) != 0:
            self._on_notice(call_id, b"")
        return bool(has_ended)

    async def _result(self, call_id: str, waiter: Waiter, subscriptions: int, summary: ToolSummary | None) -> Result:
        waiter.is_known_to_redis = True
        if subscriptions != self.subscriptions:  # the notice may have come while nobody was subscribed
            self._rechecks[waiter.link].set()
        return await _read_end(waiter.link, call_id, await self._confirmed_end(call_id, waiter), summary)

    async def _confirmed_end(self, call_id: str, waiter: Waiter) -> bytes:
        """A notice leaves Redis before the replicas have the end that it tells of, so a failover may undo that end."""
        link = waiter.link
        while True:
            outcome = await waiter.ended
            if not link.has_replicas and link.connects == waiter.connects:
                return outcome
            # While this future is pending, a recheck that fails would set an error that nobody reads.
            waiter.ended, waiter.is_known_to_redis = asyncio.get_running_loop().create_future(), False
            try:
                has_ended, _ = await asyncio.gather(self._ask(link, call_id), link.confirm(Needs.MINIMUM))
            except BrokerUnavailable as error:
                raise _lost_sight_of(call_id, error.message) from None
            if has_ended:
                return outcome if link.connects == waiter.connects else b""
            waiter.is_known_to_redis = True

    def _on_connect(self, recheck: Wakeup) -> None:
        self.subscriptions += 1
        recheck.set()
        self._on_catalog_changed(b"")

    def _on_notices(self, message: bytes) -> None:
        words = message.split(b"\0")
        for call_id, outcome in zip(words[::2], words[1::2], strict=False):
            self._on_notice(call_id.decode(errors="replace"), outcome)

    def _on_notice(self, call_id: str, outcome: bytes) -> None:
        for waiter in self._waiters.get(call_id, ()):
            if outcome.startswith(b"!"):  # an update, such as progress; the call hasn't ended
                if waiter.on_update:
                    waiter.on_update(call_id, msgspec.json.decode(outcome[1:]))
            elif not waiter.ended.done():
                waiter.ended.set_result(outcome)

    def _on_catalog_changed(self, message: bytes) -> None:
        self._catalog_changes += 1
        for watcher in self._watchers:
            watcher.set()

    async def _recheck_waiters(self, link: Link, due: Wakeup) -> None:
        while True:
            await due.wait(RECHECK_SECONDS)
            ids = [
                call_id
                for call_id, waiters in self._waiters.items()
                if any(waiter.is_known_to_redis and waiter.link is link for waiter in waiters)
            ]
            replies = await asyncio.gather(*(self._ask(link, call_id) for call_id in ids), return_exceptions=True)
            for call_id, reply in zip(ids, replies, strict=True):
                if isinstance(reply, BrokerUnavailable):
                    self._give_up(call_id, reply.message)

    def _give_up(self, call_id: str, cause: str) -> None:
        for waiter in self._waiters.get(call_id, ()):
            if waiter.is_known_to_redis and not waiter.ended.done():
                waiter.ended.set_exception(_lost_sight_of(call_id, cause))


async def _read_end(link: Link, call_id: str, outcome: bytes, summary: ToolSummary | None) -> Result:
    try:
        if not outcome and (error := (await records.require_info(link, call_id)).error):
            raise error
        if result := await records.read_result(link, call_id, outcome=outcome, summary=summary):
            return result
    except BrokerUnavailable as error:
        raise _lost_sight_of(call_id, error.message) from None
    raise Expired(f"Call {call_id} ran, and its result is no longer kept.", call_id=call_id, may_have_run=True)


def _lost_sight_of(call_id: str, cause: str) -> BrokerUnavailable:
    message = f"{cause} Call {call_id} goes on, and can be asked for later."
    return BrokerUnavailable(message, call_id=call_id, may_have_run=True)
