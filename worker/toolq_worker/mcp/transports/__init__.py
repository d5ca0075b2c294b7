"""The ways to reach a server. Each is a context manager that gives a peer its transport."""

import importlib
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING

import anyio

from toolq_config.launch import Launch
from toolq_core.errors import ServerError
from toolq_worker.mcp.jsonrpc import Peer
from toolq_worker.process.warden import Warden

if TYPE_CHECKING:
    from toolq_worker.mcp.oauth.bearer import Bearer

OpenTransport = Callable[[Launch, Peer, Warden, "Bearer | None"], AbstractAsyncContextManager[None]]

_OPENERS = {
    "stdio": ("stdio", "open_stdio"),
    "streamable-http": ("streamable_http", "open_streamable_http"),
    "sse": ("sse", "open_sse"),
    "websocket": ("websocket", "open_websocket"),
}


class WrongEndpoint(ServerError):
    """The URL answers, but not in the way that this transport expects."""


async def load_transport(name: str) -> OpenTransport:
    """Imports a transport on first use, on a thread. The HTTP ones load the SDK, which takes a second and 50 MB."""
    module, function = _OPENERS[name]
    loaded = await anyio.to_thread.run_sync(importlib.import_module, f"{__name__}.{module}")
    opener: OpenTransport = getattr(loaded, function)
    return opener
