"""Celery's revoke is a broadcast, lost if no worker hears it. The registry listens too, and makes it durable."""

import asyncio
from contextlib import suppress

import anyio
import msgspec

from toolq_broker.calls import control
from toolq_broker.celery.messages import Envelope
from toolq_broker.redis.keys import Key
from toolq_broker.redis.link import Link
from toolq_broker.redis.subscriber import Subscriber
from toolq_core.names import LONGEST_NAME

_MOST_PENDING = 100_000


async def follow_revocations(link: Link, celery: Link) -> None:
    pending: asyncio.Queue[tuple[str, bool]] = asyncio.Queue(_MOST_PENDING)

    def on_broadcast(message: bytes) -> None:
        with suppress(ValueError, RecursionError, asyncio.QueueFull):
            match msgspec.json.decode(message, type=Envelope).payload():
                case {"method": "revoke" | "terminate" as method, "arguments": {"task_id": ids, **options}}:
                    terminate = method == "terminate" or bool(options.get("terminate"))
                    for call_id in ids if isinstance(ids, list) else [ids]:
                        pending.put_nowait((str(call_id)[:LONGEST_NAME], terminate))

    channel = Key(f"{link.keys.prefix}/{celery.address.db}.celery.pidbox")
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(Subscriber(celery, {channel: on_broadcast}).run)
        while True:
            call_id, terminate = await pending.get()
            await control.cancel(link, call_id, spare_running=not terminate)
