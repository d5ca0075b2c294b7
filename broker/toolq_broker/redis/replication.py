"""Holds back the reply to a step until the replicas have it, so that no failover undoes what someone was told.

A batch with such a step ends with a look at the replicas, and WAIT. If that isn't enough, the link goes on with other
requests and keeps looking. If its connection breaks meanwhile, it sends the held steps again, to whoever is master.

Redis goes on taking writes after one of its replicas has been promoted, and that looks just like a replica's death. So
whenever the healthy replicas aren't those of the last look, we first make sure that this is still the master.
"""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache
from typing import Any, Generic, NamedTuple, Protocol, Self, TypeVar

from toolq_broker.redis.protocol import Node, ReplyError, pack_command

log = logging.getLogger("toolq.redis")

SCRIPT = "redis/read_replicas"

_WAIT_MS = 50  # other requests queue behind a WAIT, so a longer wait is made of several
_POLL_SECONDS = 0.02
_LOOK_EVERY_SECONDS = 1.0  # while there are no replicas
_LEAST_PATIENCE_SECONDS = 8.0


class Needs(Enum):
    """Which replicas must have a step. With `minReplicas`, neither waits for more than that many."""

    HEALTHY = auto()  # so reading, and mending the config, go on while `minReplicas` is unmet
    MINIMUM = auto()  # the healthy ones, and no fewer than `minReplicas`


# What the other scripts write is either written again by itself, or of no effect until one of these follows it.
NEEDS_OF_SCRIPT = dict.fromkeys(
    ("calls/submit", "delivery/claim", "delivery/finish", "calls/decide", "credentials/write"), Needs.MINIMUM
)
NEEDS_OF_SCRIPT["delivery/checkpoint"] = Needs.MINIMUM
NEEDS_OF_SCRIPT |= dict.fromkeys(
    (
        *("calls/answer", "calls/await", "calls/cancel", "calls/close_session", "celery/adopt"),
        *("delivery/ask", "delivery/hold", "delivery/release", "maintenance/take_outbox"),
        *("catalog/pin", "catalog/publish", "catalog/push", "operate/pause", "partitions/copy", "partitions/place"),
        *("operate/dismiss", "calls/wake", "credentials/replace_checkpoint"),
    ),
    Needs.HEALTHY,
)


class Replicas(NamedTuple):
    """One look at a master's replicas."""

    minimum: int | None = None  # the config's `minReplicas`
    offset: int | None = 0  # the master's; None if Redis hides INFO
    connected: int = 0
    healthy: tuple[tuple[bytes, int, int], ...] = ()  # the host, the port and the offset of each
    had_any: bool = False  # within a day

    @classmethod
    def from_reply(cls, reply: list[Any]) -> Self:
        minimum, offset, connected, healthy, had_any = reply
        return cls(minimum, offset, connected, tuple(healthy), bool(had_any))


class Request(Protocol):
    script: str | None
    needs: Needs | None
    reply: asyncio.Future[Any]
    made_at: float


R = TypeVar("R", bound=Request)


@dataclass(slots=True)
class _Held(Generic[R]):
    request: R
    value: Any
    offset: int | None = None  # from the first look after it


