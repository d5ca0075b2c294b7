"""Loads the config's embedding model, keeps the vectors current, and answers queries while this registry leads."""

import asyncio
import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import anyio
from anyio import to_thread

from toolq_broker.catalog import similarities
from toolq_broker.catalog.manifests import CatalogCache
from toolq_broker.catalog.similarities import MeaningQuery
from toolq_broker.catalog.skills import SkillCache
from toolq_broker.redis.link import Link
from toolq_config.loading import Config
from toolq_config.search_settings import SearchSettings
from toolq_core.errors import describe
from toolq_core.fleet import SearchModel
from toolq_core.loops import OnceAMinute, keep_running
from toolq_core.skill_catalog import SkillInfo
from toolq_core.text import one_line
from toolq_core.tools import Tool
from toolq_registry.publisher import Publisher

if TYPE_CHECKING:
    from toolq_registry.search.model import EmbeddingModel
    from toolq_registry.search.vectors import Vectors

log = logging.getLogger("toolq.search")

_RECHECK_SECONDS = 0.25
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 2.0, 300.0
_MOST_WAITING_QUERIES = 256
_LONGEST_WAIT_SECONDS = 0.5  # half of what an asker waits
# Gibberish is nearer to some tool than one would think, so a query with no word that the model knows needs more.
_UNKNOWN_WORDS_FACTOR = 2
# By default, ONNX Runtime and the hub's client report on their use, and progress bars would break the log's lines.
_SWITCHES = ("ORT_DISABLE_TELEMETRY", "HF_HUB_DISABLE_TELEMETRY", "HF_HUB_DISABLE_PROGRESS_BARS")


class SearchService:
    """A registry that doesn't lead makes the vectors too, so that it can take over at once."""

    def __init__(self, link: Link, publisher: Publisher) -> None:
        self._link = link
        self._publisher = publisher
        self._settings = publisher.config.fleet.search
        self._with_this_model = anyio.CancelScope()

    def configure(self, config: Config) -> None:
        before, self._settings = self._settings, config.fleet.search
        if self._settings.model != before.model:
            self._with_this_model.cancel()

    async def run(self) -> NoReturn:
        while True:
            with anyio.CancelScope() as self._with_this_model:
                if name := self._settings.model:
                    await self._serve(*await self._load(name, self._settings))
                self._report(None)
                await anyio.sleep_forever()

    def _report(self, state: SearchModel | None) -> None:
        self._publisher.search_model = state
        self._publisher.wakeup.set()

    async def _load(self, name: str, settings: SearchSettings) -> "tuple[EmbeddingModel, Vectors]":
        self._report(SearchModel(name))
        pause, logged = _FIRST_RETRY_SECONDS, None
        while True:
            try:
                loaded = await to_thread.run_sync(_open, settings.source, abandon_on_cancel=True)
            except ImportError as error:
                problem = f"{describe(error)}. Install toolq[search] where the registry runs"
            except Exception as error:  # the hub, the tokenizer and ONNX Runtime each have errors of their own
                problem = one_line(describe(error), 500)
            else:
                log.info("Loaded the embedding model %s", name)
                self._report(SearchModel(name, is_ready=True))
                return loaded
            if problem != logged:
                log.warning("The embedding model %s can't be loaded, so search goes by words: %s", name, problem)
                logged = problem
            self._report(SearchModel(name, problem=problem))
            await anyio.sleep(pause)
            pause = min(2 * pause, _LONGEST_RETRY_SECONDS)

    async def _serve(self, model: "EmbeddingModel", vectors: "Vectors") -> None:
        waiting: asyncio.Queue[tuple[float, MeaningQuery]] = asyncio.Queue(_MOST_WAITING_QUERIES)
        refused: asyncio.Queue[MeaningQuery] = asyncio.Queue(12 * _MOST_WAITING_QUERIES)

        def turn_away(query: MeaningQuery) -> None:
            with suppress(asyncio.QueueFull):
                refused.put_nowait(query)

        def on_query(query: MeaningQuery) -> None:
            if not self._publisher.is_leading:
                return
            if waiting.full():
                turn_away(query)
            else:
                waiting.put_nowait((anyio.current_time() + _LONGEST_WAIT_SECONDS, query))

        async def answer() -> NoReturn:
            while True:
                deadline, query = await waiting.get()
                if anyio.current_time() > deadline:
                    turn_away(query)
                    continue
                lists = await to_thread.run_sync(vectors.compare, query.text)
                factor = 1 if model.knows_a_word_of(query.text) else _UNKNOWN_WORDS_FACTOR
                await similarities.answer(self._link, query, lists, factor * self._settings.min_similarity)

        async def refuse() -> NoReturn:
            warning = OnceAMinute()
            while True:  # an empty answer, so that the search goes by words now, and not after its wait
                await similarities.answer(self._link, await refused.get(), {}, 1)
                if warning.is_due():
                    log.warning("Searches come faster than the embedding model answers, so some go by words")

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(keep_running, "Embedding the tools and skills", self._keep_current, vectors)
            tasks.start_soon(keep_running, "Answering searches", answer)
            tasks.start_soon(keep_running, "Refusing searches", refuse)
            await keep_running("Listening for searches", similarities.listen_for_queries, self._link, on_query)

    async def _keep_current(self, vectors: "Vectors") -> NoReturn:
        tools, skills = CatalogCache(self._link), SkillCache(self._link)
        while True:
            if any([await tools.refresh(), await skills.refresh()]):
                lists: dict[str, Sequence[Tool | SkillInfo]] = {**tools.lists, **skills.lists}
                await to_thread.run_sync(vectors.keep_only, lists)
            if not await to_thread.run_sync(vectors.embed_some):
                await anyio.sleep(_RECHECK_SECONDS)


def _open(source: str | Path) -> "tuple[EmbeddingModel, Vectors]":
    """The imports are here because their packages are optional, and take a while to load."""
    for switch in _SWITCHES:
        os.environ.setdefault(switch, "1")
    from toolq_registry.search.model import EmbeddingModel
    from toolq_registry.search.vectors import Vectors

    model = EmbeddingModel(source)
    return model, Vectors(model)
