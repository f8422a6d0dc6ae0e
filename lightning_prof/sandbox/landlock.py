"""Forbid a thread, and all that it starts, to write outside one folder. It needs Linux 5.13 and no privilege."""

from __future__ import annotations

import os
import struct

from lightning_prof.sandbox import libc
from lightning_prof.sandbox.spec import SHARED_MEMORY

_CREATE_RULESET = 444
_ADD_RULE = 445
_RESTRICT_SELF = 446
_ASK_FOR_VERSION = 1
_PATH_BENEATH = 1
_WRITE_FILE = 1 << 1
_REMOVE_FILE = 1 << 5
_MAKE_FILE = 1 << 8
_MAKE_AND_REMOVE = 0b1_1111_1111 << 4  # the rights to create and remove each type of file
_REFER = 1 << 13  # from version 2. Before it, nothing can be moved to another folder
_TRUNCATE = 1 << 14  # from version 3. Before it, the supervisor alone forbids that


def version() -> int:
    return libc.call("syscall", _CREATE_RULESET, None, 0, _ASK_FOR_VERSION, what="asking for Landlock")


def restrict(scratch: str) -> None:
    abi_version = version()
    handled = _WRITE_FILE | _MAKE_AND_REMOVE | _REFER * (abi_version >= 2) | _TRUNCATE * (abi_version >= 3)
    allowed = {
        scratch: handled,
        "/dev": _WRITE_FILE | _TRUNCATE,
        "/proc": _WRITE_FILE | _TRUNCATE,  # CUDA does not start unless it can name its threads there
        SHARED_MEMORY: _MAKE_FILE | _REMOVE_FILE,  # the supervisor guards the files that were there before
    }
    ruleset = libc.call("syscall", _CREATE_RULESET, struct.pack("Q", handled), 8, 0, what="making a Landlock ruleset")
    for path in filter(os.path.isdir, allowed):
        folder = os.open(path, os.O_PATH)
        rule = struct.pack("=Qi", allowed[path] & handled, folder)
        libc.call("syscall", _ADD_RULE, ruleset, _PATH_BENEATH, rule, 0, what="adding a Landlock rule")
        os.close(folder)
    libc.switch_on(libc.PR_SET_NO_NEW_PRIVS)
    libc.call("syscall", _RESTRICT_SELF, ruleset, 0, what="enforcing Landlock")
    os.close(ruleset)
