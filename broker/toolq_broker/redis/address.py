"""Where a fleet's Redis is, and how to connect to it."""

import asyncio
import re
import ssl
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from toolq_broker.redis import sentinel
from toolq_broker.redis.keys import Keys
from toolq_broker.redis.protocol import RedisProtocol, Value
from toolq_core.errors import UsageError

CONNECT_TIMEOUT = 3.0

_TLS_OPTIONS = {"ssl_ca_certs", "ssl_certfile", "ssl_keyfile", "ssl_cert_reqs"}
_FORMS = (
    "redis://HOST:PORT/DB, redis://HOST:PORT,HOST:PORT for a Cluster, rediss://…, unix:///PATH"
    " or sentinel://HOST:PORT,HOST:PORT/MASTER/DB"
)

_Greeting = list[tuple[Value, ...]]  # the commands that a new connection sends first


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
    celery: "Address | None" = None  # set when Celery's own traffic goes to another Redis
    is_for_restore: bool = False  # no other may connect to a fleet whose restore is unfinished
    secret_keys: str | None = field(default=None, repr=False)  # for the fleet's credentials; they are never sent

    @classmethod
    def parse(cls, url: str, namespace: str = "") -> Self:
        keys = Keys(namespace)
        if re.search(r"[,;]\s*(redis|sentinel)s?://", url):
            raise UsageError(f"The Redis URL is a list of URLs. Write the scheme and the login once. Use {_FORMS}.")
        _refuse_in_login(url, "#?[]")
        try:
            return cls._parse(url, keys)
        except ValueError as error:
            _refuse_in_login(url, "/")  # only now, since a valid path may have an @ in it
            # Python's own messages quote parts of the URL, which may be the password.
            detail = error if isinstance(error, UsageError) else "a host, a port or the database is invalid"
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
            settings["hosts"] = _hosts(parts.netloc, default_port=6379)
            db = parts.path.strip("/") or db
        elif parts.scheme in ("sentinel", "sentinels"):
            settings["hosts"] = _hosts(parts.netloc, default_port=26379)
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
    def namespace(self) -> str:
        return self.keys.prefix

    @property
    def cluster_nodes(self) -> tuple[tuple[str, int], ...]:
        """The nodes of a URL that names several, which only a Cluster's may do."""
        return self.hosts if len(self.hosts) > 1 and not self.master else ()

    @property
    def sentinel_options(self) -> dict[str, Any]:
        tls = {"ssl": True, **self.tls} if self.tls else {}
        timeouts = dict.fromkeys(("socket_timeout", "socket_connect_timeout"), sentinel.TIMEOUT)
        return {"password": self.sentinel_password, **timeouts, **tls}

    def with_celery_at(self, url: str | None) -> Self:
        other = Address.parse(url, self.keys.prefix) if url else self
        is_the_same = (str(other), other.master, other.db) == (str(self), self.master, self.db)
        if other.cluster_nodes and not is_the_same:
            raise UsageError(
                "TOOLQ_CELERY_URL names several nodes, and Celery can't use a Cluster. Name a plain Redis."
            )
        return self if is_the_same else replace(self, celery=other)

    async def connect(self, node: tuple[str, int] | None = None) -> RedisProtocol:
        """Tries once to connect and log in, within `CONNECT_TIMEOUT`. Retries and later timeouts are the caller's.

        With `node`, it connects to that node of the same Cluster, or to that master of Sentinel's.
        """
        login = (self.username or "default", self.password or "") if self.username or self.password else None
        greeting: _Greeting = [("AUTH", *login)] if login else []
        greeting += [("SELECT", self.db)] if self.db else []
        if not node and (sentinels := self.make_sentinels()):
            node = await sentinels.locate()
        return await self._open(node or self.socket_path or self.hosts[0], greeting, CONNECT_TIMEOUT)

    def make_sentinels(self) -> sentinel.Sentinels | None:
        greeting: _Greeting = [("AUTH", self.sentinel_password)] if self.sentinel_password else []
        connect = partial(self._open, greeting=greeting, seconds=sentinel.TIMEOUT)
        return sentinel.Sentinels(self.master, self.hosts, connect) if self.master else None

    async def _open(self, place: str | tuple[str, int], greeting: _Greeting, seconds: float) -> RedisProtocol:
        loop = asyncio.get_running_loop()
        async with asyncio.timeout(seconds):
            if isinstance(place, str):
                _, connection = await loop.create_unix_connection(RedisProtocol, place)
            else:
                tls = _tls_context(self.tls) if self.tls else None
                _, connection = await loop.create_connection(RedisProtocol, *place, ssl=tls)
            try:
                for command in greeting:
                    await connection.ask(*command)
            except BaseException:
                connection.abort()
                raise
        return connection


def _hosts(netloc: str, default_port: int) -> tuple[tuple[str, int], ...]:
    items = [item.strip() for item in netloc.rpartition("@")[2].split(",") if item.strip()]
    hosts = [urlsplit(f"//{item}") for item in items or [""]]
    nodes = tuple(dict.fromkeys((host.hostname or "localhost", host.port or default_port) for host in hosts))
    for name, _ in nodes:
        name.encode("idna")  # raises now what a connection would raise later
    return nodes


def _refuse_in_login(url: str, characters: str) -> None:
    """These characters end a part of a URL early, so the rest of the password would be read as something else."""
    options = re.findall(r"[?&]\w*password=([^&]*)", url)
    login = re.sub(r"[?&](\w*password|ssl_\w+)=[^&]*", "", url).partition("://")[2].rpartition("@")[0]
    for character in characters:
        if (character in login and not login.startswith("/")) or (character == "#" and "#" in "".join(options)):
            escaped = quote(character, safe="")
            raise UsageError(f"The Redis URL has a `{character}` in its user or password. Write it as {escaped}.")


def _tls_context(options: dict[str, Any]) -> ssl.SSLContext:
    """The options have redis-py's names, since Celery's own connections get the same ones."""
    context = ssl.create_default_context()
    if options["ssl_cert_reqs"] == "none":
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    if "ssl_ca_certs" in options:
        context.load_verify_locations(options["ssl_ca_certs"])
    if "ssl_certfile" in options:
        context.load_cert_chain(options["ssl_certfile"], options.get("ssl_keyfile"), "")  # "": never prompt
    return context
