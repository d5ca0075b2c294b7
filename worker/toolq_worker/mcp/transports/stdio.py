"""A server as a child process. Unlike the SDK's transport, this one watches the pid and ends the whole tree."""

import asyncio
import math
import signal
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

import anyio

from toolq_config.launch import Launch, LaunchError
from toolq_core.errors import ServerError
from toolq_core.fleet import SANDBOXED_PROCESS
from toolq_worker.mcp.interface import Unsent
from toolq_worker.mcp.jsonrpc import Peer
from toolq_worker.mcp.transports.pipes import LineReader, WriteQueue
from toolq_worker.process.warden import Tree, Warden
from toolq_worker.sandbox.bubblewrap import Sandbox, refusal_by_bubblewrap
from toolq_worker.sandbox.layout import plan

_LONGEST_STDERR_LINE = 16_384
# How long to keep reading after the server exits. A grandchild may hold the pipes open for ever.
_FINAL_OUTPUT_SECONDS = 0.25
# The same, if the server wrote more than its share of the loop has let the worker read.
_FINAL_BACKLOG_SECONDS = 5.0
_EOF_SECONDS = 1.0


class _ServerProcess(asyncio.SubprocessProtocol):
    pid: int | None

    def __init__(self, peer: Peer, *, is_sandboxed: bool) -> None:
        self._kind = SANDBOXED_PROCESS if is_sandboxed else "process"
        self.exited = asyncio.Event()
        self._peer = peer
        self.last_stderr = ""
        self._ending_since = math.inf
        self.unwritten = WriteQueue()
        peer.take_back = lambda request_id: self.unwritten.take_back(request_id, is_ending=peer.ended.done())
        self._streams = {
            1: LineReader(
                peer.share, lambda: peer.longest_message, peer.receive, peer.receive_oversized, has_messages=True
            ),
            2: LineReader(
                peer.share, lambda: _LONGEST_STDERR_LINE, self._on_stderr, lambda head, _: self._on_stderr(head)
            ),
        }

    def connection_made(self, transport: Any) -> None:
        self.process: asyncio.SubprocessTransport = transport
        self.unwritten.pipe = transport.get_pipe_transport(0)
        for fd, stream in self._streams.items():
            stream.pipe = transport.get_pipe_transport(fd)
        self.pid = transport.get_pid()

    def send(self, message: bytes, request_id: int | None, headers: Mapping[str, str]) -> None:
        self.unwritten.add(message, request_id)
        if self.unwritten.is_overflowing:
            self.unwritten.is_closed = True
            self._peer.drop("the server keeps sending requests, and has stopped reading its stdin")

    def kill(self, reason: str) -> None:
        self._peer.log(reason)
        self._peer.drop(reason)
        with suppress(ProcessLookupError):
            self.process.kill()

    def pause_writing(self) -> None:
        self.unwritten.is_blocked = True

    def resume_writing(self) -> None:
        self.unwritten.is_blocked = False
        asyncio.get_running_loop().call_soon(self.unwritten.flush)

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        self._streams[fd].feed(data)

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        if fd != 2:
            self._drop_soon()

    def process_exited(self) -> None:
        self.exited.set()
        self.unwritten.is_closed = True
        self._drop_soon()

    def connection_lost(self, exc: Exception | None) -> None:
        self._drop()

    def _on_stderr(self, line: bytes) -> None:
        text = line.decode(errors="replace")
        self.last_stderr = text.strip() or self.last_stderr
        self._peer.log(text)

    def _drop_soon(self) -> None:
        asyncio.get_running_loop().call_later(_FINAL_OUTPUT_SECONDS, self._drop)

    def _drop(self) -> None:
        self._ending_since = min(self._ending_since, time.monotonic())
        is_behind = any(stream.is_paused for stream in self._streams.values())
        if is_behind and time.monotonic() - self._ending_since < _FINAL_BACKLOG_SECONDS:
            self._drop_soon()  # a reply, or the cause of the exit, may be among the lines that wait
            return
        for stream in self._streams.values():
            stream.flush()
        status = self.process.get_returncode()
        if status is None:
            how = "closed its pipes"
        else:
            how = f"exited with status {status}" if status >= 0 else f"got the signal {signal.strsignal(-status)!r}"
        reason = f"the server's {self._kind} {how}" + (f" ({self.last_stderr})" if self.last_stderr else "")
        if request_id := self.unwritten.half_written:  # it may be what kills the server, so its tries are counted
            self.unwritten.is_closed = True
            refusal = ServerError(f"Each time that it was being sent this call, {reason}.")
            self._peer.fail(request_id, Unsent(reason, refusal))
        self._peer.drop(reason)


@asynccontextmanager
async def open_stdio(launch: Launch, peer: Peer, warden: Warden, _: object) -> AsyncIterator[None]:
    program, child = launch.program(), _ServerProcess(peer, is_sandboxed=bool(launch.settings.sandbox))
    tree = await warden.new_tree((launch.name, launch.user))
    if not launch.settings.sandbox:
        command, environment = [program, *launch.settings.args], launch.environment | tree.environment
        async with _running(child, warden, tree, command, env=environment, cwd=launch.cwd):
            peer.transport = child
            yield
        return
    layout = await anyio.to_thread.run_sync(partial(plan, launch, make_folders=True))
    with Sandbox(launch, layout) as sandbox:
        options = {"env": tree.wrapper_environment, "cwd": "/", "pass_fds": sandbox.descriptors}
        async with anyio.create_task_group() as tasks:
            async with _running(child, warden, tree, sandbox.command, **options):
                if not await sandbox.start_server(tree.environment):
                    await asyncio.shield(peer.ended)
                    raise refusal_by_bubblewrap(child.last_stderr)
                await sandbox.attend(tasks, peer.log, child.kill)
                peer.transport = child
                yield
            tasks.cancel_scope.cancel()


@asynccontextmanager
async def _running(
    child: _ServerProcess, warden: Warden, tree: Tree, command: list[str], **options: Any
) -> AsyncIterator[None]:
    try:
        with anyio.CancelScope(shield=True):
            process, _ = await asyncio.get_running_loop().subprocess_exec(
                lambda: child, *command, start_new_session=True, **options
            )
    except OSError as error:
        raise LaunchError(f"can't start {command[0]}: {error.strerror or error}") from None
    warden.started(tree, process.get_pid())
    try:
        yield
    finally:
        child.unwritten.flush()
        child.unwritten.pipe.close()
        with anyio.move_on_after(_EOF_SECONDS, shield=True):
            await child.exited.wait()
        try:
            await warden.end(tree)
        finally:
            process.close()
