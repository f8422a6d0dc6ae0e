"""Find out afterwards which action was running at a timestamp, so that the hot path need not keep track."""

from __future__ import annotations

import bisect
import collections
from collections.abc import Sequence

import numpy as np

from lightning_prof.recording.nesting import Node
from lightning_prof.store.table import Array

_MAX_GIL_HANDOVER_NS = 5_000_000


class TimestampResolver:
    """Maps timestamps to nodes of the call tree.

    One thread appends clock readings to `pending`. A fold appends their nodes to `nodes`, in the same order.
    """

    def __init__(self) -> None:
        self.pending: list[int] = []
        self.nodes: collections.deque[int] = collections.deque()

    def resolve(self, times_ns: Array, owners: Array, origin_ns: int, nodes: Sequence[Node]) -> None:
        """Resolve the timestamps before the last of these events, whose times count from `origin_ns`."""
        count = bisect.bisect_left(self.pending, origin_ns + int(times_ns[-1]))
        if count:
            at_ns = np.array(self.pending[:count]) - origin_ns
            following = np.searchsorted(times_ns, at_ns, "right")
            # A garbage collection holds the GIL, so a sample that was due in it is taken just after it, on its line.
            before = np.maximum(following - 1, 0)
            before_ns = times_ns[before] - times_ns[np.maximum(before - 1, 0)]
            is_just_after = at_ns - times_ns[before] < np.minimum(before_ns, _MAX_GIL_HANDOVER_NS)
            is_collection = np.array([nodes[each].phase == "gc" for each in owners[before].tolist()])
            self._emit(owners[np.where(is_just_after & is_collection & (following > 1), before, following)].tolist())

    def resolve_rest(self, node: int, until_ns: int) -> None:
        """Resolve all remaining timestamps up to `until_ns` to `node`."""
        self._emit([node] * bisect.bisect_right(self.pending, until_ns))

    def _emit(self, nodes: list[int]) -> None:
        count = len(nodes)
        self.nodes += nodes  # no call between these two lines, so Ctrl-C cannot separate them
        del self.pending[:count]
