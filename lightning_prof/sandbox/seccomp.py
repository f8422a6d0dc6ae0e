"""A seccomp filter that stops a thread, and all that it starts, at the system calls which Landlock cannot judge."""

from __future__ import annotations

import ctypes
import errno
import os
import platform
import struct
from typing import Literal, NamedTuple

from lightning_prof.sandbox import libc


class Syscall(NamedTuple):
    x86_64: int
    aarch64: int | None
    kind: Literal["open", "truncate", "entry", "metadata", "address", "message", "messages", "unsupported"]
    # For each path, the argument indices of the folder's descriptor and of the path. Either can be missing.
    paths: tuple[tuple[int | None, int | None], ...] = ()
    argument: int | None = None  # the argument index of the flags, or of the address


_PATH = ((None, 0),)
_PATH_AT = ((0, 1),)
_DESCRIPTOR = ((0, None),)
_SYSCALLS = {
    "open": Syscall(2, None, "open", _PATH, argument=1),
    "openat": Syscall(257, 56, "open", _PATH_AT, argument=2),
    "creat": Syscall(85, None, "truncate", _PATH),
    "truncate": Syscall(76, 45, "truncate", _PATH),
    "unlink": Syscall(87, None, "entry", _PATH),
    "unlinkat": Syscall(263, 35, "entry", _PATH_AT),
    "link": Syscall(86, None, "entry", ((None, 0), (None, 1))),
    "linkat": Syscall(265, 37, "entry", ((0, 1), (2, 3))),
    "rename": Syscall(82, None, "entry", ((None, 0), (None, 1))),
    "renameat": Syscall(264, 38, "entry", ((0, 1), (2, 3))),
    "renameat2": Syscall(316, 276, "entry", ((0, 1), (2, 3))),
    "chmod": Syscall(90, None, "metadata", _PATH),
    "fchmod": Syscall(91, 52, "metadata", _DESCRIPTOR),
    "fchmodat": Syscall(268, 53, "metadata", _PATH_AT),
    "fchmodat2": Syscall(452, 452, "metadata", _PATH_AT),
    "chown": Syscall(92, None, "metadata", _PATH),
    "fchown": Syscall(93, 55, "metadata", _DESCRIPTOR),
    "lchown": Syscall(94, None, "metadata", _PATH),
    "fchownat": Syscall(260, 54, "metadata", _PATH_AT),
    "utime": Syscall(132, None, "metadata", _PATH),
    "utimes": Syscall(235, None, "metadata", _PATH),
    "futimesat": Syscall(261, None, "metadata", _PATH_AT),
    "utimensat": Syscall(280, 88, "metadata", _PATH_AT),
    "setxattr": Syscall(188, 5, "metadata", _PATH),
    "lsetxattr": Syscall(189, 6, "metadata", _PATH),
    "fsetxattr": Syscall(190, 7, "metadata", _DESCRIPTOR),
    "setxattrat": Syscall(463, 463, "metadata", _PATH_AT),
    "removexattr": Syscall(197, 14, "metadata", _PATH),
    "lremovexattr": Syscall(198, 15, "metadata", _PATH),
    "fremovexattr": Syscall(199, 16, "metadata", _DESCRIPTOR),
    "removexattrat": Syscall(466, 466, "metadata", _PATH_AT),
    "file_setattr": Syscall(469, 469, "metadata", _PATH_AT),
    "connect": Syscall(42, 203, "address", argument=1),
    "sendto": Syscall(44, 206, "address", argument=4),
    "sendmsg": Syscall(46, 211, "message"),
    "sendmmsg": Syscall(307, 269, "messages"),
    # Other ways to do the same. Programs fall back from them, since older kernels lack them.
    "openat2": Syscall(437, 437, "unsupported"),
    "io_uring_setup": Syscall(425, 425, "unsupported"),
}
_NETWORK_KINDS = ("address", "message", "messages")
_ARCHITECTURES = {"x86_64": (0xC000003E, 317), "aarch64": (0xC00000B7, 277)}  # (audit code, `seccomp` number)
_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_LOAD, _JUMP_IF_EQUAL, _JUMP_IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _NOTIFY, _NOT_IMPLEMENTED = 0x7FFF0000, 0x7FC00000, 0x00050000 | errno.ENOSYS
_NUMBER_AT, _ARCHITECTURE_AT, _ARGUMENTS_AT = 0, 4, 16
_SET_FILTER = 1
_NEW_LISTENER = 8
_UNINTERRUPTED = 32  # from Linux 5.19: a signal does not make a call fail while the supervisor judges it

Instruction = tuple[int, int, int, int]  # BPF: opcode, jump if true, jump if false, operand


def watched_syscalls(allows_network: bool) -> dict[int, Syscall]:
    """The system calls to intercept, by their numbers on this machine."""
    machine = platform.machine()
    if machine not in _ARCHITECTURES:
        raise OSError(errno.ENOTSUP, f"the system calls of {machine} are not known")
    wanted = [each for each in _SYSCALLS.values() if not (allows_network and each.kind in _NETWORK_KINDS)]
    return {number: each for each in wanted if (number := getattr(each, machine)) is not None}


def install(syscalls: dict[int, Syscall]) -> int:
    """Install the filter. Returns the descriptor on which the supervisor is notified of each call."""
    architecture, seccomp = _ARCHITECTURES[platform.machine()]
    program = [(_LOAD, 0, 0, _ARCHITECTURE_AT), (_JUMP_IF_EQUAL, 1, 0, architecture), (_RETURN, 0, 0, _NOT_IMPLEMENTED)]
    program.append((_LOAD, 0, 0, _NUMBER_AT))
    for number, syscall in syscalls.items():
        decision = _decision(syscall)
        program += [(_JUMP_IF_EQUAL, 0, len(decision), number), *decision]
    program.append((_RETURN, 0, 0, _ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    try:
        return libc.call("syscall", seccomp, _SET_FILTER, _NEW_LISTENER | _UNINTERRUPTED, header)
    except OSError:
        return libc.call("syscall", seccomp, _SET_FILTER, _NEW_LISTENER, header, what="installing a seccomp filter")


def _decision(syscall: Syscall) -> list[Instruction]:
    """The BPF instructions for one system call.

    Reading a file and sending on a connected socket are never intercepted.
    """
    if syscall.kind == "unsupported":
        return [(_RETURN, 0, 0, _NOT_IMPLEMENTED)]
    if syscall.argument is None:
        return [(_RETURN, 0, 0, _NOTIFY)]
    index, bits = (syscall.argument, _WRITE_FLAGS) if syscall.kind == "open" else (syscall.argument + 1, 0xFFFFFFFF)
    test = [(_LOAD, 0, 0, _ARGUMENTS_AT + 8 * index), (_JUMP_IF_ANY_BIT, 0, 1, bits)]  # an address's length follows it
    return [*test, (_RETURN, 0, 0, _NOTIFY), (_RETURN, 0, 0, _ALLOW)]
