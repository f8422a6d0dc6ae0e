"""Where one rank's wall time went: by phase, by action, and as a tree."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable
from operator import attrgetter

import numpy as np
from msgspec import Struct

from lightning_prof.action_names import parse
from lightning_prof.actions import PHASES, Role
from lightning_prof.analysis.cuda import device_time
from lightning_prof.remedies.dialects.registry import dialect_of
from lightning_prof.store.run_data import Node, RankData
from lightning_prof.store.state import ActionStats, Loader
from lightning_prof.store.table import Array, Table

IN_STAGE = "stage"
_UNKNOWN_LOADER = Loader("the loader", "__iter__", batch_size=None, num_workers=None)


class ActionRow(Struct, frozen=True):
    name: str
    count: int
    total_s: float
    self_s: float
    mean_s: float | None
    median_s: float | None
    p99_s: float | None
    max_s: float | None
    where: str


def phases(part: RankData) -> dict[str, float]:
    totals_ns = dict.fromkeys(PHASES, 0)
    for node in part.nodes:
        totals_ns[node.phase] += node.self_ns
    moved_s = device_time.moved_s(part)
    moved_s[PHASES.index("communication")] = -moved_s.sum()
    return {
        phase: max(0.0, totals_ns[phase] / 1e9 + more_s) for phase, more_s in zip(PHASES, moved_s.tolist(), strict=True)
    }


def phases_of_steps(part: RankData, rows: Table) -> Array:
    """Seconds, with a row for each step and a column for each of PHASES."""
    return device_time.with_kernels(part, rows.self_s(phase_of_node(part), len(PHASES)))


def phase_of_node(part: RankData) -> Array:
    """For `Table.self_s`: each node's index in PHASES."""
    return np.array([PHASES.index(node.phase) for node in part.nodes])


def own_work_s(part: RankData) -> float:
    """A rank's time in its loops without its waits for the others."""
    device = device_time.timed(part)
    on_device = frozenset() if device is None else device_time.collectives(device)
    own = [node for node in part.nodes if node.phase not in ("communication", "setup") or node.name in on_device]
    own_ns: float = sum(node.self_ns for node in own)
    if device is not None:
        own_ns -= 1e9 * device_time.in_collectives_s(device) * sum(loop.count for loop in part.state.loops.values())
    return max(0.0, own_ns / 1e9)


def actions(part: RankData) -> list[ActionRow]:
    """Every action, by falling total. Those that ran beside the stage's timeline have no share of it: self_s is 0."""
    self_ns: dict[str, int] = collections.Counter()
    for node in part.nodes[1:]:
        self_ns[node.name] += node.self_ns
    rows = [
        _row(stats, self_ns[stats.name], IN_STAGE, part.state.open_ns.get(stats.name, 0))
        for stats in part.state.actions
        if stats.calls or stats.total_ns
    ]
    rows.sort(key=attrgetter("total_s"), reverse=True)
    beside = {
        "other threads": part.state.thread_actions,
        "workers": [] if part.state.workers is None else part.state.workers.ranges,
        "outside the stage": part.outside_actions,
    }
    for where, side_actions in beside.items():
        for each in side_actions:
            name = f"{each.name} ({where})" if each.name in self_ns else each.name
            rows.append(_row(ActionStats(name, each.calls, each.total_ns, None, None, each.max_ns), 0, where))
    return rows


def _row(stats: ActionStats, self_ns: int, where: str, open_ns: int = 0) -> ActionRow:
    """The total includes a call that has not ended, and the other figures do not."""
    mean_s = (stats.total_ns - open_ns) / 1e9 / stats.calls if stats.calls else None
    if mean_s is not None and stats.max_ns is not None:  # runs of 0.1.0 do not say how much was open
        mean_s = min(mean_s, stats.max_ns / 1e9)
    return ActionRow(
        name=stats.name,
        count=stats.calls,
        total_s=stats.total_ns / 1e9,
        self_s=self_ns / 1e9,
        mean_s=mean_s,
        median_s=seconds(stats.median_ns),
        p99_s=seconds(stats.p99_ns),
        max_s=seconds(stats.max_ns),
        where=where,
    )


def seconds(nanoseconds: int | None) -> float | None:
    return None if nanoseconds is None else nanoseconds / 1e9


class Tree:
    """Nodes are indices into `part.nodes`."""

    def __init__(self, part: RankData) -> None:
        self.nodes = part.nodes
        self._settings = part.settings
        self.children: list[list[int]] = [[] for _ in self.nodes]
        self.loop: list[str | None] = [None] * len(self.nodes)  # the innermost loop around each node
        self.total_ns = [node.self_ns for node in self.nodes]
        for index, node in enumerate(self.nodes[1:], 1):
            self.children[node.parent].append(index)
            self.loop[index] = node.action.owner if node.action.is_of_a_loop else self.loop[node.parent]
        for index in range(len(self.nodes) - 1, 0, -1):
            self.total_ns[self.nodes[index].parent] += self.total_ns[index]

    def select(self, wanted: Callable[[Node], object], loop: str | None = None) -> list[int]:
        return [i for i, node in enumerate(self.nodes) if wanted(node) and loop in (None, self.loop[i])]

    def below(self, tops: Iterable[int]) -> list[int]:
        """These nodes and all inside them, without the pauses that merely fell there."""
        found = list(tops)
        for index in found:
            found += [i for i in self.children[index] if self.nodes[i].phase not in ("gc", "compile", "communication")]
        return list(dict.fromkeys(found))

    def enclosing(self, index: int, wanted: Callable[[Node], object]) -> int | None:
        """The nearest wanted node, from this one outwards."""
        while index > 0 and not wanted(self.nodes[index]):
            index = self.nodes[index].parent
        return index or None

    def self_s(self, nodes: Iterable[int]) -> float:
        return sum(self.nodes[index].self_ns for index in nodes) / 1e9

    def calls(self, name: str) -> int:
        """Of an action, wherever it ran; at least 1, so that one which never ended has a mean."""
        return max(1, sum(node.calls for node in self.nodes if node.name == name))

    def largest(self, nodes: Iterable[int]) -> int:
        return max(nodes, key=lambda index: self.nodes[index].self_ns)

    def loader(self, loop: str | None) -> Loader:
        """A loop's loader. Of several, the likeliest to be slow: the one with the fewest workers."""
        loaders = self._settings.loaders
        found = loaders.get(loop or "") or loaders.get("validate" if loop == "sanity" else "train")
        return min(found or [_UNKNOWN_LOADER], key=lambda loader: loader.num_workers or 0)

    def own_name(self, index: int) -> str:
        """A node in the user's own names."""
        action = self.nodes[index].action
        loader = self.loader(self.loop[index])
        if action.is_fetch and loader is not _UNKNOWN_LOADER:
            return f"{loader.dataset}.{loader.method}"
        if action.role is Role.FORWARD and self._settings.model:
            return dialect_of(self._settings).step_name(self._settings.model, action.hook)
        if action.role is Role.BACKWARD and self._settings.model:
            return f"{self._settings.model}.{action.hook}"
        return action.short or "the Trainer's own set-up"

    def own_name_of(self, name: str) -> str:
        """An action in the user's own names, at the place where it took longest."""
        nodes = self.select(lambda node: node.name == name)
        return self.own_name(self.largest(nodes)) if nodes else parse(name).short
