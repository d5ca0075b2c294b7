"""The gateway's hold on the fleet: one client, whose connections all callers share."""

from collections.abc import AsyncIterator
from functools import cached_property, partial
from typing import Any

from toolq._async_client import AsyncCall, AsyncClient
from toolq._library import Library
from toolq._listener import RECHECK_SECONDS, OnNews
from toolq._skills import AsyncSkills
from toolq_broker import calls
from toolq_broker.calls import Submission
from toolq_broker.link import Link
from toolq_core.fleet import Manifest
from toolq_core.names import suggest
from toolq_core.results import Result
from toolq_core.tools import Catalog


class Fleet(AsyncClient):
    """Opens up what the client keeps to itself, since a gateway calls for many agents and with their context."""

    @property
    def link(self) -> Link:
        return self._link

    @property
    def manifest(self) -> Manifest:
        return self._cache.manifest

    @cached_property
    def _libraries(self) -> dict[str | None, Library]:
        return {}

    def library_for(self, agent: str | None) -> Library:
        """Lists are asked for in the caller's name, as calls are. Only configured agents get this far."""
        if agent not in self._libraries:
            self._libraries[agent] = Library(self._cache, partial(self._send_method, agent))
        return self._libraries[agent]

    async def complaint_about(self, server: str) -> str | None:
        """None if the fleet has such a server."""
        if server in self.manifest.listed:
            return None
        await self.tools()
        known = [*self.manifest.listed, *self.manifest.unavailable]
        return None if server in known else f"No server is named {server[:200]!r}.{suggest(server, known)}"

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
        return self._prepare_method(agent, server, method, params)

    async def run(self, submission: Submission, on_news: OnNews) -> Result:
        return await self._run(submission, on_news)

    async def follow(self, call_id: str, on_news: OnNews) -> Result:
        return await AsyncCall(self, call_id)._wait(on_news)

    async def cancel(self, call_id: str) -> None:
        await calls.cancel(self._link, call_id)
