"""The Redis of a stack that isn't running, started alone for a backup or a restore."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import anyio
from msgspec.structs import replace

from toolq_broker.redis.address import Address
from toolq_broker.redis.discovery import DataFolder, StackNote, locate
from toolq_cli.stack import embedded_redis
from toolq_cli.stack.child import FailedToStart
from toolq_cli.stack.ports import wait_for_listener
from toolq_cli.target import Target
from toolq_core.errors import BrokerUnavailable, root_cause
from toolq_worker.process.warden import Warden

_STOP_SECONDS = 600


@asynccontextmanager
async def address_of(target: Target, *, may_be_new: bool) -> AsyncIterator[Address]:
    """The Redis that the command names or the local stack runs. Failing that, it runs the data folder's meanwhile."""
    folder, found = DataFolder(target.data_dir), None
    with suppress(BrokerUnavailable):
        found = target.address
    if found or not (may_be_new or (folder.path / "redis").exists()):
        yield found or target.address
        return
    folder.occupy()
    folder.write(note := replace(folder.read(), redis_url=""))
    with Warden() as warden:
        # With a port and a password of its own, no client of the last stack can find it.
        server, port, url = await embedded_redis.prepare(folder.path / "redis", StackNote(), warden)
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(server.run)
                await wait_for_listener(port)
                yield locate(url, target.namespace_or(note.namespace))
                await server.stop(_STOP_SECONDS)  # it writes its data to the disk first
        except Exception as error:
            if isinstance(cause := root_cause(error), FailedToStart):
                raise BrokerUnavailable(f"{cause} See {folder.path / 'redis' / 'redis.log'}.") from None
            raise
