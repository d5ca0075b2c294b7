"""A filter on system calls, for the ways out of a sandbox that mounts and namespaces leave open.

A read-only mount doesn't keep a process from connecting to a Unix socket in it, such as Docker's or an SSH agent's.
"""

import errno
import platform
import socket
import struct
from typing import NamedTuple

from toolq_worker.sandbox import NoSandbox


class _Numbers(NamedTuple):
    architecture: int
    socket: int
    socketpair: int
    keyrings: tuple[int, ...]  # add_key, request_key and keyctl: the worker's session keyring is inherited
    unseen_memory: tuple[int, ...]  # memfd_create and shmget: what they hold counts toward no process or folder


_MACHINES = {
    "x86_64": _Numbers(0xC000003E, 41, 53, (248, 249, 250), (319, 29)),
    "aarch64": _Numbers(0xC00000B7, 198, 199, (217, 218, 219), (279, 194)),
}
_IO_URING_SETUP = 425  # a ring can open sockets, and the filter wouldn't see it
_FIRST_X32_CALL = 0x40000000
_NETLINK = 16  # the C library asks it for the machine's addresses
_SOCKET_TYPE_MASK = 0xF

# Classic BPF, and the offsets in `struct seccomp_data`.
_LOAD, _AND, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_CALL, _ARCHITECTURE, _FIRST_ARGUMENT, _SECOND_ARGUMENT = 0, 4, 16, 24


def _step(code: int, value: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return struct.pack("HBBI", code, skip_if_true, skip_if_false, value)


_ALLOW = _step(_RETURN, 0x7FFF0000)
_DENY = _step(_RETURN, 0x00050000 | errno.EACCES)
_ABSENT = _step(_RETURN, 0x00050000 | errno.ENOSYS)  # as on an old kernel, so that programs fall back


def build_filter(*, unix_sockets: bool, caps_memory: bool) -> bytes:
    if not (numbers := _MACHINES.get(platform.machine())):
        raise NoSandbox(f"it needs an x86-64 or ARM64 machine, and this is {platform.machine()}")
    steps = [_step(_LOAD, _ARCHITECTURE), _step(_IF_EQUAL, numbers.architecture, 1), _ABSENT]
    steps += [_step(_LOAD, _CALL), _step(_IF_AT_LEAST, _FIRST_X32_CALL, 0, 1), _ABSENT]
    for call in (_IO_URING_SETUP, *numbers.keyrings, *(numbers.unseen_memory if caps_memory else ())):
        steps += _when(call, _ABSENT)
    families = [socket.AF_INET, socket.AF_INET6, _NETLINK, *([socket.AF_UNIX] if unix_sockets else [])]
    steps += _when(numbers.socket, _step(_LOAD, _FIRST_ARGUMENT), *_allow_only(*families))
    if not unix_sockets:  # one of a pair of datagram sockets can still send to any path
        kind = _step(_LOAD, _SECOND_ARGUMENT), _step(_AND, _SOCKET_TYPE_MASK)
        steps += _when(numbers.socketpair, *kind, *_allow_only(socket.SOCK_STREAM, socket.SOCK_SEQPACKET))
    return b"".join([*steps, _ALLOW])


def _when(value: int, *steps: bytes) -> list[bytes]:
    return [_step(_IF_EQUAL, value, 0, len(steps)), *steps]


def _allow_only(*values: int) -> list[bytes]:
    return [*(step for value in values for step in _when(value, _ALLOW)), _DENY]
