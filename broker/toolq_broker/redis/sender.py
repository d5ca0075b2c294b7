"""Sends all the requests that are ready in one round trip, on one connection.

A lone request leaves at once, and those made while it is under way form the next batch. If the connection fails, the
batch is sent again, so every script must do no harm when it gets a request twice. If Redis has replicas, the reply to
a step that matters waits for them, as replication.py explains.
"""

import asyncio
import logging
import math
import random
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import msgspec

from toolq_broker.redis import replication, scripts
from toolq_broker.redis.address import Address
from toolq_broker.redis.keys import Key
from toolq_broker.redis.nodes import Nodes
from toolq_broker.redis.protocol import (
    BadLogin,
    Buffer,
    Loading,
    Node,
    Redirected,
    RedisProtocol,
    ReplyError,
    Value,
    pack_command,
    pack_in_pieces,
)
from toolq_broker.redis.replication import Confirmer, Needs
from toolq_core.errors import BrokerUnavailable, describe

log = logging.getLogger("toolq.redis")

REPLY_TIMEOUT = 5.0

# A larger batch saves little more, and makes client, Redis and worker wait for each other instead of working at once.
_BATCH_REQUESTS = 64
# But if even the quickest round trip takes this long, it is the network that they wait for.
_FAR_SECONDS, _FAR_BATCH_REQUESTS = 0.002, 128
_BATCH_BYTES = 512_000  # Lua takes some milliseconds for this much
_SLOWEST_BYTES_PER_SECOND = 2_000_000
_LONGEST_TIMEOUT = 80.0
_CLOSE_SECONDS = 0.2
_QUIET_REDIRECTS = 15  # a slot's move is routine, unless it takes more than some seconds


class _QueuedRequest(msgspec.Struct, eq=False, gc=False):
    script: str | None
    subject: object  # the id of the call or the session that it is about, if any
    values: Any  # a script's fields, or a command's words
    size: int
    reply: asyncio.Future[Any]
    made_at: float
    needs: Needs | None  # the replicas that must have it before its reply is passed on
    pieces: Sequence[Buffer]
    times_sent: int = 0


class Unanswered(BrokerUnavailable):
    """A request may have taken effect, and Redis didn't say whether it did."""


@contextmanager
def doubting(effect: str) -> Iterator[None]:
    """Put it around a request that changes something. If that goes unanswered, the error says that it may have."""
    try:
        yield
    except Unanswered as error:
        message = f"It isn't known whether {effect}: the request was sent, and Redis didn't confirm it. {error}"
        raise Unanswered(message, may_have_run=True) from None


class Destination(Protocol):
    """Where the requests go. `Link` is the one kind."""

    address: Address
    nodes: Nodes
    outage_timeout: float
    connects: int

    @property
    def tag(self) -> str: ...

    def name_of(self, key: Key) -> str: ...

    async def connect(self) -> RedisProtocol: ...


