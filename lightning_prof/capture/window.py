"""`Window`, the state of a Capture within one stage, and `OpenWindow`, one occurrence of it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from lightning_prof.capture.spec import Capture
from lightning_prof.capture.tools.tool import Tool
from lightning_prof.capture.triggers import Trigger, trigger_for


class Export(NamedTuple):
    """A copy to make of a tool's file, outside the run folder. It is skipped if the tool did not write the file."""

    file: Path
    folder: str  # a path or a URL; opening a store can block, so that is left to whoever copies
    name: str


class Window:
    """A scheduled Capture. To follow its progress, override the four `on_` callbacks."""

    request: str | None = None  # the name under which a command waits for it
    is_preset = False  # added by the profiler and not the user, for a loop that the stage may not run

    def __init__(self, trigger: Trigger) -> None:
        self.trigger = trigger
        self.capture = trigger.capture
        self.has_opened = False
        self.fallback: OpenWindow | None = None  # a warm-up that is written if the window itself never opens

    @staticmethod
    def of(capture: Capture) -> Window:
        return Window(trigger_for(capture))

    @property
    def is_urgent(self) -> bool:
        """Whether it ends another open window early: someone is waiting for a request, and a stop cannot be late."""
        return self.request is not None or self.capture.stop_after

    def on_step(self, steps: int) -> None:
        """Called after each captured step, with the number captured so far."""

    def on_finished(self, tool: Tool) -> Sequence[Export]:
        """Called when the tool has finished. Returns the copies to make of its files."""
        return ()

    def on_stored(self) -> None:
        """Called, on another thread, once the files are in the run folder."""

    def on_failed(self, why: str) -> None:
        """Called, on any thread, if there will be no capture or its files were lost."""


@dataclass(eq=False)
class OpenWindow:
    window: Window
    tool: Tool
    start: int
    opened_s: float
    is_warm_up: bool
    steps: int = 0
    is_over: bool = False  # it has had its steps, and waits to be written
