"""Measures what a sandbox holds in memory.

A limit on address space would stop Node, which reserves far more than it uses, and it would count each process
alone. A cgroup needs rights that a worker seldom has. So the worker looks, through the sandbox's own /proc.
"""

import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import anyio

from toolq_core.limits import MIB

_LOOK_SECONDS = 0.1
# The pages of programs and other files are left out, since the kernel can drop them.
_RESIDENT = re.compile(rb"^(?:RssAnon|RssShmem|VmSwap):\s+(\d+) kB", re.MULTILINE)
_PROPORTIONAL = re.compile(rb"^(?:Pss_Anon|Pss_Shmem|SwapPss):\s+(\d+) kB", re.MULTILINE)


async def watch_memory(proc: int, temporary: Sequence[int], cap: int, kill: Callable[[str], None]) -> None:
    """Calls `kill` once the sandbox is over its cap. `proc` and `temporary` are descriptors of its folders."""
    used = 0
    try:
        while used <= cap:
            await anyio.sleep(_LOOK_SECONDS)
            used = await anyio.to_thread.run_sync(_measure, proc, temporary, cap)
    except OSError as error:
        kill(f"the server was killed, as its memory can't be measured: {error.strerror}")
    else:
        kill(f"the server was killed at {used / MIB:,.0f} MiB, over its sandbox.memoryBytes of {cap / MIB:,.0f} MiB")


def _measure(proc: int, temporary: Sequence[int], cap: int) -> int:
    in_files = sum((each.f_blocks - each.f_bfree) * each.f_frsize for each in map(os.fstatvfs, temporary))
    pids = filter(str.isdigit, os.listdir(proc))
    resident = {pid: _add_up(proc, f"{pid}/status", _RESIDENT) for pid in pids}
    if (used := in_files + sum(resident.values())) <= cap:
        return used
    # That counted the pages that forks share once for each. This doesn't, but it is slow, and a process can forbid it.
    return in_files + sum(_add_up(proc, f"{pid}/smaps_rollup", _PROPORTIONAL, each) for pid, each in resident.items())


def _add_up(proc: int, name: str, fields: re.Pattern[bytes], if_forbidden: int = 0) -> int:
    try:
        with suppress(PermissionError), open(name, "rb", opener=partial(os.open, dir_fd=proc)) as file:
            if found := fields.findall(file.read()):
                return 1024 * sum(map(int, found))
    except (FileNotFoundError, ProcessLookupError):
        return 0
    return if_forbidden
