"""Shows each server's state as it changes, and knows when the stack is ready for calls."""

import time
from collections.abc import Collection
from typing import NoReturn

import anyio

from toolq_broker.catalog.manifests import CatalogCache, has_registry
from toolq_broker.catalog.reports import read_reports
from toolq_broker.redis.link import Link
from toolq_cli.output import say
from toolq_core.fleet import Manifest, Replica, ServerState

# Don't wait for ever for tools to be published: a plugin may have none, or their names may collide with others.
_PUBLISH_WAIT_SECONDS = 3.0


class Progress:
    def __init__(self, link: Link, workers: Collection[str], servers: Collection[str]) -> None:
        self.ready = anyio.Event()
        self._link = link
        self._workers = workers
        self._servers = servers
        self._cache = CatalogCache(link)
        self._shown: dict[str, str] = {}
        self._warned: set[tuple[str, str]] = set()
        self._settled: set[str] = set()
        self._all_settled_at: float | None = None

    async def run(self) -> NoReturn:
        while True:
            _, reports = await read_reports(self._link)
            own = [replica for replica in reports if replica.worker.partition("@")[0] in self._workers]
            self._show(own)
            if not self.ready.is_set() and await self._is_ready(own):
                self.ready.set()
            await anyio.sleep(0.5 if self.ready.is_set() else 0.05)

    def _show(self, replicas: list[Replica]) -> None:
        best = {replica.server: replica for replica in sorted(replicas, key=lambda each: -each.state.rank)}
        for server, replica in sorted(best.items()):
            if self._shown.get(server) != (line := _describe(replica)):
                say(f"  {server}: {line}")
                self._shown[server] = line
        problems = {(server, problem) for server, replica in best.items() for problem in replica.problems}
        for server, problem in sorted(problems - self._warned):
            say(f"  {server}: warning: {problem}")
        self._warned = problems

    async def _is_ready(self, replicas: list[Replica]) -> bool:
        self._settled |= {replica.server for replica in replicas if replica.digest or replica.last_error}
        self._settled |= {replica.server for replica in replicas if replica.user_needs and replica.state.is_ready}
        await self._cache.refresh()
        expected = {*self._servers, *(replica.server for replica in replicas)}
        if not self._cache.stamp or expected - self._settled or not await has_registry(self._link):
            self._all_settled_at = None
            return False
        self._all_settled_at = self._all_settled_at or time.monotonic()
        is_published = bool(replicas) and all(_is_published(replica, self._cache.manifest) for replica in replicas)
        return is_published or time.monotonic() - self._all_settled_at > _PUBLISH_WAIT_SECONDS


def _is_published(replica: Replica, manifest: Manifest) -> bool:
    if replica.digest:
        return manifest.digests.get(replica.server) == replica.digest
    if replica.user_needs and replica.state.is_ready:
        return replica.server in manifest.user_needs
    return replica.last_error is None or replica.last_error in manifest.unavailable.get(replica.server, "")


def _describe(replica: Replica) -> str:
    if replica.state is ServerState.CONNECTED:
        return f"connected, {replica.tools} tool{'' if replica.tools == 1 else 's'}"
    if replica.state.is_closed:
        return f"{replica.state}: {replica.last_error}"
    if replica.user_needs and replica.state is ServerState.IDLE:
        return "it connects for each user, with their own credentials"
    if replica.attempt and replica.state in (ServerState.BACKOFF, ServerState.CONNECTING):
        return f"attempt {replica.attempt} failed: {replica.last_error}"
    return replica.state
