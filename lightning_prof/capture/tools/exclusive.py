"""Only one torch profiler can run in a process: a second one raises or crashes. So ours yields to the user's."""

from __future__ import annotations

import functools
import gc
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import profiler, profiler_legacy  # noqa: F401  # so that its entry point can be found

from lightning_prof import native, signals, torch_private
from lightning_prof.capture.tools.tool import Unavailable
from lightning_prof.patching import Function, Patches

YIELDED_REASON = "it stands back for another torch profiler."
# Each of torch's profilers, emit_nvtx and emit_itt included, calls one of these before it starts.
ENTRY_POINTS = (torch_private.PREPARE_PROFILER, torch_private.ON_PROFILER_START, torch_private.ENABLE_LEGACY_PROFILER)
_HANDOVER_TIMEOUT_S = 5.0


def refuse_second_profiler() -> None:
    if missing := [entry_point.path for entry_point in ENTRY_POINTS[:2] if entry_point.find() is None]:
        raise Unavailable(f"this torch has no {missing[0]}, so a profiler of your own could not be given way to.")
    if _is_any_enabled() or _is_any_warming_up():
        raise Unavailable("another torch profiler is running, and a second one would crash the process.")


def _is_any_enabled() -> bool:
    return bool(torch_private.IS_PROFILING_THIS_THREAD() or torch_private.IS_PROFILING_ANY_THREAD.find())


def _is_any_warming_up() -> bool:
    """Whether a profiler is in its warm-up. It has claimed the backend but sets no flag, so look for its object."""
    return any(
        type(each) is profiler.profile
        and getattr(each, "entered", False)
        and getattr(each, "kineto_results", 0) is None
        for each in gc.get_referrers(profiler.profile)
    )


class ProfilerHandover:
    """Calls `stop_ours` before another torch profiler starts, until it is closed.

    A profiler can be stopped only on its own thread. So another thread waits for that one to reach `yield_if_asked`.
    """

    def __init__(self, stop_ours: Callable[[], None]) -> None:
        self.was_preempted = False  # another thread gave up waiting, and our events are not safe to read
        self._stop_ours = stop_ours
        self._thread = native.get_ident()
        self._is_asked = False
        self._closed = native.Event()
        self._patches = Patches()
        for entry_point in ENTRY_POINTS:
            if entry_point.find() is not None:
                self._patches.function(sys.modules[entry_point.module], entry_point.path, self._around_entry_point)

    def yield_if_asked(self) -> None:
        if self._is_asked and native.get_ident() == self._thread:
            self._is_asked = False
            with signals.suppress(Exception):  # this may be inside the user's call; the result shows what is missing
                self._stop_ours()

    def close(self) -> None:
        """Remove the patches and release any waiting thread. Call it after our profiler has stopped."""
        self._patches.remove()
        self._closed.set()

    def _around_entry_point(self, enter: Function) -> Function:
        def after_ours(*args: Any, **kwargs: Any) -> Any:
            self._is_asked = True
            if native.get_ident() == self._thread:
                self.yield_if_asked()
            elif not self.was_preempted and not self._closed.wait(_HANDOVER_TIMEOUT_S):
                self.was_preempted = True
                if enter.__name__ == torch_private.PREPARE_PROFILER.path:
                    return _take_backend(functools.partial(enter, *args, **kwargs), *args[:2])
            return enter(*args, **kwargs)

        return after_ours


def _take_backend(prepare: Function, config: Any, activities: Any) -> Any:
    """Call `prepare` while another thread's profiler is running.

    Older torch first stops the running profiler, and raises unless this thread has one. So one is enabled here.
    """
    try:
        return prepare()
    except RuntimeError as error:
        if "when it's not running" not in str(error):
            raise
        torch_private.ENABLE_PROFILER(config, activities)
        return prepare()


def stop_and_clean_up(profile: torch.profiler.profile) -> None:
    """Stop a profiler, and clear torch's global state even if that fails.

    If torch cannot sort its events, it has stopped but leaves its flag set, and no later capture could open.
    """
    try:
        profile.stop()
    except RuntimeError:
        if not torch_private.IS_PROFILING_THIS_THREAD():
            torch_private.ON_PROFILER_STOP()
            vars(profile.profiler)["entered"] = False  # else it would look like one in its warm-up
        raise


def discard_preempted(profile: torch.profiler.profile) -> None:
    """Dispose of our profiler after a profiler on another thread has taken the backend.

    Stopping ours while the other runs would crash the other, and stopping ours afterwards would crash ours, unless it
    has claimed the backend again. So recording is disabled, and ours is stopped now if that is safe, or else when this
    thread next starts a profiler.
    """

    def stop_if_safe() -> None:
        if torch_private.IS_PROFILING_ANY_THREAD.find():  # the other's stop clears this
            return
        waiting.close()
        torch_private.ENABLE_RECORD_FUNCTION(True)
        with signals.suppress(RuntimeError):  # in older torch, claiming the backend has stopped it already
            torch_private.PREPARE_TRACE.of(profile.profiler)()
            profile.stop()

    torch_private.ENABLE_RECORD_FUNCTION(False)
    waiting = ProfilerHandover(stop_if_safe)
    waiting.was_preempted = True  # other threads have nothing to wait for
    stop_if_safe()
