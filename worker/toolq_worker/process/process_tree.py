"""Ends a child process together with everything that it started.

A tree's members are found by their process group, and by an environment variable that they inherit, which catches
those that left the group.
"""

import os
import time
from collections.abc import Callable, Collection
from contextlib import suppress

import psutil

MARK = "TOOLQ_TREE"
# A warden has this mark, and belongs to no tree. It has work to do when its parent has died, and then exits by itself.
WARDEN_MARK = "warden"
# This ends the mark of a process that only wraps the others, and whose death kills them. It is spared SIGTERM, so that
# they get the time to handle theirs.
WRAPPER_SUFFIX = "wrapper"


def end_trees(
    mark: str, groups: Collection[int], *, grace: float, limit: float, meanwhile: Callable[[], object] = lambda: None
) -> bool:
    """Sends SIGTERM, then SIGKILL after `grace` seconds. Returns False if a process outlives `limit` seconds.

    It calls `meanwhile` after each round of signals.
    """
    started = time.monotonic()
    asked: set[psutil.Process] = set()
    while alive := _members(mark, groups) | set(filter(_is_alive, asked)):
        waited = time.monotonic() - started
        if waited > limit:
            return False
        for process in alive if waited >= grace else alive - asked:
            with suppress(psutil.Error):
                if waited >= grace:
                    process.kill()
                elif not _mark_of(process).endswith(WRAPPER_SUFFIX):
                    process.terminate()
        asked |= alive
        meanwhile()
        time.sleep(0.03)
    return True


def _members(mark: str, groups: Collection[int]) -> set[psutil.Process]:
    found: set[psutil.Process] = set()
    for pid in psutil.pids():
        with suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            if os.getpgid(pid) in groups or process.environ().get(MARK, "").startswith(mark):
                found.add(process)
    for process in list(found):
        with suppress(psutil.Error):
            found.update(process.children(recursive=True))
    return {
        process
        for process in found
        if _is_alive(process) and process.pid != os.getpid() and _mark_of(process) != WARDEN_MARK
    }


def _mark_of(process: psutil.Process) -> str:
    try:
        return process.environ().get(MARK, "")
    except (psutil.Error, OSError):
        return ""


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
