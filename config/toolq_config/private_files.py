"""The files that a config is made of, or keeps secrets in. No sandbox shows them."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from toolq_broker.history.settings import URL_VARIABLE, HistoryUrl
from toolq_broker.redis.address import Address
from toolq_config.variables import Variables, path_from
from toolq_core.errors import UsageError


def files_of_server(entry: Mapping[str, Any], folder: Path) -> Iterator[Path]:
    """It reads the entry as written, since one that is disabled or has a mistake still has its secrets."""
    tls, oauth = entry.get("tls"), entry.get("oauth")
    # A certificate's file may hold its key too.
    for table, key in ((entry, "envFile"), (tls, "keyFile"), (tls, "certFile"), (oauth, "privateKeyFile")):
        written = table.get(key) if isinstance(table, dict) else None
        if isinstance(written, str) and "\0" not in written and (path := Variables(os.environ, folder).expand(written)):
            yield path_from(folder, path)


def files_of_history(url: str | None, folder: Path) -> Iterator[Path]:
    for text, start in (
        (os.environ.get(URL_VARIABLE), None),
        (Variables(os.environ, folder).expand(url or ""), folder),
    ):
        with suppress(UsageError):
            if text and (file := HistoryUrl.parse(text, start).file):
                yield file


def files_of_redis() -> Iterator[Path]:
    with suppress(UsageError):
        tls = Address.parse(os.environ.get("TOOLQ_REDIS_URL", "")).tls or {}
        yield from (Path(tls[key]).absolute() for key in ("ssl_keyfile", "ssl_certfile") if key in tls)


def dotenv_files(config_folders: Iterable[Path]) -> Iterator[Path]:
    """toolq doesn't read these, but Compose and shells fill its environment from them."""
    yield from (folder / ".env" for folder in config_folders)
    with suppress(OSError):
        if Path(".env").is_file():
            yield Path(".env").absolute()
