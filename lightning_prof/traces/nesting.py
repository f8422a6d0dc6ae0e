"""Nest each thread's events into a tree, vectorised for millions of events."""

from __future__ import annotations

import functools

import numpy as np

from lightning_prof.store.table import Array
from lightning_prof.traces.events import Events

_CHUNK_NODES = 1 << 18  # keeps the temporary arrays small


class Tree:
    """Events nested by time. A node is an index into `rows`, which are sorted by thread and then by time.

    One more node, `none`, stands for "outside any event". It is its own parent, and its columns are all zero.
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
        """Reorder a column of the events so that it has an entry for each node."""
        column = np.zeros(self.none + 1, values.dtype)
        np.take(values, self.rows, out=column[:-1], mode="clip")
        return column

    def per_node(self, by_label: Array) -> Array:
        """Turn a value for each label into a value for each node."""
        values: Array = by_label[self.label]
        values[self.none] = 0
        return values

    def name(self, node: int) -> str:
        return "" if node == self.none else self._events.labels[self.label[node]].name

    def _parents(self) -> Array:
        """Each node's parent: the nearest earlier event that is still open at the node's midpoint.

        The midpoint is used since the edges may be off by rounding. A node's first candidate is the node before it.
        While the candidate has ended, it is replaced by the candidate's own candidate.
        """
        parent = np.arange(-1, self.none, dtype=np.int32)
        parent[np.flatnonzero(self.thread[1:] != self.thread[:-1]) + 1] = self.none
        parent[[0, self.none]] = self.none
        for first in range(0, self.none, _CHUNK_NODES):
            nodes = np.arange(first, min(first + _CHUNK_NODES, self.none), dtype=np.int32)
            middle_ns = (self.start_ns[nodes] + self.end_ns[nodes]) // 2
            while len(nodes):
                candidates = parent[nodes]
                has_ended = np.flatnonzero((self.end_ns[candidates] <= middle_ns) & (candidates != self.none))
                nodes = nodes[has_ended]
                middle_ns = middle_ns[has_ended]
                parent[nodes] = parent[candidates[has_ended]]
        return parent

    def nearest(self, is_wanted: Array, parent: Array | None = None) -> Array:
        """For each node, the innermost enclosing node for which `is_wanted` holds, which may be itself."""
        ancestors = (self.parent if parent is None else parent).copy()
        wanted = np.flatnonzero(is_wanted)
        ancestors[wanted] = wanted
        while not np.array_equal(further := ancestors[ancestors], ancestors):
            ancestors = further
        return ancestors

    @functools.cached_property
    def _first_of_thread(self) -> Array:
        return np.searchsorted(self.thread[:-1], np.arange(len(self._events.threads) + 1))

    def at(self, threads: Array, times_ns: Array) -> Array:
        """The innermost node that is open on each of these threads at each of these times."""
        nodes = np.full(len(times_ns), self.none, np.int32)
        for thread in np.flatnonzero(np.bincount(threads)).tolist():
            first, end = self._first_of_thread[thread : thread + 2]
            queries = np.flatnonzero(threads == thread) if first < end else ()
            if len(queries):
                begun = np.searchsorted(self.start_ns[first:end], times_ns[queries], "right")
                nodes[queries] = np.where(begun > 0, first + begun - 1, self.none)
        queries = np.arange(len(nodes))
        while len(
            queries := queries[(nodes[queries] != self.none) & (self.end_ns[nodes[queries]] <= times_ns[queries])]
        ):
            nodes[queries] = self.parent[nodes[queries]]
        return nodes

    def self_ns(self) -> Array:
        """Each node's time without its children's."""
        own_ns = self.end_ns - self.start_ns
        np.subtract.at(own_ns, self.parent, np.minimum(self.end_ns, self.end_ns[self.parent]) - self.start_ns)
        own_ns[self.none] = 0
        clipped_ns: Array = np.maximum(own_ns, 0, out=own_ns)
        return clipped_ns
