"""Hide our background threads from cProfile and torch.profiler.

From Python 3.12 cProfile records all threads on one stack, and would give the user's time to our waits. The
`with_stack` of torch 2.6 raises if a thread begins a wait in one trace and ends it in the next (pytorch issue
101632).
"""

import ctypes
import functools
import sys
from collections.abc import Callable

from lightning_prof import native


def hidden_thread(name: str, work: Callable[[], object]) -> native.Thread:
    """A thread, not yet started, for which Python calls no profiling or tracing hook."""
    return native.Thread(name, functools.partial(_run_hidden, work))


def _run_hidden(work: Callable[[], object]) -> None:
    if sys.implementation.name != "cpython":
        work()
    elif sys.version_info >= (3, 11):
        get_state = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))
        ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyThreadState_EnterTracing", ctypes.pythonapi))(get_state())
        work()
    else:
        _run_inside_profile_hook(work)


def _run_inside_profile_hook(work: Callable[[], object]) -> None:
    """Run `work` inside a profiling hook, where Python reports no events. The hook fires as this function returns."""

    def hook(*event: object) -> None:
        sys.setprofile(None)
        work()

    sys.setprofile(hook)
