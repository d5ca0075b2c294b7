"""What the fork server imports once, and how a fork of it becomes a `toolq` command."""

import atexit
import ctypes
import gc
import os
import signal
import sys
from importlib import import_module
from pathlib import Path

from toolq_cli.__main__ import main

MODULES = (
    "toolq_cli.main",
    "toolq_config.loading",
    "toolq_gateway.service",
    "toolq_registry.service",
    "toolq_worker.celery.worker",
)

for name in MODULES:
    import_module(name)
_OWN_PATH = list(filter(None, sys.path))  # without the working folder, as the installed command has it
gc.freeze()  # or each fork would copy the pages that a collection touches


def become(command, env, folder, streams, network_of):
    """`streams` are the paths of its stdin, stdout and stderr."""
    if network_of:
        _join_network(network_of)
    for descriptor, (path, mode) in enumerate(zip(streams, ("rb", "ab", "ab"), strict=True)):
        with path.open(mode) as file:
            os.dup2(file.fileno(), descriptor)
    sys.stdin = open(0, closefd=False)  # noqa: SIM115 - multiprocessing has closed the first
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    sys.argv = command
    sys.path[:] = [*filter(None, env.get("PYTHONPATH", "").split(os.pathsep)), *_OWN_PATH]
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        main()
    finally:
        atexit._run_exitfuncs()  # multiprocessing leaves by os._exit


def _join_network(pid):
    with Path(f"/proc/{pid}/ns/net").open() as namespace:
        if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):  # `os` has it from Python 3.12
            raise OSError(ctypes.get_errno(), f"Can't join the network of process {pid}")
