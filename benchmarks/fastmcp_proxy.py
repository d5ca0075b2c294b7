"""FastMCP's proxy over one shared connection to the echo server: fastmcp_proxy.py PORT COMMAND…"""

import asyncio
import sys

from fastmcp import Client
from fastmcp.client.transports import StdioTransport
from fastmcp.server.providers.proxy import FastMCPProxy


async def main():
    async with Client(StdioTransport(sys.argv[2], sys.argv[3:])) as upstream:
        proxy = FastMCPProxy(client_factory=lambda: upstream, name="proxy")
        await proxy.run_http_async(
            show_banner=False,
            host="127.0.0.1",
            port=int(sys.argv[1]),
            log_level="error",
            stateless_http=True,
            json_response=True,
        )


asyncio.run(main())
