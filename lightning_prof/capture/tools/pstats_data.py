"""Convert cProfile's statistics to `pstats.Stats`, to table rows and to stacks."""

from __future__ import annotations

import collections
import cProfile
import io
import os
import pstats
from typing import Any

from lightning_prof.store import results

Function = tuple[str, int, str]
Calls = dict[Function, dict[Function, float]]  # seconds, by caller and callee
_ROOT: Function = ("", 0, "")  # a made-up root, the caller of every function with no recorded caller
_MIN_S = 1e-12
_MIN_SHARE = 0.002
_MAX_DEPTH = 100


def stats_of(*profiles: cProfile.Profile) -> Any:
    """A `pstats.Stats`, without disabling a profile that is running, as `pstats.Stats(profile)` would."""
    merged: Any = pstats.Stats(stream=io.StringIO())
    for profile in profiles:
        profile.snapshot_stats()
        one: Any = pstats.Stats()
        one.stats = profile.stats
        profile.stats = {}
        one.get_top_level_stats()
        merged.add(one)
    return merged


def label(function: Function) -> str:
    file, line, name = function
    return name if file == "~" else f"{name} ({os.path.basename(file)}:{line})"


def rows(stats: Any, limit: int) -> list[results.Function]:
    """The functions with the most self time. A negative `limit` returns all."""
    ranked = sorted(stats.stats.items(), key=lambda item: -item[1][2])
    return [
        results.Function(label(function), calls, self_s, total_s)
        for function, (_, calls, self_s, total_s, _) in ranked[: None if limit < 0 else limit]
    ]


def stacks(stats: Any, root: str) -> dict[tuple[str, ...], float]:
    """Stacks for a flame graph. cProfile knows only direct callers, so deeper levels are shared out in proportion."""
    calls = _without_cycles(_calls(stats))
    called_s: dict[Function, float] = collections.defaultdict(float)
    for callees in calls.values():
        for callee, seconds in callees.items():
            called_s[callee] += seconds
    # Totals are built up from the functions' own times, which are exact.
    totals_s: dict[Function, float] = {}
    for function, callees in calls.items():
        callees.update({callee: totals_s[callee] * seconds / called_s[callee] for callee, seconds in callees.items()})
        totals_s[function] = sum(callees.values()) + (0.0 if function == _ROOT else stats.stats[function][2])
    found: dict[tuple[str, ...], float] = collections.defaultdict(float)

    def descend(function: Function, seconds: float, path: tuple[str, ...]) -> None:
        scale = seconds / max(totals_s[function], _MIN_S)
        for callee, callee_s in calls[function].items():
            if callee_s * scale > _MIN_SHARE * stats.total_tt and len(path) < _MAX_DEPTH:
                descend(callee, callee_s * scale, (*path, label(callee)))
                seconds -= callee_s * scale
        found[path] += max(seconds, 0)

    descend(_ROOT, totals_s[_ROOT], (root,))
    return found


def _calls(stats: Any) -> Calls:
    calls: Calls = {function: {} for function in (_ROOT, *stats.stats)}
    for function, (_, _, _, total_s, callers) in stats.stats.items():
        for caller, (_, _, _, seconds) in callers.items():
            calls.get(caller, {})[function] = max(seconds, _MIN_S)
        inside_s = sum(edge[3] for caller, edge in callers.items() if caller != function and caller in calls)
        calls[_ROOT][function] = max(total_s - inside_s, _MIN_S)
    return calls


def _without_cycles(calls: Calls) -> Calls:
    """The call graph without its back edges, callees before callers.

    Cycles are common, since cProfile counts all nested calls of `next` as one function.
    """
    done: Calls = {}
    path = {_ROOT: iter(sorted(calls[_ROOT], key=calls[_ROOT].__getitem__, reverse=True))}
    while path:
        function = next(reversed(path))
        callee = next((each for each in path[function] if each not in path and each not in done), None)
        if callee is None:
            del path[function]
            done[function] = {each: seconds for each, seconds in calls[function].items() if each in done}
        else:
            path[callee] = iter(sorted(calls[callee], key=calls[callee].__getitem__, reverse=True))
    return done
