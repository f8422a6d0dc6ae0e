"""Find out afterwards which action was running at a moment, so that the hot path need not keep track."""

from __future__ import annotations

import bisect
import collections

import numpy as np

from lightning_prof.store.table import Array


class Moments:
    """One thread appends readings of the clock to `asked`. A fold appends their nodes to `nodes`, in the same order."""

    def __init__(self) -> None:
        self.asked: list[int] = []
        self.nodes: collections.deque[int] = collections.deque()

    def place(self, times_ns: Array, owners: Array, origin_ns: int) -> None:
        """Those up to the last of these events, whose times count from `origin_ns`."""
        count = bisect.bisect_left(self.asked, origin_ns + int(times_ns[-1]))
        if count:
            following = np.searchsorted(times_ns, np.array(self.asked[:count]) - origin_ns, "right")
            self._answer(owners[following].tolist())

    def place_rest(self, node: int, until_ns: int) -> None:
        self._answer([node] * bisect.bisect_right(self.asked, until_ns))

    def _answer(self, nodes: list[int]) -> None:
        count = len(nodes)
        self.nodes += nodes  # no call stands between these two lines, so Ctrl-C cannot part them
        del self.asked[:count]
