"""Prints data to stdout, and everything else to stderr.

Text from servers and users is never interpreted as Rich markup or as terminal escapes.
"""

import errno
import json
import sys
import time
from collections.abc import Iterable, Sequence
from functools import cache
from typing import TYPE_CHECKING

import msgspec
import typer

from toolq_core.calls import CallInfo
from toolq_core.errors import ToolqError
from toolq_core.results import TOOL_ERROR
from toolq_core.text import one_line, printable

if TYPE_CHECKING:
    from rich.console import Console
    from rich.text import Text

STYLE_OF_WORD = {
    **dict.fromkeys(("connected", "idle", "completed", "in", "active"), "green"),
    **dict.fromkeys(
        ("connecting", "backoff", "draining", "paused", "running", "waiting", "held", "interrupted"), "yellow"
    ),
    **dict.fromkeys(("disabled", "login_required", "lost", "failed", "no_worker", "out"), "red"),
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


def confirm_on_a_terminal(question: str) -> bool:
    """Aborts the command unless the answer is yes. Returns False if there is no terminal to ask."""
    return sys.stdin.isatty() and sys.stdout.isatty() and typer.confirm(question, abort=True, err=True)


def clock(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))


def remark_on(info: CallInfo) -> str:
    """A call's error, and what has become of it since."""
    since = {"has a late result": info.has_late_result, "retried": info.retried_as, "dismissed": info.dismissed_by}
    return ", ".join(filter(None, [TOOL_ERROR if info.is_error else info.code, *filter(since.get, since)]))


@cache
def console() -> "Console":
    from rich.console import Console

    class Plain(Console):
        def on_broken_pipe(self) -> None:
            raise BrokenPipeError(errno.EPIPE, "stdout was closed")  # Rich would exit; raise as `print` does, to unwind

    return Plain(highlight=False)


def print_table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print_lines(table(heads, rows))


def print_lines(lines: Iterable["Text"]) -> None:
    """On a terminal, a line that is marked `no_wrap` is cut to fit."""
    for line in lines:
        is_cut = bool(line.no_wrap) and console().is_terminal
        console().print(line, soft_wrap=not is_cut, no_wrap=True, overflow="ellipsis" if is_cut else "ignore")


def table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> list["Text"]:
    from rich.text import Text

    cells = [list(heads), *([one_line("" if cell is None else str(cell), 300) for cell in row] for row in rows)]
    widths = [max(Text(row[column]).cell_len for row in cells) for column in range(len(heads))]
    lines = []
    for row in cells:
        line = Text(style="bold" if row is cells[0] else "", no_wrap=True, overflow="ellipsis")
        for cell, width in zip(row, widths, strict=True):
            line.append(cell, STYLE_OF_WORD.get(cell, "")).append(" " * (width + 2 - Text(cell).cell_len))
        line.rstrip()
        lines.append(line)
    return lines
