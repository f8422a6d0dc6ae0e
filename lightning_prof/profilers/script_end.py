"""Find out which exception ended a script, after it has ended. This is imported before the script's first line."""

from __future__ import annotations

import ctypes
import gc
import sys
import traceback
import types
from typing import Any, NoReturn

from lightning_prof import signals
from lightning_prof.patching import Patches

_CHILD_ENTRY_POINT = "_bootstrap"  # the function in which multiprocessing runs a child


def make_exits_visible() -> None:
    """Make `sys.exit` create an exception object. Before Python 3.12 it only does so if something catches it."""
    if sys.version_info < (3, 12) and isinstance(sys.exit, types.BuiltinFunctionType):
        Patches().builtin(sys, "exit", lambda _: _exit)


def _exit(status: object = None, /) -> NoReturn:
    error = SystemExit(*(status if isinstance(status, tuple) else () if status is None else (status,)))
    if handler := signals.running_handler():  # the traceback must show that a signal handler raised it
        error.__traceback__ = types.TracebackType(None, handler, handler.f_lasti, handler.f_lineno)
    raise error


class ScriptEnd:
    """Finds the exception that ended a script, even a SystemExit.

    Python keeps any other in `sys.last_value`, and has no hook for SystemExit. But it reads that exception's `code`
    when no frame is left. So until `close`, a property replaces `SystemExit.code`.
    """

    def __init__(self) -> None:
        make_exits_visible()
        self._earlier_error = getattr(sys, "last_value", None)
        self._exit: SystemExit | None = None
        self._code = vars(SystemExit)["code"]
        self._watching = property(self._read_code, self._code.__set__, self._code.__delete__)
        _set_code_attribute(self._watching)

    def error(self) -> BaseException | None:
        """The exception that ended the script, notebook cell or multiprocessing child. Call it after that end."""
        if self._exit is not None:
            return self._exit
        for frame, _ in traceback.walk_stack(None):
            is_a_child = frame.f_code.co_name == _CHILD_ENTRY_POINT and "multiprocessing" in frame.f_code.co_filename
            if is_a_child and (status := frame.f_locals.get("exitcode")):
                return SystemExit(status)
        error = getattr(sys, "last_value", None)
        return None if error is self._earlier_error else error

    def close(self) -> None:
        self._exit = self._earlier_error = None
        if vars(SystemExit)["code"] is self._watching:
            _set_code_attribute(self._code)

    def _read_code(self, error: SystemExit) -> Any:
        reader = sys._getframe().f_back
        if reader is None or reader.f_code.co_name == _CHILD_ENTRY_POINT:
            self._exit = error
        return self._code.__get__(error)


def _set_code_attribute(descriptor: object) -> None:
    gc.get_referents(vars(SystemExit))[0]["code"] = descriptor
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(SystemExit))
