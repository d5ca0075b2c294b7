"""The Celery apps of one fleet: for its workers, its registry and Flower, and for a user's producer."""

from typing import Any
from urllib.parse import quote

from celery import Celery

from toolq_broker.celery.following import Follower, follower_of, followers
from toolq_broker.celery.transport import FOLLOWING_TRANSPORT
from toolq_broker.redis.address import CONNECT_TIMEOUT, Address
from toolq_broker.redis.sender import REPLY_TIMEOUT
from toolq_core.errors import UsageError
from toolq_core.limits import Retention


class _FleetApp(Celery):
    """Ignores the CELERY_* variables for broker and backend. Celery prefers them, but they may be another app's."""

    backend_cls: str  # Celery prefers this even to CELERY_RESULT_BACKEND
    follower: Follower | None = None  # under Sentinel

    def close(self) -> None:
        super().close()
        if self.follower:
            self.follower.close()

    def connection_for_read(self, url: str | None = None, **options: Any) -> Any:
        return super().connection_for_read(url or self.conf.get("broker_read_url"), **options)

    def connection_for_write(self, url: str | None = None, **options: Any) -> Any:
        return super().connection_for_write(url or self.conf.get("broker_write_url"), **options)


def make_app(address: Address) -> Celery:
    """The app of toolq's own processes."""
    app = _FleetApp("toolq", set_as_current=False, fixups=[])
    backend = "SentinelResultBackend" if (address.celery or address).master else "ResultBackend"
    _connect(app, address, f"toolq_broker.celery.result_backend:{backend}")
    app.conf.update(
        broker_connection_retry_on_startup=True,
        broker_connection_max_retries=None,
        broker_channel_error_retry=True,
        worker_enable_prefetch_count_reduction=False,
        worker_send_task_events=True,
    )
    return app


def make_producer_app(address: Address) -> Celery:
    """A user's app, with Celery's own result backend."""
    if address.cluster_nodes and not address.celery:
        raise UsageError("Celery can't use a Cluster. Set TOOLQ_CELERY_URL to a plain Redis.")
    app = _FleetApp("toolq")
    following = "toolq_broker.celery.result_backend:FollowingBackend"
    _connect(app, address, following if (address.celery or address).master else "celery.backends.redis:RedisBackend")
    app.conf.toolq_address = lambda: address  # a function, so that no listing of the settings shows the password
    return app


def _connect(app: _FleetApp, address: Address, backend: str) -> None:
    has_calls, address = not address.celery, address.celery or address
    url = _url(address)
    shared: dict[str, Any] = {"global_keyprefix": address.keys.prefix}
    if address.master:
        shared |= {"master_name": address.master, "sentinel_kwargs": address.sentinel_options}
    app.backend_cls = f"{backend}+{url.replace('redis+socket', 'socket', 1)}"
    app.conf.update(
        broker_read_url=url,
        broker_write_url=url,
        broker_url=url,
        broker_use_ssl=address.tls,
        redis_backend_use_ssl=address.tls,
        broker_transport_options=shared
        | {"socket_timeout": REPLY_TIMEOUT, "socket_connect_timeout": CONNECT_TIMEOUT, "health_check_interval": 5},
        result_backend_transport_options=shared | {"has_calls": has_calls},
        redis_socket_timeout=REPLY_TIMEOUT,
        result_expires=Retention().results_ms // 1000,
        accept_content=["json"],
    )
    if address.master:
        app.follower = follower = follower_of(address)
        # The follower knows every Sentinel. Given several URLs, kombu would go back to its own transport at the second.
        app.conf.update(dict.fromkeys(("broker_read_url", "broker_write_url"), url.partition(";")[0]))
        app.conf.broker_transport = FOLLOWING_TRANSPORT
        app.conf.broker_transport_options["follower"] = followers.index(follower)


def _url(address: Address) -> str:
    user, password = (quote(part or "", safe="") for part in (address.username, address.password))
    login = f"{user}:{password}@" if user or password else ""
    if address.socket_path:
        return f"redis+socket://{login}{quote(address.socket_path)}?virtual_host={address.db}"
    scheme = "sentinel" if address.master else "redis"
    places = (f"[{host}]:{port}" if ":" in host else f"{host}:{port}" for host, port in address.hosts)
    return ";".join(f"{scheme}://{login}{place}/{address.db}" for place in places)
