"""Lets the users of one HTTP server share its sockets, so that an occasional call needs no new TLS handshake.

Nothing of a user stays with a socket: their headers, cookies and session belong to their own client.
"""

from collections import Counter
from collections.abc import Callable, Hashable

import anyio
import httpx2
from mcp.shared import inbound

_pools: dict[Hashable, httpx2.AsyncBaseTransport] = {}
_users: Counter[Hashable] = Counter()


class SharedSockets(httpx2.AsyncBaseTransport):
    """One client's hold on the pool that `key` names. The pool is closed with its last client."""

    def __init__(self, key: Hashable, new_pool: Callable[[], httpx2.AsyncBaseTransport]) -> None:
        if key not in _pools:
            _pools[key] = new_pool()
        _users[key] += 1
        self._key, self._shared, self._own = key, _pools[key], new_pool()

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        """A pool looks at all its sockets for each request, so the streams that stay open are kept out of it."""
        stays_open = request.method == "GET" or request.headers.get(inbound.MCP_METHOD_HEADER) == "subscriptions/listen"
        return await (self._own if stays_open else self._shared).handle_async_request(request)

    async def aclose(self) -> None:
        with anyio.CancelScope(shield=True):
            await self._own.aclose()
            _users[self._key] -= 1
            if not _users[self._key]:
                del _users[self._key]
                await _pools.pop(self._key).aclose()
