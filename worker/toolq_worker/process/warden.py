"""Owns child process trees, so that none outlives this process, even after kill -9."""

import itertools
import os
import pickle
import secrets
import subprocess
import sys
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Self

import anyio

from toolq_worker.process import process_tree, warden_program

_TERM_SECONDS = 1.5
_CONFIRM_SECONDS = 5.0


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

    The helper reads a pipe from this process. The pipe closes however this process ends, even by SIGKILL.
    """

    def __enter__(self) -> Self:
        self._mark = secrets.token_hex(8)
        self._numbers = itertools.count()
        self._survivors: list[Tree] = []
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", warden_program.__name__, self._mark, str(os.getpid())],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            env={**os.environ, process_tree.MARK: process_tree.WARDEN_MARK},
            start_new_session=True,
            bufsize=0,
        )
        return self

    def __exit__(self, *_: object) -> None:
        self._process.communicate(b".\n")

    def set_last_task(self, task: Callable[[], object] | None) -> None:
        """Has the helper call `task` when this process has ended and its trees are confirmed dead.

        It replaces any earlier task. It is pickled and sent down the pipe, so it may hold a password.
        """
        self._tell(f"={pickle.dumps(task).hex() if task else ''}\n")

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
            self._tell(f"-{tree.group}\n")

    def _tell(self, line: str) -> None:
        assert self._process.stdin
        with suppress(BrokenPipeError):
            self._process.stdin.write(line.encode())
