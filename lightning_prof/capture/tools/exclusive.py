"""A process has room for one torch profiler: a second one raises, or crashes it. Ours keeps out of the user's way."""

from __future__ import annotations

import functools
import gc
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import profiler, profiler_legacy  # noqa: F401  # so that its entrance can be found

from lightning_prof import native, signals, torch_private
from lightning_prof.capture.tools.tool import Unavailable
from lightning_prof.patching import Function, Patches

GAVE_WAY = "it stands back for another torch profiler."
# Each of torch's profilers, emit_nvtx and emit_itt included, calls one of these before it starts.
ENTRANCES = (torch_private.PREPARE_PROFILER, torch_private.ON_PROFILER_START, torch_private.ENABLE_LEGACY_PROFILER)
_LONGEST_WAIT_S = 5.0


def refuse_second_profiler() -> None:
    if missing := [entrance.path for entrance in ENTRANCES[:2] if entrance.find() is None]:
        raise Unavailable(f"this torch has no {missing[0]}, so a profiler of your own could not be given way to.")
    if _is_any_enabled() or _is_any_warming_up():
        raise Unavailable("another torch profiler is running, and a second one would crash the process.")


def _is_any_enabled() -> bool:
    return bool(torch_private.IS_PROFILING_THIS_THREAD() or torch_private.IS_PROFILING_ANY_THREAD.find())


def _is_any_warming_up() -> bool:
    """Such a one has claimed the backend and shows no flag, so only its object gives it away."""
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
        self.was_overrun = False  # another thread could wait no longer, and our events are not safe to read
        self._stop_ours = stop_ours
        self._thread = native.get_ident()
        self._is_asked = False
        self._closed = native.Event()
        self._patches = Patches()
        for entrance in ENTRANCES:
            if entrance.find() is not None:
                self._patches.function(sys.modules[entrance.module], entrance.path, self._around_entrance)

    def yield_if_asked(self) -> None:
        if self._is_asked and native.get_ident() == self._thread:
            self._is_asked = False
            with signals.suppress(Exception):  # this may be inside the user's call; the result shows what is missing
                self._stop_ours()

    def close(self) -> None:
        """After our profiler has stopped."""
        self._patches.remove()
        self._closed.set()

    def _around_entrance(self, enter: Function) -> Function:
        def after_ours(*args: Any, **kwargs: Any) -> Any:
            self._is_asked = True
            if native.get_ident() == self._thread:
                self.yield_if_asked()
            elif not self.was_overrun and not self._closed.wait(_LONGEST_WAIT_S):
                self.was_overrun = True
                if enter.__name__ == torch_private.PREPARE_PROFILER.path:
                    return _take_backend(functools.partial(enter, *args, **kwargs), *args[:2])
            return enter(*args, **kwargs)

        return after_ours


def _take_backend(prepare: Function, config: Any, activities: Any) -> Any:
    """Older torch first stops the running profiler, and raises unless this thread has one. So it is given one."""
    try:
        return prepare()
    except RuntimeError as error:
        if "when it's not running" not in str(error):
            raise
        torch_private.ENABLE_PROFILER(config, activities)
        return prepare()


def stop_for_good(profile: torch.profiler.profile) -> None:
    """If torch cannot sort its events, it has stopped but leaves its flag up, and no later capture could open."""
    try:
        profile.stop()
    except RuntimeError:
        if not torch_private.IS_PROFILING_THIS_THREAD():
            torch_private.ON_PROFILER_STOP()
            vars(profile.profiler)["entered"] = False  # else it would pass for one that warms up
        raise


def discard_overrun(profile: torch.profiler.profile) -> None:
    """Get rid of a profiler whose backend another thread's has taken.

    Stopping it while the other runs would crash that one, and stopping it afterwards would crash it, unless it has
    claimed the backend again. So it goes deaf, and is stopped now or else when this thread next starts a profiler.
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
    waiting.was_overrun = True  # other threads have nothing to wait for
    stop_if_safe()
