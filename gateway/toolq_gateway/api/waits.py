"""The calls that a gateway follows for its /v1 callers.

A wait outlasts its request by some seconds. A caller that asks again finds it in place, at no cost to Redis.
"""

import asyncio
import logging
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import anyio
from msgspec.structs import replace

from toolq_broker.calls.record import read_record
from toolq_core.arguments import WIDEST_LIMITS, encode_arguments
from toolq_core.backend import Json
from toolq_core.calls import CallInfo, CallRequest
from toolq_core.errors import BrokerUnavailable, KeyConflict, ToolqError
from toolq_core.results import Result
from toolq_gateway.allowances import Allowance
from toolq_gateway.fleet import Fleet
from toolq_gateway.identity import Identity, with_user
from toolq_gateway.ownership import cancel_own

log = logging.getLogger("toolq.gateway")

_MOST_FOR_AN_AGENT = 250_000
_UNWATCHED_SECONDS = 5.0


class Watcher(Protocol):
    """Hears about calls. `entry` is the number that it gave for the call."""

    is_open: bool

    def on_accepted(self, entry: int, call_id: str) -> None: ...
    def on_question(self, entry: int) -> None: ...
    def on_end(self, entry: int, outcome: Result | ToolqError) -> None: ...


class _FollowedCall:
    __slots__ = ("agent", "call_id", "has_asked", "task", "user", "was_unwatched", "watchers")
    task: asyncio.Task[None]

    def __init__(self, agent: str | None, user: str | None, call_id: str | None, watcher: Watcher, entry: int) -> None:
        self.agent = agent
        self.user = user
        self.call_id = call_id  # None until it is accepted
        self.watchers = [(watcher, entry)]
        self.has_asked = False
        self.was_unwatched = False  # at the last sweep

    def add(self, watcher: Watcher, entry: int) -> None:
        while self.watchers and not self.watchers[-1][0].is_open:
            self.watchers.pop()
        self.watchers.append((watcher, entry))
        self.was_unwatched = False


