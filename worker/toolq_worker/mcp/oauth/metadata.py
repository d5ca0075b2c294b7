"""Whether a server that answers 401 offers a login at all.

The SDK can't say: where it finds no metadata, it assumes the default endpoints of MCP's 2025-03-26 revision.
"""

import ssl
from contextlib import aclosing, suppress

import anyio
import httpx2

from toolq_worker.mcp.oauth.login import Login
from toolq_worker.mcp.oauth.sdk_app import RESOURCE_METADATA_PATH, http_clients, resource_metadata_url

_SECONDS = 10.0
_LONGEST_DOCUMENT = 64 * 1024


async def has_oauth_metadata(login: Login) -> bool:
    """Looks at the well-known paths of the server's own origin."""
    url = httpx2.URL(login.url)
    telling_fields = {
        resource_metadata_url(login).raw_path: b'"authorization_servers"',
        RESOURCE_METADATA_PATH: b'"authorization_servers"',
        b"/.well-known/oauth-authorization-server": b'"authorization_endpoint"',
    }
    with anyio.move_on_after(_SECONDS), suppress(httpx2.RequestError, ssl.SSLError):
        async with http_clients(login.launch)() as client:
            for path, field in telling_fields.items():
                if field in await _read(client, url.copy_with(raw_path=path)):
                    return True
    return False


async def _read(client: httpx2.AsyncClient, url: httpx2.URL) -> bytes:
    body = b""
    async with (
        client.stream("GET", url, headers={"Accept-Encoding": "identity"}) as response,
        aclosing(response.aiter_raw()) as chunks,
    ):
        while response.is_success and len(body) < _LONGEST_DOCUMENT and (chunk := await anext(chunks, None)):
            body += chunk
    return body
