"""One sandbox: the bubblewrap command that makes it, the start of its server, and what the worker does meanwhile."""

import asyncio
import getpass
import importlib
import json
import os
import re
import shutil
import socket
import subprocess
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

import anyio
from anyio.abc import TaskGroup

from toolq_config.launch import Launch
from toolq_core.limits import MIB
from toolq_core.text import one_line
from toolq_worker.process.open_files import allow_open_files
from toolq_worker.sandbox import NoSandbox
from toolq_worker.sandbox.layout import Layout, Mount, plan
from toolq_worker.sandbox.memory import watch_memory
from toolq_worker.sandbox.seccomp import build_filter

_HOME = "/tmp/home"
_LAUNCHER = "/toolq-launcher.py"
_TEMPORARY = ("/tmp", "/dev/shm")
_PROXY_PORT = 3128
_PROXY_VARIABLE = re.compile(r"(https?|all|no)_proxy", re.IGNORECASE)
# The kernel's limit on a process counts what it has reserved for writing, such as its threads' stacks.
_RESERVED_BYTES = 256 * MIB
_TRY_SECONDS = 30

_ADVICE = {
    "Unknown option": "it needs bubblewrap 0.8 or later",
    "namespace|uid map|RTM_NEWADDR|mount proc|make / slave|pivot_root": (
        "the worker's user must be allowed to make user namespaces and mount in them, which Docker's and Kubernetes' "
        "default profiles and Ubuntu's AppArmor forbid"
    ),
}


class Sandbox(ExitStack):
    """Run `command` with `descriptors` open, and then call `start_server` and `attend`."""

    def __init__(self, launch: Launch, layout: Layout) -> None:
        super().__init__()
        self._launch, self._layout, self._settings = launch, layout, layout.settings
        self._from_launcher: list[int] = []
        self._passed = self.enter_context(ExitStack())
        self.descriptors: list[int] = []
        try:
            self.command = self._build_command()
        except BaseException:
            self.close()
            raise

    async def start_server(self, mark: Mapping[str, str]) -> bool:
        """Returns False if bubblewrap has failed to make the sandbox."""
        self._passed.close()
        self._channel.setblocking(False)
        cap = self._settings.memory_bytes
        orders = {
            "command": [self._launch.program(), *self._launch.settings.args],
            "environment": {**self._environment(), **mark},
            "folders": ["/proc", *_TEMPORARY] if cap else [],
            "proxyPort": _PROXY_PORT if self._settings.host_rules else None,
            "dataBytes": cap and cap + _RESERVED_BYTES,
        }
        with suppress(ConnectionError), self._channel:
            await asyncio.get_running_loop().sock_sendall(self._channel, json.dumps(orders).encode() + b"\n")
            await anyio.wait_readable(self._channel)
            reply, self._from_launcher, flags, _ = socket.recv_fds(self._channel, 1, len(_TEMPORARY) + 2)
            for descriptor in self._from_launcher:
                os.set_inheritable(descriptor, False)
                self.callback(os.close, descriptor)
            if flags & socket.MSG_CTRUNC:
                raise NoSandbox("the worker has too many open files")
            return bool(reply)
        return False

    async def attend(self, tasks: TaskGroup, log: Callable[[str], None], kill: Callable[[str], None]) -> None:
        """Starts the watch on its memory, and its proxy."""
        for note in self._layout.notes:
            log(note)
        if cap := self._settings.memory_bytes:
            proc, *temporary = self._from_launcher[: 1 + len(_TEMPORARY)]
            tasks.start_soon(watch_memory, proc, temporary, cap, kill)
        if rules := self._settings.host_rules:
            # It loads an HTTP client, which takes too long for the loop, and which most workers never need.
            await anyio.to_thread.run_sync(importlib.import_module, f"{__package__}.proxy")
            from toolq_worker.sandbox.destinations import Destinations
            from toolq_worker.sandbox.proxy import MOST_CONNECTIONS, SandboxProxy

            allow_open_files(2 * MOST_CONNECTIONS)
            listening = self.enter_context(socket.socket(fileno=os.dup(self._from_launcher[-1])))
            tasks.start_soon(SandboxProxy(Destinations(rules, self._launch.settings.proxy), log).serve, listening)

    def _build_command(self) -> list[str]:
        if not (program := shutil.which("bwrap")):
            raise NoSandbox("bubblewrap isn't installed, or `bwrap` isn't on the worker's PATH")
        self._channel, theirs = socket.socketpair()
        self.enter_context(self._channel)
        self.descriptors.append(channel := self._passed.enter_context(theirs).fileno())
        options = self._pass(b"".join(os.fsencode(word) + b"\0" for option in self._options() for word in option))
        return [program, "--args", options, "--", str(self._layout.python), "-I", "-S", _LAUNCHER, str(channel)]

    def _options(self) -> Iterator[tuple[str | Path, ...]]:
        settings, layout = self._settings, self._layout
        yield "--unshare-all", "--unshare-user", "--disable-userns", "--cap-drop", "ALL"
        yield "--die-with-parent", "--new-session"
        if settings.network == "all":
            yield ("--share-net",)
        calls = build_filter(unix_sockets=settings.unix_sockets, caps_memory=bool(settings.memory_bytes))
        yield "--seccomp", self._pass(calls)
        yield "--proc", "/proc", "--dev", "/dev"
        for folder in _TEMPORARY:
            yield "--size", str(settings.tmp_bytes), "--tmpfs", folder
        yield "--dir", _HOME
        yield "--ro-bind", Path(__file__).with_name("launcher.py"), _LAUNCHER
        for name, text in _small_etc().items():
            if name not in layout.links:
                yield "--file", self._pass(text.encode()), name
        for path, kind in sorted(layout.mounts.items()):
            if kind is Mount.EMPTY:
                yield "--tmpfs", path
            else:
                yield "--bind" if kind is Mount.WRITE else "--ro-bind", path, path
        for link, target in layout.links.items():
            yield "--symlink", target, link
        yield "--dir", layout.cwd, "--chdir", layout.cwd
        # These are in memory, and have no size.
        for emptied in (
            Path("/"),
            Path("/dev"),
            *(path for path, kind in layout.mounts.items() if kind is Mount.EMPTY),
        ):
            yield "--remount-ro", emptied

    def _pass(self, content: bytes) -> str:
        """Returns the number of a descriptor from which bubblewrap can read `content`."""
        file = self._passed.enter_context(os.fdopen(os.memfd_create("sandbox"), "w+b"))
        file.write(content)
        file.seek(0)
        self.descriptors.append(file.fileno())
        return str(file.fileno())

    def _environment(self) -> dict[str, str]:
        own = {"HOME": _HOME, "TMPDIR": "/tmp", "TMP": "/tmp", "TEMP": "/tmp"} | self._layout.variables
        environment = self._launch.environment | {
            name: value for name, value in own.items() if name not in self._launch.settings.env
        }
        if self._settings.network == "all":
            return environment
        # The worker's own proxy is out of reach, and its URL may hold a password.
        environment = {name: value for name, value in environment.items() if not _PROXY_VARIABLE.fullmatch(name)}
        if self._settings.host_rules:
            names = ("HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy")
            environment |= dict.fromkeys(names, f"http://127.0.0.1:{_PROXY_PORT}") | {"NODE_USE_ENV_PROXY": "1"}
        return environment


