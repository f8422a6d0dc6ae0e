"""AdvancedProfiler's observer: one cProfile profile for each action, over a whole stage."""

from __future__ import annotations

import cProfile
import functools
from typing import Any

from lightning_prof.actions import Action
from lightning_prof.capture.tools import pstats_data, python_slot
from lightning_prof.faults import Faults
from lightning_prof.recording.observer import Hooks, Observer


class ByAction(Observer):
    """Profiles the innermost open action. Python allows one profiler, so the enclosing action's is paused meanwhile."""

    name = "cProfile by action"

    def __init__(self, faults: Faults) -> None:
        self.profiles: dict[str, cProfile.Profile] = {}
        self._faults = faults
        self._slot = python_slot.PythonSlot()
        self._open: list[cProfile.Profile] = []
        self._suspended = False

    def watch(self, action: Action) -> Hooks | None:
        if action.is_profiler_overhead:
            return None
        return functools.partial(self._started, action.name), self._stopped

    def _started(self, name: str) -> cProfile.Profile:
        self._slot.disable()
        if name not in self.profiles:
            self.profiles[name] = cProfile.Profile()
        self._open.append(self.profiles[name])
        self._resume_innermost()
        return self.profiles[name]

    def _stopped(self, profile: cProfile.Profile) -> None:
        self._slot.disable()
        if profile in self._open:
            from_the_end = self._open[::-1].index(profile)
            del self._open[-1 - from_the_end]
        self._resume_innermost()

    def on_tool_change(self, tool: Observer | None) -> None:
        self.suspend(tool is not None and tool.profiles_python)

    def suspend(self, suspended: bool) -> None:
        self._suspended = suspended
        self._slot.disable()
        self._resume_innermost()

    def close(self) -> None:
        self._open.clear()
        self.suspend(True)

    forked = close

    def _resume_innermost(self) -> None:
        if self._suspended or not self._open:
            self._slot.close()
        elif other := python_slot.current_profiler():
            self._faults.warn(
                f"AdvancedProfiler stands back while another profiler ({other}) runs: Python has room for one.",
                self.name,
            )
        else:
            self._slot.enable(self._open[-1])

    def stats(self) -> dict[str, Any]:
        """A `pstats.Stats` for each action that recorded calls."""
        found = {name: pstats_data.stats_of(profile) for name, profile in list(self.profiles.items())}
        return {name: stats for name, stats in found.items() if stats.stats}
