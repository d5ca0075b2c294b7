"""One of the stack's processes, started again whenever it dies."""

import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import anyio
from anyio.abc import Process

from toolq_broker.credentials.login_requests import LONGEST_WORK_SECONDS
from toolq_cli.output import say
from toolq_worker.process.warden import ProcessSurvived, Warden

TOOLQ = (sys.executable, "-P", "-m", "toolq_cli")
STOP_SECONDS = 20.0
# After it has drained, a worker waits for the tokens that it has asked for. Killing it then would lose their logins.
WORKER_STOP_SECONDS = STOP_SECONDS + LONGEST_WORK_SECONDS

_STABLE_SECONDS = 10


class FailedToStart(Exception):
    def __init__(self, child: str, status: int) -> None:
        super().__init__(f"The {child} exited with status {status} as it started.")
        self.status = status


@dataclass(eq=False)
class Child:
    name: str
    command: Sequence[str]
    environment: Mapping[str, str]
    warden: Warden
    pass_fds: Sequence[int] = ()

    def __post_init__(self) -> None:
        self.must_start = True  # while set, an exit with an error status raises FailedToStart
        self._process: Process | None = None
        self._stopping = anyio.Event()
        self._stopped = anyio.Event()
        self._skips_draining = False

    async def run(self) -> None:
        crashes = 0
        try:
            while not self._stopping.is_set():
                started = time.monotonic()
                status = await self._run_once()
                if self._stopping.is_set():
                    return
                if self.must_start and status > 0:
                    raise FailedToStart(self.name, status)
                crashes = 0 if time.monotonic() - started > _STABLE_SECONDS else crashes + 1
                ending = f"exited with status {status}" if status >= 0 else f"got {signal.strsignal(-status)!r}"
                say(f"The {self.name} {ending}; starting it again.")
                with anyio.move_on_after(min(0.1 * 2 ** min(crashes, 10), 10)):
                    await self._stopping.wait()
        finally:
            self._stopped.set()

    def signal(self, kind: signal.Signals) -> None:
        with suppress(ProcessLookupError):
            if self._process:
                self._process.send_signal(kind)

    def skip_draining(self) -> None:
        """Makes the process stop without draining, by sending it a second signal.

        That signal is SIGINT, because the kernel may merge a second SIGTERM with the first.
        """
        self._skips_draining = True
        if self._stopping.is_set():
            self.signal(signal.SIGINT)

    async def stop(self, timeout: float) -> None:
        self._stopping.set()
        self.signal(signal.SIGTERM)
        if self._skips_draining:
            self.skip_draining()
        with anyio.move_on_after(timeout):
            await self._stopped.wait()
        self.signal(signal.SIGKILL)
        await self._stopped.wait()

    async def _run_once(self) -> int:
        tree = await self.warden.new_tree(self.name)
        # A session of its own shields the child from Ctrl-C, so the stack can stop its parts in order.
        process = await anyio.open_process(
            self.command,
            env={**self.environment, **tree.environment},
            stdin=subprocess.DEVNULL,
            stdout=sys.stderr,
            stderr=None,
            start_new_session=True,
            pass_fds=self.pass_fds,
        )
        self.warden.started(tree, process.pid)
        self._process = process
        try:
            if self._stopping.is_set():
                self.signal(signal.SIGTERM)
            return await process.wait()
        finally:
            self._process = None
            with suppress(ProcessSurvived):
                await self.warden.end(tree)
