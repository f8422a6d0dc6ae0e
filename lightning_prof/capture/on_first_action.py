"""A torch trace with no steps to schedule by: PyTorchProfiler used alone traces from its first action on."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning_prof.actions import Action
from lightning_prof.capture.trace import Trace
from lightning_prof.recording.observer import Hooks, Observer


class OnFirstAction(Observer):
    name = "The torch capture"

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = options
        self._trace: Trace | None = None

    def watch(self, action: Action) -> Hooks | None:
        def started() -> Any:
            if self._trace is None:
                self._trace = Trace(self._options, Path(tempfile.mkdtemp(prefix="lightning-prof-")), None)
                self._trace.start()
            begin, end = self._trace.watch(action)
            return end, begin()

        return (started, lambda opened: opened[0](opened[1])) if action.is_users else None

    def take(self) -> Trace | None:
        """Stop tracing. The caller gets the tool with its folder; a later action starts a new one."""
        trace, self._trace = self._trace, None
        if trace is not None:
            trace.stop(keep=True)
        return trace

    def close(self) -> None:
        trace, self._trace = self._trace, None
        if trace is not None:
            trace.stop(keep=False)
            shutil.rmtree(trace.folder, ignore_errors=True)
