"""The results of the memory and tensors tools as text."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from lightning_prof.analysis.captures import OUTSIDE_MODULES
from lightning_prof.analysis.losses.tensors import Grid, TensorWindow
from lightning_prof.analysis.memory import memory_use
from lightning_prof.analysis.units import plural, size
from lightning_prof.report.layout import paragraph, table
from lightning_prof.store.results import MemoryResult, TensorKind

_MAX_ROWS = 24
_WEIGHT_KINDS: tuple[TensorKind, ...] = ("parameter", "gradient", "update")
_MIN_BLOCK_SHARE = 0.01


def saved(result: MemoryResult) -> Iterator[str]:
    """The table of activations that each module saved for backward."""
    total_bytes = result.activations.saved_bytes
    if not total_bytes:
        yield "  Nothing was kept for backward." if result.step is not None else "  The window had no backward pass."
        return
    blocks = memory_use.rolled_up(result.activations.modules)
    large = [name for name, block in blocks.items() if block.saved_bytes >= _MIN_BLOCK_SHARE * total_bytes]
    depth = max(name.count(".") for name in blocks)
    while depth and sum(name.count(".") <= depth for name in large) > _MAX_ROWS:
        depth -= 1
    shown = [name for name in large if name.count(".") <= depth]
    rows = [_saved_row(name, result, blocks[name].saved_bytes) for name in _as_tree(shown)[: 2 * _MAX_ROWS]]
    yield from table([f"  Kept for backward in step {result.step}: {size(total_bytes)}", "in all", "share"], rows)
    if (best := memory_use.best_checkpointing(result.activations.modules)) is not None:
        which = f"{best.blocks[0]} to {best.blocks[-1]}"
        yield from paragraph(f"Checkpointing each of {which} would free about {size(best.freed_bytes)}.")


def _as_tree(names: list[str], parent: str = "") -> list[str]:
    children = [name for name in names if name.rpartition(".")[0] == parent]
    return [each for name in children for each in (name, *(_as_tree(names, name) if name else ()))]


def _saved_row(name: str, result: MemoryResult, saved_bytes: int) -> list[str]:
    kind = result.types.get(name)
    label = f"{'  ' * (2 + name.count('.'))}{name or OUTSIDE_MODULES}{f' ({kind})' if kind else ''}"
    return [label, size(saved_bytes), f"{saved_bytes / result.activations.saved_bytes:.0%}"]


def statistics(window: TensorWindow) -> Iterator[str]:
    """A row for each weight, from the input to the output. Each figure is the median over the window."""
    norms = {kind: _medians(window.grid(kind, "norm")) for kind in _WEIGHT_KINDS}
    stds = _medians(window.grid("output", "std"))
    zeros = _medians(window.grid("output", "zero_share"))
    listed = next(
        (grid for kind in norms if (grid := window.grid(kind, "norm")).tensors), window.grid("output", "norm")
    )
    chosen = [each for each in listed.tensors if each.dimensions >= 2] or listed.tensors
    shown = [
        chosen[index] for index in np.unique(np.linspace(0, len(chosen) - 1, _MAX_ROWS).round().astype(int)) if chosen
    ]
    rows = []
    for tensor in shown:
        module = tensor.name if tensor.kind == "output" else tensor.name.rpartition(".")[0]
        figures = [*(each.get(tensor.name) for each in norms.values()), stds.get(module)]
        cells = ["-" if figure is None else f"{figure:.3g}" for figure in figures]
        zero_share = f"{zeros[module]:.0%}" if module in zeros else "-"
        rows.append([f"    {tensor.name}{' (shard)' * tensor.is_shard}", *cells, zero_share])
    if rows:
        yield from table(["  Median of the steps", "norm", "gradient", "update", "output std", "output 0"], rows)
    for note in window.result.notes:
        yield from paragraph(note)
    count = plural(len(window.result.tensors), "tensor")
    yield from paragraph(f'The page and run.table("tensors") have each step of all {count}.')


def _medians(grid: Grid) -> dict[str, float]:
    rows = zip(grid.tensors, grid.values, grid.is_measured, strict=True)
    return {tensor.name: float(np.sort(values[known])[known.sum() // 2]) for tensor, values, known in rows}
