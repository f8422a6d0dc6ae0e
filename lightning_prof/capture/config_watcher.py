"""Keep a scheduler's windows in sync with a capture file, which is read off the hot path."""

from __future__ import annotations

import functools
from collections.abc import Callable

from lightning_prof.capture import parsing
from lightning_prof.capture.config import ConfigFile
from lightning_prof.capture.scheduler import Scheduler
from lightning_prof.capture.spec import Capture, CaptureError
from lightning_prof.capture.tools.tool import Unavailable
from lightning_prof.capture.window import Window
from lightning_prof.faults import Faults

POLL_S = 1.0


class ConfigWatcher:
    """Polls a capture file, and adds or removes the scheduler's windows when it changes.

    Ranks see a change at different steps. So with several ranks, the captures with `stop_after` are agreed on at the
    start and never change.
    """

    def __init__(self, config: ConfigFile, scheduler: Scheduler, faults: Faults, world_size: int) -> None:
        self._config = config
        self._scheduler = scheduler
        self._faults = faults
        self._stops_are_fixed = world_size > 1
        self._windows: dict[Capture, Window] = {}
        self._last_polled: bytes | None = None

    def catch_up(self) -> None:
        """Load changes made to the file since the last stage. It may block, and is called before `begin`."""
        content = self._read()
        if content is not None:
            self._load(content)
        elif self._config.content is None:
            self._faults.warn(f"Cannot read the capture file {self._config.path}. The last good captures stay.")

    def begin(self, agree: Callable[[bytes], bytes]) -> None:
        """Schedule the file's captures. `agree` takes each rank's value and returns the same one on all ranks."""
        config = self._config
        may_raise = not config.used
        captures = config.captures
        if self._stops_are_fixed:
            stops = agree(parsing.to_json(each for each in captures if each.stop_after))
            captures = [each for each in captures if not each.stop_after] + (parsing.parse(stops, config.path) or [])
        for capture in captures:
            self._add(capture, may_raise)
        config.mark_used()

    def poll(self) -> None:
        content = self._read()
        # A half-written file can be valid ("start: 1" of "start: 100"), so wait until two polls read the same.
        is_stable = content == self._last_polled
        self._last_polled = content
        if content is not None and is_stable and self._load(content):
            self._scheduler.post(functools.partial(self._sync_windows, self._config.captures))

    def _read(self) -> bytes | None:
        try:
            return self._config.read()
        except Exception:  # deleted, or being replaced; object stores raise their own kinds
            return None

    def _load(self, content: bytes) -> bool:
        """Parse the file's content if it has changed. Returns whether the captures were updated."""
        config = self._config
        if content == config.content:
            return False
        config.content = content
        try:
            captures = parsing.parse(content, config.path)
        except CaptureError as error:
            self._faults.warn(f"{error} The last good captures stay.")
            return False
        if captures is None:
            return False
        config.accept(captures)
        return True

    def _sync_windows(self, captures: list[Capture]) -> None:
        """A capture that stays in the file keeps its state, so a window that is done does not open again."""
        for capture in [each for each in self._windows if each not in captures]:
            if capture.stop_after and self._stops_are_fixed:
                self._warn_of_stop(f"{capture} stays in force")
            else:
                self._scheduler.remove(self._windows.pop(capture))
        for capture in captures:
            if capture.stop_after and self._stops_are_fixed and capture not in self._windows:
                self._warn_of_stop(f"{capture} is left out")
            else:
                self._add(capture, may_raise=False)

    def _warn_of_stop(self, outcome: str) -> None:
        self._faults.warn(
            f"{self._config.path}: {outcome}. Ranks see a change at different steps, "
            "so changing a stop_after would hang them."
        )

    def _add(self, capture: Capture, may_raise: bool) -> None:
        if capture in self._windows:
            return
        self._windows[capture] = Window.of(capture)
        try:
            self._scheduler.add(self._windows[capture])
        except Unavailable as error:
            if may_raise:
                raise
            self._faults.warn(f"{self._config.path}: {capture} is left out. {error}")
