"""Let a thread wake on time, even on a core that the training thread is using.

From Linux 6.12 a thread that requests a short time slice preempts others when it wakes. Otherwise the sampler waits
until training sleeps, and the share of the line that sleeps is up to 3 percentage points too high. Older kernels
ignore the request.
"""

import ctypes
import os
import platform
import struct
import sys
from pathlib import Path

_SCHED_SETATTR = {"x86_64": 314, "aarch64": 274}  # Python has no function for it
_TIME_SLICE_NS = 100_000
_SCHED_ATTR = struct.Struct("IIQiIQQQ")  # size, policy, flags, nice, priority, runtime, deadline, period


def request_short_time_slice() -> None:
    call = _SCHED_SETATTR.get(platform.machine())
    if sys.platform != "linux" or call is None or _may_have_seccomp() or os.sched_getscheduler(0) != os.SCHED_OTHER:
        return
    nice = os.getpriority(os.PRIO_PROCESS, 0)
    attributes = _SCHED_ATTR.pack(_SCHED_ATTR.size, os.SCHED_OTHER, 0, nice, 0, _TIME_SLICE_NS, 0, 0)
    ctypes.CDLL(None).syscall(call, 0, attributes, 0)


def _may_have_seccomp() -> bool:
    """Whether a seccomp filter may be active. It could kill the process for a system call that it does not know."""
    status = Path("/proc/self/status")
    return not status.exists() or b"Seccomp:\t0" not in status.read_bytes()
