"""When a window opens and closes."""

from __future__ import annotations

import collections
import statistics
from collections.abc import Callable
from typing import Any

from lightning_prof.capture.spec import Capture
from lightning_prof.probes.training import Training
from lightning_prof.recording.session import NEVER


class Trigger:
    """Decides when a window opens and closes.

    Steps count from 0 in the capture's own loop. Times are seconds from the start of the stage.
    """

    keeps_warm_up = False  # whether a warm-up stands in for the window if the run ends before it

    def __init__(self, capture: Capture) -> None:
        self.capture = capture
        self.next_step = 0  # no need to ask before this step; NEVER if it will not open again

    def opens(self, step: int, now_s: float) -> bool:
        """Whether the window opens at this step. It is asked while none is open, and True always opens it."""
        raise NotImplementedError

    def closes(self, step: int, taken: int, open_s: float) -> bool:
        length = self.capture.length
        duration_s = self.capture.duration_s
        return (length is not None and taken >= length) or (duration_s is not None and open_s >= duration_s)

    def warms_up(self, step: int) -> bool:
        """Whether the tool should run during this step and throw the result away."""
        return False

    def on_ended_early(self) -> None:
        """Called when the open window ends before `closes` has returned True."""

    def on_uncaptured_step(self, wall_s: float) -> None:
        """Called with the time of each step, from `next_step` on, that was not captured."""


class AtBatch(Trigger):
    def __init__(self, capture: Capture) -> None:
        super().__init__(capture)
        self.next_step = capture.start or 0

    def opens(self, step: int, now_s: float) -> bool:
        every = self.capture.every
        if every:
            self.next_step = step + every - (step - self.next_step) % every
        else:
            self.next_step = NEVER
        return True


class AtTime(Trigger):
    def __init__(self, capture: Capture) -> None:
        super().__init__(capture)
        self._due_s = capture.after_s or 0.0

    def opens(self, step: int, now_s: float) -> bool:
        if now_s < self._due_s:
            return False
        if every_s := self.capture.every_s:
            self._due_s = now_s + every_s - (now_s - self._due_s) % every_s
        else:
            self.next_step = NEVER
        return True


class WhenSlow(Trigger):
    """Opens after several slow steps in a row, so that a checkpoint or a hiccup does not use up `max_captures`."""

    IN_A_ROW = 4
    FACTOR = 1.5
    MARGIN_S = 0.005
    MIN_BASELINE = 10
    MAX_BASELINE = 200

    def __init__(self, capture: Capture) -> None:
        super().__init__(capture)
        self.next_step = 2  # the first steps are no baseline
        self._baseline: list[float] = []
        self._threshold_s = float("inf")
        self._recent: collections.deque[float] = collections.deque(maxlen=self.IN_A_ROW)
        self._opened = 0
        self._cooldown_until_s = 0.0

    def on_uncaptured_step(self, wall_s: float) -> None:
        self._recent.append(wall_s)
        if len(self._baseline) < self.MAX_BASELINE and min(self._recent) <= self._threshold_s:
            self._baseline.append(wall_s)
            if len(self._baseline) % self.MIN_BASELINE == 0:
                _, median_s, upper_s = statistics.quantiles(self._baseline)
                self._threshold_s = max(self.FACTOR * upper_s, median_s + self.MARGIN_S)

    def opens(self, step: int, now_s: float) -> bool:
        if (
            len(self._recent) < self.IN_A_ROW
            or min(self._recent) <= self._threshold_s
            or now_s < self._cooldown_until_s
        ):
            return False
        self._recent.clear()
        self._opened += 1
        self._cooldown_until_s = now_s + self.capture.cooldown_s
        if self._opened >= self.capture.max_captures:
            self.next_step = NEVER
        return True


class BySchedule(Trigger):
    """Follows a `torch.profiler.schedule`. That is an opaque function, so it is called at every step."""

    def __init__(self, capture: Capture, schedule: Callable[[int], Any]) -> None:
        super().__init__(capture)
        self._schedule = schedule
        self._skips_cycle = False

    def opens(self, step: int, now_s: float) -> bool:
        if self._skips_cycle:
            self._skips_cycle = not self._ends_cycle(step)
            return False
        return self._records(step)

    def closes(self, step: int, taken: int, open_s: float) -> bool:
        return self._ends_cycle(step)

    def on_ended_early(self) -> None:
        self._skips_cycle = True

    def _records(self, step: int) -> bool:
        return bool(self._schedule(step).name.startswith("RECORD"))

    def _ends_cycle(self, step: int) -> bool:
        return self._schedule(step).name == "RECORD_AND_SAVE" or not self._records(step + 1)

    def warms_up(self, step: int) -> bool:
        return bool(self._schedule(step).name == "WARMUP")


class EarlyBatches(Trigger):
    """PyTorchProfiler's default: batches 2 to 4, or later ones if that is needed to include an optimiser step.

    A loader's length may be unknown, so batches 0 and 1 are traced too, and kept if the run ends that early.
    """

    keeps_warm_up = True
    _WARM_UP = 2

    def __init__(self, capture: Capture, training: Training) -> None:
        super().__init__(capture)
        self._training = training

    def opens(self, step: int, now_s: float) -> bool:
        start = max(self._WARM_UP, self._training.batches_per_update() - 2)
        if step >= start:
            self.next_step = NEVER
        elif step >= self._WARM_UP:
            self.next_step = start
        return step >= start

    def warms_up(self, step: int) -> bool:
        return step < self._WARM_UP


def trigger_for(capture: Capture) -> Trigger:
    if capture.when:
        return WhenSlow(capture)
    if capture.after_s is not None or capture.every_s:
        return AtTime(capture)
    return AtBatch(capture)
