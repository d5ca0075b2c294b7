"""Runs a sender for each webhook, for as long as this registry leads and its config stays the same."""

from functools import partial
from typing import NoReturn

import anyio

from toolq_broker.notices import progress, reading
from toolq_broker.redis.link import Link
from toolq_config.loading import Config
from toolq_config.webhook_settings import Webhook, resolve_webhooks
from toolq_core.loops import keep_running
from toolq_core.wakeup import Wakeup
from toolq_registry.publisher import Publisher
from toolq_registry.webhooks.messages import Sites
from toolq_registry.webhooks.sender import WebhookSender


class Webhooks:
    def __init__(self, link: Link, publisher: Publisher, config: Config) -> None:
        self._link = link
        self._publisher = publisher
        self._changed = Wakeup()
        publisher.on_lead_change = self._changed.set
        self.configure(config)

    def configure(self, config: Config) -> None:
        """Raises `UsageError`, and then changes nothing."""
        self._wanted = resolve_webhooks(config.fleet.webhooks, config.plugin_folder), Sites.of(config.fleet)
        self._changed.set()

    async def run(self) -> NoReturn:
        while True:
            if self._publisher.is_leading:
                await self._send_as_leader()
            else:
                await self._changed.wait()

    async def _send_as_leader(self) -> None:
        webhooks, sites = running = self._wanted
        await progress.forget_others(self._link, self._publisher.id, {webhook.id for webhook in webhooks})
        async with anyio.create_task_group() as tasks:
            for webhook in webhooks:
                tasks.start_soon(keep_running, f"Sending to the webhook {webhook.name}", self._send, webhook, sites)
            while self._publisher.is_leading and self._wanted == running:
                await self._changed.wait()
            tasks.cancel_scope.cancel()

    async def _send(self, webhook: Webhook, sites: Sites) -> None:
        """A new webhook hears of what happens from now on."""
        link = self._link
        start = (await progress.read_progress(link)).get(webhook.id)
        start = start or progress.WebhookProgress(webhook.name, await reading.end_of_log(link))
        save = partial(progress.save_progress, link, self._publisher.id, webhook.id)
        await WebhookSender(link, webhook, sites, start, save).run()
