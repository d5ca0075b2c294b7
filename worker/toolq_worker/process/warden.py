"""Owns child process trees, so that none outlives this process, even after kill -9."""

import itertools
import os
import pickle
import secrets
import subprocess
import sys
import threading
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Self

import anyio

from toolq_worker.process import process_tree, warden_program

_TERM_SECONDS = 1.5
_CONFIRM_SECONDS = 5.0
_REPLACE_SECONDS = 0.2


class ProcessSurvived(Exception):
    """A process tree could not be confirmed dead."""


@dataclass
class Tree:
    owner: Hashable
    mark: str
    group: int | None = None

    @property
    def environment(self) -> dict[str, str]:
        return {process_tree.MARK: self.mark}

    @property
    def wrapper_environment(self) -> dict[str, str]:
        return {process_tree.MARK: self.mark + process_tree.WRAPPER_SUFFIX}


class Warden:
    """Starts a small helper process that ends this process's child trees when this process dies.

    The helper reads a pipe from this process. The pipe closes however this process ends, even by SIGKILL. If the
    helper is killed first, another takes its place.
    """

    def __enter__(self) -> Self:
        self._mark = secrets.token_hex(8)
        self._numbers = itertools.count()
        self._survivors: list[Tree] = []
        self._groups: set[int] = set()
        self._last_task = ""
        self._lock = threading.Lock()  # keeps a new helper from missing a line
        self._exiting = threading.Event()
        self._process = self._start_helper()
        threading.Thread(target=self._replace_killed_helpers, name="toolq-warden", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._exiting.set()
        self._process.communicate(b".\n")

    def set_last_task(self, task: Callable[[], object] | None) -> None:
        """Has the helper call `task` when this process has ended and its trees are confirmed dead.

        It replaces any earlier task. It is pickled and sent down the pipe, so it may hold a password.
        """
        with self._lock:
            self._last_task = pickle.dumps(task).hex() if task else ""
            self._tell(f"={self._last_task}\n")

    async def new_tree(self, owner: Hashable) -> Tree:
        """Prepares a tree for a process that is about to start.

        If an earlier tree of this owner refused to die, it tries again to end that one, and raises `ProcessSurvived`
        if it can't. So a server never runs beside its own leftover process.
        """
        for tree in [tree for tree in self._survivors if tree.owner == owner]:
            self._survivors.remove(tree)
            await self.end(tree)
        return Tree(owner, f"{self._mark}.{next(self._numbers)}.")

    def started(self, tree: Tree, pid: int) -> None:
        """Records the tree's first process, which must have been started with `start_new_session=True`."""
        tree.group = pid
        with self._lock:
            self._groups.add(pid)
            self._tell(f"+{pid}\n")

    async def end(self, tree: Tree) -> None:
        groups = [tree.group] if tree.group else []
        ending = partial(process_tree.end_trees, tree.mark, groups, grace=_TERM_SECONDS, limit=_CONFIRM_SECONDS)
        with anyio.CancelScope(shield=True):
            is_dead = await anyio.to_thread.run_sync(ending)
        if not is_dead:
            self._survivors.append(tree)
            raise ProcessSurvived(f"its old process, {tree.group}, won't die; end it, then use `toolq restart`")
        if tree.group:
            with self._lock:
                self._groups.discard(tree.group)
                self._tell(f"-{tree.group}\n")

    def _start_helper(self) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", warden_program.__name__, self._mark, str(os.getpid())],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            env={**os.environ, process_tree.MARK: process_tree.WARDEN_MARK},
            start_new_session=True,
            bufsize=0,
        )

    def _replace_killed_helpers(self) -> None:
        """A helper that exits with a status couldn't start, and neither could the next."""
        while self._process.wait() < 0 and not self._exiting.wait(_REPLACE_SECONDS):
            with self._lock, suppress(OSError):  # memory may be short, and then it tries again
                if not self._exiting.is_set():
                    killed, self._process = self._process, self._start_helper()
                    killed.communicate()  # which closes its pipe
                    self._tell("".join(f"+{group}\n" for group in self._groups) + f"={self._last_task}\n")

    def _tell(self, line: str) -> None:
        assert self._process.stdin
        with suppress(BrokenPipeError):
            self._process.stdin.write(line.encode())
