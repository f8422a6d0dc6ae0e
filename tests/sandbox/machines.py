"""Make this process look like one on a stricter machine: `python machines.py KIND... -- COMMAND...`."""

import ctypes
import errno
import os
import platform
import struct
import sys

from lightning_prof.sandbox import libc

UNSHARE, LANDLOCK = {"x86_64": 272, "aarch64": 97}[platform.machine()], 444


def refuse(number, error):
    """As the seccomp profile of a container does."""
    program = [(0x20, 0, 0, 0), (0x15, 0, 1, number), (0x06, 0, 0, 0x50000 | error), (0x06, 0, 0, 0x7FFF0000)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    libc.switch_on(libc.PR_SET_NO_NEW_PRIVS)
    libc.call("prctl", 22, 2, struct.pack("HP", len(program), ctypes.addressof(code)), 0, 0)


def drop_privileges():
    """Root keeps its files, and needs a user namespace like anybody else."""
    if os.geteuid() == 0:
        libc.call("prctl", 24, 21, 0, 0, 0)  # PR_CAPBSET_DROP, CAP_SYS_ADMIN


KINDS = {
    "no-namespaces": lambda: refuse(UNSHARE, errno.EPERM),
    "no-landlock": lambda: refuse(LANDLOCK, errno.ENOSYS),
    "unprivileged": drop_privileges,
}

if __name__ == "__main__":
    end = sys.argv.index("--")
    for kind in sys.argv[1:end]:
        KINDS[kind]()
    os.execv(sys.executable, [sys.executable, *sys.argv[end + 1 :]])
