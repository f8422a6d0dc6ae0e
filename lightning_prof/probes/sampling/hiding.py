"""Keep the threads of ours out of the user's profile.

From Python 3.12 cProfile hears all threads on one stack, and would give the user's time to our waits. The `with_stack`
of torch 2.6 raises if a thread begins a wait in one trace and ends it in the next (pytorch issue 101632).
"""

import ctypes
import sys
import threading
from collections.abc import Callable


def hidden_thread(name: str, work: Callable[[], object]) -> threading.Thread:
    """A daemon thread, not yet started."""
    return threading.Thread(target=_run_hidden, args=[work], name=f"lightning_prof {name}", daemon=True)


def _run_hidden(work: Callable[[], object]) -> None:
    if sys.implementation.name != "cpython":
        work()
    elif sys.version_info >= (3, 11):
        get_state = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))
        ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyThreadState_EnterTracing", ctypes.pythonapi))(get_state())
        work()
    else:
        _run_inside_a_hook(work)


def _run_inside_a_hook(work: Callable[[], object]) -> None:
    """Python reports nothing of what a profiling hook does. This one is called as this function returns."""

    def hook(*event: object) -> None:
        sys.setprofile(None)
        work()

    sys.setprofile(hook)
