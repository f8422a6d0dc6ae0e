"""All runs so far, and what they show: a speed-up with its interval, and whether the loss stayed the same."""

from __future__ import annotations

import collections
import math
import statistics
from collections.abc import Callable
from typing import NamedTuple

from lightning_prof.analysis.intervals import t_95
from lightning_prof.analysis.job import Effect
from lightning_prof.tuning.options import Options
from lightning_prof.tuning.records import Measurement

# Two or three runs can agree by chance, so their spread is pooled with that of a quiet machine.
_USUAL_SPREAD = 0.03
_USUAL_FREEDOM = 3
_ROUNDING = 1e-3  # of the first loss, before training has magnified any difference
_OTHER_LOSS = 0.1
_STANDARD_ERRORS = 3


class SpeedUp(NamedTuple):
    value: float
    low: float
    high: float


class LossCheck(NamedTuple):
    difference: float | None = None  # of the mean loss, as a share; None if there is none to compare
    effect: Effect = "none"  # the least that explains it
    problem: str = ""


class Evidence:
    def __init__(self) -> None:
        self._runs: dict[Options, list[Measurement]] = collections.defaultdict(list)

    def add(self, options: Options, measurement: Measurement) -> None:
        self._runs[options].append(measurement)

    def of(self, options: Options) -> list[Measurement]:
        return self._runs.get(options, [])

    def fit_s(self, options: Options) -> float:
        return statistics.geometric_mean(self._fits_s(options))

    def speed_up(self, before: Options, after: Options) -> SpeedUp:
        return self._ratio(self._fits_s, before, after)

    def speed_up_of_updates(self, before: Options, after: Options) -> SpeedUp:
        """For a change that touches only the optimiser's step: the noise of all the rest then hides nothing."""
        whole = self.speed_up(before, after)
        if whole.high < 1 or not self._updates_s(before) or not self._updates_s(after):
            return whole
        share = min(0.99, statistics.geometric_mean(self._updates_s(before)) / self.fit_s(before))
        return SpeedUp(*(1 / (1 - share + share / each) for each in self._ratio(self._updates_s, before, after)))

    def _counted(self, options: Options) -> list[Measurement]:
        """The very first run fills the caches of the disk, so it is left out once there are enough others."""
        runs = self.of(options)
        return runs[1:] if not options and len(runs) > 2 else runs

    def _fits_s(self, options: Options) -> list[float]:
        """torch.compile keeps its work on disk, so each run is charged as much for it as the first paid."""
        alike = [run for other, runs in self._runs.items() if other.compile == options.compile for run in runs]
        compiling_s = max(run.compiling_s for run in alike)
        return [run.fit_s - run.compiling_s + compiling_s for run in self._counted(options)]

    def _updates_s(self, options: Options) -> list[float]:
        return [run.updating_s for run in self._counted(options) if run.updating_s > 0]

    def _ratio(self, times_s: Callable[[Options], list[float]], before: Options, after: Options) -> SpeedUp:
        """The spread is between whole runs, which differ far more than the steps of one run suggest."""
        logs = {options: [math.log(each) for each in times_s(options)] for options in self._runs}
        repeated = [values for values in logs.values() if len(values) > 1]
        freedom = _USUAL_FREEDOM + sum(len(values) - 1 for values in repeated)
        squares = _USUAL_FREEDOM * _USUAL_SPREAD**2 + sum(statistics.pvariance(each) * len(each) for each in repeated)
        error = t_95(freedom) * math.sqrt(squares / freedom * (1 / len(logs[before]) + 1 / len(logs[after])))
        gain = statistics.fmean(logs[before]) - statistics.fmean(logs[after])
        return SpeedUp(math.exp(gain), math.exp(gain - error), math.exp(gain + error))

    def loss_check(self, before: Options, after: Options) -> LossCheck:
        """Update by update, on the same batches."""
        losses = self.of(after)[0].losses
        usual = self.of(before)[0].losses
        if any(old is not None and new is None for old, new in zip(usual, losses, strict=False)):
            return LossCheck(None, "numerics", "the loss is not finite")
        changes = _changes(usual, losses)
        if not changes:
            return LossCheck()
        mean = statistics.fmean(changes)
        error = statistics.pstdev(changes) / math.sqrt(len(changes))
        # What the script does not repeat by itself, as on a GPU or with a generator of its own, is no change's doing.
        repeats = [_changes(self.of(Options())[0].losses, run.losses) for run in self.of(Options())[1:]]
        by_itself = _STANDARD_ERRORS * max((abs(change) for each in repeats for change in each), default=0.0)
        if abs(mean) > max(_OTHER_LOSS, _STANDARD_ERRORS * error, by_itself):
            return LossCheck(mean, "numerics", f"the loss differs by {mean:+.0%}")
        if abs(changes[0]) > max(_ROUNDING, by_itself):
            return LossCheck(mean, "numerics")
        return LossCheck(mean, "rounding" if any(changes) and not by_itself else "none")


def _changes(before: tuple[float | None, ...], after: tuple[float | None, ...]) -> list[float]:
    pairs = [(old, new) for old, new in zip(before, after, strict=False) if old is not None and new is not None]
    size = statistics.fmean(abs(old) for old, _ in pairs) if pairs else 0.0
    return [(new - old) / (size or 1.0) for old, new in pairs]
