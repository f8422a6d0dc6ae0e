"""Read cProfile's statistics: its slot, a copy of its data, and that data as rows and as stacks."""

from __future__ import annotations

import collections
import cProfile
import io
import os
import pstats
import sys
from typing import Any

from lightning_prof.store.run import Record

Function = tuple[str, int, str]
_SMALLEST_SHARE = 0.002
_MAX_DEPTH = 100


def slot_holder() -> str | None:
    """Who profiles Python now. There is room for one: enabling ours would raise, or put the other out."""
    if sys.version_info >= (3, 12):
        return sys.monitoring.get_tool(sys.monitoring.PROFILER_ID)
    return None if sys.getprofile() is None else type(sys.getprofile()).__name__


def stats_of(*profiles: cProfile.Profile) -> Any:
    """A `pstats.Stats`, without disabling a profile that is running, as `pstats.Stats(profile)` would."""
    merged: Any = pstats.Stats(stream=io.StringIO())
    for profile in profiles:
        profile.snapshot_stats()
        one: Any = pstats.Stats()
        one.stats, profile.stats = profile.stats, {}
        one.get_top_level_stats()
        merged.add(one)
    return merged


def label(function: Function) -> str:
    file, line, name = function
    return name if file == "~" else f"{name} ({os.path.basename(file)}:{line})"


def rows(stats: Any, limit: int) -> list[Record]:
    """The functions with the most time of their own."""
    ranked = sorted(stats.stats.items(), key=lambda item: -item[1][2])
    return [
        {"name": label(function), "calls": calls, "self_s": self_s, "total_s": total_s}
        for function, (_, calls, self_s, total_s, _) in ranked[: None if limit < 0 else limit]
    ]


def stacks(stats: Any, root: str) -> dict[tuple[str, ...], float]:
    """Stacks for a flame graph. cProfile knows only direct callers, so deeper levels are shared out in proportion."""
    callees: dict[Function | None, dict[Function, float]] = collections.defaultdict(dict)
    for function, (_, _, _, total_s, callers) in stats.stats.items():
        for caller, (_, _, _, called_s) in callers.items():
            callees[caller][function] = called_s
        callees[None][function] = total_s - sum(edge[3] for caller, edge in callers.items() if caller != function)
    found: dict[tuple[str, ...], float] = collections.defaultdict(float)

    def descend(function: Function | None, seconds: float, path: tuple[str, ...]) -> None:
        inner = {callee: s for callee, s in callees[function].items() if s > 0 and callee != function}
        own_s = stats.stats[function][2] if function else 0.0
        scale = seconds / max(own_s + sum(inner.values()), 1e-12)
        for callee, called_s in inner.items():
            if called_s * scale > _SMALLEST_SHARE * stats.total_tt and len(path) < _MAX_DEPTH:
                descend(callee, called_s * scale, (*path, label(callee)))
                seconds -= called_s * scale
        found[path] += max(seconds, 0)

    descend(None, stats.total_tt, (root,))
    return found
