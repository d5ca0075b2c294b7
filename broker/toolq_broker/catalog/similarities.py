"""Asking the leading registry, which has the fleet's embedding model, how near each tool and skill is to a query.

Nothing is stored. A query and its answer are each one message on a channel, and if either is lost, the search goes by
words. The registry knows nothing of who asks: the asker applies its agent's policy, and ranks.
"""

import asyncio
import itertools
import logging
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import NoReturn

import msgspec

from toolq_broker.redis.link import Link
from toolq_broker.redis.subscriber import Subscriber
from toolq_core.errors import BrokerUnavailable
from toolq_core.fleet import Manifest
from toolq_core.loops import OnceAMinute
from toolq_core.ranking import LONGEST_QUERY, Similarities
from toolq_core.recent import Recent
from toolq_core.skill_catalog import SkillInfo
from toolq_core.tools import Tool

log = logging.getLogger("toolq.search")

_WAIT_SECONDS = 1.0
_REST_SECONDS = 5.0  # after a wait in vain, so that a stuck registry doesn't slow down every search
_keys: Recent[list[str]] = Recent(2)  # of the tools and of the skills, by their lists' digests


class MeaningQuery(msgspec.Struct, frozen=True):
    asker: str
    number: int
    text: str


class Measurement(msgspec.Struct, frozen=True):
    """For each list that has its vectors, by digest, a byte for each item. With none, a search goes by words."""

    number: int = 0  # the query's
    lists: dict[str, bytes] = {}
    least: float = 1

    def of_tools(self, lists: Mapping[str, Sequence[Tool]]) -> Similarities | None:
        return self._of(lists, attrgetter("name"))

    def of_skills(self, lists: Mapping[str, Sequence[SkillInfo]]) -> Similarities | None:
        return self._of(lists, attrgetter("digest"))

    def _of(self, lists: Mapping[str, Sequence[object]], key: Callable[[object], str]) -> Similarities | None:
        if not self.lists:
            return None
        keys = _keys.get(tuple(lists), lambda: list(map(key, itertools.chain.from_iterable(lists.values()))))
        steps = b"".join(self.lists.get(digest) or bytes(len(items)) for digest, items in lists.items())
        return Similarities(keys, steps, self.least) if len(steps) == len(keys) else None


class SimilarityMeter:
    """Subscribes on first use, so a fleet without a model pays for no connection."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._id = secrets.token_hex(8)
        self._numbers = itertools.count(1)
        self._waiting: dict[int, asyncio.Future[Measurement]] = {}
        self._listening: asyncio.Task[NoReturn] | None = None
        self._has_subscribed = asyncio.Event()
        self._rests_until = 0.0
        self._warning = OnceAMinute()

    async def measure(self, manifest: Manifest, query: str) -> Measurement:
        """Takes a second at most, and never raises: if there is no answer, the measurement is empty."""
        text = query[:LONGEST_QUERY].encode(errors="replace").decode().strip()
        if not (text and manifest.search and manifest.search.is_ready) or time.monotonic() < self._rests_until:
            return Measurement()
        try:
            async with asyncio.timeout(_WAIT_SECONDS):
                if measurement := await self._ask(text):
                    return measurement
        except (TimeoutError, BrokerUnavailable):
            self._rests_until = time.monotonic() + _REST_SECONDS
        if self._warning.is_due():
            log.warning("No registry answers for the embedding model, so search goes by words. See `toolq doctor`")
        return Measurement()

    async def aclose(self) -> None:
        if self._listening:
            self._listening.cancel()
            await asyncio.gather(self._listening, return_exceptions=True)

    async def _ask(self, text: str) -> Measurement | None:
        link = self._link
        if not self._listening:
            channels = {link.keys.client_channel + self._id: self._on_answer}
            self._listening = asyncio.create_task(Subscriber(link, channels, on_connect=self._has_subscribed.set).run())
        await self._has_subscribed.wait()
        query = MeaningQuery(self._id, next(self._numbers), text)
        answer = self._waiting[query.number] = asyncio.get_running_loop().create_future()
        try:
            listeners = await link.command("PUBLISH", link.keys.search_channel, msgspec.msgpack.encode(query))
            return await answer if listeners else None
        finally:
            del self._waiting[query.number]

    def _on_answer(self, message: bytes) -> None:
        with suppress(msgspec.DecodeError):
            measurement = msgspec.msgpack.decode(message, type=Measurement)
            if (answer := self._waiting.get(measurement.number)) and not answer.done():
                answer.set_result(measurement)


async def listen_for_queries(link: Link, on_query: Callable[[MeaningQuery], object]) -> NoReturn:
    def on_message(message: bytes) -> None:
        with suppress(msgspec.DecodeError):
            on_query(msgspec.msgpack.decode(message, type=MeaningQuery))

    await Subscriber(link, {link.keys.search_channel: on_message}).run()


async def answer(link: Link, query: MeaningQuery, lists: dict[str, bytes], least: float) -> None:
    message = msgspec.msgpack.encode(Measurement(query.number, lists, least))
    await link.command("PUBLISH", link.keys.client_channel + query.asker, message)
