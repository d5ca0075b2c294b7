"""Large values, which are written and read in pieces, and never pass through a script.

A string costs Lua several milliseconds for each megabyte. And with small pieces Redis can reuse its buffers, which
halves the time, and it can serve other clients between two pieces.
"""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Iterator, Sequence
from typing import Any

from toolq_broker.redis.link import BULK_BYTES, Link
from toolq_broker.redis.protocol import Buffer
from toolq_core.errors import BrokerUnavailable

PIECE_BYTES = 1024 * 1024
_STAGED_MS = 60_000

Parts = Sequence[bytes]  # one value, not yet joined


def run(
    link: Link, script: str, values: dict[str, Parts], /, *, in_order: bool = True, **fields: Any
) -> Awaitable[Any]:
    """Runs a script whose `values` may be large. It gets each as text, or as {the key where it is staged, its length}.

    Unless the request must stay `in_order` with the link's others, large values go by a second connection.
    """
    for parts in values.values():
        if sum(map(len, parts)) >= BULK_BYTES:
            return _run_staged(link, script, values, fields, in_order)
    for name, parts in values.items():
        fields[name] = b"".join(parts)
    return link.run_with(script, fields)


def _run_staged(
    link: Link, script: str, values: dict[str, Parts], fields: dict[str, Any], in_order: bool
) -> asyncio.Future[Any]:
    large: dict[str, Parts] = {}
    fields["staged"] = []  # not a mapping, whose keys would be sent without their hash tag
    for name, parts in values.items():
        if (length := sum(map(len, parts))) < BULK_BYTES:
            fields[name] = b"".join(parts)
        else:
            key = link.keys.staged + secrets.token_hex(12)
            large[key], fields[name] = parts, (key, length)
            fields["staged"].append(fields[name])
    carrier = link if in_order else link.for_size(BULK_BYTES)
    started, connects = time.monotonic(), link.connects
    writes = [write for key, parts in large.items() for write in _write(carrier, key, parts, fields.get("id"))]
    written = asyncio.gather(*writes, return_exceptions=True)
    first_try = link.run(script, **fields) if in_order else None

    async def finish() -> Any:
        await written
        if (reply := await (first_try or link.run(script, **fields))) != b"restage":
            return reply
        # Redis is full, or a piece was lost or sent twice. A script can write on a full Redis, if more slowly.
        for key, parts in large.items():
            offset = 0
            for piece in _pieces(parts, BULK_BYTES):
                await carrier.run("redis/append", name=key, offset=offset, piece=b"".join(piece), life_ms=_STAGED_MS)
                offset += sum(map(len, piece))
        # Only after a broken connection may the first try have taken effect.
        age_ms = int((time.monotonic() - started) * 1000) + 1 if link.connects != connects else None
        if (reply := await link.run(script, **fields, resent_after_ms=age_ms)) == b"restage":
            raise BrokerUnavailable("Redis twice lost a large value before it could be used.")
        return reply

    return asyncio.ensure_future(finish())


def _write(link: Link, key: str, parts: Parts, subject: object) -> Iterator[asyncio.Future[Any]]:
    for piece in _pieces(parts, PIECE_BYTES):
        yield link.command("APPEND", key, pieces=piece, subject=subject)
        yield link.command("PEXPIRE", key, _STAGED_MS, subject=subject)


def _pieces(parts: Parts, size: int) -> Iterator[list[Buffer]]:
    """Cuts a value into pieces of `size` bytes, without copying it."""
    piece: list[Buffer] = []
    room = size
    for part in parts:
        view = memoryview(part)
        while view:
            piece.append(view[:room])
            view, room = view[room:], room - len(piece[-1])
            if not room:
                yield piece
                piece, room = [], size
    if piece:
        yield piece


async def read(link: Link, name: str) -> bytes:
    """Returns empty bytes if the key doesn't exist, or was deleted while we read it."""
    pieces: list[bytes] = []
    while not pieces or len(pieces[-1]) == PIECE_BYTES:
        start = len(pieces) * PIECE_BYTES
        pieces.append(await link.command("GETRANGE", name, start, start + PIECE_BYTES - 1))
    if len(pieces) > 1 and not pieces[-1] and not await link.command("EXISTS", name):
        return b""
    return b"".join(pieces)
