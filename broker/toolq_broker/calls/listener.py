"""Waiting for calls, and for changes to the catalog. One subscription serves all the waits in a partition."""

import asyncio
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import msgspec

from toolq_broker.calls import records
from toolq_broker.calls.rechecks import Rechecks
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

_NEWS_SECONDS = 0.25  # the news of an end comes by another connection, so a reply may overtake it


class Waiter(msgspec.Struct, eq=False):
    """One wait for a call. `ended` gets what came with the news of its end: the outcome, its size, or empty bytes."""

    call_id: str
    ended: asyncio.Future[bytes]
    on_update: OnUpdate | None
    link: Link
    connects: int  # the link's, when the wait began
    subscriptions: int  # the listener's, likewise
    is_known_to_redis: bool = False  # Redis has been asked to tell of its end, so the call may be rechecked

    @property
    def is_pending(self) -> bool:
        return self.is_known_to_redis and not self.ended.done()


class Listener:
    """Subscribes on first use, so a client that never waits opens no connection to listen on."""

    def __init__(self, link: Link) -> None:
        self.is_closed = False
        self.subscriptions = 0  # how many times it has subscribed; in between, it may have missed messages
        self._catalog_changes = 0
        self._channel = secrets.token_hex(8)
        self._link = link
        self._waiters: dict[str, list[Waiter]] = {}
        self._watchers: set[Wakeup] = set()
        self._rechecks: dict[Link, Rechecks] = {}
        self._tasks: list[asyncio.Task[None]] = []

    @property
    def catalog_changes(self) -> int:
        """A count that rises whenever the registry may have published something."""
        self._start()
        return self._catalog_changes

    async def submit_and_wait(self, submission: Submission, on_update: OnUpdate | None) -> Result:
        """The submission itself asks to be told of the call's end, so waiting takes no second request."""
        link = await placement.of_server(self._link, submission.tool.server)
        waiter = self._expect(link, submission.request.id, on_update)
        try:
            call_id, is_new = await submit(link, submission, self._channel)
            if on_update:
                on_update(call_id, {"type": "accepted"})
            if is_new:
                return await self._result(waiter, submission.summary)
        finally:
            self._forget(waiter)
        return await self.wait(call_id, on_update, submission.summary)

    async def wait(self, call_id: str, on_update: OnUpdate | None, summary: ToolSummary | None) -> Result:
        try:
            link = await placement.of_call(self._link, call_id)
        except BrokerUnavailable as error:
            raise _lost_sight_of(call_id, error.message) from None
        waiter = self._expect(link, call_id, on_update)
        try:
            try:
                has_ended = await self._ask(link, call_id)
            except BrokerUnavailable as error:
                raise _lost_sight_of(call_id, error.message) from None
            return await (_read_end(link, call_id, b"", summary) if has_ended else self._result(waiter, summary))
        finally:
            self._forget(waiter)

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
            channels = {link.keys.client_channel + self._channel: self._on_message}
            channels |= {link.keys.catalog_channel: self._on_catalog_changed}
            subscriber = Subscriber(link, channels, on_connect=lambda: self._on_connect(link))
            ask, was_missed = partial(self._ask, link), partial(self._was_missed, link)
            rechecks = Rechecks(link, subscriber, partial(self._awaited, link), ask, was_missed, self._give_up)
            self._rechecks[link] = rechecks
            self._tasks += map(asyncio.create_task, (subscriber.run(), rechecks.run()))

    def _expect(self, link: Link, call_id: str, on_update: OnUpdate | None) -> Waiter:
        self._start()
        self._subscribe(link)
        ended = self._tasks[0].get_loop().create_future()
        waiter = Waiter(call_id, ended, on_update, link, link.connects, self.subscriptions)
        self._waiters.setdefault(call_id, []).append(waiter)
        return waiter

    def _forget(self, waiter: Waiter) -> None:
        (waiters := self._waiters[waiter.call_id]).remove(waiter)
        if not waiters:
            del self._waiters[waiter.call_id]

    async def _ask(self, link: Link, call_id: str) -> bool:
        """Asks to be told of the call's end. If it has ended, or is unknown, this wakes its waiters and is True."""
        if has_ended := await link.run("calls/await", id=call_id, notify=self._channel) != 0:
            self._on_news(call_id, b"")
        return bool(has_ended)

    async def _result(self, waiter: Waiter, summary: ToolSummary | None) -> Result:
        link, outcome = waiter.link, await self._news_of_end(waiter)
        if link.has_replicas or link.connects != waiter.connects:
            outcome = await self._confirm(waiter, outcome)
        return await _read_end(link, waiter.call_id, outcome, summary)

    async def _confirm(self, waiter: Waiter, outcome: bytes) -> bytes:
        """The news leaves Redis before the replicas have the end that it tells of, so a failover may undo that end."""
        link, call_id = waiter.link, waiter.call_id
        while True:
            # While this future is pending, a recheck that fails would set an error that nobody reads.
            waiter.ended, waiter.is_known_to_redis = asyncio.get_running_loop().create_future(), False
            try:
                has_ended, _ = await asyncio.gather(self._ask(link, call_id), link.confirm(Needs.MINIMUM))
            except BrokerUnavailable as error:
                raise _lost_sight_of(call_id, error.message) from None
            if has_ended:
                return outcome if link.connects == waiter.connects else b""
            outcome = await self._news_of_end(waiter)

    def _news_of_end(self, waiter: Waiter) -> asyncio.Future[bytes]:
        """For a waiter that Redis has just been told of. Until now, rechecks have passed it over."""
        waiter.is_known_to_redis = True
        if (waiter.subscriptions, waiter.connects) != (self.subscriptions, waiter.link.connects):
            self._rechecks[waiter.link].ask_about_all()
        return waiter.ended

    def _on_connect(self, link: Link) -> None:
        self.subscriptions += 1
        self._rechecks[link].ask_about_all()
        self._on_catalog_changed(b"")

    def _on_message(self, message: bytes) -> None:
        words = message.split(b"\0")
        for call_id, outcome in zip(words[::2], words[1::2], strict=False):
            self._on_news(call_id.decode(errors="replace"), outcome)

    def _on_news(self, call_id: str, outcome: bytes) -> None:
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

    def _awaited(self, link: Link) -> Iterator[str]:
        """The ids of a partition's calls that are waited for. It skips each whose wait ends before its turn."""
        for call_id in list(self._waiters):
            if any(waiter.is_pending and waiter.link is link for waiter in self._waiters.get(call_id, ())):
                yield call_id

    async def _was_missed(self, link: Link, call_id: str) -> bool:
        """Like `_ask`, but returns whether the call has ended without its waiters being told."""
        if await link.run("calls/await", id=call_id, notify=self._channel) == 0:
            return False
        await asyncio.sleep(_NEWS_SECONDS)
        was_missed = any(waiter.is_pending for waiter in self._waiters.get(call_id, ()))
        self._on_news(call_id, b"")
        return was_missed

    def _give_up(self, call_id: str, cause: str) -> None:
        for waiter in self._waiters.get(call_id, ()):
            if waiter.is_pending:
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
