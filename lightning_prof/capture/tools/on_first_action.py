"""The trace of a PyTorchProfiler used without a Trainer. There are no steps, so it starts at the first action."""

from __future__ import annotations

import functools
import shutil
import tempfile
from pathlib import Path
from typing import Any

from lightning_prof.actions import Action
from lightning_prof.capture.tools.tool import Options
from lightning_prof.capture.tools.trace import Trace
from lightning_prof.faults import Faults
from lightning_prof.recording.observer import Hooks, Observer


class OnFirstAction(Observer):
    name = "The torch capture"

    def __init__(self, options: Options, faults: Faults) -> None:
        self._options = options
        self._faults = faults
        self._trace: Trace | None = None
        self._depth = 0

    def watch(self, action: Action) -> Hooks | None:
        if not action.is_user_defined:
            return None
        return functools.partial(self._started, action), self._stopped

    def _started(self, action: Action) -> Any:
        if self._trace is None:
            self._trace = Trace(self._options, Path(tempfile.mkdtemp(prefix="lightning-prof-")), None)
            self._trace.start()
        self._depth += 1
        open_range, close_range = self._trace.watch(action)
        return functools.partial(close_range, open_range())

    def _stopped(self, close_range: Any) -> None:
        close_range()
        self._depth -= 1
        if self._trace is None or self._depth:
            return
        self._trace.check_limits()  # an outermost action stands in for a step
        if self._trace.ended_early:
            self._faults.warn(f"{self.name} ends early: {self._trace.ended_early}", self.name)

    def take(self, keep: bool = True) -> Trace | None:
        """Stop tracing. The caller gets the tool with its folder; a later action starts a new one."""
        trace = self._trace
        self._trace = None
        if trace is not None:
            trace.stop(keep)
        return trace

    def close(self) -> None:
        if (trace := self.take(keep=False)) is not None:
            shutil.rmtree(trace.folder, ignore_errors=True)
