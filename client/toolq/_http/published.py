"""A copy of the agent's tools or skills, which is fetched again only when its ETag has changed."""

from collections.abc import AsyncGenerator, Callable
from typing import Generic, TypeVar

from toolq._http.gateway import Gateway

Listed = TypeVar("Listed")
T = TypeVar("T")

_WAIT_SECONDS = 25  # less than proxies' usual limits on a silent request


class PublishedCopy(Generic[Listed, T]):
    def __init__(self, gateway: Gateway, path: str, kind: type[Listed], convert: Callable[[Listed], T]) -> None:
        self._gateway = gateway
        self._path = path
        self._kind = kind
        self._convert = convert
        self._latest: tuple[str, T] | None = None

    async def read(self) -> T:
        return (await self._fetch(self._latest, wait=0))[1]

    async def watch(self) -> AsyncGenerator[T, None]:
        seen = await self._fetch(self._latest, wait=0)
        yield seen[1]
        while True:
            if (current := await self._fetch(seen, wait=_WAIT_SECONDS))[0] != seen[0]:
                yield (seen := current)[1]

    async def _fetch(self, known: tuple[str, T] | None, wait: float) -> tuple[str, T]:
        headers = {"if-none-match": known[0]} if known else {}
        response = await self._gateway.send("GET", self._path, headers=headers, params={"wait": wait}, takes=wait)
        if known and response.status_code == 304:
            return known
        etag = response.headers.get("etag", "")
        if not self._latest or not etag or etag != self._latest[0]:
            self._latest = etag, self._convert(self._gateway.decode(response.content, self._kind))
        return self._latest
