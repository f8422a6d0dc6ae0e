"""Python has one slot for a profiler. Ours uses it only while it is free, and never disables another profiler."""

from __future__ import annotations

import contextlib
import cProfile
import sys
from collections.abc import Callable, Iterator
from typing import Any

from lightning_prof.patching import Function, Patches

YIELDED_REASON = "it stands back for another profiler, since Python has room for one."

# Up to Python 3.11, freeing a profile that was never disabled switches off whichever profiler runs then.
_displaced: list[cProfile.Profile] = []


def current_profiler() -> str | None:
    """The name of the profiler that occupies the slot which cProfile needs, or None if it is free."""
    if sys.version_info >= (3, 12):
        return sys.monitoring.get_tool(sys.monitoring.PROFILER_ID)
    return None if sys.getprofile() is None else type(sys.getprofile()).__name__


@contextlib.contextmanager
def preserving_other_profiler(ours: object) -> Iterator[None]:
    """Restore another profiler after a block that clears the slot unconditionally. `ours` is our own hook."""
    current: Any = sys.getprofile()
    try:
        yield
    finally:
        if current is not ours and sys.getprofile() is None:
            if isinstance(current, cProfile.Profile):
                current.enable()
            elif callable(current):
                sys.setprofile(current)


def before_each_claim(on_claim: Callable[[], None]) -> Patches:
    """From Python 3.12, call `on_claim` before any profiler claims the slot, until the patches are removed."""
    patches = Patches()
    if sys.version_info >= (3, 12):

        def around(use_tool_id: Function) -> Function:
            def after_ours(*args: Any, **kwargs: Any) -> Any:
                if args[:1] == (sys.monitoring.PROFILER_ID,):
                    on_claim()
                return use_tool_id(*args, **kwargs)

            return after_ours

        patches.function(sys.monitoring, "use_tool_id", around)
    return patches


def release_torch_slot() -> None:
    """Free the slot if torch's `with_stack` holds it, as it does on early releases of Python 3.12."""
    if sys.version_info >= (3, 12) and current_profiler() == "PyTorch Profiler":
        sys.monitoring.set_events(sys.monitoring.PROFILER_ID, 0)
        sys.monitoring.free_tool_id(sys.monitoring.PROFILER_ID)


class PythonSlot:
    """Runs a cProfile profile, and yields to any other profiler that starts.

    Up to Python 3.11 the other simply displaces ours. From 3.12 it would raise, so ours is disabled first.
    """

    def __init__(self) -> None:
        self.was_taken = False  # by another profiler, since the last `enable`
        self._enabled: cProfile.Profile | None = None
        self._patches: Patches | None = None

    def enable(self, profile: cProfile.Profile) -> None:
        """Enable the profile. Call it only while `current_profiler()` is None."""
        if self._patches is None:
            self._patches = before_each_claim(self._yield_to_other)
        _displaced.clear()
        self.was_taken = False
        profile.enable()
        self._enabled = profile

    def disable(self) -> None:
        profile = self._enabled
        self._enabled = None
        if profile is None:
            return
        current: object = sys.getprofile()
        if sys.version_info >= (3, 12) or current is profile:
            profile.disable()
        else:
            self.was_taken = True
            _displaced.append(profile)

    def close(self) -> None:
        self.disable()
        if self._patches is not None:
            self._patches.remove()
            self._patches = None

    def _yield_to_other(self) -> None:
        if self._enabled is not None:
            self.disable()
            self.was_taken = True
