"""Calls into the C library that `os` lacks."""

from __future__ import annotations

import ctypes
import os
from typing import Any

_libc = ctypes.CDLL(None, use_errno=True)
PR_SET_CHILD_SUBREAPER = 36
PR_SET_NO_NEW_PRIVS = 38


def call(function: str, *arguments: Any, what: str = "") -> int:
    """Call a libc function. On failure it raises OSError, whose message begins with `what` or the function's name."""
    result: int = getattr(_libc, function)(*map(_for_c, arguments))
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{what or function}: {os.strerror(number)}")
    return result


def switch_on(option: int) -> None:
    """Set a `prctl` option to 1."""
    call("prctl", option, 1, 0, 0, 0)


def _for_c(value: Any) -> Any:
    if isinstance(value, str):
        return os.fsencode(value)
    return ctypes.c_long(value) if isinstance(value, int) else value
