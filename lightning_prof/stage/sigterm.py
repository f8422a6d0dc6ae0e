"""Save and report before SIGTERM ends a job that has no handler for it. The job still dies of that signal.

A Python handler would show in `signal.getsignal`, and would never run while the job is stuck in C. faulthandler's
handler reads the stacks of running threads, and occasionally crashes on them. So the handler is libc's `eventfd_write`:
called with the signal's number, it writes eight bytes to descriptor 15, which is a pipe of ours. It is a one-shot
handler, which the signal resets to the default. A shell reads the pipe and wakes a thread of ours. If the process is
still alive some seconds later, as when C code holds the GIL, the shell repeats the signal.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import ctypes
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable

from lightning_prof import native
from lightning_prof.patching import Function, Patches
from lightning_prof.probes.lines.hiding import hidden_thread
from lightning_prof.stage import sigterm_descriptor

_GRACE_PERIOD_S = 5
_WAKEUP_TIMEOUT_S = 0.5
_SHELL = f"""trap '' TERM INT HUP QUIT USR1 USR2 PIPE; exec 3<&0
{{ [ "$(od -An -N1)" ] && echo && ! timeout -s KILL {_GRACE_PERIOD_S} cat >/dev/null && kill -TERM $0; }} <&3 &"""
_get_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))

_watches: list[SigtermWatch] = []


def can_watch() -> bool:
    """Whether `SigtermWatch` can be used. Not as PID 1 of a container, which ignores signals without a handler."""
    has_libc = sys.platform == "linux" and hasattr(ctypes.CDLL(None), "sysv_signal")
    has_tools = has_libc and shutil.which("timeout") and shutil.which("od")
    is_default = _get_handler(signal.SIGTERM) is None and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    return bool(has_tools) and is_default and os.getpid() != 1 and sigterm_descriptor.reserve()


class SigtermWatch:
    def __init__(self, on_sigterm: Callable[[], object]) -> None:
        """`on_sigterm` runs on a thread of its own when the signal arrives."""
        self._on_sigterm: Callable[[], object] | None = on_sigterm
        self._pid = os.getpid()
        self._is_signalled = native.Event()
        self._is_forking = False
        self._is_shell_alive = True
        shell_stdin, pipe = os.pipe()
        self._wakeup_fd, shell_stdout = os.pipe()
        try:
            streams = {"stdin": shell_stdin, "stdout": shell_stdout, "stderr": subprocess.DEVNULL}
            subprocess.run(["/bin/sh", "-c", _SHELL, str(self._pid)], **streams, cwd="/", check=True)  # type: ignore[call-overload]
            os.set_blocking(pipe, False)
            sigterm_descriptor.point_to(pipe)
        finally:
            os.close(pipe)
            os.close(shell_stdin)
            os.close(shell_stdout)
        self._thread = hidden_thread("SIGTERM", self._wait)
        self._thread.start()
        _set_one_shot_handler(_our_handler())
        _watches.append(self)
        self._patches = Patches()
        self._patches.builtin(_signal, "signal", self._wrap_set_handler)

    def _wrap_set_handler(self, set_handler: Function) -> Function:
        """Wrap `signal.signal` to reinstall our handler when the job restores the default.

        A job may install its own handler for a while, such as around saving a checkpoint.
        """

        def call(number: int, handler: object) -> object:
            before = set_handler(number, handler)
            is_open = self in _watches and self._is_shell_alive and not self._is_signalled.is_set()
            if number == signal.SIGTERM and is_open and _get_handler(number) is None:
                _set_one_shot_handler(_our_handler())
            return before

        return call

    def close(self) -> None:
        """Stop watching. If the signal has already arrived, this never returns."""
        self._patches.remove()
        if self not in _watches:
            return
        _watches.remove(self)
        if _is_ours():
            _set_one_shot_handler(None)
        elif _get_handler(signal.SIGTERM) is not None:  # the job has a handler now, which in C might call ours
            self._on_sigterm = None
            return
        sigterm_descriptor.reserve()
        self._thread.join(_WAKEUP_TIMEOUT_S)
        if self._is_signalled.is_set():
            self._thread.join()

    def _wait(self) -> None:
        with open(self._wakeup_fd, "rb", buffering=0) as wakeup:
            was_signalled = wakeup.read(1)
        if not was_signalled:
            self._is_shell_alive = False
            if self in _watches and _is_ours():  # something has killed the shell, so the signal would be lost
                _set_one_shot_handler(None)
            return
        self._is_signalled.set()
        try:
            if self._on_sigterm is not None:
                self._on_sigterm()
        finally:
            _set_one_shot_handler(None)
            os.kill(self._pid, signal.SIGTERM)
            native.sleep(_GRACE_PERIOD_S)


def _our_handler() -> int | None:
    return ctypes.cast(ctypes.CDLL(None).eventfd_write, ctypes.c_void_p).value


def _is_ours() -> bool:
    return bool(_get_handler(signal.SIGTERM) == _our_handler())


def _set_one_shot_handler(handler: int | None) -> None:
    ctypes.PyDLL(None).sysv_signal(int(signal.SIGTERM), ctypes.c_void_p(handler))


def _before_fork() -> None:
    """Uninstall the handler. A child that is terminated at once would write to the pipe, and so end its parent."""
    if _watches and _is_ours():
        _watches[-1]._is_forking = True
        _set_one_shot_handler(None)


def _after_fork_in_parent() -> None:
    if _watches and _watches[-1]._is_forking:
        _watches[-1]._is_forking = False
        _set_one_shot_handler(_our_handler())


def _after_fork_in_child() -> None:
    if _watches:
        _watches.clear()
        sigterm_descriptor.reserve()


sigterm_descriptor.reserve()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child)
