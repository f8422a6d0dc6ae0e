"""What `tensors` captures measured, as a table for each kind of tensor."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lightning_prof.analysis import captures
from lightning_prof.store.results import TENSOR_COLUMNS, TensorFacts, TensorKind, TensorsResult, first_and_latest
from lightning_prof.store.run_data import RankData
from lightning_prof.store.state import CaptureEntry
from lightning_prof.store.table import Array


class Grid(NamedTuple):
    """One statistic, with a row for each tensor and a column for each step."""

    tensors: list[TensorFacts]
    steps: list[int]
    values: Array  # NaN also where nothing was measured
    is_measured: Array


class TensorWindow:
    def __init__(self, entry: CaptureEntry, result: TensorsResult) -> None:
        self.entry = entry
        self.result = result
        matrix = np.frombuffer(result.rows, "<f8").reshape(-1, len(TENSOR_COLUMNS))
        self.columns: dict[str, Array] = dict(zip(TENSOR_COLUMNS, matrix.T, strict=True))
        for name in ("step", "tensor", "not_finite"):
            self.columns[name] = self.columns[name].astype(np.int64)

    def grid(self, kind: TensorKind, statistic: str) -> Grid:
        """One statistic for all tensors of a kind, ordered from the model's input to its output."""
        indices = [index for index, facts in enumerate(self.result.tensors) if facts.kind == kind]
        indices.sort(key=lambda index: self._depth(self.result.tensors[index]))
        row_of = np.full(len(self.result.tensors), -1)
        row_of[indices] = np.arange(len(indices))
        rows = row_of[self.columns["tensor"]]
        is_of_kind = rows >= 0
        steps, columns = np.unique(self.columns["step"][is_of_kind], return_inverse=True)
        values = np.full((len(indices), len(steps)), np.nan)
        values[rows[is_of_kind], columns] = self.columns[statistic][is_of_kind]
        is_measured = np.zeros(values.shape, bool)
        is_measured[rows[is_of_kind], columns] = True
        return Grid([self.result.tensors[index] for index in indices], steps.tolist(), values, is_measured)

    def _depth(self, facts: TensorFacts) -> int:
        """The position in call order of the tensor's module, or of the nearest enclosing module with an output."""
        name = facts.name
        while name and name not in self._call_order:
            name = name.rpartition(".")[0]
        return self._call_order.get(name, -1)

    @functools.cached_property
    def _call_order(self) -> dict[str, int]:
        return {facts.name: index for index, facts in enumerate(self.result.tensors) if facts.kind == "output"}


def capture_entries(rank_data: RankData) -> list[CaptureEntry]:
    return [entry for entry in rank_data.captures if entry.tool == "tensors"]


def windows(rank_data: RankData, every_one: bool = False) -> Iterator[TensorWindow]:
    """The first and the latest `tensors` captures, which reports read, or all of them if `every_one` is set."""
    entries = capture_entries(rank_data)
    for entry, result in captures.with_results(rank_data, entries if every_one else first_and_latest(entries)):
        if isinstance(result, TensorsResult):
            yield TensorWindow(entry, result)


class Origin(NamedTuple):
    """The module or weight in which NaN or infinity first appeared."""

    name: str
    evidence: str


def origin_of_not_finite(rank_data: RankData, step: int) -> Origin | None:
    """Where NaN or infinity first appeared, or None if no `tensors` capture covers the step."""
    around = [
        each for each in capture_entries(rank_data) if each.loop == "train" and 0 <= step - each.start < each.steps
    ]
    for entry, result in captures.with_results(rank_data, around):
        if isinstance(result, TensorsResult):
            window = TensorWindow(entry, result)
            return _first_not_finite_gradient(window, step) or _first_not_finite_output(window, step)
    return None


def _first_not_finite_gradient(window: TensorWindow, step: int) -> Origin | None:
    """Finds a gradient that was not finite before `step`.

    Backward runs from the output to the input, so it began in the last layer that has one.
    """
    if window.result.has_scaler:  # a gradient scaler skips such an update
        return None
    grid = window.grid("gradient", "not_finite")
    for column, earlier in enumerate(grid.steps):
        rows = np.flatnonzero(grid.values[:, column] > 0)
        if earlier < step and len(rows):
            name = grid.tensors[rows[-1]].name
            evidence = f"In step {earlier} the first gradient that backward made not finite was that of {name}."
            return Origin(name, evidence)
    return None


def _first_not_finite_output(window: TensorWindow, step: int) -> Origin | None:
    if not any(facts.kind == "output" for facts in window.result.tensors):
        return None
    by_step = window.result.first_not_finite
    usual = by_step.get(str(step - 1), [])  # such as a mask that is filled with minus infinity
    names = by_step.get(str(step), [])
    if first := next((name for name in names if name not in usual), None):
        return Origin(first, f"The first module whose output was not finite was {first}.")
    if names:
        return Origin(names[0], f"The output of {names[0]} was not finite, as in the step before.")
    return Origin("the loss", "All outputs that the capture read were finite, so it began after them, in the loss.")