class Confirmer(Generic[R]):
    """Serves one link. `is_still_master` is as in `Nodes`."""

    def __init__(self, place: str, is_still_master: Callable[[list[Node], list[Node]], Awaitable[bool]]) -> None:
        self.held: list[_Held[R]] = []
        self._place = place
        self._is_still_master = is_still_master
        self._replicas = Replicas()
        self._next_look = 0.0
        self._may_wait = True  # until Redis refuses WAIT
        self._checked: set[Node] | None = None  # the healthy replicas when this was last known to be the master

    @property
    def has_replicas(self) -> bool:
        """As of the last look. It is also true if there should be some, or if one may have been promoted."""
        return bool(self._replicas.connected or self._replicas.minimum) or self._checked is None

    @property
    def is_due(self) -> bool:
        """Whether a step must be followed by a look."""
        return bool(self.held) or self.has_replicas or time.monotonic() >= self._next_look

    def doubt(self) -> None:
        """Another master may be taking over."""
        self._checked = None

    def forget_connection(self) -> None:
        self._may_wait = True
        self.doubt()

    def wait_command(self) -> list[bytes]:
        """The WAIT to send after the look, if one is of any use."""
        count = self._count(Needs.HEALTHY)
        return [pack_command(("WAIT", count, _WAIT_MS))] if count and self._may_wait else []

    def hold(self, request: R, value: Any) -> bool:
        """Returns False for a reply that promises nothing: an empty list, an open call, or one that was refused."""
        if value == [] or (request.script == "calls/await" and value == 0):
            return False
        if request.script == "calls/submit" and value != b"accepted" and value[0] != b"existing":
            return False
        self.held.append(_Held(request, value))
        return True

    def take_back(self) -> list[R]:
        """Gives back the held requests, to be sent again."""
        taken, self.held = self.held, []
        return [each.request for each in taken]

    def take_overdue(self, outage_timeout: float) -> list[R]:
        """Gives up on those that have waited for that long, and for long enough to find a replica unhealthy."""
        oldest_kept = time.monotonic() - max(outage_timeout, _LEAST_PATIENCE_SECONDS)
        overdue = [each.request for each in self.held if each.request.made_at < oldest_kept]
        self.held = [each for each in self.held if each.request.made_at >= oldest_kept]
        return overdue

    async def pause(self) -> None:
        """Comes before a look that has no batch to go with."""
        if any(each.offset is not None for each in self.held):
            await asyncio.sleep(_POLL_SECONDS)

    async def release(self, look: Any, waited: int | ReplyError = 0) -> None:
        """Given the replies to the look and to WAIT, passes on the replies to the steps that now count."""
        if isinstance(waited, ReplyError):
            self._note_refusal(waited)
            waited = 0
        self._note_look(look)
        replicas = self._replicas
        for each in self.held:
            each.offset = replicas.offset if each.offset is None else each.offset
        if (healthy := {(host.decode(), port) for host, port, _ in replicas.healthy}) != self._checked:
            if not await self._is_still_master(list(healthy), list((self._checked or set()) - healthy)):
                self.doubt()
                return
            if self._checked and not healthy:
                log.warning("Redis at %s has no healthy replica left", self._place)
            self._checked = healthy
        counts, kept = {needs: self._count(needs) for needs in (*Needs, None)}, []
        for each in self.held:
            if each.request.reply.done():
                continue
            count = counts[each.request.needs]
            if waited >= count or sum(offset >= (each.offset or 0) for _, _, offset in replicas.healthy) >= count:
                each.request.reply.set_result(each.value)
            else:
                kept.append(each)
        self.held = kept

    def _count(self, needs: Needs | None) -> int:
        minimum, healthy = self._replicas.minimum, len(self._replicas.healthy)
        if minimum is None:
            # Without WAIT a replica reports only once a second, which is too slow unless someone has asked for it.
            return healthy if self._may_wait else 0
        return minimum if needs is Needs.MINIMUM else min(minimum, healthy)

    def _note_look(self, reply: Any) -> None:
        look = reply if isinstance(reply, ReplyError) else reply[0]
        if isinstance(look, ReplyError):
            look.raise_if_transient()
            raise ConnectionError(f"its replicas can't be read: {look}")
        self._replicas = Replicas.from_reply(look)
        self._next_look = math.inf if self._replicas.offset is None else time.monotonic() + _LOOK_EVERY_SECONDS

    def _note_refusal(self, error: ReplyError) -> None:
        error.raise_if_transient()
        if "replica instances" in str(error):
            raise ConnectionError("it is no longer the master")
        self._may_wait = False
        _warn_of_refusal(self._place)


@cache  # so a process says it once
def _warn_of_refusal(place: str) -> None:
    log.warning("Redis at %s refused WAIT, so a failover may lose calls. Give toolq's user +wait", place)
