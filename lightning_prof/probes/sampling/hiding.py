"""Keep a thread of ours out of the user's profile."""

import ctypes
import sys


def hide_from_profilers() -> None:
    """From Python 3.12 cProfile hears all threads on one stack, and would give the user's time to our waits."""
    if sys.version_info >= (3, 12) and sys.implementation.name == "cpython":
        get_state = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))
        ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyThreadState_EnterTracing", ctypes.pythonapi))(get_state())
