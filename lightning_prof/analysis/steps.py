"""One loop's steps: warm-up apart from the steady state, and their statistics."""

from __future__ import annotations

import functools

import numpy as np

from lightning_prof.actions import LOOPS
from lightning_prof.store.format import CAPTURED
from lightning_prof.store.run import Part, Record
from lightning_prof.store.table import Array

_MOST_WARM_UP = 50
_STILL_WARMING = 1.5  # times the median
_MOST_COLUMNS = 200


def quantile(values: Array, weights: Array, share: float) -> float:
    if (weights == 1).all():
        return float(np.quantile(values, share))
    order = np.argsort(values)
    return float(values[order][np.searchsorted(np.cumsum(weights[order]), share * weights.sum())])


class Steps:
    """The rows are a sample once a loop has many steps; `weights` says how many steps each stands for."""

    def __init__(self, part: Part, loop: str) -> None:
        table, weights = part.sample("steps")
        mine = table["loop"] == LOOPS.index(loop)
        self.part, self.loop, self.count = part, loop, part.count(loop)
        self.rows, self.weights = table.where(mine), weights[mine]
        self.index = self.rows["step"]
        self.wall_s = self.rows["wall_ns"] / 1e9
        self.captured = self.rows["flags"] & CAPTURED > 0
        self.warm_up = self._warm_up()
        self.steady = (self.index >= self.warm_up) & ~self.captured

    def _warm_up(self) -> int:
        """The first step, and those straight after it that are still clearly slow."""
        plain_s = self.wall_s[1:][~self.captured[1:]]
        if self.count < 3 or not len(plain_s):
            return int(self.count >= 3)
        limit_s, count = _STILL_WARMING * np.median(plain_s), 1
        while count < min(_MOST_WARM_UP, len(self.wall_s) // 3) and self.index[count] == count:
            if self.wall_s[count] <= limit_s or self.captured[count]:
                break
            count += 1
        return count

    @functools.cached_property
    def by_node(self) -> tuple[Array, Array]:
        """The nodes that matter in these steps, and their self time in each row."""
        totals = np.bincount(self.rows["nodes"], self.rows["self_us"], len(self.part.nodes))
        nodes = np.argsort(-totals, kind="stable")[: min(_MOST_COLUMNS, np.count_nonzero(totals))]
        column = np.full(len(totals), len(nodes))
        column[nodes] = np.arange(len(nodes))
        return nodes, self.rows.self_s(column, len(nodes) + 1)[:, :-1]

    def time_in(self, nodes: list[int]) -> Array:
        """Seconds of each row in these nodes."""
        group = np.zeros(len(self.part.nodes), np.int64)
        group[nodes] = 1
        return self.rows.self_s(group, 2)[:, 1]

    def mean(self, values: Array) -> float:
        """The mean of a value over the steady rows, or over all if none is steady."""
        rows = self.steady if self.steady.any() else np.ones(len(values), bool)
        return float(np.average(values[rows], weights=self.weights[rows])) if rows.any() else 0.0

    def capture_cost_s(self) -> float:
        """How much longer the captured steps took than as many of the others."""
        if self.captured.all():
            return 0.0
        usual_s = np.median(self.wall_s[~self.captured])
        return max(0.0, float((self.wall_s[self.captured] - usual_s) @ self.weights[self.captured]))

    def figures(self) -> Record:
        """Of the steady state. If every step was warm-up or captured there is none, and they are of all steps."""
        rows = self.steady if self.steady.any() else np.ones(len(self.rows), bool)
        wall_s, weights, samples = self.wall_s[rows], self.weights[rows], self.rows["samples"][rows]
        mean_s = self.mean(self.wall_s)
        known = mean_s > 0 and samples.min() >= 0
        return {
            "count": self.count,
            "median_s": quantile(wall_s, weights, 0.5) if rows.any() else None,
            "p99_s": quantile(wall_s, weights, 0.99) if rows.any() else None,
            "mean_s": mean_s if rows.any() else None,
            "steps_per_s": 1 / mean_s if mean_s > 0 else None,
            "samples_per_s": self.mean(self.rows["samples"]) / mean_s if known else None,
            "samples": self.part.state["loops"][self.loop]["samples"],
            "steady": bool(self.steady.any()),
            "warm_up_steps": self.warm_up,
            "warm_up_s": float(self.wall_s[self.index < self.warm_up].sum()),
            "captured_steps": round(float(self.weights[self.captured].sum())),
            "one_in": int(self.weights.max(initial=1)),
        }


def of_each_loop(part: Part) -> dict[str, Steps]:
    return {loop: Steps(part, loop) for loop in LOOPS if part.count(loop)}
