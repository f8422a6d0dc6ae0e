"""From the first batches of a fit: when enough have been timed, and how long a batch and a pass's start take."""

from __future__ import annotations

import statistics
from typing import NamedTuple

_LEAST_UPDATES = 3
_PLENTY_OF_UPDATES = 48
_PLENTY_S = 2.0
_STILL_WARMING = 3  # times the quickest update, as when a second shape is compiled
_MOST_WARMING = 4  # updates
_SHORT_PASS = 8  # times the batches that workers make ahead


class Batch(NamedTuple):
    seconds: float  # from the end of the one before
    starts_a_pass: bool


class Pace:
    """Times whole updates after the first.

    Workers make batches ahead while the model warms up, and rest at the end of a pass. So a short pass is timed
    whole, and in a long one the batches that were made ahead are left out.
    """

    def __init__(self, measure_s: float, workers: int, made_ahead: int, batches_per_pass: float) -> None:
        is_short = batches_per_pass <= _SHORT_PASS * made_ahead
        self._measure_s = measure_s
        self._to_skip = 0 if is_short else made_ahead
        self._least_batches = batches_per_pass if is_short else 2 * workers  # they deliver in bursts
        self.all: list[Batch] = []
        self._update: list[Batch] = []
        self._timed: list[list[Batch]] = []
        self._timed_s = 0.0
        self._timed_batches = 0
        self._warming = 0

    def add(self, batch: Batch, ends_an_update: bool) -> None:
        self.all.append(batch)
        self._update.append(batch)
        if not ends_an_update:
            return
        update = self._update
        self._update = []
        if len(update) == len(self.all):
            return
        if self._to_skip > 0:
            self._to_skip -= len(update)
            return
        self._timed.append(update)
        self._count(update, 1)
        if len(self._timed) == _LEAST_UPDATES and self._is_warming():
            self._warming += 1
            self._count(self._timed.pop(0), -1)

    def lengthen_last(self, seconds: float) -> None:
        """By the wait for a device that was still working on the timed batches."""
        last = self._timed[-1][-1]
        self._timed[-1][-1] = last._replace(seconds=last.seconds + seconds)

    @property
    def has_begun(self) -> bool:
        """Which update is the first to be timed is settled."""
        return len(self._timed) >= _LEAST_UPDATES

    @property
    def has_enough(self) -> bool:
        if self._update or not self.has_begun or self._timed_batches < self._least_batches:
            return False
        has_plenty = len(self._timed) >= _PLENTY_OF_UPDATES and self._timed_s >= _PLENTY_S
        return has_plenty or self._timed_s >= self._measure_s

    @property
    def batch_s(self) -> float:
        batches = self._batches() or self.all
        later_s = [each.seconds for each in batches if not each.starts_a_pass]
        return statistics.fmean(later_s or [each.seconds for each in batches])

    @property
    def pass_start_s(self) -> float | None:
        """What the first batch of a pass takes beyond any other. None if none was timed."""
        first_s = [each.seconds for each in self._batches() if each.starts_a_pass]
        return statistics.fmean(first_s) - self.batch_s if first_s else None

    def _batches(self) -> list[Batch]:
        return [batch for update in self._timed for batch in update]

    def _count(self, update: list[Batch], sign: int) -> None:
        self._timed_s += sign * sum(each.seconds for each in update)
        self._timed_batches += sign * len(update)

    def _is_warming(self) -> bool:
        seconds = [sum(each.seconds for each in update) for update in self._timed]
        return self._warming < _MOST_WARMING and max(seconds[:-1]) > _STILL_WARMING * min(seconds)
