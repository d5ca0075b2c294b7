"""The first program in a sandbox. It hands the worker what it needs to attend the sandbox, and becomes the server.

Its argument is the descriptor of a socket to the worker. The server's arguments and variables come over that, so
bubblewrap's command line and environment hold no secret. Only the standard library can be imported here.
"""

import json
import os
import resource
import signal
import socket
import sys


def _launch(worker: socket.socket) -> None:
    with worker, worker.makefile("rb") as lines:
        orders = json.loads(lines.readline())
        descriptors = [os.open(folder, os.O_RDONLY) for folder in orders["folders"]]
        if orders["proxyPort"]:
            # A socket stays in the network namespace in which it was made, whichever process accepts on it.
            descriptors.append(socket.create_server(("127.0.0.1", orders["proxyPort"])).detach())
        socket.send_fds(worker, [b"!"], descriptors)
    # uvloop passes on whichever of the worker's descriptors are inheritable, and bubblewrap does the same.
    os.closerange(3, 1 + max(map(int, os.listdir("/proc/self/fd"))))  # noqa: PTH208
    if orders["dataBytes"]:
        _, inherited = resource.getrlimit(resource.RLIMIT_DATA)
        most = orders["dataBytes"] if inherited == resource.RLIM_INFINITY else min(orders["dataBytes"], inherited)
        resource.setrlimit(resource.RLIMIT_DATA, (most, most))
    for kind in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the server would inherit that
        signal.signal(kind, signal.SIG_DFL)
    program = orders["command"][0]
    try:
        os.execve(program, orders["command"], orders["environment"])
    except OSError as error:
        sys.exit(f"can't start {program} in its sandbox: {error.strerror}; list what it needs under `sandbox.read`")


if __name__ == "__main__":
    _launch(socket.socket(fileno=int(sys.argv[1])))
