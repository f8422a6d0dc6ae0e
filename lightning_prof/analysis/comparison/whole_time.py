"""All the time that two sides take for the same work: their steady steps, and the rest."""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from lightning_prof.analysis.comparison.sides import RUNS_THAT_SHOW_NOISE, Side
from lightning_prof.analysis.comparison.speed_up import difference_error
from lightning_prof.analysis.intervals import Estimate

# What two runs of one job may differ by beside their steady steps, as through a cold disk.
_NOISE_SHARE = 0.25
_MIN_NOISE_S = 0.5


class _Times(NamedTuple):
    steady: Estimate
    between_s: float
    once_s: float


class WholeTime:
    """Each side's time for the work that A did. What B pays per step or epoch is scaled to that, and not its start."""

    def __init__(self, a: Side, b: Side, b_scale: float) -> None:
        self._scaled = ((a, 1.0), (b, b_scale))
        times_a, times_b = (_times(side, scale) for side, scale in self._scaled)
        if _recurring_s(times_b) > _recurring_s(times_a):
            # A quicker start, as with warm caches, makes up for nothing that a longer run would pay again.
            gained_s = max(0.0, fmean(each.once_s for each in times_a) - fmean(each.once_s for each in times_b))
            times_b = [each._replace(once_s=each.once_s + gained_s) for each in times_b]
        rests_a, rests_b = ([max(0.0, each.between_s + each.once_s) for each in times] for times in (times_a, times_b))
        self.noise_s = _noise_s(rests_a, rests_b)
        self.rest_change_s = fmean(rests_b) - fmean(rests_a)
        self.a = self._totals(times_a, rests_a)
        self.b = self._totals(times_b, rests_b)

    def change_by_action_s(self) -> dict[str, float]:
        changes_s: dict[str, float] = collections.defaultdict(float)
        for sign, (side, scale) in zip((-1, 1), self._scaled, strict=True):
            for run in side.runs:
                for label, seconds in run.totals_s.items():
                    changes_s[label] += sign * seconds * scale / len(side.runs)
        return changes_s

    def _totals(self, times: list[_Times], rests_s: list[float]) -> list[Estimate]:
        return [
            Estimate(each.steady.value + rest_s, math.hypot(each.steady.error, self.noise_s / 2))
            for each, rest_s in zip(times, rests_s, strict=True)
        ]


def _times(side: Side, scale: float) -> list[_Times]:
    steps = scale * side.steps
    return [
        _Times(Estimate(run.step.value * steps, run.step.error * steps), run.between_s * steps / run.steps, run.once_s)
        for run in side.runs
    ]


def _recurring_s(times: Sequence[_Times]) -> float:
    return fmean(each.steady.value + each.between_s for each in times)


def _noise_s(a: list[float], b: list[float]) -> float:
    if len(a) + len(b) < RUNS_THAT_SHOW_NOISE:
        return max(_MIN_NOISE_S, _NOISE_SHARE * min(fmean(a), fmean(b)))
    return max(_MIN_NOISE_S, difference_error(a, b))
