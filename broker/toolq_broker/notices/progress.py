"""How far each webhook has got. The leading registry writes this, and the next one goes on from it."""

import time
from collections.abc import Collection
from contextlib import suppress

import msgspec

from toolq_broker.redis.link import Link


class WebhookProgress(msgspec.Struct, rename="camel"):
    receiver: str  # its place in the config and its host. The rest of a URL may be a secret
    cursor: str  # every notice up to here has been delivered, or given up
    error: str | None = None  # of the oldest notice that has failed, and will be sent again
    waiting_since: float | None = None  # that notice's time
    dropped: int = 0  # notices that were given up, or trimmed unsent

    @property
    def lag_seconds(self) -> float:
        return max(0.0, time.time() - self.waiting_since) if self.waiting_since else 0.0

    def problem(self) -> tuple[str, str] | None:
        """What is wrong, and what to do about it."""
        if not self.error:
            return None
        problem = f"The webhook {self.receiver} has failed for {self.lag_seconds:,.0f} s: {self.error}."
        return problem, "Check the receiver. Each notice is sent again for a day."


async def read_progress(link: Link) -> dict[str, WebhookProgress]:
    """By each webhook's id. A damaged entry is left out, so its webhook starts anew."""
    found = {}
    for webhook, stored in (await link.read_hash(link.keys.webhooks)).items():
        with suppress(msgspec.DecodeError):
            found[webhook] = msgspec.json.decode(stored, type=WebhookProgress)
    return found


async def save_progress(link: Link, registry: str, webhook: str, progress: WebhookProgress) -> bool:
    """False if this registry doesn't lead at the moment."""
    encoded = msgspec.json.encode(progress)
    return bool(await link.run("notices/save_progress", registry=registry, webhook=webhook, progress=encoded))


async def forget_others(link: Link, registry: str, webhooks: Collection[str]) -> None:
    for webhook in (await read_progress(link)).keys() - webhooks:
        await link.run("notices/save_progress", registry=registry, webhook=webhook)
