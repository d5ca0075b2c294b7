"""The gateway's process."""

import asyncio
import gc
import logging
import signal
import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import anyio
import uvicorn

from toolq_broker.operate import tokens
from toolq_broker.operate.refused_configs import keep_reporting
from toolq_config.loading import Config
from toolq_config.watching import ConfigWatcher
from toolq_core.errors import UsageError
from toolq_core.loops import keep_running
from toolq_core.names import operator_name, process_name
from toolq_core.wakeup import Wakeup
from toolq_gateway.access import Access
from toolq_gateway.api.waits import Waits
from toolq_gateway.connect.app import ConnectApp
from toolq_gateway.connect.links import Links
from toolq_gateway.connect.sign_in import SignIn
from toolq_gateway.connections import HttpConnection
from toolq_gateway.endpoint import open_endpoint
from toolq_gateway.fleet import Fleet
from toolq_gateway.http import HttpApp
from toolq_gateway.identity import Identity
from toolq_gateway.stdio import StdioServer

log = logging.getLogger("toolq.gateway")

# Long enough to ride out a restart of Redis, and short enough that a caller hears of an outage.
OUTAGE_SECONDS = 5.0
_DRAIN_SECONDS = 30
# Longer than a load balancer's idle timeout, so that the balancer never reuses a connection that we are closing.
_KEEP_ALIVE_SECONDS = 75


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leaves the signals to the gateway, which must end its open streams or uvicorn would wait for them."""
        yield


async def serve_http(
    fleet: Fleet, config: Config | None, access: Access, host: str, port: int, tls: ssl.SSLContext | None
) -> None:
    """Returns once it has drained after SIGTERM or SIGINT."""

    def configure(changed: Config | None) -> None:
        sign_in = SignIn.of(changed)  # it may raise, and so comes before any change
        access.configure(changed)
        links.configure(changed)
        connect.sign_in = sign_in

    async def apply(changed: Config) -> None:
        configure(changed)
        reloaded.set()

    async def audit_tokens(paths: str) -> None:
        reported = None
        while True:
            if (current := access.tokens) != reported:
                await tokens.report(fleet.link, current, config=paths, by=operator_name())
                reported = current
            await reloaded.wait()

    def stop() -> None:
        server.force_exit, server.should_exit = server.should_exit, True
        endpoint.changes.close()
        waits.close()
        # A client may not resume, or may have no other gateway, so its call gets all the time that there is.
        loop.call_later(0 if server.force_exit else _DRAIN_SECONDS - 1, endpoint.leaving.set)

    connect = ConnectApp(links := Links(fleet, access.vouched_url))
    configure(config)
    reloaded = Wakeup()
    async with open_endpoint(fleet, links) as endpoint, anyio.create_task_group() as tasks:
        try:
            listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        except OSError as error:
            raise UsageError(f"Can't listen on {host}:{port}: {error.strerror}. Choose another --port.") from None
        tasks.start_soon((waits := Waits(fleet)).run)
        settings = uvicorn.Config(
            HttpApp(endpoint, access, waits, connect),
            interface="asgi3",
            lifespan="off",
            http=HttpConnection,
            ws="none",
            ssl_context_factory=(lambda *_: tls) if tls else None,
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_DRAIN_SECONDS,
        )
        server, loop = _Server(settings), asyncio.get_running_loop()
        for kind in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(kind, stop)
        if config:
            loop.add_signal_handler(signal.SIGHUP, (watcher := ConfigWatcher(config)).reload)
            tasks.start_soon(keep_running, "Reloading the config", watcher.run, apply)
            report = partial(keep_reporting, fleet.link, "gateway", process_name(), lambda: watcher.refusal)
            tasks.start_soon(keep_running, "Reporting on the config", report)
            paths = "\0".join(str(path.absolute()) for path in config.paths)
            tasks.start_soon(keep_running, "Auditing the agents' tokens", audit_tokens, paths)
        scheme, name = "https" if tls else "http", f"[{host}]" if ":" in host else host
        log.info("The gateway is at %s://%s:%d/mcp", scheme, name, port)
        gc.freeze()
        await server.serve([listener])
        tasks.cancel_scope.cancel()


async def serve_stdio(
    fleet: Fleet, config: Config | None, agent: str | None, user: str | None, server: str | None
) -> None:
    """It has no pages. Its connect links lead to the HTTP gateway at the config's `connect.url`."""
    (links := Links(fleet)).configure(config)
    async with open_endpoint(fleet, links) as endpoint:
        if not fleet.manifest.policy.admits(agent):
            raise UsageError("The fleet has an `agents` block with no `default`. Give --agent the name of one of them.")
        if server and (problem := await fleet.problem_with_server(server, agent)):
            raise UsageError(problem)
        await StdioServer(endpoint, Identity(agent, user, server, is_local=True)).run()
