"""The gateway's hold on the fleet: one client, whose connections all callers share."""

from collections.abc import AsyncIterator
from typing import Any

from toolq._async_client import AsyncCall, AsyncClient
from toolq._library import Library
from toolq._listener import RECHECK_SECONDS, OnNews
from toolq._skills import AsyncSkills
from toolq_broker import calls
from toolq_broker.calls import Submission
from toolq_broker.link import Link
from toolq_core.fleet import Manifest
from toolq_core.results import Result
from toolq_core.tools import Catalog


class Fleet(AsyncClient):
    """Opens up what the client keeps to itself, since a gateway calls for many agents and with their context."""

    @property
    def link(self) -> Link:
        return self._link

    @property
    def library(self) -> Library:
        return self._library

    @property
    def manifest(self) -> Manifest:
        return self._cache.manifest

    def skills_of(self, agent: str | None) -> AsyncSkills:
        return AsyncSkills(self, self._skill_cache, agent)

    async def watch_skills(self) -> AsyncIterator[None]:
        """Yields whenever any agent's skills may have changed."""
        with self._listener.watching() as changed:
            while True:
                seen = self._skill_cache.manifest.generation
                await changed.wait(RECHECK_SECONDS)
                await self._skill_cache.refresh()
                if seen != self._skill_cache.manifest.generation:
                    yield

    async def catalog(self, *, recheck: bool = False) -> Catalog:
        """At no cost, unless it has changed or is due a recheck."""
        if recheck:
            await self.tools()
        await self._freshen()
        return self._cache.catalog

    async def prepare(self, name: str, arguments: object, agent: str | None, key: Any) -> Submission:
        return await self._prepare(name, arguments, agent, key=key)

    def prepare_method(self, server: str, method: str, params: dict[str, Any], agent: str | None) -> Submission:
        return self._prepare_method(server, method, params)._replace(agent=agent)

    async def run(self, submission: Submission, on_news: OnNews) -> Result:
        return await self._run(submission, on_news)

    async def follow(self, call_id: str, on_news: OnNews) -> Result:
        return await AsyncCall(self, call_id)._wait(on_news)

    async def cancel(self, call_id: str) -> None:
        await calls.cancel(self._link, call_id)
