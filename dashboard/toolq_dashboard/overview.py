"""Gathers what the Fleet tab shows. It reads Redis directly, so it is exact even when Flower misses events."""

import asyncio
from functools import partial
from typing import NamedTuple

from toolq_broker.backend.redis_backend import RedisBackend
from toolq_broker.calls import records
from toolq_broker.catalog.manifests import CatalogCache
from toolq_broker.operate.counters import read_totals
from toolq_broker.operate.refused_configs import describe_refusals
from toolq_broker.operate.status import FleetStatus, ServerStatus, read_status
from toolq_broker.redis.server import read_time
from toolq_core.backend import Json
from toolq_core.calls import State
from toolq_core.computing import compute
from toolq_core.fleet import Replica
from toolq_core.text import one_line
from toolq_dashboard.excerpts import Search
from toolq_dashboard.pending import Pending, describe_call
from toolq_dashboard.skills import SkillPages
from toolq_dashboard.tools import list_tools
from toolq_dashboard.trends import Trend

_FAILURES_AT_FIRST = 5
_MOST_LISTED = 20
_RECENT_SECONDS = 300


class Query(NamedTuple):
    all_failures_of: str
    servers: Search
    held: Search
    interrupted: Search
    pins: Search
    tools: Search
    skills: Search


class FleetReader:
    def __init__(self, backend: RedisBackend) -> None:
        self.skills = SkillPages(backend.link, backend.skills)
        self._link = backend.link
        self._catalog = CatalogCache(backend.link)
        self._skill_cache = backend.skills.cache
        self._meter = backend.meter
        self._pending = Pending(backend.link)
        self._trends: dict[str, Trend] = {}
        self._lock = asyncio.Lock()  # keeps samples in the order in which they were read

    async def sample(self) -> FleetStatus:
        async with self._lock:
            return await self._sample()

    async def overview(self, query: Query) -> Json:
        # Read before taking the lock, so that in an outage the open pages fail together instead of queueing.
        now = await read_time(self._link)
        async with self._lock:
            status = await self._sample()
            await self._catalog.refresh()
            await self._skill_cache.refresh()
            manifest, skill_tool = self._catalog.manifest, self._skill_cache.current.for_agent(None).tool
            near = (await self._meter.measure(manifest, query.tools.text)).of_tools(self._catalog.lists)
            return {
                "now": now,
                "summary": self._summary(status),
                "servers": await self._servers(status, query, now),
                "held": await self._pending.calls(State.HELD, query.held, manifest.policy.flower),
                "interrupted": await self._pending.calls(State.INTERRUPTED, query.interrupted, manifest.policy.flower),
                "pins": await self._pending.pins(manifest, query.pins),
                "pausedAgents": {"items": status.paused_agents[:_MOST_LISTED], "total": len(status.paused_agents)},
                "refusedConfigs": describe_refusals(status.refused_configs)[:_MOST_LISTED],
                "warnings": _warnings(status),
                "tools": await compute(partial(list_tools, self._catalog.current, skill_tool, query.tools, near)),
                "skills": await self.skills.list(query.skills, await self._meter.measure(manifest, query.skills.text)),
            }

    async def _sample(self) -> FleetStatus:
        status = await read_status(self._link)
        totals = await read_totals(self._link, status.servers)
        self._trends = {name: self._trends.get(name) or Trend() for name in totals}
        for name, trend in self._trends.items():
            trend.add(totals[name])
        return status

    def _summary(self, status: FleetStatus) -> Json:
        totals = [trend.latest for trend in self._trends.values()]
        return {
            "generation": status.generation,
            "hasRegistry": status.registry,
            "workers": len(status.workers),
            "servers": len(status.servers),
            "up": sum(server.is_up for server in status.servers),
            "queued": sum(server.queued for server in status.servers),
            "running": sum(worker.running for worker in status.workers),
            "waiting": status.waiting,
            "calls": sum(each.calls for each in totals),
            "errors": sum(each.errors for each in totals),
            "toolErrors": sum(each.tool_errors for each in totals),
        }

    async def _servers(self, status: FleetStatus, query: Query, now: int) -> Json:
        found = [server for server in status.servers if query.servers.finds(server.name, server.state)]
        found.sort(key=lambda server: (server.is_up, not self._is_troubled(server, now), not server.paused))
        page = query.servers.page_of(found)
        details = (self._server(each, now, each.name == query.all_failures_of) for each in page["items"])
        return page | {"items": await asyncio.gather(*details), "all": len(status.servers)}

    def _is_troubled(self, server: ServerStatus, now: int) -> bool:
        is_partly_down = not all(replica.state.is_ready for replica in server.replicas)
        has_recent_faults = now - self._trends[server.name].latest.faulted_at < _RECENT_SECONDS
        return not server.is_up or is_partly_down or has_recent_faults

    async def _server(self, server: ServerStatus, now: int, with_all_failures: bool) -> Json:
        trend = self._trends[server.name]
        failed = await records.read_failed_ids(self._link, server.name)
        shown = failed if with_all_failures else failed[:_FAILURES_AT_FIRST]
        failures = await records.read_infos(self._link, shown)
        # `server.last_error` is the healthiest replica's and may be empty, so fall back on the others.
        errors = (server.last_error, *(replica.last_error for replica in server.replicas), server.unavailable)
        return {
            "name": server.name,
            "state": server.state,
            "isUp": server.is_up,
            "isTroubled": self._is_troubled(server, now),
            "isPaused": server.paused,
            "withheld": len(server.withheld),
            "queued": server.queued,
            "oldestWaitMs": server.oldest_wait_ms,
            "lastError": next(filter(None, errors), None),
            "warnings": server.warnings[:_MOST_LISTED],
            "stderr": [line[:1000] for line in server.stderr],
            "replicas": {
                "items": [_describe(replica) for replica in server.replicas[::-1][:_MOST_LISTED]],  # the worst first
                "total": len(server.replicas),
                "ready": sum(replica.state.is_ready for replica in server.replicas),
            },
            "calls": trend.latest.calls,
            "errors": trend.latest.errors,
            "toolErrors": trend.latest.tool_errors,
            "steps": trend.steps,
            "failures": {"items": list(map(describe_call, failures)), "hasMore": len(shown) < len(failed)},
        }


def _warnings(status: FleetStatus) -> list[str]:
    damage = (f"Damage was found in {each.subject}: {each.reason}" for each in status.damage[-3:])
    return [*status.warnings(), *damage]


def _describe(replica: Replica) -> Json:
    return {
        "worker": replica.worker,
        "state": replica.state,
        "connections": replica.connections,
        "sessions": replica.sessions,
        "attempt": replica.attempt,
        "nextRetry": replica.next_retry,
        "lastError": replica.last_error and one_line(replica.last_error, 500),
    }