class Sender:
    def __init__(self, to: Destination) -> None:
        self.confirmer: Confirmer[_QueuedRequest] = Confirmer(str(to.address), self._is_still_master)
        self._to = to
        self._address = to.address
        self._connection: RedisProtocol | None = None
        self._loaded: set[str | None] = set()  # the scripts whose source was sent on this connection
        self._waiting: deque[_QueuedRequest] = deque()
        self._pump: asyncio.Task[None] | None = None
        self._timeout = REPLY_TIMEOUT
        self._quickest = math.inf  # of the round trips on this connection, in seconds

    async def aclose(self) -> None:
        if self._pump:
            # Give requests that nobody awaits, such as a cancellation, a moment to reach Redis.
            await asyncio.wait([self._pump], timeout=_CLOSE_SECONDS)
        if self._pump:
            self._pump.cancel()
            await asyncio.wait([self._pump])
        while self._waiting:
            request = self._waiting.pop()
            _fail(request, "The connection was closed.")
            if not request.reply.cancelled():
                request.reply.exception()  # or asyncio would log it if nobody awaits the reply
        if connection := self._connection:
            self._disconnect()
            await connection.closed.wait()

    def enqueue(
        self,
        script: str | None,
        subject: object,
        values: Any,
        size: int,
        needs: Needs | None,
        pieces: Sequence[Buffer] = (),
    ) -> asyncio.Future[Any]:
        # Before Python 3.12, `get_running_loop` makes a system call.
        loop = self._pump.get_loop() if self._pump else asyncio.get_running_loop()
        request = _QueuedRequest(script, subject, values, size, loop.create_future(), time.monotonic(), needs, pieces)
        self._waiting.append(request)
        if self._pump is None:
            self._pump = loop.create_task(self._send_all())
        return request.reply

    async def _send_all(self) -> None:
        failures = 0
        try:
            while self._waiting or self.confirmer.held:
                batch = self._next_batch()
                try:
                    await self._exchange(batch)
                    failures = 0
                except BaseException as error:
                    unanswered = dict.fromkeys([*self.confirmer.take_back(), *batch])
                    self._waiting.extendleft(request for request in reversed(unanswered) if not request.reply.done())
                    if not isinstance(error, Exception):
                        raise
                    await self._recover(error, failures)
                    failures += 1
        finally:
            self._pump = None

    def _next_batch(self) -> list[_QueuedRequest]:
        batch: list[_QueuedRequest] = []
        size = 0
        most = _FAR_BATCH_REQUESTS if self._quickest > _FAR_SECONDS else _BATCH_REQUESTS
        if len(self._waiting) < most * 1.5:  # a script's run for the last few would cost as much as a dozen requests
            most = len(self._waiting)
        while self._waiting and len(batch) < most and size < _BATCH_BYTES:
            batch.append(self._waiting.popleft())
            size += batch[-1].size
        return batch

    async def _exchange(self, batch: list[_QueuedRequest]) -> None:
        self._connection = connection = self._connection or await self._to.connect()
        groups, confirmer, has_steps = _grouped(batch), self.confirmer, False
        packed = [piece for group in groups for piece in self._pack(group)]
        for request in batch:
            request.times_sent += 1
            has_steps = has_steps or request.needs is not None
        if self._to.nodes.sentinels and self._to.nodes.sentinels.is_promoting:
            confirmer.doubt()
        look = await self._pack_look(batch) if (has_steps or confirmer.held) and confirmer.is_due else []
        # Use a plain timer, because `asyncio.timeout` would add 5% to the work of a lone call.
        seconds = self._timeout + sum(map(len, packed)) / _SLOWEST_BYTES_PER_SECOND
        timer = asyncio.get_running_loop().call_later(seconds, connection.time_out)
        try:
            sent_at = time.monotonic()
            answers = await connection.exchange(packed + look, len(groups) + len(look))
            self._quickest = min(self._quickest, connection.heard_at - sent_at)
            replies, seen = list(zip(groups, answers, strict=False)), answers[len(groups) :]
            for group, reply in replies:
                for request in group if isinstance(reply, ReplyError) and reply.is_redirect else ():
                    request.times_sent -= 1  # it surely had no effect
            for group in [group for group, reply in replies if not self._resolve(group, reply, bool(look))]:
                self._loaded.clear()
                [reply] = await connection.exchange(self._pack(group, was_refused=True))
                self._resolve(group, reply, bool(look))
                seen = []  # that look came before this step
        finally:
            timer.cancel()
        self._timeout = REPLY_TIMEOUT
        if seen:
            await self._release(seen)

    async def _pack_look(self, batch: list[_QueuedRequest]) -> list[Buffer]:
        if not batch:
            await self.confirmer.pause()
        return [self._pack_script(replication.SCRIPT, [{}]), *self.confirmer.wait_command()]

    async def _release(self, seen: list[Any]) -> None:
        if _is_unknown_script(seen[0]):
            self._loaded.clear()
            return
        await self.confirmer.release(*seen)
        for request in self.confirmer.take_overdue(self._to.outage_timeout):
            _fail(request, f"The replicas of Redis at {self._address} didn't confirm a step. See `toolq status`.")

    async def _is_still_master(self, healthy: list[Node], missing: list[Node]) -> bool:
        if not (connection := self._connection):
            return False
        return await self._to.nodes.is_still_master(connection, self._to.tag, healthy, missing)

    def _pack(self, group: list[_QueuedRequest], *, was_refused: bool = False) -> list[Buffer]:
        if group[0].pieces:
            return pack_in_pieces(self._with_tag(group[0].values), group[0].pieces)
        if not (name := group[0].script):
            return [_pack_words(self._with_tag(group[0].values))]
        for request in group:
            if request.times_sent > was_refused:
                # An earlier sending may have taken effect. Some scripts need to know that, and how long ago.
                request.values["resent_after_ms"] = math.ceil((time.monotonic() - request.made_at) * 1000)
        return [self._pack_script(name, [request.values for request in group])]

    def _pack_script(self, name: str, requests: list[dict[str, Any]]) -> bytes:
        script = scripts.build(name, self._address.keys.prefix, self._to.tag)
        # Send the source the first time: a resend after NOSCRIPT would let later requests overtake these.
        command = ("EVALSHA", script.sha) if name in self._loaded else ("EVAL", script.source)
        self._loaded.add(name)
        declared = (1, self._to.name_of(self._address.keys.absent)) if self._to.tag else (0,)
        return pack_command((*command, *declared, scripts.encode(requests, self._to.name_of)))

    def _with_tag(self, words: tuple[Value, ...]) -> tuple[Value, ...]:
        if not self._to.tag:
            return words
        verb = "SPUBLISH" if words[0] == "PUBLISH" else words[0]  # a plain one would go to every node
        return (verb, *(self._to.name_of(word) if isinstance(word, Key) else word for word in words[1:]))

    def _resolve(self, group: list[_QueuedRequest], reply: Any, may_hold: bool) -> bool:
        """Gives each request its reply or its error. Returns False instead if Redis doesn't have their script."""
        if isinstance(reply, ReplyError):
            if _is_unknown_script(reply):
                return False
            reply.raise_if_transient()
        is_batch = group[0].script and not isinstance(reply, ReplyError)
        for request, value in zip(group, reply if is_batch else [reply] * len(group), strict=True):
            if isinstance(value, ReplyError):
                error = (
                    scripts.build(request.script, self._address.keys.prefix).locate(str(value))
                    if request.script
                    else value
                )
                _fail(request, f"Redis at {self._address} refused a command: {error}")
            elif not (request.reply.done() or (may_hold and request.needs and self.confirmer.hold(request, value))):
                request.reply.set_result(value)
        return True

    async def _recover(self, error: Exception, failures: int) -> None:
        if isinstance(error, TimeoutError) and self._connection:
            # Wait longer next time, or a large reply on a slow network would never get through.
            self._timeout = min(self._timeout * 2, _LONGEST_TIMEOUT)
        self._disconnect()
        is_transient = isinstance(error, OSError) and (self._to.connects > 0 or isinstance(error, Loading | Redirected))
        if is_transient and failures == (_QUIET_REDIRECTS if isinstance(error, Redirected) else 1):
            log.warning("Redis at %s is unreachable (%s); retrying", self._place, describe(error))
        oldest_kept = time.monotonic() - self._to.outage_timeout if is_transient else math.inf
        while self._waiting and self._waiting[0].made_at < oldest_kept:
            _fail(self._waiting.popleft(), self._explain(error))
        if self._waiting:
            await asyncio.sleep(reconnect_delay(failures))

    @property
    def _place(self) -> str:
        """On a Cluster, the URL may name another node than the one that has failed."""
        master = self._to.nodes.master_of(self._to.tag) if self._to.nodes.is_cluster else None
        return f"{master[0]}:{master[1]}" if master else str(self._address)

    def _explain(self, error: Exception) -> str:
        if isinstance(error, BrokerUnavailable):
            return error.message
        if isinstance(error, Redirected):
            advice = "If a slot is half moved, run `redis-cli --cluster fix`."
            return f"Redis at {self._place} isn't serving this slot: {describe(error).rstrip('.')}. {advice}"
        advice = "the user and password in its URL" if isinstance(error, BadLogin) else "that it runs, and its URL"
        return f"Can't reach Redis at {self._place}: {describe(error).rstrip('.')}. Check {advice}."

    def _disconnect(self) -> None:
        connection, self._connection, self._quickest = self._connection, None, math.inf
        self._loaded.clear()
        self.confirmer.forget_connection()
        if connection:
            connection.abort()


