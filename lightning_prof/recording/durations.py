"""Statistics of each action's durations, in bounded memory."""

from __future__ import annotations

import copy
from typing import NamedTuple

import numpy as np

from lightning_prof.store.state import Spread
from lightning_prof.store.table import Array

KEPT_PER_ACTION = 65_536
_INITIAL_CAPACITY = 512
_MAX_RAW_DURATIONS = 64 * KEPT_PER_ACTION
# A duration's bucket is the exponent and first four bits of its float: 16 buckets to each doubling, up to 6 days.
_SHIFT = 48
_FIRST_BUCKET = 1023 << 4
_BUCKETS = 49 << 4


class DurationStats(NamedTuple):
    calls: int
    total_ns: int
    spread: Spread


class Durations:
    """Duration histograms, one for each series. A series is one action in one loop.

    Counts, totals and maxima are exact. A quantile is the mean of its bucket: within 6%, mostly within 2%, and exact if
    the durations are all equal.
    """

    def __init__(self) -> None:
        self._slots = np.zeros(0, np.int16)
        self._counts = np.zeros(0, np.int64)
        self._recursive_ns = np.zeros(0, np.int64)
        self._max_ns = np.zeros(0, np.int64)
        self._bucket_counts = np.zeros(0, np.int64)
        self._bucket_sums = np.zeros(0, np.int64)
        self._raw: dict[int, tuple[Array, int]] = {}  # by action: a buffer of raw durations, and its used length
        self._raw_count = 0

    def copy(self) -> Durations:
        """A copy that can be updated on its own. It shares the raw buffers, which are only ever appended to."""
        clone = copy.copy(self)
        for name, value in vars(self).items():
            setattr(clone, name, copy.copy(value))
        return clone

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
        if self._raw_count < _MAX_RAW_DURATIONS and ((added > 0) & (self._counts < KEPT_PER_ACTION)).any():
            self._store_raw(self._slots.take(series), durations_ns)
        self._counts += added
        if recursive.any():  # a total must not count a recursive call twice
            np.add.at(self._recursive_ns, series, durations_ns * recursive)
        np.maximum.at(self._max_ns, series, durations_ns)
        buckets = (durations_ns + 1.0).view(np.int64)
        buckets >>= _SHIFT
        np.minimum(buckets, _FIRST_BUCKET + _BUCKETS - 1, out=buckets)
        series *= _BUCKETS  # in place, since fresh memory costs more than the arithmetic
        series -= _FIRST_BUCKET
        buckets += series
        np.add.at(self._bucket_counts, buckets, 1)
        np.add.at(self._bucket_sums, buckets, durations_ns)

    def _store_raw(self, slots: Array, durations_ns: Array) -> None:
        seconds = (durations_ns / 1e9).astype(np.float32).take(np.argsort(slots, kind="stable"))
        added = np.bincount(slots)
        start = 0
        for slot, count in zip(np.flatnonzero(added).tolist(), added[added > 0].tolist(), strict=True):
            buffer, used = self._raw.get(slot) or (np.empty(_INITIAL_CAPACITY, np.float32), 0)
            end = min(used + count, KEPT_PER_ACTION)
            if end > len(buffer):  # all at once: unused pages cost nothing, and growing leaves holes in the heap
                old_buffer = buffer
                buffer = np.empty(KEPT_PER_ACTION, np.float32)
                buffer[:used] = old_buffer[:used]
            buffer[used:end] = seconds[start : start + end - used]
            self._raw[slot] = (buffer, end)
            self._raw_count += end - used
            start += count

    def kept_s(self, slot: int) -> list[float]:
        """The first `KEPT_PER_ACTION` durations of an action in seconds, to seven digits."""
        buffer, used = self._raw.get(slot) or (np.empty(0), 0)
        raw_s: list[float] = buffer[:used].tolist()
        return raw_s

    def by_series(self) -> list[DurationStats]:
        return self._stats(np.arange(len(self._slots)), len(self._slots))

    def by_action(self, slots: int) -> list[DurationStats]:
        return self._stats(self._slots.astype(np.int64), slots)

    def _stats(self, group_of_series: Array, groups: int) -> list[DurationStats]:
        counts, totals_ns, max_ns = np.zeros((3, groups), np.int64)
        np.add.at(counts, group_of_series, self._counts)
        np.add.at(totals_ns, group_of_series, self._bucket_sums.reshape(-1, _BUCKETS).sum(axis=1) - self._recursive_ns)
        np.maximum.at(max_ns, group_of_series, self._max_ns)
        used = np.flatnonzero(self._bucket_counts)
        buckets, merged = np.unique(group_of_series[used // _BUCKETS] * _BUCKETS + used % _BUCKETS, return_inverse=True)
        in_bucket = np.bincount(merged, self._bucket_counts[used], len(buckets))
        means_ns = np.append(np.bincount(merged, self._bucket_sums[used], len(buckets)) / np.maximum(in_bucket, 1), 0)
        before = np.cumsum(counts) - counts
        cumulative_counts = np.cumsum(in_bucket)
        quantiles_ns = [
            means_ns[np.searchsorted(cumulative_counts, before + np.ceil(counts * share))].round().astype(np.int64)
            for share in (0.5, 0.99)
        ]
        rows = np.column_stack([counts, totals_ns, *quantiles_ns, max_ns]).tolist()
        never_ended = DurationStats(0, 0, Spread(None, None, None))
        return [
            DurationStats(calls, total_ns, Spread(*spread)) if calls else never_ended
            for calls, total_ns, *spread in rows
        ]
