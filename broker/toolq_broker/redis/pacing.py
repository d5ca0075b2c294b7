"""Keeps long jobs from holding up Redis, or the link's other requests."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Iterable, Iterator
from itertools import islice
from typing import Any, TypeVar

from toolq_broker.redis.link import Link

T = TypeVar("T")
R = TypeVar("R")

_AT_ONCE = 256


async def run(link: Link, script: str, /, **fields: object) -> Any:
    """Runs a script that uses lib/pacing.lua, and asks again for as long as it replies that it is busy."""
    while True:
        if (reply := await link.run(script, **fields)) != b"busy":
            return reply
        await asyncio.sleep(0.001)


async def for_each(items: Iterable[T], step: Callable[[T], Awaitable[R]]) -> list[R]:
    """Returns each step's result. Only some are under way at a time, so that other requests can get between them."""
    results: list[R] = []
    rest = iter(items)
    while some := list(islice(rest, _AT_ONCE)):
        results += await asyncio.gather(*map(step, some))
    return results


def in_pages(
    items: Iterable[T], size_of: Callable[[T], int], most_bytes: int, most_items: float = math.inf
) -> Iterator[list[T]]:
    """A page ends with the item that fills it."""
    page, size = list[T](), 0
    for item in items:
        page.append(item)
        size += size_of(item)
        if size >= most_bytes or len(page) >= most_items:
            yield page
            page, size = [], 0
    if page:
        yield page
