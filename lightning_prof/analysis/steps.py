"""One loop's steps: warm-up apart from the steady state, and their statistics."""

from __future__ import annotations

import functools

import numpy as np
from msgspec import Struct

from lightning_prof.actions import LOOPS
from lightning_prof.store.format import CAPTURED
from lightning_prof.store.run_data import RankData
from lightning_prof.store.table import Array

_MOST_WARM_UP = 50
_STILL_WARMING = 1.5  # times the median
_MOST_COLUMNS = 200


def quantile(values: Array, weights: Array, share: float) -> float:
    if (weights == 1).all():
        return float(np.quantile(values, share))
    order = np.argsort(values)
    return float(values[order][np.searchsorted(np.cumsum(weights[order]), share * weights.sum())])


class StepFigures(Struct):
    count: int = 0
    median_s: float | None = None
    p99_s: float | None = None
    mean_s: float | None = None
    steps_per_s: float | None = None
    samples_per_s: float | None = None
    samples: int | None = None
    steady: bool = False
    warm_up_steps: int = 0
    warm_up_s: float = 0.0
    captured_steps: int = 0
    one_in: int = 1


class Steps:
    """The rows are a sample once a loop has many steps; `weights` says how many steps each stands for."""

    def __init__(self, part: RankData, loop: str) -> None:
        table, weights = part.sample("steps")
        mine = table["loop"] == LOOPS.index(loop)
        self.rank_data = part
        self.loop = loop
        self.count = part.count(loop)
        self.rows = table.where(mine)
        self.weights = weights[mine]
        self.index = self.rows["step"]
        self.wall_s = self.rows["wall_ns"] / 1e9
        self.captured = self.rows["flags"] & CAPTURED > 0
        self.warm_up = self._warm_up()
        self.steady = (self.index >= self.warm_up) & ~self.captured

    def _warm_up(self) -> int:
        """The first steps while they are clearly slow, and all up to the update that makes the optimiser's state."""
        plain_s = self.wall_s[1:][~self.captured[1:]]
        if self.count < 3 or not len(plain_s):
            return int(self.count >= 3)
        limit_s = _STILL_WARMING * np.median(plain_s)
        count = 1
        while count < min(_MOST_WARM_UP, len(self.wall_s) // 3) and self.index[count] == count:
            if self.wall_s[count] <= limit_s or self.captured[count]:
                break
            count += 1
        return max(count, self._batches_to_first_update())

    def _batches_to_first_update(self) -> int:
        settings = self.rank_data.settings
        batches = int(settings.accumulate_grad_batches or 1)
        batches = min(batches, int(settings.batches_per_epoch or batches))
        return batches if self.loop == "train" and 2 * batches <= self.count else 1

    @functools.cached_property
    def by_node(self) -> tuple[Array, Array]:
        """The nodes that matter in these steps, and their self time in each row."""
        totals = np.bincount(self.rows["nodes"], self.rows["self_us"], len(self.rank_data.nodes))
        nodes = np.argsort(-totals, kind="stable")[: min(_MOST_COLUMNS, np.count_nonzero(totals))]
        column = np.full(len(totals), len(nodes))
        column[nodes] = np.arange(len(nodes))
        return nodes, self.rows.self_s(column, len(nodes) + 1)[:, :-1]

    def time_in(self, nodes: list[int]) -> Array:
        """Seconds of each row in these nodes."""
        group = np.zeros(len(self.rank_data.nodes), np.int64)
        group[nodes] = 1
        return self.rows.self_s(group, 2)[:, 1]

    @property
    def _typical_rows(self) -> Array:
        return self.steady if self.steady.any() else np.ones(len(self.rows), bool)

    def mean(self, values: Array) -> float:
        """The mean of a value over the steady rows, or over all if none is steady."""
        rows = self._typical_rows
        return float(np.average(values[rows], weights=self.weights[rows])) if rows.any() else 0.0

    def capture_cost_s(self) -> float:
        """How much longer the captured steps took than as many of the others."""
        if self.captured.all():
            return 0.0
        usual_s = np.median(self.wall_s[~self.captured])
        return max(0.0, float((self.wall_s[self.captured] - usual_s) @ self.weights[self.captured]))

    def figures(self) -> StepFigures:
        """Of the steady state. If every step was warm-up or captured there is none, and they are of all steps."""
        figures = StepFigures(
            count=self.count,
            samples=self.rank_data.state.loops[self.loop].samples,
            steady=bool(self.steady.any()),
            warm_up_steps=self.warm_up,
            warm_up_s=float(self.wall_s[self.index < self.warm_up].sum()),
            captured_steps=round(float(self.weights[self.captured].sum())),
            one_in=int(self.weights.max(initial=1)),
        )
        rows = self._typical_rows
        if rows.any():
            figures.median_s = quantile(self.wall_s[rows], self.weights[rows], 0.5)
            figures.p99_s = quantile(self.wall_s[rows], self.weights[rows], 0.99)
            figures.mean_s = self.mean(self.wall_s)
        if figures.mean_s:
            figures.steps_per_s = 1 / figures.mean_s
            if self.rows["samples"][rows].min() >= 0:
                figures.samples_per_s = self.mean(self.rows["samples"]) / figures.mean_s
        return figures


def of_each_loop(part: RankData) -> dict[str, Steps]:
    return {loop: Steps(part, loop) for loop in LOOPS if part.count(loop)}