def _small_etc() -> dict[Path, str]:
    """Programs look up their user and `localhost`, and needn't learn of the machine's other users and hosts."""
    user, uid, gid = "sandbox", os.getuid(), os.getgid()
    with suppress(KeyError, OSError):
        user = getpass.getuser()
    return {
        Path("/etc/passwd"): f"{user}:x:{uid}:{gid}::{_HOME}:/bin/sh\n",
        Path("/etc/group"): f"{user}:x:{gid}:\n",
        Path("/etc/hosts"): "127.0.0.1 localhost\n::1 localhost\n",
    }


def refusal_by_bubblewrap(said: str) -> NoSandbox:
    advice = next((advice for signs, advice in _ADVICE.items() if re.search(signs, said)), None)
    said = one_line(said, 400).removesuffix(".") or "bubblewrap ended without a word"
    return NoSandbox(f"{advice} ({said})" if advice else said)


def try_sandbox(launch: Launch) -> list[str]:
    """Makes the sandbox with no server in it, and returns its notes. Raises `NoSandbox` if it can't be made."""
    layout = plan(launch, make_folders=False)
    with Sandbox(launch, layout) as sandbox:
        command = [*sandbox.command[: sandbox.command.index(_LAUNCHER)], "-c", "import socket"]
        try:
            tried = subprocess.run(
                command, pass_fds=sandbox.descriptors, env={}, input=b"", capture_output=True, timeout=_TRY_SECONDS
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise NoSandbox(f"can't run {command[0]}: {error}") from None
    if tried.returncode:
        raise refusal_by_bubblewrap(tried.stderr.decode(errors="replace").strip())
    return layout.notes
