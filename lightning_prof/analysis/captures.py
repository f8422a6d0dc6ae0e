"""Selects and combines the results of captures."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from lightning_prof.analysis.memory import memory_use
from lightning_prof.store.results import MemoryResult, ModuleTotals, Result, TraceResult, add_modules, first_and_latest
from lightning_prof.store.run_data import RankData, RunData
from lightning_prof.store.state import CaptureEntry

OUTSIDE_MODULES = "(outside modules)"


class Window(NamedTuple):
    start: int
    steps: int
    tool: str


def with_results(rank_data: RankData, entries: Iterable[CaptureEntry]) -> Iterator[tuple[CaptureEntry, Result]]:
    """Pairs each capture with its result. Unreadable results are skipped; the rank data records them as damage."""
    for entry in entries:
        if (result := rank_data.result(entry)) is not None:
            yield entry, result


def traces(rank_data: RankData) -> Iterator[tuple[CaptureEntry, TraceResult]]:
    """The first and the latest torch captures of each loop."""
    return _traces(rank_data, first_and_latest(_torch_entries(rank_data)))


def first_with_captures(run: RunData, tool: str | None = None) -> RankData:
    """The lowest rank that has a capture (by `tool`, if given), or else the lead rank."""
    return next(
        (rank_data for rank_data in run.ranks if any(tool in (None, each.tool) for each in rank_data.captures)),
        run.lead,
    )


def windows(ranks: Iterable[RankData], loop: str) -> list[Window]:
    """The distinct capture windows of a loop, over all these ranks."""
    entries = (entry for rank_data in ranks for entry in rank_data.captures if entry.loop == loop)
    return sorted({Window(entry.start, entry.steps, entry.tool) for entry in entries})


def modules(run: RunData) -> list[ModuleTotals]:
    """Each module's traced time, and the activations that it saved for backward in the latest memory capture."""
    timed = _timed_modules(run)
    rank_data = first_with_captures(run, "memory")
    results = with_results(rank_data, (entry for entry in reversed(rank_data.captures) if entry.tool == "memory"))
    saved = next((each for _, each in results if isinstance(each, MemoryResult) and each.step is not None), None)
    if saved is None:
        return timed
    own = {each.module or OUTSIDE_MODULES: each.saved_bytes for each in saved.activations.modules}
    totals = {
        name or OUTSIDE_MODULES: each.saved_bytes
        for name, each in memory_use.rolled_up(saved.activations.modules).items()
    }
    rows = {each.name: each for each in timed}
    for name in sorted(totals, key=lambda name: -own.get(name, 0)):
        rows.setdefault(name, ModuleTotals(name, saved.types.get(name, "")))
    return [
        replace(row, saved_bytes=own.get(name, 0), saved_total_bytes=totals.get(name, 0)) for name, row in rows.items()
    ]


def _timed_modules(run: RunData) -> list[ModuleTotals]:
    """Self time by module, summed over all traced steps of the main loop, or else of the first traced loop."""
    rank_data = first_with_captures(run, "torch")
    entries = _torch_entries(rank_data)
    loops = [entry.loop for entry in entries]
    if not loops:
        return []
    loop = run.main_loop if run.main_loop in loops else loops[0]
    totals: list[ModuleTotals] = []
    later = []
    for entry, result in _traces(rank_data, (entry for entry in reversed(entries) if entry.loop == loop)):
        if result.modules_so_far is not None:  # running totals, which version 0.1.0 did not store
            totals = result.modules_so_far
            break
        later.append((entry, result))
    for entry, result in reversed(later):
        totals = add_modules(totals, result, entry.steps)
    return sorted(totals, key=lambda module: -module.forward_s - module.backward_s)


def _torch_entries(rank_data: RankData) -> list[CaptureEntry]:
    return [entry for entry in rank_data.captures if entry.tool == "torch"]


def _traces(rank_data: RankData, entries: Iterable[CaptureEntry]) -> Iterator[tuple[CaptureEntry, TraceResult]]:
    return ((entry, result) for entry, result in with_results(rank_data, entries) if isinstance(result, TraceResult))
