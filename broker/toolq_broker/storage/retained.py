"""Reads the entries of lib/retention.lua's lists."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

import msgspec


def decode_entries(entries: Iterable[bytes]) -> Iterator[tuple[int, list[str]]]:
    """Yields each one's time and its ids. A damaged one is left out."""
    for entry in entries:
        with suppress(ValueError):
            ended_ms, _, usual, unusual = msgspec.msgpack.decode(b"\x94" + entry)  # as an array of four
            yield int(ended_ms), [*usual, *unusual]
