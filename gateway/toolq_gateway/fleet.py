"""The gateway's hold on the fleet: one client, whose connections all callers share."""

from collections.abc import AsyncGenerator, Collection
from contextlib import AbstractAsyncContextManager
from typing import Any

from toolq._async_client import AsyncClient
from toolq._call import AsyncCall
from toolq._library import Library
from toolq._listener import OnNews
from toolq._skills import AsyncSkills
from toolq_broker import calls
from toolq_broker.calls import Submission
from toolq_broker.link import Link
from toolq_core.errors import ToolqError
from toolq_core.fleet import Manifest
from toolq_core.names import suggest
from toolq_core.offering import Offering
from toolq_core.results import Result


class Fleet(AsyncClient):
    """Opens up what the client keeps to itself, since a gateway calls for many agents and with their context."""

    @property
    def link(self) -> Link:
        return self._link

    @property
    def manifest(self) -> Manifest:
        return self._cache.manifest

    @property
    def library(self) -> Library:
        return self._library

    async def complaint_about(self, server: str, agent: str | None) -> str | None:
        """None if the fleet has such a server, and the agent may know of it."""
        if server in self.manifest.listed and self.manifest.policy.of(agent).may_reach(server):
            return None
        await self.offering(recheck=True)
        manifest = self.manifest
        known = list(filter(manifest.policy.of(agent).may_reach, [*manifest.listed, *manifest.unavailable]))
        return None if server in known else f"No server is named {server[:200]!r}.{suggest(server, known)}"

    def skills_of(self, agent: str | None) -> AsyncSkills:
        return AsyncSkills(self, self._skill_cache, agent)

    @property
    def published(self) -> tuple[Manifest, int]:
        """The manifest, and the skills' generation."""
        return self.manifest, self._skill_cache.manifest.generation

    async def publications(self) -> AsyncGenerator[tuple[Manifest, int], None]:
        """Now, and whenever either may have changed."""
        async for _ in self._rechecks():
            await self.tools()
            yield self.published

    async def offering(self, *, recheck: bool = False) -> Offering:
        """At no cost, unless it has changed or is due a recheck."""
        await (self._recheck() if recheck else self._freshen())
        return self._cache.offering

    async def prepare(self, name: str, arguments: object, agent: str | None, key: Any, session: Any) -> Submission:
        return await self._prepare(name, arguments, agent, key=key, session=session)

    def prepare_method(
        self, server: str, method: str, params: dict[str, Any], agent: str | None, session: Any
    ) -> Submission:
        return self._prepare_method(agent, server, method, params, session)

    async def audit_refusal(self, refusal: ToolqError, name: str, arguments: object, agent: str | None) -> None:
        await self._audit_refusal(refusal, name, arguments, agent)

    def auditing(self, agent: str | None, method: str, params: object) -> AbstractAsyncContextManager[None]:
        return self._auditing(agent, method, params)

    async def run(self, submission: Submission, on_news: OnNews) -> Result:
        return await self._run(submission, on_news)

    async def follow(self, call_id: str, on_news: OnNews) -> Result:
        return await AsyncCall(self, call_id)._wait(on_news)

    async def cancel(self, call_id: str) -> None:
        await calls.cancel(self._link, call_id)

    async def close_session(self, agent: str | None, name: str, servers: Collection[str] | None = None) -> None:
        await self._close_session(agent, name, servers)
