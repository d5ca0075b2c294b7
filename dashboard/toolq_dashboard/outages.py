"""Whether Redis answers. Flower's own pages come from its memory, and wouldn't notice."""

import asyncio
from typing import NoReturn

from toolq_broker.redis.link import Link
from toolq_broker.redis.server import ping
from toolq_core.errors import BrokerUnavailable

_PAUSE_SECONDS = 1.0


class OutageWatch:
    def __init__(self, link: Link) -> None:
        self.cause: str | None = None  # while there is an outage
        self._links = {link, link.celery or link}

    async def run(self) -> NoReturn:
        while True:
            try:
                for link in self._links:
                    await ping(link)
                self.cause = None
            except BrokerUnavailable as error:
                self.cause = error.message
            await asyncio.sleep(_PAUSE_SECONDS)
