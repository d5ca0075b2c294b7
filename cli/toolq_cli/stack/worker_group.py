"""`toolq worker --processes N`: runs N separate workers, each with its own lease and connections."""

import os
import signal
from collections.abc import Collection, Mapping

import anyio

from toolq_cli.output import say
from toolq_cli.stack.child import TOOLQ, WORKER_STOP_SECONDS, Child, FailedToStart
from toolq_config.loading import Config
from toolq_core.errors import root_cause
from toolq_worker.process.warden import Warden

# A worker that fails this early would fail again, so the group stops. One that dies later is restarted.
_STARTING_SECONDS = 30


async def run_worker_group(
    config: Config, servers: Collection[str], name: str | None, count: int, environment: Mapping[str, str]
) -> int:
    """Runs the workers, and returns the exit status. SIGTERM drains them all, and SIGHUP reloads them all."""
    stem, at, host = (name or f"toolq-{os.getpid()}").partition("@")
    command, env = [*TOOLQ, "worker"], {**os.environ, **environment}
    arguments = [*(f"--server={server}" for server in servers), "--", *map(str, config.paths)]
    with Warden() as warden, anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM, signal.SIGHUP) as signals:
        names = (f"{stem}-{number + 1}{at}{host}" for number in range(count))
        workers = [Child(f"worker {each}", [*command, f"--name={each}", *arguments], env, warden) for each in names]

        async def pass_on_signals() -> None:
            is_stopping = False
            async for kind in signals:
                for worker in workers:
                    if kind is signal.SIGHUP or is_stopping:
                        worker.signal(kind)
                    else:
                        helpers.start_soon(worker.stop, config.fleet.drain_timeout_ms / 1000 + WORKER_STOP_SECONDS)
                is_stopping |= kind is not signal.SIGHUP

        async def count_as_started() -> None:
            await anyio.sleep(_STARTING_SECONDS)
            for worker in workers:
                worker.must_start = False

        try:
            async with anyio.create_task_group() as helpers:
                helpers.start_soon(pass_on_signals)
                helpers.start_soon(count_as_started)
                async with anyio.create_task_group() as running:
                    for worker in workers:
                        running.start_soon(worker.run)
                helpers.cancel_scope.cancel()
        except Exception as error:
            if not isinstance(cause := root_cause(error), FailedToStart):
                raise
            say(f"toolq: {cause}")
            return cause.status
    return 0
