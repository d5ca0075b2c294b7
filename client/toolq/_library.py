"""Resources, prompts and completions: which server has what, and asking it through its queue."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from toolq_broker.catalog import CatalogCache
from toolq_core.errors import BrokerUnavailable, InvalidArguments, ToolqError
from toolq_core.names import could_belong_to, public_name

Item = dict[str, Any]
# Sends a method and its params to a server, with a limit on the seconds of waiting and of running.
Send = Callable[[str, str, Mapping[str, Any], float | None], Awaitable[Item]]

# Each list's method: the capability that it needs, and the key of its items.
LISTS = {
    "resources/list": ("resources", "resources"),
    "resources/templates/list": ("resources", "resourceTemplates"),
    "prompts/list": ("prompts", "prompts"),
}

_LIST_SECONDS = 5.0
_MOST_PAGES = 100
_REMEMBERED_SECONDS = 30.0


class Library:
    def __init__(self, cache: CatalogCache, send: Send) -> None:
        self._cache = cache
        self._send = send
        self._remembered: dict[tuple[str, str], tuple[float, list[Item]]] = {}

    def servers_with(self, capability: str) -> list[str]:
        return [name for name, listing in self._cache.manifest.listed.items() if capability in listing.capabilities]

    async def list_all(self, method: str, server: str | None) -> list[Item]:
        """One server's items as they are, or every server's. A server that doesn't answer is left out of those."""
        if server:
            return await self._list(method, server) if server in self.servers_with(LISTS[method][0]) else []
        found = await self._list_each(method, self.servers_with(LISTS[method][0]), max_age=0)
        return [
            item
            | {"_meta": {**item.get("_meta", {}), "toolq/server": owner}}
            | ({"name": public_name(owner, item["name"])} if method == "prompts/list" else {})
            for owner, item in found
        ]

    async def route(self, method: str, params: Mapping[str, Any]) -> tuple[str, Item]:
        """The server for a request that names a URI or a prompt's public name, and the params that it should get."""
        target: Any = params.get("ref") if method == "completion/complete" else params
        match target:
            case {"uri": str(uri)} if method != "prompts/get":
                return await self.server_of(uri), dict(params)
            case {"name": str(name)}:
                server, own_name = await self._find_prompt(name)
                named = {**target, "name": own_name}
                return server, {**params, "ref": named} if method == "completion/complete" else named
        raise InvalidArguments(f"{method} names no resource and no prompt.")

    async def server_of(self, uri: str) -> str:
        """URIs aren't rewritten, because results link to them. If two servers have one, the first by name answers."""
        servers = self.servers_with("resources")
        if len(servers) == 1:
            return servers[0]
        for max_age in (_REMEMBERED_SECONDS, 0):
            resources, templates = await asyncio.gather(
                self._list_each("resources/list", servers, max_age),
                self._list_each("resources/templates/list", servers, max_age),
            )
            for server, item in resources:
                if item.get("uri") == uri:
                    return server
            stems = [(str(item.get("uriTemplate")).partition("{")[0], server) for server, item in templates]
            if fitting := [(len(stem), server) for stem, server in stems if uri.startswith(stem)]:
                return max(fitting, key=lambda fit: fit[0])[1]
        raise InvalidArguments(f"No server lists the resource {uri[:200]!r}. Name its server.")

    async def _find_prompt(self, name: str) -> tuple[str, str]:
        servers = [server for server in self.servers_with("prompts") if could_belong_to(server, name)]
        for max_age in (_REMEMBERED_SECONDS, 0):
            for server, item in await self._list_each("prompts/list", servers, max_age):
                if public_name(server, item["name"]) == name:
                    return server, item["name"]
        raise InvalidArguments(f"No prompt is named {name[:200]!r}.")

    async def _list_each(self, method: str, servers: list[str], max_age: float) -> list[tuple[str, Item]]:
        async def items_of(server: str) -> list[Item]:
            listed_at, items = self._remembered.get((method, server), (float("-inf"), []))
            try:
                return items if time.monotonic() - listed_at < max_age else await self._list(method, server)
            except BrokerUnavailable:
                raise
            except ToolqError:
                # So that a busy server doesn't hold up each request for its neighbours.
                self._remembered[method, server] = (time.monotonic(), items)
                return []

        lists = await asyncio.gather(*map(items_of, servers))
        return [(server, item) for server, items in zip(servers, lists, strict=True) for item in items]

    async def _list(self, method: str, server: str) -> list[Item]:
        items: list[Item] = []
        params: Item = {}
        for _ in range(_MOST_PAGES):
            page = await self._send(server, method, params, _LIST_SECONDS)
            listed = page.get(LISTS[method][1])
            items += filter(_is_usable, listed if isinstance(listed, list) else ())
            if not isinstance(cursor := page.get("nextCursor"), str) or cursor == params.get("cursor"):
                break
            params = {"cursor": cursor}
        self._remembered[method, server] = (time.monotonic(), items)
        return items


def _is_usable(item: object) -> bool:
    return isinstance(item, dict) and isinstance(item.get("name"), str) and isinstance(item.get("_meta", {}), dict)
