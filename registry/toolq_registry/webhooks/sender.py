"""Sends one webhook its notices, each at least once."""

import asyncio
import logging
import random
import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass
from typing import NoReturn

import anyio
import httpx2
from msgspec.structs import replace

from toolq_broker.notices import reading
from toolq_broker.notices.progress import WebhookProgress
from toolq_broker.notices.reading import Notice
from toolq_broker.redis.link import Link
from toolq_config.webhook_settings import Webhook
from toolq_core.errors import describe
from toolq_core.proxies import ProxyTransport
from toolq_core.retry_after import seconds_to_wait
from toolq_core.text import one_line
from toolq_core.wakeup import Wakeup
from toolq_registry.webhooks.messages import Sites, body_of, headers_for

log = logging.getLogger("toolq.registry")
logging.getLogger("httpx2").setLevel(logging.WARNING)  # it logs each URL, and Slack's is a secret

_MOST_OPEN = 100  # notices that are being sent or retried; the others wait in Redis
_REQUESTS_AT_ONCE = 4
_REQUEST_SECONDS = 15
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 60.0
_GIVE_UP_SECONDS = 86_400
_SAVE_EVERY_SECONDS = 0.1


@dataclass(eq=False)
class _OpenNotice:
    notice: Notice
    after: str  # the cursor from which it is read again
    error: str | None = None


class WebhookSender:
    """Each notice is retried by itself, so one that the receiver can't take holds up no other."""

    def __init__(
        self,
        link: Link,
        webhook: Webhook,
        sites: Sites,
        start: WebhookProgress,
        save: Callable[[WebhookProgress], Awaitable[bool]],
    ) -> None:
        self._link = link
        self._webhook = webhook
        self._sites = sites
        self._save = save
        self._read = replace(start, receiver=webhook.name, error=None, waiting_since=None)  # as if none were open
        self._open: list[_OpenNotice] = []
        self._room = asyncio.Semaphore(_MOST_OPEN)
        self._requests = asyncio.Semaphore(_REQUESTS_AT_ONCE)
        self._quiet_until = 0.0
        self._changed = Wakeup()

    async def run(self) -> None:
        async with (
            httpx2.AsyncClient(transport=ProxyTransport(), timeout=None) as http,
            anyio.create_task_group() as tasks,
            aclosing(reading.follow(self._link, self._read.cursor)) as notices,
        ):
            tasks.start_soon(self._keep_saving)
            async for notice in notices:
                if notice.missed:
                    self._count_dropped(notice.missed, "were trimmed before they could be sent")
                if notice.type in self._webhook.events:
                    await self._room.acquire()
                    self._open.append(opened := _OpenNotice(notice, self._read.cursor))
                    tasks.start_soon(self._deliver, http, opened)
                self._read.cursor = notice.cursor
                self._changed.set()

    async def _deliver(self, http: httpx2.AsyncClient, opened: _OpenNotice) -> None:
        notice, pause = opened.notice, _FIRST_PAUSE
        while error := await self._post(http, notice):
            if time.time() - notice.time > _GIVE_UP_SECONDS:
                self._count_dropped(1, f"failed for a day ({error})")
                break
            if not any(each.error for each in self._open):
                log.warning("The webhook %s failed, and will be tried again: %s", self._webhook.name, error)
            opened.error = error
            self._changed.set()
            await anyio.sleep(pause * random.uniform(0.8, 1))
            pause = min(2 * pause, _LONGEST_PAUSE)
        self._open.remove(opened)
        self._room.release()
        self._changed.set()

    async def _post(self, http: httpx2.AsyncClient, notice: Notice) -> str | None:
        """Returns why it failed. It follows no redirect, and reads no body."""
        body = body_of(notice, self._webhook, self._sites)
        async with self._requests:
            await anyio.sleep(max(0, self._quiet_until - time.monotonic()))
            headers = headers_for(notice, self._webhook, body)
            try:
                with anyio.fail_after(_REQUEST_SECONDS):
                    async with http.stream("POST", self._webhook.url, content=body, headers=headers) as response:
                        if asked := seconds_to_wait(response.headers):
                            self._quiet_until = time.monotonic() + min(asked, _LONGEST_PAUSE)
                        return None if response.is_success else f"it answered HTTP {response.status_code}"
            except TimeoutError:
                return f"it didn't answer within {_REQUEST_SECONDS} s"
            except (httpx2.HTTPError, httpx2.InvalidURL, OSError) as error:
                return f"it can't be reached ({one_line(describe(error), 200)})"

    async def _keep_saving(self) -> NoReturn:
        while True:
            progress = replace(self._read, cursor=self._open[0].after if self._open else self._read.cursor)
            if failed := next((each for each in self._open if each.error), None):
                progress.error, progress.waiting_since = failed.error, failed.notice.time
            is_saved = await self._save(progress)
            await anyio.sleep(_SAVE_EVERY_SECONDS)
            if is_saved:  # a stalled registry's lead may lapse, and be renewed before it has noticed
                await self._changed.wait()

    def _count_dropped(self, count: int, why: str) -> None:
        self._read.dropped += count
        log.error("The webhook %s misses notices that %s: %d", self._webhook.name, why, count)
