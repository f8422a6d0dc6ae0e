"""What the scheduler asks of a tool."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning_prof.recording.observer import Observer
from lightning_prof.store.run import Record

_MODULES = {"torch": "trace", "python": "cprofile", "sample": "sample", "nvtx": "nvtx", "xla": "xla"}


class Unavailable(RuntimeError):
    """A tool cannot run here, or not now."""


class Tool(Observer):
    """One window of one tool. It observes the recorder only between `start` and `stop`.

    When another loop cuts into the window, the tool is stopped and later started again.
    """

    covers_start_and_end = False  # whether it also wants the time before the first step and after the last

    def __init__(self, options: Mapping[str, Any], folder: Path, model: Any) -> None:
        self.options, self.folder, self.model = options, folder, model

    @classmethod
    def check(cls) -> None:
        """Raise Unavailable if the tool cannot run on this machine."""

    def start(self) -> None:
        raise NotImplementedError

    def stop(self, keep: bool) -> None:
        """Unhook everything, also after a `start` that failed. With `keep` false, nobody will ask for the result."""
        raise NotImplementedError

    def finish(self, run_ended: bool) -> tuple[str | None, Record]:
        """Write files into the folder. Returns the name of the main one, and the result for reports."""
        raise NotImplementedError


def tool_class(name: str) -> type[Tool]:
    found: type[Tool] = importlib.import_module(f"lightning_prof.capture.{_MODULES[name]}").TOOL
    return found
