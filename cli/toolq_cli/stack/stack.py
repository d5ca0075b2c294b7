"""Starts the parts in order, keeps them up, and stops them in the reverse order."""

import os
import shutil
import signal
import sysconfig
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing, suppress
from pathlib import Path
from typing import NamedTuple

import anyio
from anyio.abc import Process, TaskGroup
from msgspec.structs import replace

from toolq_broker.credentials import SECRET_KEY_VARIABLE
from toolq_broker.history.settings import URL_VARIABLE
from toolq_broker.redis.address import Address
from toolq_broker.redis.discovery import DataFolder, StackNote
from toolq_broker.redis.link import Link
from toolq_broker.redis.server import ping
from toolq_cli.output import say
from toolq_cli.stack import embedded_redis
from toolq_cli.stack.child import STOP_SECONDS, TOOLQ, WORKER_STOP_SECONDS, Child, FailedToStart
from toolq_cli.stack.ports import LOOPBACK, free_port, wait_for_listener
from toolq_cli.stack.progress import Progress
from toolq_cli.target import Target
from toolq_config.history import history_of
from toolq_config.loading import Config
from toolq_core.errors import UsageError, root_cause
from toolq_dashboard.address import flower_url
from toolq_worker.process.warden import Warden


class Plan(NamedTuple):
    config: Config
    target: Target
    port: int
    flower_port: int
    workers: int
    command: Sequence[str]


async def run_stack(plan: Plan) -> int:
    """Runs the stack until it is stopped or its command ends, and returns the exit status."""
    with Warden() as warden, anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM, signal.SIGHUP) as signals:
        stack = _Stack(plan, warden)
        try:
            async with anyio.create_task_group() as stack.tasks:
                stack.tasks.start_soon(stack.handle_signals, signals)
                with stack.running:
                    await stack.serve()
                await stack.stop()
                stack.tasks.cancel_scope.cancel()
        except Exception as error:
            if not isinstance(cause := root_cause(error), FailedToStart):
                raise
            say(f"toolq: {cause}{stack.advice}")
            return cause.status
    return stack.status


def _free(wanted: int, flag: str) -> int:
    if port := free_port(wanted):
        return port
    raise UsageError(f"Port {wanted} is in use. Stop what has it, or choose another {flag}.")


def _history_login(config: Config) -> dict[str, str]:
    """Flower reads no config, and the URL that it finds in Redis has no password."""
    with suppress(UsageError):  # the registry reports it
        if (history := history_of(config)) and any(history.url.secrets):
            return {URL_VARIABLE: history.url.whole}
    return {}


def _is_in_foreground() -> bool:
    with suppress(OSError), Path(os.ctermid()).open("rb") as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


