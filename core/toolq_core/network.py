"""What kind of place an address names."""

import ipaddress
import os

from toolq_core.errors import UsageError


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def gateway_root(url: str) -> str:
    """A gateway's address, also if it is given as that of its MCP endpoint."""
    return url.rstrip("/").removesuffix("/mcp")


def gateway_url(given: str | None, *, is_redis_meant: bool) -> str | None:
    """The gateway that a client is to use, or None if it is to use Redis. Any argument wins over the environment."""
    url = (given or ("" if is_redis_meant else os.environ.get("TOOLQ_URL", ""))).strip()
    if url.lower().startswith(("http://", "https://")):
        return url
    if url and not given:
        raise UsageError("TOOLQ_URL must start with http:// or https://. A Redis goes in TOOLQ_REDIS_URL.")
    return None
