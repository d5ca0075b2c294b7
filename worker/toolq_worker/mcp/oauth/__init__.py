"""Logins to remote servers. Only `login` and `desk` may be imported at once; the others load the SDK."""

import importlib

import anyio


async def load_sdk() -> None:
    """Imports the SDK on a thread, since that takes a second."""
    await anyio.to_thread.run_sync(importlib.import_module, "mcp.client.oauth")
