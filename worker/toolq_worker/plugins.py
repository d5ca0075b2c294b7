"""Opening and closing plugins, so that each is open exactly while it is configured and its services exist."""

import inspect
import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import anyio

from toolq._plugins import AfterHook, AroundHook, BeforeHook
from toolq_broker.wakeup import Wakeup
from toolq_config.launch import Launch, LaunchError
from toolq_config.models import PluginSettings, ServerSettings
from toolq_core.errors import UsageError, describe
from toolq_core.scope import Scope, Undo
from toolq_worker.native import Toolbox, import_named
from toolq_worker.servers import Servers

log = logging.getLogger("toolq.plugins")


class Hooks(NamedTuple):
    before: tuple[BeforeHook, ...] = ()
    around: tuple[AroundHook, ...] = ()
    after: tuple[AfterHook, ...] = ()


class Wanted(NamedTuple):
    settings: PluginSettings
    setup: Callable[..., Any]
    folder: Path

    @property
    def name(self) -> str:
        return self.settings.name or self.settings.use.partition(":")[0].rpartition(".")[2]

    @property
    def needs(self) -> tuple[str, ...]:
        return getattr(self.setup, "toolq_needs", ())


@dataclass(eq=False)
class _Service:
    value: object
    provider: "_Plugin"


class _Plugin(Scope):
    """The `toolq.PluginScope` of one opening of one plugin."""

    def __init__(self, wanted: Wanted, plugins: "Plugins") -> None:
        super().__init__()
        self.wanted = wanted
        self.needed = {name: plugins.services[name] for name in wanted.needs}
        self.hooks: dict[str, list[Any]] = {kind: [] for kind in Hooks._fields}
        self.toolbox = Toolbox()
        self.stop_serving: Undo | None = None
        self._plugins = plugins

    def tool(self, function: Callable[..., Any]) -> Undo:
        undo = self.on_close(self.toolbox.add(function))
        self._plugins.changed.set()
        return undo

    def before(self, hook: BeforeHook) -> Undo:
        return self._hook("before", hook)

    def around(self, hook: AroundHook) -> Undo:
        return self._hook("around", hook)

    def after(self, hook: AfterHook) -> Undo:
        return self._hook("after", hook)

    def provide(self, name: str, service: object) -> Undo:
        plugins = self._plugins
        if name in plugins.services:
            raise ValueError(f"{plugins.services[name].provider.wanted.settings.use} already provides {name!r}")

        def withdraw() -> None:
            del plugins.services[name]
            plugins.changed.set()

        undo = self.on_close(withdraw)
        plugins.services[name] = _Service(service, self)
        plugins.changed.set()
        return undo

    def service(self, name: str) -> Any:
        if name not in self.needed:
            raise LookupError(f"name {name!r} in @toolq.plugin(needs=…) to use it")
        return self.needed[name].value

    def _hook(self, kind: str, hook: object) -> Undo:
        def remove() -> None:
            self.hooks[kind].remove(hook)
            self._plugins.collect_hooks()

        undo = self.on_close(remove)
        self.hooks[kind].append(hook)
        self._plugins.collect_hooks()
        return undo


class Plugins:
    def __init__(self, servers: Servers, hosts: Callable[[str], bool], on_settled: Callable[[], None]) -> None:
        self.hooks = Hooks()
        self.swapping = False  # no call may start meanwhile: it could miss a hook that guards it
        self.services: dict[str, _Service] = {}
        self.changed = Wakeup()
        self._servers = servers
        self._hosts = hosts
        self._on_settled = on_settled
        self._wanted: list[Wanted] = []
        self._reserved: Collection[str] = ()
        self._open: list[_Plugin] = []
        self._lock = anyio.Lock()

    @property
    def servers(self) -> set[str]:
        return {plugin.wanted.name for plugin in self._open if plugin.stop_serving}

    async def apply(self, configured: Sequence[PluginSettings], folder: Path, servers: Collection[str]) -> None:
        """Raises `UsageError` if one can't be opened or takes a server's name. Then the plugins are as they were."""
        try:
            wanted = [
                Wanted(settings, await anyio.to_thread.run_sync(import_named, settings.use, folder), folder)
                for settings in configured
            ]
        except LaunchError as error:
            raise UsageError(f"A plugin is missing: {error}") from None
        async with self._lock:
            before = self._wanted, self._reserved
            self._wanted, self._reserved = wanted, servers
            try:
                await self._converge()
            except UsageError:
                self._wanted, self._reserved = before
                await self._converge()
                raise
            finally:
                self._settle()
        for waiting in wanted:
            if missing := set(waiting.needs) - self.services.keys():
                log.warning("The plugin %s waits for the service %r", waiting.settings.use, min(missing))

    async def follow_services(self) -> NoReturn:
        """For the tools and services that a plugin registers or withdraws long after it opened."""
        while True:
            await self.changed.wait()
            async with self._lock:
                try:
                    await self._converge()
                except UsageError as error:
                    log.error("%s", error)
                self._settle()

    async def aclose(self) -> None:
        while self._open:
            await self._open.pop().aclose()

    def collect_hooks(self) -> None:
        in_order = [plugin for wanted in self._wanted for plugin in self._open if plugin.wanted == wanted]
        self.hooks = Hooks(
            *(
                tuple(hook for plugin in dict.fromkeys(in_order) for hook in plugin.hooks[kind])
                for kind in Hooks._fields
            )
        )

    def _settle(self) -> None:
        self.collect_hooks()
        self.swapping = False
        self._on_settled()

    async def _converge(self) -> None:
        stale = self._stale()
        for plugin in stale:
            if plugin.stop_serving:
                await plugin.stop_serving()
                await self._servers.pools[plugin.wanted.name].closed.wait()
        for plugin in reversed(stale):
            self.swapping = True
            self._open.remove(plugin)
            await plugin.aclose()
        while wanted := next(filter(self._can_open, self._wanted), None):
            self.swapping = True
            await self._open_one(wanted)
        for plugin in self._open:
            name = plugin.wanted.name
            if plugin.toolbox.tools and self._hosts(name):
                if name in self._reserved or (not plugin.stop_serving and name in self.servers):
                    raise UsageError(
                        f"There is a server named {name!r} already. Give {plugin.wanted.settings.use} a `name`."
                    )
                if not plugin.stop_serving:
                    self._serve(plugin)

    def _stale(self) -> list[_Plugin]:
        stale: list[_Plugin] = []
        for plugin in self._open:  # a provider was opened before those that need it
            if plugin.wanted not in self._wanted or any(
                self.services.get(name) is not service or service.provider in stale
                for name, service in plugin.needed.items()
            ):
                stale.append(plugin)
        return stale

    def _can_open(self, wanted: Wanted) -> bool:
        return all(plugin.wanted != wanted for plugin in self._open) and self.services.keys() >= set(wanted.needs)

    async def _open_one(self, wanted: Wanted) -> None:
        plugin = _Plugin(wanted, self)
        try:
            if inspect.isawaitable(opening := wanted.setup(plugin, wanted.settings.config)):
                await opening
        except (Exception, SystemExit) as error:
            await plugin.aclose()
            raise UsageError(
                f"The plugin {wanted.settings.use} failed to open: {type(error).__name__}: {describe(error)}"
            ) from None
        self._open.append(plugin)

    def _serve(self, plugin: _Plugin) -> None:
        wanted = plugin.wanted
        settings = ServerSettings(python=wanted.settings.use)
        launch = Launch(wanted.name, "python", wanted.folder, settings, wanted.settings.use, frozenset())
        plugin.stop_serving = self._servers.register(plugin, launch, plugin.toolbox)
