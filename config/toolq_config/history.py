"""The history that a config and this process's environment name."""

import os
from pathlib import Path

from toolq_broker.history.settings import NO_HISTORY, URL_VARIABLE, HistorySettings, HistoryUrl
from toolq_config.loading import Config
from toolq_config.variables import Variables
from toolq_core.errors import UsageError


def history_of(config: Config, default: Path | None = None) -> HistorySettings | None:
    """`default` is the SQLite file to use if no URL is given. Raises `UsageError` if the one that is can't be used."""
    block, text, folder = config.fleet.history, os.environ.get(URL_VARIABLE), None
    if not text and block.url:
        variables = Variables(os.environ, folder := config.history_folder)
        text = variables.expand(block.url)
        if variables.missing:
            raise UsageError(f"history.url uses {min(variables.missing)}, which isn't set.")
    if text == NO_HISTORY:
        return None
    url = HistoryUrl.parse(text, folder) if text else HistoryUrl.of_file(default) if default else None
    return HistorySettings(url, block.keep_ms, block.max_bytes) if url else None
