"""Chooses the backend for a client's arguments. No handle knows which one it has."""

import os
from importlib.util import find_spec

from toolq_core.backend import Backend, Token
from toolq_core.errors import UsageError
from toolq_core.network import gateway_url


def open_backend(
    url: str | None, token: Token, agent: str | None, namespace: str | None, data_dir: str | None, outage_timeout: float
) -> Backend:
    """Each backend is imported only when it is used. The distribution `toolq-client` has only the one for HTTP."""
    has_broker = find_spec("toolq_broker") is not None
    if not (has_broker or url or os.environ.get("TOOLQ_URL")):
        url = os.environ.get("TOOLQ_GATEWAY_URL")  # `toolq up` gives it to its command
    if gateway := gateway_url(url, is_redis_meant=namespace is not None or data_dir is not None):
        from toolq._http.backend import HttpBackend
        from toolq._http.gateway import Gateway

        token = os.environ.get("TOOLQ_TOKEN") or None if token is None else token
        return HttpBackend(Gateway(gateway, token, agent, outage_timeout))
    if token is not None:
        raise UsageError("A token is for a gateway. Give its http:// or https:// URL too, or set TOOLQ_URL.")
    if not has_broker:
        raise UsageError(
            "Give the gateway's http:// or https:// URL, or set TOOLQ_URL. To speak to Redis, install all of toolq."
        )
    from toolq_broker.backend.redis_backend import RedisBackend
    from toolq_broker.redis.discovery import locate
    from toolq_broker.redis.link import Link

    return RedisBackend(Link(locate(url, namespace, data_dir), outage_timeout=outage_timeout))
