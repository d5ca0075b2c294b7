"""Opens and closes plugins, so that each is open exactly while it is configured and the services it needs exist.

Both workers and the registry load plugins. Workers act on their tools and hooks, and the registry on their skills.
"""

import importlib
import inspect
import logging
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any, Literal, NamedTuple, NoReturn

import anyio

from toolq_config.fleet_settings import PluginSettings
from toolq_config.launch import LaunchError
from toolq_core.errors import UsageError, describe
from toolq_core.scope import Scope, Undo
from toolq_core.wakeup import Wakeup

log = logging.getLogger("toolq.plugins")


def import_named(reference: str, folder: Path) -> Any:
    """Imports `module` or `module:attribute`, from the installed packages or from the config's folder."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    importlib.invalidate_caches()
    module, _, attribute = reference.partition(":")
    try:
        return reduce(getattr, filter(None, attribute.split(".")), importlib.import_module(module))
    except (Exception, SystemExit) as error:
        raise LaunchError(f"can't import {reference}: {type(error).__name__}: {error}") from None


class Wanted(NamedTuple):
    settings: PluginSettings
    setup: Callable[..., Any]
    folder: Path

    @property
    def name(self) -> str:
        return self.settings.server

    @property
    def needs(self) -> tuple[str, ...]:
        return getattr(self.setup, "toolq_needs", ())


@dataclass(eq=False)
class _Service:
    value: object
    provider: "Plugin"


class Plugin(Scope):
    """An open plugin, and the `toolq.PluginScope` that its setup function gets. Reopening makes a new one."""

    def __init__(self, wanted: Wanted, host: "PluginHost") -> None:
        super().__init__()
        self.wanted = wanted
        self.role = host.role
        self.needed = {name: host.services[name] for name in wanted.needs}
        self._host = host

    def tool(self, function: object) -> Undo:
        return self._register("tool", function)

    def before(self, hook: object) -> Undo:
        return self._register("before", hook)

    def around(self, hook: object) -> Undo:
        return self._register("around", hook)

    def after(self, hook: object) -> Undo:
        return self._register("after", hook)

    def skill(self, skill: object, *, agent: str | None = None) -> Undo:
        return self._register("skill", (skill, agent))

    def skills(self, provider: object, *, agent: str | None = None) -> Undo:
        return self._register("skills", (provider, agent))

    def provide(self, name: str, service: object) -> Undo:
        host = self._host
        if name in host.services:
            raise ValueError(f"{host.services[name].provider.wanted.settings.use} already provides {name!r}")

        def withdraw() -> None:
            del host.services[name]
            host.changed.set()

        undo = self.on_close(withdraw)
        host.services[name] = _Service(service, self)
        host.changed.set()
        return undo

    def service(self, name: str) -> Any:
        if name not in self.needed:
            raise LookupError(f"name {name!r} in @toolq.plugin(needs=…) to use it")
        return self.needed[name].value

    def _register(self, kind: str, value: object) -> Undo:
        self.refuse_if_closed()
        return self.on_close(self._host.register(self, kind, value) or (lambda: None))


class PluginHost:
    role: Literal["worker", "registry"]

    def __init__(self) -> None:
        self.is_swapping = False
        self.services: dict[str, _Service] = {}
        self.changed = Wakeup()
        self._wanted: list[Wanted] = []
        self._open: list[Plugin] = []
        self._lock = anyio.Lock()

    def register(self, plugin: Plugin, kind: str, value: Any) -> Callable[[], object] | None:
        """Acts on a plugin's registration, and returns its undo. Returns None if this process ignores that kind."""
        raise NotImplementedError

    async def apply(self, configured: Sequence[PluginSettings], folder: Path) -> None:
        """Opens and closes plugins to match the config. On a `UsageError` it restores the earlier ones, and raises."""
        wanted = []
        for settings in configured:
            try:
                setup = await anyio.to_thread.run_sync(import_named, settings.use, folder)
                wanted.append(Wanted(settings, setup, folder))
            except LaunchError as error:
                self._on_failure(UsageError(f"A plugin is missing: {error}"))
        async with self._lock:
            before, self._wanted = self._wanted, wanted
            try:
                await self._converge()
            except UsageError:
                self._wanted = before
                self._before_rolling_back()
                await self._converge()
                raise
            finally:
                self._settle()
        for waiting in wanted:
            if missing := set(waiting.needs) - self.services.keys():
                log.warning("The plugin %s waits for the service %r", waiting.settings.use, min(missing))

    async def follow_services(self) -> NoReturn:
        """Opens and closes plugins as services and tools come and go between config reloads."""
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

    def _on_failure(self, error: UsageError) -> None:
        """Handles a plugin that can't be imported or opened. Raising makes `apply` restore the earlier plugins."""
        raise error

    def _before_rolling_back(self) -> None:
        pass

    async def _before_closing(self, plugin: Plugin) -> None:
        pass

    def _after_opening(self) -> None:
        pass

    def _settle(self) -> None:
        self.is_swapping = False

    async def _converge(self) -> None:
        """Closes the stale plugins, and then opens each wanted plugin whose services exist."""
        stale = self._stale()
        for plugin in stale:
            await self._before_closing(plugin)
        for plugin in reversed(stale):
            self.is_swapping = True
            self._open.remove(plugin)
            await plugin.aclose()
        while wanted := next(filter(self._can_open, self._wanted), None):
            self.is_swapping = True
            await self._open_one(wanted)
        self._after_opening()

    def _stale(self) -> list[Plugin]:
        """The open plugins that are no longer configured, or that use a service which is gone or about to go."""
        stale: list[Plugin] = []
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
        plugin = Plugin(wanted, self)
        try:
            if inspect.isawaitable(opening := wanted.setup(plugin, wanted.settings.config)):
                await opening
            self._open.append(plugin)
        except (Exception, SystemExit) as error:
            await plugin.aclose()
            cause = f"{type(error).__name__}: {describe(error)}"
            self._on_failure(UsageError(f"The plugin {wanted.settings.use} failed to open: {cause}"))
            self._wanted.remove(wanted)
