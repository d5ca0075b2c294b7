"""toolq calls as Celery signatures, for chains, groups and chords."""

import os
from collections.abc import Callable
from contextlib import aclosing, suppress
from functools import lru_cache
from typing import Any

from anyio.from_thread import start_blocking_portal
from celery import Celery, current_app
from celery.canvas import Signature

from toolq._arguments import Arguments
from toolq_broker.backend.redis_backend import RedisBackend
from toolq_broker.celery.app import make_producer_app
from toolq_broker.celery.messages import TASK_NAME
from toolq_broker.redis.address import Address
from toolq_broker.redis.discovery import locate
from toolq_broker.redis.keys import QUEUE_PREFIX
from toolq_broker.redis.link import Link
from toolq_core.arguments import WIDEST_LIMITS, NotAnObject, encode_arguments
from toolq_core.errors import ToolqError
from toolq_core.names import checked_name
from toolq_core.tools import Tool

__all__ = ["app", "signature"]

_Fleet = Callable[[], Address] | tuple[str | None, str | None]  # its address, or its URL and its namespace


def app(url: str | None = None, *, namespace: str | None = None) -> Celery:
    """Returns a Celery app that sends to the fleet and reads its results, and makes that the current app.

    Args:
        url: The fleet's Redis, as any URL that toolq takes. By default it is the one that `toolq.Client()` would use.
            If `TOOLQ_CELERY_URL` is set, as it must be for a Cluster, the app's own traffic goes there.
        namespace: The fleet's namespace. By default it is `TOOLQ_NAMESPACE`.

    Raises:
        UsageError: The URL or the namespace is malformed, or the URL names several nodes and `TOOLQ_CELERY_URL`
            isn't set.
        BrokerUnavailable: No Redis was named, and no local stack is running.
    """
    return make_producer_app(locate(url, namespace))


def signature(
    name: str,
    arguments: Arguments = None,
    *,
    server: str | None = None,
    agent: str | None = None,
    user: str | None = None,
    key: str | None = None,
    session: str | None = None,
    timeout: float | None = None,
    raise_on_error: bool = False,
    app: Celery | None = None,
) -> "Signature[Any]":
    """Returns an immutable Celery signature of a call, routed to its server's queue.

    Args:
        name: The tool's public name.
        arguments: A mapping, a pydantic model, a dataclass or the like, or a JSON object as text or bytes.
        server: The tool's server. By default it is looked up in the catalog: on the app's broker if that is the
            fleet's Redis, and otherwise on the Redis that `toolq.Client()` would use.
        agent: The name to act under.
        user: The person to make the call for, with their own credentials, keys and sessions.
        key: An idempotency key. This agent's calls with the same key, for the same user, are one call.
        session: The name of the session to run in, for a server that keeps state.
        timeout: For how many seconds the tool may run. By default, its server's config says.
        raise_on_error: Whether a result with `isError` fails the step, so that the rest of its chain doesn't run. The
            call itself is still `completed`, and toolq's clients get its result.
        app: The Celery app that sends it. By default it is the current one.

    Raises:
        InvalidArguments: The arguments aren't a JSON object, or the agent's or the user's name is unusable.
        ToolqError: The lookup failed, for example with `UnknownTool`, `Denied` or `BrokerUnavailable`.
    """
    conf, agent = (app or current_app).conf, None if agent is None else checked_name("agent", agent)
    on_redis = str(conf.broker_url).startswith(("redis", "unix")) and not os.environ.get("TOOLQ_CELERY_URL")
    url = conf.broker_url if on_redis else None
    namespace = conf.broker_transport_options.get("global_keyprefix", "") if on_redis else None
    fleet: _Fleet = conf.get("toolq_address") or (url, namespace)
    if server is None:
        server = _server_of(name, fleet, agent)
    try:
        encoded = encode_arguments(arguments, WIDEST_LIMITS)
    except NotAnObject:
        schema = None  # a tool without parameters takes anything
        with suppress(ToolqError):
            schema = _look_up(name, fleet, agent).input_schema
        encoded = encode_arguments(arguments, WIDEST_LIMITS, schema)
    text = encoded.json.decode()  # as text, because kombu would revive an object that has `__type__` and `__value__`
    given = {
        "agent": agent,
        "user": None if user is None else checked_name("user", user),
        "key": key,
        "session": session,
        "timeout": timeout,
        "raise_on_error": raise_on_error or None,
    }
    options = {option: value for option, value in given.items() if value is not None}
    return Signature(TASK_NAME, (name, text), options, immutable=True, app=app, queue=QUEUE_PREFIX + server)


@lru_cache(maxsize=4096)  # a public name is made from its server's, so the answer never changes
def _server_of(name: str, fleet: _Fleet, agent: str | None) -> str:
    return _look_up(name, fleet, agent).server


def _look_up(name: str, fleet: _Fleet, agent: str | None) -> Tool:
    async def look_up() -> Tool:
        address = fleet() if callable(fleet) else locate(*fleet)
        async with aclosing(RedisBackend(Link(address, outage_timeout=30))) as backend:
            if name in (catalog := await backend.tools(agent)):
                return catalog[name]
            if tool := backend.catalog.current.find_unlisted(agent, name):
                return tool
            raise backend.catalog.current.refusal(agent, name)

    with start_blocking_portal() as portal:  # the caller may be inside an event loop of its own
        return portal.call(look_up)
