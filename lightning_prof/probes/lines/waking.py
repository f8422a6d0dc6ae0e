"""Let a thread wake on time, even on a core that the training thread is using.

From Linux 6.12 a thread that asks for short turns cuts in when it wakes. Otherwise the sampler waits until training
sleeps, and the line that sleeps gets up to 3 points too many. Older kernels ignore the request.
"""

import ctypes
import os
import platform
import struct
import sys
from pathlib import Path

_SCHED_SETATTR = {"x86_64": 314, "aarch64": 274}  # Python has no function for it
_TURN_NS = 100_000
_ATTRIBUTES = struct.Struct("IIQiIQQQ")  # size, policy, flags, nice, priority, runtime, deadline, period


def ask_for_short_turns() -> None:
    call = _SCHED_SETATTR.get(platform.machine())
    if sys.platform != "linux" or call is None or _is_sandboxed() or os.sched_getscheduler(0) != os.SCHED_OTHER:
        return
    nice = os.getpriority(os.PRIO_PROCESS, 0)
    attributes = _ATTRIBUTES.pack(_ATTRIBUTES.size, os.SCHED_OTHER, 0, nice, 0, _TURN_NS, 0, 0)
    ctypes.CDLL(None).syscall(call, 0, attributes, 0)


def _is_sandboxed() -> bool:
    """A filter may kill the process for a system call that it does not know."""
    status = Path("/proc/self/status")
    return not status.exists() or b"Seccomp:\t0" not in status.read_bytes()
