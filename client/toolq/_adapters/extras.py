"""Names the extra that an adapter needs."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        advice = f"This adapter needs toolq's extra `{extra}`. Install it as in `pip install './client[{extra}]'`"
        raise type(error)(f"{advice}: {error}", name=error.name) from error
