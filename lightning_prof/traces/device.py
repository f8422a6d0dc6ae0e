"""The device's side of a trace: its kernels and copies, each tied to its launch, and how they fill its time."""

from __future__ import annotations

import numpy as np

from lightning_prof.store.table import Array
from lightning_prof.store.trace_figures import DeviceTime
from lightning_prof.traces import names
from lightning_prof.traces.host import Host
from lightning_prof.traces.intervals import Intervals
from lightning_prof.traces.names import Kind


class Device:
    """The kernels and copies of a trace. Each array has one entry for each of them; nodes refer to the host's tree."""

    def __init__(self, host: Host) -> None:
        events = host.events
        self.host = host
        self.rows = rows = events.rows_of(Kind.KERNEL, Kind.COLLECTIVE, Kind.COPY)
        self.kind = events.kind[rows]
        self.label = events.label[rows]
        self.start_ns = events.start_ns[rows]
        self.end_ns = events.end_ns[rows]
        self.duration_ns = self.end_ns - self.start_ns
        self.launch = self._launches()
        self.has_launch = self.launch != host.tree.none
        self.is_replayed = host.tree.per_node(events.by_label(lambda name: bool(names.GRAPH_LAUNCH.search(name))))[
            self.launch
        ]
        self.operator = self._operators()
        self.compute = self._intervals(self.kind == Kind.KERNEL)
        self.communication = self._intervals(self.kind == Kind.COLLECTIVE)
        self._kernels = self.compute | self.communication
        self.busy = Intervals(self.start_ns, self.end_ns)

    def _intervals(self, chosen: Array) -> Intervals:
        return Intervals(self.start_ns[chosen], self.end_ns[chosen])

    def _launches(self) -> Array:
        """For each kernel or copy, the node of the runtime call that launched it, matched by correlation id."""
        host = self.host
        calls = np.flatnonzero(host.kind == Kind.RUNTIME)
        correlation_ids = host.events.link[self.rows]
        launches = _look_up(correlation_ids, host.events.link[host.tree.rows[calls]], calls, host.tree.none)
        return np.where(correlation_ids > 0, launches, host.tree.none)

    def _operators(self) -> Array:
        """The innermost operator around each launch.

        Some torch versions put launches on a separate thread, and link them to their operators by external id.
        """
        host = self.host
        tree = host.tree
        enclosing: Array = tree.nearest(host.kind == Kind.OPERATOR)[self.launch]
        operators = np.flatnonzero(host.kind == Kind.OPERATOR)
        has_operators = np.bincount(tree.thread[operators], minlength=len(host.events.threads)) > 0
        on_other_thread = np.flatnonzero(self.has_launch & ~has_operators[tree.thread[self.launch]])
        if len(on_other_thread):
            external = tree.column(host.events.external)
            operators = operators[external[operators] > 0]
            enclosing[on_other_thread] = _look_up(
                external[self.launch[on_other_thread]], external[operators], operators, tree.none
            )
        return enclosing

    @property
    def origin(self) -> Array:
        """The node that gives each kernel its phase and module: its operator, or its launch if it has none."""
        return np.where(self.operator != self.host.tree.none, self.operator, self.launch)

    def times(self, start_ns: Array, end_ns: Array) -> list[DeviceTime]:
        """Break down the device's time in each interval. Compute hides communication, and both hide copies."""
        compute_ns = self.compute.overlap_ns(start_ns, end_ns)
        kernels_ns = self._kernels.overlap_ns(start_ns, end_ns)
        busy_ns = self.busy.overlap_ns(start_ns, end_ns)
        span_ns = end_ns - start_ns
        columns_ns = (span_ns, compute_ns, kernels_ns - compute_ns, busy_ns - kernels_ns, span_ns - busy_ns)
        rows_s = np.column_stack([*columns_ns, self.communication.overlap_ns(start_ns, end_ns)]) / 1e9
        return [DeviceTime(*row) for row in rows_s.tolist()]

    def steps(self) -> Array:
        """The index of the step in which each kernel or copy was launched, on any thread; or -1."""
        return np.where(self.has_launch, self.host.step_at(self.host.tree.start_ns[self.launch]), -1)


def _look_up(queries: Array, keys: Array, values: Array, default: int) -> Array:
    if not len(keys):
        return np.full(len(queries), default, np.int32)
    order = np.argsort(keys, kind="stable")
    positions = order[np.minimum(np.searchsorted(keys[order], queries), len(keys) - 1)]
    return np.where(keys[positions] == queries, values[positions], default).astype(np.int32)
