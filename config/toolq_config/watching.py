"""Noticing that the config has changed."""

import logging
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import NoReturn

import anyio

from toolq_config.launch import env_file
from toolq_config.loading import Config, load
from toolq_core.errors import UsageError
from toolq_core.wakeup import Wakeup

log = logging.getLogger("toolq.config")

_POLL_SECONDS = 0.2


class ConfigWatcher:
    """Reloads the config when its files change.

    It polls with `stat`, because that sees a write, a rename, a symlink swap and a change on a network mount alike.
    """

    def __init__(self, config: Config) -> None:
        self.refusal: str | None = None  # why the latest change isn't in force, or a part of it
        self._config = config
        self._wakeup = Wakeup()
        self._asked = False

    def reload(self) -> None:
        self._asked = True
        self._wakeup.set()

    async def run(self, apply: Callable[[Config], Awaitable[str | None]]) -> NoReturn:
        """`apply` raises `UsageError` to refuse a config. If it refuses only a part, it returns the reason."""
        # The files may have changed while the process started, so the first look always reads them.
        loaded, seen = None, self._fingerprint()
        while True:
            await self._wakeup.wait(_POLL_SECONDS)
            before, seen = seen, self._fingerprint()
            # Wait until two polls agree, so that a half-written file isn't loaded.
            if self._asked or before == seen != loaded:
                if loaded or self._asked:
                    log.info("Reloading the config")
                loaded, self._asked = seen, False
                try:
                    self._config = await anyio.to_thread.run_sync(load, self._config.paths, abandon_on_cancel=True)
                    self.refusal = await apply(self._config)
                except UsageError as error:
                    log.error("The config was not reloaded, and the running one stays: %s", error)
                    self.refusal = str(error)

    def _fingerprint(self) -> list[object]:
        env_files = filter(None, map(env_file, self._config.servers.values()))
        return [_stat(path) for path in (*self._config.paths, *env_files)]


def _stat(path: Path) -> object:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
