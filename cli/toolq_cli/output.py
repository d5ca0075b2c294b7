"""Data to stdout and the rest to stderr. Text from servers and users is never taken for markup or escapes."""

import json
import logging
import sys
import time
from collections.abc import Iterable, Sequence

import msgspec

from toolq_core.errors import ToolqError, UsageError
from toolq_core.text import one_line, printable

_STYLES = {
    "green": ("connected", "idle", "completed", "in"),
    "yellow": ("connecting", "backoff", "draining", "running", "held", "interrupted"),
    "red": ("disabled", "failed", "no_worker", "out"),
}


def print_json(value: object) -> None:
    print(json.dumps(msgspec.to_builtins(value)), flush=True)


def print_text(text: str) -> None:
    print(printable(text).removesuffix("\n"), flush=True)


def say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def complain(error: BaseException) -> None:
    code = f"{error.code}: " if isinstance(error, ToolqError) and error.code != ToolqError.code else ""
    say(f"toolq: {code}{error}")


def clock(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))


def print_table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """On a terminal, the last column is cut to fit."""
    from rich.console import Console
    from rich.text import Text

    cells = [list(heads), *([one_line("" if cell is None else str(cell), 300) for cell in row] for row in rows)]
    widths = [max(Text(row[column]).cell_len for row in cells) for column in range(len(heads))]
    console = Console(highlight=False)
    for row in cells:
        line = Text(style="bold" if row is cells[0] else "")
        for cell, width in zip(row, widths, strict=True):
            style = next((style for style, words in _STYLES.items() if cell in words), "")
            line.append(cell, style).append(" " * (width + 2 - Text(cell).cell_len))
        line.rstrip()
        console.print(
            line,
            soft_wrap=not console.is_terminal,
            no_wrap=True,
            overflow="ellipsis" if console.is_terminal else "ignore",
        )


class _LogFormat(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:  # noqa: N802
        return f"{clock(record.created)} {record.levelname:<7} {record.name}: {one_line(record.message)}"

    def format(self, record: logging.LogRecord) -> str:
        if record.name.startswith(("celery", "kombu")) and not record.getMessage().startswith("Unrecoverable"):
            record.exc_info = None  # they add a traceback to each dropped connection and each failed chord
        return printable(super().format(record))


def start_logging(level: str) -> None:
    if level.lower() not in ("debug", "info", "warning", "error"):
        raise UsageError(f"The log level {level!r} is not one of debug, info, warning and error.")
    handler = logging.StreamHandler()
    handler.setFormatter(_LogFormat())
    logging.basicConfig(level=max(logging.WARNING, logging.getLevelName(level.upper())), handlers=[handler])
    logging.getLogger("toolq").setLevel(level.upper())