def reconnect_delay(failures: int) -> float:
    """Stays far below a lease's life, so that after an outage a worker renews its lease before it is recovered."""
    return min(0.05 * failures, 0.5) * random.uniform(0.5, 1)


def _is_unknown_script(reply: object) -> bool:
    return isinstance(reply, ReplyError) and str(reply).startswith("NOSCRIPT")


def _pack_words(words: tuple[Value, ...]) -> bytes:
    try:
        return pack_command(words)
    except UnicodeEncodeError:  # half a surrogate pair in one request mustn't fail its batch
        return pack_command(tuple(word.encode(errors="replace") if isinstance(word, str) else word for word in words))


def _grouped(batch: list[_QueuedRequest]) -> list[list[_QueuedRequest]]:
    """Groups requests so that one run of a script serves many, without reordering those about the same subject."""
    groups: list[list[_QueuedRequest]] = []
    latest_of_script: dict[str, int] = {}
    latest_of_subject: dict[object, int] = {}
    for request in batch:
        place = latest_of_script.get(request.script, -1) if request.script else -1
        if place < latest_of_subject.get(request.subject, 0):
            place = len(groups)
            groups.append([])
        groups[place].append(request)
        if request.script:
            latest_of_script[request.script] = place
        if request.subject:
            latest_of_subject[request.subject] = place
    return groups


def _fail(request: _QueuedRequest, cause: str) -> None:
    """A request that was sent may have taken effect despite an error: in an earlier sending, or before the error."""
    if not request.reply.done():
        request.reply.set_exception((Unanswered if request.times_sent else BrokerUnavailable)(cause))
