"""What a URL, and the headers that go with it, must look like."""

import re
from collections.abc import Mapping
from urllib.parse import urlsplit

from toolq_core.network import is_loopback

_SCHEMES = {"streamable-http": ("http", "https"), "sse": ("http", "https"), "websocket": ("ws", "wss")}


def transport_of_url(url: str) -> str:
    return "websocket" if url.lower().startswith(("ws://", "wss://")) else "streamable-http"


def check_trusted_url(url: str) -> str:
    """Requires HTTPS, except on loopback, for a URL that a JWT issuer's keys are fetched from.

    Anyone who could change the keys in transit could pose as any agent.
    """
    check_url(url, "streamable-http")
    if not url.startswith("https://") and not is_loopback(urlsplit(url).hostname or ""):
        raise ValueError("must start with https://")
    return url


def check_base_url(url: str) -> str:
    if not url.isascii() or re.search(r"[?#@{}]", url):
        raise ValueError("must be in ASCII, with only a scheme, a host, a port and a path")
    return url


def check_site_url(url: str) -> str:
    check_url(url, "streamable-http")
    return check_base_url(url)


def check_url(url: str, transport: str | None) -> None:
    """Raises ValueError, without quoting the URL: it may hold a secret."""
    schemes = _SCHEMES[transport or transport_of_url(url)]
    try:
        parts = urlsplit(url)
        well_formed = parts.scheme in schemes and parts.hostname and parts.port != 0
    except ValueError:
        well_formed = False
    if not well_formed or not url.isprintable() or " " in url:
        raise ValueError(f"`url` is malformed; it should look like {schemes[1]}://HOST:PORT/PATH")


def checked_headers(expanded: Mapping[str, str]) -> dict[str, str]:
    """Validates headers and strips their values. A header that is empty, as after an empty variable, is dropped."""
    headers = {name: value.strip() for name, value in expanded.items() if value.strip()}
    for name, value in headers.items():
        if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII) or not (value.isascii() and value.isprintable()):
            raise ValueError(f"the header {name!r} must be one line of ASCII text")
    return headers
