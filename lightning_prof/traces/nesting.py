"""Which events of a thread lie inside which, for millions of them at once."""

from __future__ import annotations

import functools

import numpy as np

from lightning_prof.store.table import Array
from lightning_prof.traces.events import Events

_AT_ONCE = 1 << 18  # nodes, so that the temporaries stay small


class Tree:
    """A node is a position in `rows`, which go by thread and then by time.

    One more node, `none`, stands for the outside. It is its own parent, and its columns are all zero.
    """

    def __init__(self, events: Events, rows: Array) -> None:
        self._events = events
        self.rows = rows[np.lexsort((-events.end_ns[rows], events.start_ns[rows], events.thread[rows]))]
        self.none = len(rows)
        self.label = self.column(events.label)
        self.thread = self.column(events.thread)
        self.start_ns = self.column(events.start_ns)
        self.end_ns = self.column(events.end_ns)
        self.parent = self._parents()

    def column(self, values: Array) -> Array:
        found = np.zeros(self.none + 1, values.dtype)
        np.take(values, self.rows, out=found[:-1], mode="clip")
        return found

    def marks(self, by_label: Array) -> Array:
        """A value for each node from its label's."""
        found: Array = by_label[self.label]
        found[self.none] = 0
        return found

    def name(self, node: int) -> str:
        return "" if node == self.none else self._events.labels[self.label[node]].name

    def _parents(self) -> Array:
        """The nearest earlier event that is still open at a node's middle. Its edges may be off by rounding.

        Each node starts with the one before it, and takes over that one's candidate while it has ended.
        """
        parent = np.arange(-1, self.none, dtype=np.int32)
        parent[np.flatnonzero(self.thread[1:] != self.thread[:-1]) + 1] = self.none
        parent[[0, self.none]] = self.none
        for first in range(0, self.none, _AT_ONCE):
            nodes = np.arange(first, min(first + _AT_ONCE, self.none), dtype=np.int32)
            middle_ns = (self.start_ns[nodes] + self.end_ns[nodes]) // 2
            while len(nodes):
                candidates = parent[nodes]
                is_over = np.flatnonzero((self.end_ns[candidates] <= middle_ns) & (candidates != self.none))
                nodes = nodes[is_over]
                middle_ns = middle_ns[is_over]
                parent[nodes] = parent[candidates[is_over]]
        return parent

    def nearest(self, is_wanted: Array, parent: Array | None = None) -> Array:
        """For each node the innermost wanted one around it, which may be itself."""
        found = (self.parent if parent is None else parent).copy()
        wanted = np.flatnonzero(is_wanted)
        found[wanted] = wanted
        while not np.array_equal(further := found[found], found):
            found = further
        return found

    @functools.cached_property
    def _first_of_thread(self) -> Array:
        return np.searchsorted(self.thread[:-1], np.arange(len(self._events.threads) + 1))

    def at(self, threads: Array, times_ns: Array) -> Array:
        """The innermost node that is open at each of these moments."""
        found = np.full(len(times_ns), self.none, np.int32)
        for thread in np.flatnonzero(np.bincount(threads)).tolist():
            first, end = self._first_of_thread[thread : thread + 2]
            asked = np.flatnonzero(threads == thread) if first < end else ()
            if len(asked):
                begun = np.searchsorted(self.start_ns[first:end], times_ns[asked], "right")
                found[asked] = np.where(begun > 0, first + begun - 1, self.none)
        asked = np.arange(len(found))
        while len(asked := asked[(found[asked] != self.none) & (self.end_ns[found[asked]] <= times_ns[asked])]):
            found[asked] = self.parent[found[asked]]
        return found

    def self_ns(self) -> Array:
        """Each node's time without its children's."""
        own_ns = self.end_ns - self.start_ns
        np.subtract.at(own_ns, self.parent, np.minimum(self.end_ns, self.end_ns[self.parent]) - self.start_ns)
        own_ns[self.none] = 0
        found: Array = np.maximum(own_ns, 0, out=own_ns)
        return found
