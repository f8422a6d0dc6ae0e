"""Hold file descriptor 15, which the SIGTERM handler of `sigterm.py` writes to.

A job soon opens that many files, so this is imported before the script's first line under `run`, and else with the
profiler. A descriptor that the job has already is never taken from it.
"""

import os
import sys

from lightning_prof import signals

NUMBER = 15  # SIGTERM's signal number

_held: list[os.stat_result] = []


def is_held() -> bool:
    """Whether descriptor 15 is still ours. The job may have closed all descriptors, as a daemon does, and reused it."""
    with signals.suppress(OSError):
        return any(os.path.samestat(each, os.fstat(NUMBER)) for each in _held)
    return False


def reserve() -> bool:
    """Close what the descriptor points to and keep its number. Returns False if the number is the job's."""
    if sys.platform != "linux":
        return False
    import fcntl

    with signals.suppress(OSError), open(os.memfd_create("lightning-prof"), "rb") as placeholder:
        if is_held():
            point_to(placeholder.fileno())
        elif (free := fcntl.fcntl(placeholder, fcntl.F_DUPFD_CLOEXEC, NUMBER)) == NUMBER:
            _held[:] = [os.fstat(NUMBER)]
        else:
            os.close(free)
    return is_held()


def point_to(descriptor: int) -> None:
    """Make descriptor 15 a duplicate of `descriptor`. Call it only while `is_held()`."""
    os.dup2(descriptor, NUMBER, inheritable=False)
    _held[:] = [os.fstat(NUMBER)]
