"""A Capture within one stage, and one opening of it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from lightning_prof.capture.spec import Capture
from lightning_prof.capture.tools.tool import Tool
from lightning_prof.capture.triggers import Trigger, trigger_for


class Export(NamedTuple):
    """A copy of one of a tool's files, outside the run folder. A file that the tool did not make is passed over."""

    file: Path
    folder: str  # a path or a URL; opening a store can block, so that is left to whoever copies
    name: str


class Window:
    """Whoever wants to hear how a window fares overrides the last four methods."""

    request: str | None = None  # the name under which a command waits for it
    is_preset = False  # a profiler's own, for a loop that the stage may not have

    def __init__(self, trigger: Trigger) -> None:
        self.trigger = trigger
        self.capture = trigger.capture
        self.has_opened = False
        self.reserve: Opening | None = None  # a warm-up that is written if the window itself never opens

    @staticmethod
    def of(capture: Capture) -> Window:
        return Window(trigger_for(capture))

    @property
    def is_urgent(self) -> bool:
        """It cuts an open window short: someone is waiting for a request, and a stop cannot come later."""
        return self.request is not None or self.capture.stop_after

    def counted(self, steps: int) -> None:
        """After each captured step."""

    def finished(self, tool: Tool) -> Sequence[Export]:
        """The tool has finished. Returns the copies to make of its files."""
        return ()

    def stored(self) -> None:
        """The files are in the run folder. Called on another thread."""

    def failed(self, why: str) -> None:
        """There will be no capture, or its files were lost. Called on any thread."""


@dataclass(eq=False)
class Opening:
    window: Window
    tool: Tool
    start: int
    opened_s: float
    is_warm_up: bool
    steps: int = 0
    is_over: bool = False  # it has had its steps, and waits to be written
