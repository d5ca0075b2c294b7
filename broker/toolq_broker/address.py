"""Where a fleet's Redis is, and how to connect to it."""

from dataclasses import dataclass, field
from typing import Any, Self, cast
from urllib.parse import parse_qsl, unquote, urlsplit

from redis.asyncio.connection import AbstractConnection, Connection, SSLConnection, UnixDomainSocketConnection
from redis.asyncio.retry import Retry
from redis.asyncio.sentinel import Sentinel
from redis.backoff import NoBackoff

from toolq_broker.keys import Keys
from toolq_core.errors import UsageError

CONNECT_TIMEOUT = 3.0

_TLS_OPTIONS = {"ssl_ca_certs", "ssl_certfile", "ssl_keyfile", "ssl_cert_reqs"}
_FORMS = "redis://HOST:PORT/DB, rediss://…, unix:///PATH or sentinel://HOST:PORT,HOST:PORT/MASTER/DB"


async def hang_up(connection: AbstractConnection) -> None:
    """At once. A polite close would wait on a dead peer, and deliver a stale batch when it came back."""
    if connection._writer:
        connection._writer.transport.abort()
    await connection.disconnect(nowait=True)


@dataclass(frozen=True)
class Address:
    keys: Keys
    hosts: tuple[tuple[str, int], ...] = ()
    socket_path: str | None = None
    db: int = 0
    username: str | None = None
    password: str | None = field(default=None, repr=False)
    tls: dict[str, Any] | None = None
    master: str | None = None  # set when `hosts` are Sentinels
    sentinel_password: str | None = field(default=None, repr=False)

    @classmethod
    def parse(cls, url: str, namespace: str = "") -> Self:
        keys = Keys(namespace)
        try:
            return cls._parse(url, keys)
        except ValueError as error:
            # Python's own messages quote parts of the URL, which may be the password.
            detail = error if isinstance(error, UsageError) else "its port or database isn't a number"
            raise UsageError(f"The Redis URL is malformed: {detail}. Use {_FORMS}.") from None

    @classmethod
    def _parse(cls, url: str, keys: Keys) -> Self:
        parts = urlsplit(url)
        query = dict(parse_qsl(parts.query))
        db = query.pop("db", None) or query.pop("virtual_host", "0")
        settings: dict[str, Any] = {
            "username": unquote(parts.username or "") or None,
            "password": unquote(parts.password or "") or query.pop("password", None),
        }
        if parts.scheme in ("rediss", "sentinels"):
            tls: dict[str, Any] = {name: query.pop(name) for name in _TLS_OPTIONS & query.keys()}
            required = tls.get("ssl_cert_reqs", "required").lower().removeprefix("cert_")
            settings["tls"] = tls | {"ssl_cert_reqs": required, "ssl_check_hostname": required != "none"}
        if parts.scheme in ("unix", "redis+socket"):
            settings["socket_path"] = unquote(parts.path)
        elif parts.scheme in ("redis", "rediss"):
            settings["hosts"] = ((parts.hostname or "localhost", parts.port or 6379),)
            db = parts.path.strip("/") or db
        elif parts.scheme in ("sentinel", "sentinels"):
            hosts = [urlsplit(f"//{host}") for host in parts.netloc.rpartition("@")[2].split(",")]
            settings["hosts"] = tuple((host.hostname or "localhost", host.port or 26379) for host in hosts)
            settings["master"], _, path_db = parts.path.strip("/").partition("/")
            settings["sentinel_password"] = query.pop("sentinel_password", None)
            db = path_db or db
            if not settings["master"]:
                raise UsageError("it names no master")
        else:
            raise UsageError("its scheme is missing or unknown")
        if query:
            raise UsageError(f"it has an unknown option, {min(query)!r}")
        return cls(keys, db=int(db), **settings)

    def __str__(self) -> str:
        """Safe to show: it has no credentials."""
        return self.socket_path or ",".join(f"{host}:{port}" for host, port in self.hosts)

    @property
    def sentinel_options(self) -> dict[str, Any]:
        tls = {"ssl": True, **self.tls} if self.tls else {}
        return {"password": self.sentinel_password, "socket_timeout": 1, "socket_connect_timeout": 1, **tls}

    async def connect(self) -> AbstractConnection:
        """One attempt. Its callers own all retries and all timeouts but the first."""
        options: dict[str, Any] = {
            "db": self.db,
            "username": self.username,
            "password": self.password,
            "protocol": 2,
            "socket_timeout": None,
            "socket_connect_timeout": CONNECT_TIMEOUT,
            "retry": Retry(NoBackoff(), 0),
        }
        connection: AbstractConnection
        if self.socket_path:
            connection = UnixDomainSocketConnection(path=self.socket_path, **options)
        else:
            host, port = await self._ask_sentinels(self.master) if self.master else self.hosts[0]
            kind = SSLConnection if self.tls else Connection
            connection = kind(host=host, port=port, **options, **self.tls or {})
        try:
            await connection.connect()  # type: ignore[no-untyped-call]
        except BaseException:
            await hang_up(connection)
            raise
        return connection

    async def _ask_sentinels(self, master: str) -> tuple[str, int]:
        options = self.sentinel_options | {"retry": Retry(NoBackoff(), 0)}
        sentinel = Sentinel(self.hosts, sentinel_kwargs=options)
        try:
            return cast("tuple[str, int]", await sentinel.discover_master(master))
        finally:
            for client in sentinel.sentinels:
                await client.aclose()
