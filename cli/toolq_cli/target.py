"""The fleet that a command works on, and the options that say which one that is."""

import asyncio
import inspect
import os
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from functools import cached_property, wraps
from typing import TYPE_CHECKING, Any

from toolq import AsyncClient
from toolq_broker.backend.redis_backend import RedisBackend
from toolq_broker.credentials import SECRET_KEY_VARIABLE
from toolq_broker.history.settings import NO_HISTORY, URL_VARIABLE, HistoryUrl
from toolq_broker.redis.address import Address
from toolq_broker.redis.discovery import DataFolder, locate
from toolq_broker.redis.link import Link
from toolq_cli import options
from toolq_cli.output import say
from toolq_core.errors import BrokerUnavailable, UsageError
from toolq_core.network import gateway_url

if TYPE_CHECKING:
    from toolq_broker.history.reader import HistoryReader

OUTAGE_SECONDS = 30


@dataclass
class Target:
    """Each field is an option of every command that is declared `@with_target`."""

    redis: options.RedisUrl = None
    namespace: options.Namespace = None
    data_dir: options.DataDir = None

    def export_data_dir(self) -> None:
        """For a command that makes sandboxes. They hide the data folder that the variable names."""
        if self.data_dir is not None:
            os.environ["TOOLQ_DATA_DIR"] = str(self.data_dir)

    def namespace_or(self, default: str) -> str:
        """For a local stack that isn't running, and so has no address."""
        return os.environ.get("TOOLQ_NAMESPACE", default) if self.namespace is None else self.namespace

    @property
    def address(self) -> Address:
        url = self.redis or os.environ.get("TOOLQ_REDIS_URL") or None
        keys = os.environ.get(SECRET_KEY_VARIABLE) or DataFolder(self.data_dir).secret_key_for(url)
        try:
            return replace(locate(url, self.namespace, self.data_dir), secret_keys=keys)
        except BrokerUnavailable as error:
            if not os.environ.get("TOOLQ_URL"):
                raise
            raise BrokerUnavailable(f"This command needs Redis, and can't use TOOLQ_URL. {error.message}") from None

    @cached_property
    def backend(self) -> RedisBackend:
        return RedisBackend(Link(self.address, outage_timeout=OUTAGE_SECONDS))

    @property
    def link(self) -> Link:
        return self.backend.link

    @property
    def history_url(self) -> HistoryUrl | None:
        """Without one, a reader uses the URL that the registry reports."""
        text = os.environ.get(URL_VARIABLE, "")
        return None if text in ("", NO_HISTORY) else HistoryUrl.parse(text)

    @cached_property
    def history(self) -> "HistoryReader":
        from toolq_broker.history.reader import HistoryReader

        try:
            return HistoryReader(self.link, self.history_url)
        except BrokerUnavailable:  # the local stack is stopped
            if not (folder := DataFolder(self.data_dir)).history.exists():
                raise
            namespace = self.namespace_or(folder.read().namespace)
            return HistoryReader(None, self.history_url or HistoryUrl.of_file(folder.history), namespace)

    async def whole_id(self, id_or_prefix: str, *, to_act: bool) -> str:
        return await self.history.resolve(id_or_prefix, to_act=to_act)

    async def run(self, work: Awaitable[None]) -> None:
        try:
            self._warn_if_overruled()
            await work
        finally:
            await self.aclose()

    def _warn_if_overruled(self) -> None:
        """Whoever types --data-dir means that stack, and may have forgotten a variable that names production."""
        url = os.environ.get("TOOLQ_REDIS_URL")
        if url and self.data_dir is not None and not self.redis and not DataFolder(self.data_dir).has_redis_at(url):
            say("warning: TOOLQ_REDIS_URL is set, so this uses that Redis. Unset it to use the one in --data-dir.")

    async def aclose(self) -> None:
        if "history" in vars(self):
            self.history.close()
        if "backend" in vars(self):
            await self.backend.aclose()


@dataclass
class AgentTarget(Target):
    """The target of a command that an agent may run too, through the gateway and with only its token."""

    url: options.GatewayUrl = None

    @cached_property
    def gateway(self) -> str | None:
        is_redis_meant = (self.redis, self.namespace, self.data_dir) != (None, None, None)
        if self.url is not None and (is_redis_meant or not gateway_url(self.url, is_redis_meant=True)):
            raise UsageError("--url takes a gateway's http:// or https:// URL, in place of --redis and its options.")
        return gateway_url(self.url, is_redis_meant=is_redis_meant)

    async def whole_id(self, id_or_prefix: str, *, to_act: bool) -> str:
        """A gateway takes only whole ids."""
        return id_or_prefix if self.gateway else await super().whole_id(id_or_prefix, to_act=to_act)

    def client(self, agent: str | None = None, user: str | None = None) -> AsyncClient:
        """A command has one agent and one user, and so one client."""
        if "_client" not in vars(self):
            url, namespace, data_dir = self.gateway or self.redis, self.namespace, self.data_dir
            self._client = AsyncClient(url, agent=agent, user=user, namespace=namespace, data_dir=data_dir)
        return self._client

    async def aclose(self) -> None:
        if "_client" in vars(self):
            await self._client.aclose()
        await super().aclose()


def with_target(command: Callable[..., Awaitable[None] | None]) -> Callable[..., None]:
    """Gives a command the options of its first argument's class, a `Target`, and passes it one. It may be async."""
    own = inspect.signature(command).parameters
    kind = next(iter(own.values())).annotation
    common = inspect.signature(kind).parameters

    @wraps(command)
    def run(**given: Any) -> None:
        target = kind(**{name: given.pop(name) for name in common})
        if inspect.iscoroutine(work := command(target, **given)):
            asyncio.run(target.run(work))

    vars(run)["__signature__"] = inspect.Signature([*own.values(), *common.values()][1:])
    return run