class _Stack:
    tasks: TaskGroup

    def __init__(self, plan: Plan, warden: Warden) -> None:
        self.running = anyio.CancelScope()
        self.status = 130 if plan.command else 0
        self.advice = ""
        self._plan = plan
        self._warden = warden
        self._folder = DataFolder(plan.target.data_dir)
        self._redis: list[Child] = []
        self._services: list[Child] = []
        self._workers: list[Child] = []
        self._command: Process | None = None
        self._is_up = False

    async def serve(self) -> None:
        plan, target = self._plan, self._plan.target
        program = self._find_command()
        self._folder.occupy()
        note = replace(self._folder.read(), redis_url="")
        self._folder.write(note)
        port, flower_port = _free(plan.port, "--port"), _free(plan.flower_port, "--flower-port")
        gateway_url = f"http://{LOOPBACK}:{port}/mcp"
        for problem in plan.config.problems:
            if problem.level == "warning":
                say(f"warning: {problem}")
        note.namespace = target.namespace_or("")
        note.redis_url = target.redis or os.environ.get("TOOLQ_REDIS_URL") or await self._start_redis(note)
        address = Address.parse(note.redis_url, note.namespace).with_celery_at(os.environ.get("TOOLQ_CELERY_URL"))
        environment = os.environ | {"TOOLQ_REDIS_URL": note.redis_url, "TOOLQ_NAMESPACE": note.namespace}
        environment.pop("TOOLQ_URL", None)  # or a client would prefer that fleet to this one
        environment["TOOLQ_GATEWAY_URL"] = gateway_url
        note.was_given_key = bool(os.environ.get(SECRET_KEY_VARIABLE))
        environment[SECRET_KEY_VARIABLE] = os.environ.get(SECRET_KEY_VARIABLE) or self._folder.make_secret_key()

        async with aclosing(Link(address)) as link, anyio.create_task_group() as tasks:
            await ping(link)
            self._folder.write(note)
            say(f"Redis   {address}" + (f", with its data in {self._folder.path}" if self._redis else ""))
            say(f"Gateway {gateway_url}")
            flower = flower_port if link.celery else None
            if flower:
                environment["TOOLQ_FLOWER_URL"] = flower_url(LOOPBACK, flower)  # for the links in webhooks
            say(f"Flower  {environment['TOOLQ_FLOWER_URL'] if flower else 'off: a Cluster needs TOOLQ_CELERY_URL'}")
            progress = Progress(link, self._start_parts(environment, port, flower), plan.config.enabled)
            tasks.start_soon(progress.run)
            await progress.ready.wait()
            for each in filter(None, (port, flower)):
                await wait_for_listener(each)
            self._is_up = True
            for child in (*self._redis, *self._services, *self._workers):
                child.must_start = False
            if not program:
                say("Ready. Try `toolq tools` in another terminal; Ctrl-C stops the stack.")
                await anyio.sleep_forever()
            command = [program or "", *plan.command[1:]]
            self._command = await anyio.open_process(command, env=environment, stdin=None, stdout=None, stderr=None)
            status = await self._command.wait()
            self.status = status if status >= 0 else 128 - status
            tasks.cancel_scope.cancel()

    async def stop(self) -> None:
        drain = self._plan.config.fleet.drain_timeout_ms / 1000 + WORKER_STOP_SECONDS
        for children, timeout in ((self._workers, drain), (self._services, STOP_SECONDS), (self._redis, 60)):
            async with anyio.create_task_group() as tasks:
                for child in children:
                    tasks.start_soon(child.stop, timeout)

    async def handle_signals(self, signals: AsyncIterator[signal.Signals]) -> None:
        asked = 0
        async for kind in signals:
            if kind is signal.SIGHUP:
                for child in (*self._workers, *self._services[:2]) if self._is_up else ():
                    child.signal(kind)
                continue
            asked += 1
            if self._command and self._command.returncode is None:
                # Signal only the user's command. The stack stops once that has exited.
                with suppress(ProcessLookupError):
                    if asked > 1:
                        self._command.kill()
                    elif kind is not signal.SIGINT or not _is_in_foreground():  # else it got the Ctrl-C too
                        self._command.send_signal(kind)
            elif not self.running.cancel_called:
                say("Stopping once the running calls and open sessions have finished. Ctrl-C again to stop now.")
                self.running.cancel()
            else:
                for child in (*self._workers, *self._services):
                    child.skip_draining()

    def _find_command(self) -> str | None:
        if not (command := self._plan.command):
            return None
        if program := shutil.which(command[0]) or shutil.which(command[0], path=sysconfig.get_path("scripts")):
            return program
        raise UsageError(f"The command {command[0]!r} was not found, or isn't executable.")

    async def _start_redis(self, note: StackNote) -> str:
        folder = self._folder.path / "redis"
        server, port, url = await embedded_redis.prepare(folder, note, self._warden)
        self._start(self._redis, server)
        self.advice = f" See {folder / 'redis.log'}."
        await wait_for_listener(port)
        self.advice = ""
        return url

    def _start_parts(self, environment: dict[str, str], port: int, flower_port: int | None) -> list[str]:
        """Returns the workers' names."""

        def part(name: str, *arguments: str, **own: str) -> Child:
            return Child(name, [*TOOLQ, *arguments], {"TOOLQ_LOG_LEVEL": "error", **environment, **own}, self._warden)

        configs = [str(path.absolute()) for path in self._plan.config.paths]
        history = "--default-history", str(self._folder.history)
        names = [f"toolq-{os.getpid()}-{number + 1}" for number in range(self._plan.workers)]
        for name in names:
            arguments = "--name", name, "--data-dir", str(self._folder.path)  # sandboxes hide that folder
            self._start(self._workers, part(f"worker {name}", "worker", *arguments, *configs))
        self._start(self._services, part("registry", "registry", *history, *configs))
        self._start(self._services, part("gateway", "gateway", "--port", str(port), *configs))
        if flower_port:
            login = _history_login(self._plan.config)
            self._start(self._services, part("Flower server", "flower", "--port", str(flower_port), **login))
        return names

    def _start(self, group: list[Child], child: Child) -> None:
        group.append(child)
        self.tasks.start_soon(child.run)
