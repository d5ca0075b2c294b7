"""A real Celery worker, put together from toolq's pool, transport and commands."""

import gc
import logging
import os
import signal
import socket
import sys
from collections.abc import Collection
from functools import partial
from typing import TYPE_CHECKING, Any

from celery.utils.serialization import strtobool
from celery.worker import consumer, control, state
from kombu.utils.functional import maybe_list

from toolq_broker.celery.app import make_app
from toolq_broker.celery.messages import TASK_NAME
from toolq_broker.celery.transport import connection_for
from toolq_broker.redis.address import Address
from toolq_broker.redis.keys import QUEUE_PREFIX
from toolq_config.loading import Config
from toolq_core.text import one_line
from toolq_worker.celery.mirror import Mirror
from toolq_worker.celery.pool import AsyncioPool, LoopThread
from toolq_worker.process.hung_threads import exit_despite_hung_threads
from toolq_worker.process.warden import Warden
from toolq_worker.runtime import Runtime

log = logging.getLogger("toolq.worker")

_celerys_add_consumer = control.Panel.data["add_consumer"]
_celerys_conf = control.Panel.data["conf"]

if TYPE_CHECKING:
    _Consumer = Any
else:
    _Consumer = consumer.Consumer


def run_worker(config: Config, address: Address, *, only: Collection[str], name: str | None) -> None:
    """Returns once it has drained after SIGTERM or SIGINT. If an error stopped it, that is raised."""
    name = one_line(name or f"toolq-{os.getpid()}")
    name = name if "@" in name else f"{name}@{socket.gethostname()}"
    with Warden() as warden:
        thread = LoopThread(partial(Runtime, config, address, warden, name, only), on_exit=_stop_celery)
        for kind in (signal.SIGTERM, signal.SIGINT):
            signal.signal(kind, lambda *_: thread.call_soon(thread.runtime.stop))
        signal.signal(signal.SIGHUP, lambda *_: thread.call_soon(thread.runtime.watcher.reload))
        thread.start()
        try:
            thread.ready.wait()
            if state.should_stop is None and not thread.runtime.has_celery:
                log.warning("Celery can't use a Cluster. For its producers and for Flower, set TOOLQ_CELERY_URL")
                thread.stopped.wait()
            elif state.should_stop is None:
                worker = _make_worker(
                    make_app(address), thread, name, sentinel=bool((address.celery or address).master)
                )
                gc.freeze()
                worker.start()
                if worker.exitcode:
                    raise SystemExit(worker.exitcode)
        finally:
            thread.call_soon(thread.runtime.stop)
            thread.stopped.wait()
            exit_despite_hung_threads(1 if thread.error or sys.exception() else 0)
    if thread.error:
        raise thread.error


def _stop_celery() -> None:
    vars(state).update(should_stop=0)  # the exit status; Celery's loop looks for it on each turn


def _make_worker(app: Any, thread: LoopThread, name: str, *, sentinel: bool) -> Any:
    app.amqp.Connection = connection_for(sentinel=sentinel)
    app.steps["consumer"].add(Mirror)
    app.task(name=TASK_NAME, shared=False)(call)
    return app.WorkController(
        hostname=name,
        pool_cls=type("AsyncioPool", (AsyncioPool,), {"thread": thread}),
        consumer_cls=Consumer,
        concurrency=1,
        exclude_queues=[app.conf.task_default_queue],
        # Both only share revocations and clocks among workers, and mingle can hang on a quick reconnect.
        without_mingle=True,
        without_gossip=True,
    )


def call(name: str, arguments: object = None, **options: object) -> None:
    """Calls an MCP tool by its public name."""
    raise RuntimeError(f"{TASK_NAME} runs only from a server's queue, toolq.SERVER.")


class Consumer(_Consumer):  # type: ignore[misc]
    def ensure_connected(self, connection: Any) -> Any:
        """Reconnects quickly. Celery's own waits grow to 30 s, and the worker would be deaf to commands meanwhile."""
        return connection.ensure_connection(
            interval_start=0.1, interval_step=0.1, interval_max=0.5, callback=state.maybe_shutdown
        )

    def add_task_queue(self, queue: str, *args: Any, **options: Any) -> None:
        super().add_task_queue(queue, *args, **options)
        self._consume(queue, True)

    def cancel_task_queue(self, queue: str) -> None:
        super().cancel_task_queue(queue)
        self._consume(queue, False)

    def _consume(self, queue: str, is_on: bool) -> None:
        thread: LoopThread = self.pool.thread
        thread.call_soon(thread.runtime.partitions.consume, queue.removeprefix(QUEUE_PREFIX), is_on)


@control.control_command(variadic="task_id", signature="[id1 [id2 [... [idN]]]]")
def revoke(panel: Any, task_id: object, terminate: bool = False, **_: object) -> dict[str, str]:
    """Cancel calls by id, durably. A running one is cancelled only with terminate."""
    ids = [str(each) for each in maybe_list(task_id) or ()]
    thread: LoopThread = panel.consumer.pool.thread
    thread.submit(thread.runtime.revoke(ids, terminate=terminate))
    return {"ok": f"tasks {', '.join(ids)} flagged as revoked"}


@control.control_command(variadic="task_id", args=[("signal", str)], signature="<signal> [id1 [id2 [... [idN]]]]")
def terminate(panel: Any, signal: object, task_id: object, **_: object) -> dict[str, str]:
    """Cancel calls by id, the running ones too."""
    return dict(revoke(panel, task_id, terminate=True))


@control.control_command(args=[("queue", str)], signature="<queue>")
def add_consumer(panel: Any, queue: str, **options: Any) -> dict[str, str]:
    """Consume from a server's queue again. Any other is refused, since its messages would be taken and never run."""
    if queue not in (QUEUE_PREFIX + server for server in panel.consumer.pool.thread.runtime.queues):
        return {"error": f"A toolq worker consumes only its servers' queues, {QUEUE_PREFIX}SERVER."}
    return dict(_celerys_add_consumer(panel, queue, **options))


@control.inspect_command(alias="dump_conf", signature="[include_defaults=False]", args=[("with_defaults", strtobool)])
def conf(panel: Any, **options: Any) -> dict[str, Any]:
    """List configuration."""
    settings = dict(_celerys_conf(panel, **options))
    # To hide each URL's password, Celery makes a connection, whose epoll descriptor stays open until it is collected.
    # A worker collects rarely, and Flower asks whenever a server restarts.
    gc.collect(1)
    return settings
