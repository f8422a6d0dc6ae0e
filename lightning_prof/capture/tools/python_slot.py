"""Python has room for one profiler. Ours uses it only while nobody else does, and never switches another's off."""

from __future__ import annotations

import contextlib
import cProfile
import sys
from collections.abc import Callable, Iterator
from typing import Any

from lightning_prof.patching import Function, Patches

GAVE_WAY = "it stands back for another profiler, since Python has room for one."

# Up to Python 3.11, freeing a profile that was never disabled switches off whichever profiler runs then.
_displaced: list[cProfile.Profile] = []


def retainer() -> str | None:
    """Who has the slot that cProfile needs."""
    if sys.version_info >= (3, 12):
        return sys.monitoring.get_tool(sys.monitoring.PROFILER_ID)
    return None if sys.getprofile() is None else type(sys.getprofile()).__name__


@contextlib.contextmanager
def newcomer_kept(ours: object) -> Iterator[None]:
    """Around code that empties the slot without looking who is in it. `ours` is what we had put there."""
    present: Any = sys.getprofile()
    try:
        yield
    finally:
        if present is not ours and sys.getprofile() is None:
            if isinstance(present, cProfile.Profile):
                present.enable()
            elif callable(present):
                sys.setprofile(present)


def before_each_claim(leave: Callable[[], None]) -> Patches:
    """From Python 3.12, `leave` is called when a newcomer asks for the slot, until the patches are removed."""
    patches = Patches()
    if sys.version_info >= (3, 12):

        def around(use_tool_id: Function) -> Function:
            def after_ours(*args: Any, **kwargs: Any) -> Any:
                if args[:1] == (sys.monitoring.PROFILER_ID,):
                    leave()
                return use_tool_id(*args, **kwargs)

            return after_ours

        patches.function(sys.monitoring, "use_tool_id", around)
    return patches


def take_from_torch() -> None:
    """On early releases of Python 3.12, torch's `with_stack` holds the slot too."""
    if sys.version_info >= (3, 12) and retainer() == "PyTorch Profiler":
        sys.monitoring.set_events(sys.monitoring.PROFILER_ID, 0)
        sys.monitoring.free_tool_id(sys.monitoring.PROFILER_ID)


class PythonSlot:
    """Up to Python 3.11 a newcomer simply displaces us. From 3.12 it would raise, so we leave before it asks."""

    def __init__(self) -> None:
        self.was_taken = False  # from us, since the last `enable`
        self._enabled: cProfile.Profile | None = None
        self._patches: Patches | None = None

    def enable(self, profile: cProfile.Profile) -> None:
        """Only while there is no `holder`."""
        if self._patches is None:
            self._patches = before_each_claim(self._give_way)
        _displaced.clear()
        self.was_taken = False
        profile.enable()
        self._enabled = profile

    def disable(self) -> None:
        profile = self._enabled
        self._enabled = None
        if profile is None:
            return
        present: object = sys.getprofile()
        if sys.version_info >= (3, 12) or present is profile:
            profile.disable()
        else:
            self.was_taken = True
            _displaced.append(profile)

    def close(self) -> None:
        self.disable()
        if self._patches is not None:
            self._patches.remove()
            self._patches = None

    def _give_way(self) -> None:
        if self._enabled is not None:
            self.disable()
            self.was_taken = True
