"""Redis and the history together, for one answer. Each is dropped when it fails, unless the other has been."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import aclosing, contextmanager
from typing import TYPE_CHECKING, TypeVar

from toolq_broker.history.settings import HistoryUnavailable
from toolq_broker.operate import audit
from toolq_broker.partitions import logs
from toolq_broker.redis.link import Link
from toolq_core.backend import Json
from toolq_core.errors import BrokerUnavailable

if TYPE_CHECKING:
    from toolq_broker.history.sql.stored import StoredHistory

T = TypeVar("T")


class Sources:
    def __init__(self, link: Link | None, warn: Callable[[str], object] | None) -> None:
        """Without `warn`, the warnings are collected."""
        self.link = link
        self.history: StoredHistory | None = None
        self.url = ""  # the history's
        self.advice = ""  # for when it can't be read
        self.warnings: list[str] = []
        self._warn = warn or self.warnings.append

    def drop_redis(self, cause: object) -> None:
        self.link = None
        self._warn(f"This is only what the history holds, without open calls. {cause}")

    @contextmanager
    def using_history(self) -> Iterator[None]:
        try:
            yield
        except HistoryUnavailable as error:
            problem = f"The history at {self.url} can't be read: {error}.{self.advice}"
            if not self.link:
                raise BrokerUnavailable(f"Redis can't be reached. {problem}") from None
            self.history = None
            self._warn(f"{problem} This is only what Redis holds.")

    @contextmanager
    def using_redis(self) -> Iterator[None]:
        try:
            yield
        except BrokerUnavailable as error:
            if not self.history:
                raise
            self.drop_redis(error)

    async def ask_history(self, ask: Callable[["StoredHistory"], Awaitable[T]]) -> T | None:
        with self.using_history():
            return await ask(self.history) if self.history else None
        return None

    async def ask_redis(self, ask: Callable[[Link], Awaitable[T]]) -> T | None:
        with self.using_redis():
            return await ask(self.link) if self.link else None
        return None

    async def uncopied(
        self, is_wanted: Callable[[str], bool], start: str = "0", until_ms: int | None = None
    ) -> AsyncIterator[Json]:
        """The entries that only Redis has, about the calls whose ids are wanted. With no history, those after `start`.

        It decodes no other entries, which makes it quick.
        """
        if not self.link:
            return
        after = self.history.cursor if self.history else start
        with self.using_redis():
            async with aclosing(logs.read(self.link, audit.streams_of(self.link), after, follow=False)) as entries:
                async for entry, _, _ in entries:
                    if until_ms and entry.time * 1000 > until_ms:
                        return
                    if (call_id := entry.fields.get("callId")) and is_wanted(call_id):
                        yield audit.decode(None, entry).fields
