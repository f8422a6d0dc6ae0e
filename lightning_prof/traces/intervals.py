"""Unions of time intervals."""

from __future__ import annotations

import numpy as np

from lightning_prof.store.table import Array


class Intervals:
    """The union of the given intervals, as sorted intervals that do not touch."""

    def __init__(self, start_ns: Array, end_ns: Array) -> None:
        order = np.argsort(start_ns, kind="stable")
        start_ns = start_ns[order]
        reach_ns = np.maximum.accumulate(end_ns[order])
        begins = np.ones(len(order), bool)
        begins[1:] = start_ns[1:] > reach_ns[:-1]
        self.first_members = order[begins]  # the index of the input interval that starts each merged one
        self.start_ns = start_ns[begins]
        self.end_ns = reach_ns[np.roll(begins, -1)]
        self._before_ns = np.concatenate([[0], np.cumsum(self.end_ns - self.start_ns)])

    def __or__(self, other: Intervals) -> Intervals:
        return Intervals(np.concatenate([self.start_ns, other.start_ns]), np.concatenate([self.end_ns, other.end_ns]))

    def overlap_ns(self, start_ns: Array, end_ns: Array) -> Array:
        """How much of each of the given intervals this union covers."""
        covered_ns: Array = self._covered_until_ns(end_ns) - self._covered_until_ns(start_ns)
        return covered_ns

    def _covered_until_ns(self, times_ns: Array) -> Array:
        if not len(self.start_ns):
            return np.zeros(len(times_ns), np.int64)
        begun = np.searchsorted(self.start_ns, times_ns, "right")
        beyond_ns = np.where(begun > 0, np.maximum(self.end_ns[begun - 1] - times_ns, 0), 0)
        covered_ns: Array = self._before_ns[begun] - beyond_ns
        return covered_ns
