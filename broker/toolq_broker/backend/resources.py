"""Resources, prompts and completions: which server has what, and asking it through its queue."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, TypeVar

from msgspec.structs import replace

from toolq_broker.backend.live_catalog import LiveCatalog
from toolq_broker.backend.requests import audit_refusal, prepare
from toolq_broker.calls import linked_resources
from toolq_broker.calls.submit import Submission
from toolq_core.apps import APP_SCHEME, app_uri
from toolq_core.backend import Json
from toolq_core.calls import CallContext, CallOptions, CallRequest
from toolq_core.errors import BrokerUnavailable, Denied, InvalidArguments, RateLimited, ServerError, ToolqError
from toolq_core.names import could_belong_to, public_name
from toolq_core.pages import EndlessList, Pages
from toolq_core.results import Result
from toolq_core.tools import Tool

T = TypeVar("T")

# Each list's method: the capability that it needs, and the key of its items.
LISTS = {
    "resources/list": ("resources", "resources"),
    "resources/templates/list": ("resources", "resourceTemplates"),
    "prompts/list": ("prompts", "prompts"),
}

_LIST_OPTIONS = CallOptions(timeout=5.0, queue_timeout=5.0)
_MOST_PAGES = 100
_REMEMBERED_SECONDS = 30.0
_MOST_REMEMBERED_ITEMS = 200_000


class _RememberedLists:
    """What each server last listed for each user, since it may list other things for another."""

    def __init__(self) -> None:
        self._lists: dict[tuple[str, str, str | None], tuple[float, list[Json]]] = {}  # the oldest first
        self._size = 0  # in items, and one more for each list

    def get(self, method: str, server: str, user: str | None) -> tuple[float, list[Json]]:
        """When the list was read, and its items."""
        return self._lists.get((method, server, user), (float("-inf"), []))

    def put(self, method: str, server: str, user: str | None, items: list[Json]) -> None:
        if (method, server, user) in self._lists:
            self._forget((method, server, user))
        while self._size > _MOST_REMEMBERED_ITEMS:
            self._forget(next(iter(self._lists)))
        self._lists[method, server, user] = (time.monotonic(), items)
        self._size += len(items) + 1

    def _forget(self, name: tuple[str, str, str | None]) -> None:
        self._size -= len(self._lists.pop(name)[1]) + 1


class ResourceRouter:
    """Lists and routes only among the servers that the agent may use. Workers refuse requests for the others."""

    def __init__(self, catalog: LiveCatalog, run: Callable[[Submission], Awaitable[Result]]) -> None:
        self._catalog = catalog
        self._run = run
        self._remembered = _RememberedLists()

    def servers_with(self, capability: str, agent: str | None) -> list[str]:
        manifest = self._catalog.manifest
        capable = (name for name, listing in manifest.listed.items() if capability in listing.capabilities)
        if capability == "resources":
            return [server for server in capable if self.allows(agent, server, "resources/list", {})]
        return list(filter(manifest.policy.of(agent).may_reach, capable))

    def allows(self, agent: str | None, server: str, method: str, params: Mapping[str, Any]) -> bool:
        subject = Tool.for_permission(server, method, params)
        return subject is None or self._catalog.manifest.policy.decide(agent, subject).is_allowed

    async def list_all(
        self,
        agent: str | None,
        method: str,
        server: str | None,
        context: CallContext | None = None,
        user: str | None = None,
    ) -> list[Json]:
        """Lists one server's items unchanged, or else the whole fleet's, skipping servers that don't answer."""
        await self._catalog.fresh()
        servers = self.servers_with(LISTS[method][0], agent)
        if server:
            items = await self._list(agent, user, method, server, context) if server in servers else []
            found = [(server, item) for item in items]
        else:
            found = await self._list_each(agent, user, method, servers, max_age=0, context=context)
        if method == "prompts/list":
            found = [(owner, item) for owner, item in found if self.allows(agent, owner, "prompts/get", item)]
        return [item if server else _in_fleet_list(item, owner, method) for owner, item in found]

    async def route(
        self,
        agent: str | None,
        method: str,
        params: Json,
        server: str | None,
        send: Callable[[str, Json], Awaitable[T]],
        user: str | None = None,
    ) -> T:
        """Finds the server for a request that names a URI or a prompt, and calls `send` with it and its params.

        If a second server may have the resource, it is asked when the first answers with an error.
        """
        await self._catalog.fresh()
        servers, params = ([server], dict(params)) if server else await self._find_target(agent, user, method, params)
        for server in servers[:-1]:
            with suppress(ServerError):
                return await send(server, params)
        return await send(servers[-1], params)

    async def locate(
        self, agent: str | None, uris: list[str], server: str | None, user: str | None = None
    ) -> set[tuple[str, str]]:
        """Pairs each URI to subscribe to with its server. No worker sees this, so the permission is checked here."""
        await self._catalog.fresh()
        async with self._auditing(agent, user, "resources/subscribe", {"uris": uris}):
            if server and not self.allows(agent, server, "resources/read", {}):
                raise Denied(f"The agent may not use the resources of server {server!r}.")
            # A subscription gets no answer that could show a guess wrong, so a template counts for more than a link.
            return {(server or (await self._servers_of(agent, user, uri))[-1], uri) for uri in uris}

    async def _find_target(
        self, agent: str | None, user: str | None, method: str, params: Json
    ) -> tuple[list[str], Json]:
        async with self._auditing(agent, user, method, params):
            self._catalog.manifest.policy.require_agent(agent)
            target: Any = params.get("ref") if method == "completion/complete" else params
            match target:
                case {"uri": str(uri)} if method != "prompts/get":
                    return await self._servers_of(agent, user, uri), dict(params)
                case {"name": str(name)}:
                    server, own_name = await self._find_prompt(agent, user, name)
                    named = {**target, "name": own_name}
                    return [server], {**params, "ref": named} if method == "completion/complete" else named
        raise InvalidArguments(f"{method} names no resource and no prompt.")

    @asynccontextmanager
    async def _auditing(self, agent: str | None, user: str | None, method: str, params: object) -> AsyncIterator[None]:
        try:
            yield
        except Denied as refusal:
            await audit_refusal(self._catalog, agent, method, params, refusal, user)
            raise

    async def _servers_of(self, agent: str | None, user: str | None, uri: str) -> list[str]:
        """Finds the servers that may have a resource, the likeliest first.

        A server that lists it is the only one; if two do, the first by name. Otherwise they are the one that links to
        it, and the one whose template fits best, because a server may also link to another's resource.

        Unlike a prompt's name, a URI gets no server prefix, because tool results link to it as it is.
        """
        servers = self.servers_with("resources", agent)
        if len(servers) == 1:
            return servers
        if not servers and any("resources" in each.capabilities for each in self._catalog.manifest.listed.values()):
            raise Denied("The agent may use no server's resources. `mcp__SERVER__/resources` in `allow` grants them.")
        for max_age in (_REMEMBERED_SECONDS, 0):
            list_kind = partial(self._list_each, agent, user, servers=servers, max_age=max_age)
            resources, templates = await self._each(agent, list_kind, ["resources/list", "resources/templates/list"])
            for server, item in resources:
                if item.get("uri") == uri:
                    return [server]
            stems = [(str(item.get("uriTemplate")).partition("{")[0], server) for server, item in templates]
            fitting = [(len(stem), server) for stem, server in stems if uri.startswith(stem)]
            best_fit = max(fitting, key=lambda fit: fit[0])[1] if fitting else None
            # What a server told one agent mustn't turn another's reads away from the template's server.
            linking = await self._server_linking_to(agent, user, uri, servers, only_own=bool(best_fit))
            if found := dict.fromkeys(filter(None, [linking, best_fit])):
                return list(found)
        advice = "Name its server; at a gateway, use /mcp/SERVER."
        raise InvalidArguments(f"No server lists the resource {uri[:200]!r}, or has linked to it. {advice}")

    async def _server_linking_to(
        self, agent: str | None, user: str | None, uri: str, servers: list[str], *, only_own: bool
    ) -> str | None:
        if uri.startswith(APP_SCHEME):
            for tool in self._catalog.current.tools_of(agent):
                if tool.server in servers and app_uri(tool.definition) == uri:
                    return tool.server
        return await linked_resources.find_server(self._catalog.link, servers, agent, uri, user, only_own=only_own)

    async def _find_prompt(self, agent: str | None, user: str | None, name: str) -> tuple[str, str]:
        servers = [server for server in self.servers_with("prompts", agent) if could_belong_to(server, name)]
        for max_age in (_REMEMBERED_SECONDS, 0):
            for server, item in await self._list_each(agent, user, "prompts/list", servers, max_age):
                if public_name(server, item["name"]) == name:
                    return server, item["name"]
        raise InvalidArguments(f"No prompt is named {name[:200]!r}.")

    async def _list_each(
        self,
        agent: str | None,
        user: str | None,
        method: str,
        servers: list[str],
        max_age: float,
        context: CallContext | None = None,
    ) -> list[tuple[str, Json]]:
        async def items_of(server: str) -> list[Json]:
            listed_at, items = self._remembered.get(method, server, user)
            if time.monotonic() - listed_at < max_age:
                return items
            try:
                return await self._list(agent, user, method, server, context, is_prepaid=server != servers[0])
            except (BrokerUnavailable, RateLimited):
                raise
            except ToolqError:
                # Remember the failure, or a busy server would hold up every request that is for another.
                self._remembered.put(method, server, user, items)
                return []

        lists = await self._each(agent, items_of, servers)
        return [(server, item) for server, items in zip(servers, lists, strict=True) for item in items]

    async def _each(self, agent: str | None, step: Callable[[str], Awaitable[T]], names: list[str]) -> list[T]:
        """Runs `step` on all the names at once, or one by one if the agent has a quota, to count as a single call."""
        own = self._catalog.manifest.policy.of(agent)
        if own.rate or own.max_pending or own.per_user:
            return [await step(name) for name in names]
        return await asyncio.gather(*map(step, names))

    async def _list(
        self,
        agent: str | None,
        user: str | None,
        method: str,
        server: str,
        context: CallContext | None,
        is_prepaid: bool = False,
    ) -> list[Json]:
        options = replace(_LIST_OPTIONS, user=user)

        async def fetch(params: Json) -> Json:
            call = await prepare(self._catalog, CallRequest(agent, method, params, options, server, context))
            return (await self._run(replace(call, is_prepaid=is_prepaid or bool(params)))).raw

        pages = Pages(LISTS[method][1])
        with suppress(EndlessList):
            for _ in range(_MOST_PAGES):
                if pages.has_more:
                    await pages.read_next(fetch)
        items = list(filter(_is_usable, pages.items))
        self._remembered.put(method, server, user, items)
        return items


def _in_fleet_list(item: Json, server: str, method: str) -> Json:
    named = {"name": public_name(server, item["name"])} if method == "prompts/list" else {}
    return item | {"_meta": {**item.get("_meta", {}), "toolq/server": server}} | named


def _is_usable(item: object) -> bool:
    return isinstance(item, dict) and isinstance(item.get("name"), str) and isinstance(item.get("_meta", {}), dict)
