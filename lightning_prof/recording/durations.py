"""Statistics of each action's durations, in bounded memory."""

from __future__ import annotations

import copy
from typing import NamedTuple

import numpy as np

from lightning_prof.store.state import Spread
from lightning_prof.store.table import Array

KEPT_PER_ACTION = 65_536
_FIRST_ROOM = 512
_KEPT_IN_ALL = 64 * KEPT_PER_ACTION
# A duration's bucket is the exponent and first four bits of its float: 16 buckets to each doubling, up to 6 days.
_SHIFT = 48
_FIRST = 1023 << 4
_BUCKETS = 49 << 4


class Figures(NamedTuple):
    calls: int
    total_ns: int
    spread: Spread


class Durations:
    """A series is one action in one loop. Counts, totals and maxima are exact.

    A quantile is the mean of its bucket: within 6%, mostly within 2%, and exact if the durations are all equal.
    """

    def __init__(self) -> None:
        self._slots = np.zeros(0, np.int16)
        self._counts = np.zeros(0, np.int64)
        self._recursive_ns = np.zeros(0, np.int64)
        self._max_ns = np.zeros(0, np.int64)
        self._bucket_counts = np.zeros(0, np.int64)
        self._bucket_sums = np.zeros(0, np.int64)
        self._kept: dict[int, tuple[Array, int]] = {}  # by action: its room, and how much of that is used
        self._kept_count = 0

    def copy(self) -> Durations:
        """The rooms of kept durations are shared: they are only written past the part that is used."""
        twin = copy.copy(self)
        for name, value in vars(self).items():
            setattr(twin, name, copy.copy(value))
        return twin

    def grow(self, slot_of_series: list[int]) -> None:
        if (more := len(slot_of_series) - len(self._slots)) > 0:
            self._slots = np.array(slot_of_series, np.int16)
            self._counts, self._recursive_ns, self._max_ns = (
                np.pad(values, (0, more)) for values in (self._counts, self._recursive_ns, self._max_ns)
            )
            self._bucket_counts = np.pad(self._bucket_counts, (0, more * _BUCKETS))
            self._bucket_sums = np.pad(self._bucket_sums, (0, more * _BUCKETS))

    def add(self, series: Array, durations_ns: Array, recursive: Array) -> None:
        series = series.astype(np.int64)
        added = np.bincount(series, minlength=len(self._counts))
        if self._kept_count < _KEPT_IN_ALL and ((added > 0) & (self._counts < KEPT_PER_ACTION)).any():
            self._keep(self._slots.take(series), durations_ns)
        self._counts += added
        if recursive.any():  # a total counts each moment once
            np.add.at(self._recursive_ns, series, durations_ns * recursive)
        np.maximum.at(self._max_ns, series, durations_ns)
        buckets = (durations_ns + 1.0).view(np.int64)
        buckets >>= _SHIFT
        np.minimum(buckets, _FIRST + _BUCKETS - 1, out=buckets)
        series *= _BUCKETS  # in place, since fresh memory costs more than the arithmetic
        series -= _FIRST
        buckets += series
        np.add.at(self._bucket_counts, buckets, 1)
        np.add.at(self._bucket_sums, buckets, durations_ns)

    def _keep(self, slots: Array, durations_ns: Array) -> None:
        seconds = (durations_ns / 1e9).astype(np.float32).take(np.argsort(slots, kind="stable"))
        added = np.bincount(slots)
        start = 0
        for slot, count in zip(np.flatnonzero(added).tolist(), added[added > 0].tolist(), strict=True):
            memory_limit, used = self._kept.get(slot) or (np.empty(_FIRST_ROOM, np.float32), 0)
            end = min(used + count, KEPT_PER_ACTION)
            if end > len(memory_limit):  # all at once: unused pages cost nothing, and growing leaves holes in the heap
                first = memory_limit
                memory_limit = np.empty(KEPT_PER_ACTION, np.float32)
                memory_limit[:used] = first[:used]
            memory_limit[used:end] = seconds[start : start + end - used]
            self._kept[slot] = (memory_limit, end)
            self._kept_count += end - used
            start += count

    def kept_s(self, slot: int) -> list[float]:
        """The first durations of an action, to seven digits."""
        memory_limit, used = self._kept.get(slot) or (np.empty(0), 0)
        kept: list[float] = memory_limit[:used].tolist()
        return kept

    def by_series(self) -> list[Figures]:
        return self._figures(np.arange(len(self._slots)), len(self._slots))

    def by_action(self, slots: int) -> list[Figures]:
        return self._figures(self._slots.astype(np.int64), slots)

    def _figures(self, group_of_series: Array, groups: int) -> list[Figures]:
        counts, totals_ns, max_ns = np.zeros((3, groups), np.int64)
        np.add.at(counts, group_of_series, self._counts)
        np.add.at(totals_ns, group_of_series, self._bucket_sums.reshape(-1, _BUCKETS).sum(axis=1) - self._recursive_ns)
        np.maximum.at(max_ns, group_of_series, self._max_ns)
        used = np.flatnonzero(self._bucket_counts)
        buckets, merged = np.unique(group_of_series[used // _BUCKETS] * _BUCKETS + used % _BUCKETS, return_inverse=True)
        in_bucket = np.bincount(merged, self._bucket_counts[used], len(buckets))
        means_ns = np.append(np.bincount(merged, self._bucket_sums[used], len(buckets)) / np.maximum(in_bucket, 1), 0)
        before = np.cumsum(counts) - counts
        ranks = np.cumsum(in_bucket)
        quantiles_ns = [
            means_ns[np.searchsorted(ranks, before + np.ceil(counts * share))].round().astype(np.int64)
            for share in (0.5, 0.99)
        ]
        rows = np.column_stack([counts, totals_ns, *quantiles_ns, max_ns]).tolist()
        never_ended = Figures(0, 0, Spread(None, None, None))
        return [
            Figures(calls, total_ns, Spread(*spread)) if calls else never_ended for calls, total_ns, *spread in rows
        ]
