"""The device's side of a trace: its kernels and copies, each tied to its launch, and how they fill its time."""

from __future__ import annotations

import numpy as np

from lightning_prof.store.table import Array
from lightning_prof.store.trace_figures import DeviceTime
from lightning_prof.traces import names
from lightning_prof.traces.host import Host
from lightning_prof.traces.names import Kind
from lightning_prof.traces.stretches import Stretches


class Device:
    """Arrays have an entry for each kernel and copy. Nodes are those of the host's tree."""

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
        self.is_replayed = host.tree.marks(events.by_label(lambda name: bool(names.REPLAYS.search(name))))[self.launch]
        self.operator = self._operators()
        self.compute = self._stretches(self.kind == Kind.KERNEL)
        self.communication = self._stretches(self.kind == Kind.COLLECTIVE)
        self._kernels = self.compute | self.communication
        self.busy = Stretches(self.start_ns, self.end_ns)

    def _stretches(self, chosen: Array) -> Stretches:
        return Stretches(self.start_ns[chosen], self.end_ns[chosen])

    def _launches(self) -> Array:
        host = self.host
        calls = np.flatnonzero(host.kind == Kind.RUNTIME)
        wanted = host.events.link[self.rows]
        found = _look_up(wanted, host.events.link[host.tree.rows[calls]], calls, host.tree.none)
        return np.where(wanted > 0, found, host.tree.none)

    def _operators(self) -> Array:
        """The innermost around each launch. Some versions put launches on a thread of their own, and give a number."""
        host = self.host
        tree = host.tree
        found: Array = tree.nearest(host.kind == Kind.OPERATOR)[self.launch]
        operators = np.flatnonzero(host.kind == Kind.OPERATOR)
        has_operators = np.bincount(tree.thread[operators], minlength=len(host.events.threads)) > 0
        astray = np.flatnonzero(self.has_launch & ~has_operators[tree.thread[self.launch]])
        if len(astray):
            external = tree.column(host.events.external)
            operators = operators[external[operators] > 0]
            found[astray] = _look_up(external[self.launch[astray]], external[operators], operators, tree.none)
        return found

    @property
    def origin(self) -> Array:
        """The node whose phase and module each has: its operator, or else its launch, as for a graph's replay."""
        return np.where(self.operator != self.host.tree.none, self.operator, self.launch)

    def times(self, start_ns: Array, end_ns: Array) -> list[DeviceTime]:
        """Compute hides communication, and both hide copies."""
        compute_ns = self.compute.within(start_ns, end_ns)
        kernels_ns = self._kernels.within(start_ns, end_ns)
        busy_ns = self.busy.within(start_ns, end_ns)
        span_ns = end_ns - start_ns
        columns_ns = (span_ns, compute_ns, kernels_ns - compute_ns, busy_ns - kernels_ns, span_ns - busy_ns)
        rows_s = np.column_stack([*columns_ns, self.communication.within(start_ns, end_ns)]) / 1e9
        return [DeviceTime(*row) for row in rows_s.tolist()]

    def steps(self) -> Array:
        """The step in which each was launched, on whichever thread; or -1."""
        return np.where(self.has_launch, self.host.step_at(self.host.tree.start_ns[self.launch]), -1)


def _look_up(wanted: Array, keys: Array, values: Array, otherwise: int) -> Array:
    if not len(keys):
        return np.full(len(wanted), otherwise, np.int32)
    order = np.argsort(keys, kind="stable")
    found = order[np.minimum(np.searchsorted(keys[order], wanted), len(keys) - 1)]
    return np.where(keys[found] == wanted, values[found], otherwise).astype(np.int32)