class Waits:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._followed: set[_FollowedCall] = set()
        self._joinable: dict[str, _FollowedCall] = {}
        self._calls = Allowance(for_each_user=_MOST_FOR_AN_AGENT, for_an_agent=_MOST_FOR_AN_AGENT)
        # A client may wait twice for a moment.
        self._entries = Allowance(for_each_user=2 * _MOST_FOR_AN_AGENT, for_an_agent=2 * _MOST_FOR_AN_AGENT)
        self._scopes: set[anyio.CancelScope] = set()
        self._is_closing = False

    @contextmanager
    def at_most(self, seconds: float) -> Iterator[anyio.CancelScope]:
        """Cuts its block short after the seconds, or when this gateway stops. The caller then asks another."""
        with anyio.move_on_after(0 if self._is_closing else seconds) as scope:
            self._scopes.add(scope)
            try:
                yield scope
            finally:
                self._scopes.remove(scope)

    @contextmanager
    def room_for(self, identity: Identity, entries: int) -> Iterator[None]:
        """Counts a batch's entries while it is open. Many may be for one call, which is followed only once."""
        if not self._entries.has_room(identity.agent, identity.user, entries):
            raise _too_many()
        with self._entries.holding(identity.agent, identity.user, entries):
            yield

    def close(self) -> None:
        self._is_closing = True
        for scope in self._scopes:
            scope.cancel()

    async def run(self) -> None:
        """Drops the waits that nobody has come back for. When it is cancelled, it drops all."""
        try:
            while True:
                await anyio.sleep(_UNWATCHED_SECONDS)
                for followed in self._followed:
                    followed.watchers = [each for each in followed.watchers if each[0].is_open]
                    if followed.was_unwatched and followed.call_id:
                        self._close_to_others(followed)
                        followed.task.cancel()
                    followed.was_unwatched = not followed.watchers
        finally:
            for followed in self._followed:
                followed.task.cancel()

    def call(self, identity: Identity, request: CallRequest, watcher: Watcher, entry: int, *, waits: bool) -> None:
        """Submits a call, and `waits` for its end. The submission goes on if the watcher leaves."""
        user = identity.user or request.options.user  # `_call` checks it before anyone can join
        if self._has_room(request.agent, user, watcher, entry):
            followed = _FollowedCall(request.agent, user, None, watcher, entry)
            self._start(followed, self._call(followed, identity, request, waits))

    def join(self, identity: Identity, call_id: str, watcher: Watcher, entry: int) -> bool:
        """Adds a watcher to a call of the caller's own that is followed already. Returns False if there is none."""
        followed = self._joinable.get(call_id)
        if followed is None or not identity.owns(followed.agent, followed.user, self._fleet.manifest.policy):
            return False
        followed.add(watcher, entry)
        return True

    def follow(self, info: CallInfo, watcher: Watcher, entry: int) -> None:
        """Waits for a call that has been found to be the caller's own."""
        if followed := self._joinable.get(info.id):
            followed.add(watcher, entry)
        elif self._has_room(info.agent, info.user, watcher, entry):
            followed = self._joinable[info.id] = _FollowedCall(info.agent, info.user, info.id, watcher, entry)
            self._start(followed, self._wait(followed, info.id))

    def _has_room(self, agent: str | None, user: str | None, watcher: Watcher, entry: int) -> bool:
        if is_full := not self._calls.has_room(agent, user):
            watcher.on_end(entry, _too_many())
        return not is_full

    def _start(self, followed: _FollowedCall, work: Coroutine[Any, Any, None]) -> None:
        def forget(_: object) -> None:
            self._followed.remove(followed)
            self._calls.add(followed.agent, followed.user, -1)

        self._calls.add(followed.agent, followed.user, 1)
        self._followed.add(followed)
        followed.task = asyncio.create_task(work)
        followed.task.add_done_callback(forget)

    async def _wait(self, followed: _FollowedCall, call_id: str) -> None:
        try:
            self._end(followed, await self._fleet.wait(call_id, lambda *update: self._on_update(followed, *update)))
        except Exception as error:
            self._end(followed, error)

    async def _call(self, followed: _FollowedCall, identity: Identity, request: CallRequest, waits: bool) -> None:
        try:
            identity = await with_user(self._fleet, identity, request.options.user, request.name)
            if identity.user is not None:
                request.options = replace(request.options, user=identity.user)
            try:
                if waits:
                    result = await self._fleet.call(request, lambda *update: self._on_update(followed, *update))
                    return self._end(followed, result)
                call_id, _ = await self._fleet.submit(request)
            except ToolqError as refusal:
                if followed.call_id or not await self._was_accepted_earlier(identity, request, refusal):
                    raise
                call_id = request.id
            self._on_accepted(followed, call_id, is_joinable=waits)
            if waits:
                await self._wait(followed, call_id)
        except Exception as error:
            self._end(followed, error)

    async def _was_accepted_earlier(self, identity: Identity, request: CallRequest, refusal: ToolqError) -> bool:
        """A refusal says that the call didn't run, which isn't true if an earlier sending of it got through."""
        if request.resent_after_ms is None or isinstance(refusal, BrokerUnavailable | KeyConflict):
            return False
        if record := await read_record(self._fleet.link, request.id):
            digest = encode_arguments(request.arguments, WIDEST_LIMITS, schema={}).digest
            return (record.agent, record.user, record.digest) == (identity.agent, identity.user, digest)
        # The earlier sending may still be on its way through another gateway, and must not run after this refusal.
        return bool(request.resent_after_ms) and await cancel_own(self._fleet, identity, request.id) is not None

    def _on_update(self, followed: _FollowedCall, call_id: str, update: Json) -> None:
        if update["type"] == "accepted":
            self._on_accepted(followed, call_id, is_joinable=True)
        elif update["type"] == "question":
            followed.has_asked = True
            self._close_to_others(followed)  # a later watcher must learn from Redis whether the question is still open
            for watcher, entry in followed.watchers:
                watcher.on_question(entry)

    def _on_accepted(self, followed: _FollowedCall, call_id: str, *, is_joinable: bool) -> None:
        followed.call_id = call_id
        if is_joinable and not followed.has_asked:
            self._joinable[call_id] = followed
        for watcher, entry in followed.watchers:
            watcher.on_accepted(entry, call_id)

    def _end(self, followed: _FollowedCall, outcome: Result | Exception) -> None:
        self._close_to_others(followed)
        if not isinstance(outcome, Result):
            outcome = as_toolq_error(outcome, followed.call_id)
        for watcher, entry in followed.watchers:
            watcher.on_end(entry, outcome)

    def _close_to_others(self, followed: _FollowedCall) -> None:
        if followed.call_id and self._joinable.get(followed.call_id) is followed:
            del self._joinable[followed.call_id]


def as_toolq_error(error: Exception, call_id: str | None = None) -> ToolqError:
    """Any other error is a bug. It is logged, and its caller is told that nothing is certain."""
    if isinstance(error, ToolqError):
        return error
    log.error("A request under /v1 met an unexpected error", exc_info=error)
    return ToolqError("The gateway met an unexpected error.", call_id=call_id, may_have_run=True)


def _too_many() -> BrokerUnavailable:
    """Clients try again after this error, as they should."""
    message = f"An agent may wait for {_MOST_FOR_AN_AGENT:,} calls at one gateway, and one user for half of them."
    return BrokerUnavailable(message, retry_after=_UNWATCHED_SECONDS)
