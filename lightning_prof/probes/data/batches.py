"""Look at a few batches of each loop: the first ones, and then ever fewer."""

from __future__ import annotations

import math

import numpy as np
import torch

from lightning_prof.actions import WORKING_LOOPS
from lightning_prof.probes.data import padding
from lightning_prof.probes.probe import Probe, ProbeContext
from lightning_prof.probes.training import BatchPart
from lightning_prof.store.state import Batches, BatchTensor, State, TokenCount

_FIRST_BATCHES = 16
_LATER = 1.1  # times the steps so far, so that a billion steps leave 200 counts
_MOST_ELEMENTS = 1 << 21  # a larger tensor is not read, since that would take over 20 ms
_MOST_SIZES = 200
_IDS = ("bool", "uint8", "int8", "int16", "int32", "int64")
_FLOATS = ("float32", "float64")


class BatchProbe(Probe):
    name = "Looking at batches"

    def __init__(self, stage: ProbeContext) -> None:
        super().__init__(stage)
        self._records: dict[str, Batches] = {}
        self._due_step: dict[str, float] = dict.fromkeys(WORKING_LOOPS, 0)

    def enter_loop(self) -> None:
        self._ask()

    def tick(self) -> None:
        loop = self.session.step
        if loop is not None and loop.name in self._records and loop.count >= self._due_step[loop.name]:
            self._due_step[loop.name] = loop.count * _LATER + 1  # also if the host shows us none
            self.stage.between_steps(self._ask)

    def store(self, state: State) -> None:
        state.batches = self._records

    def _ask(self) -> None:
        self.stage.inspect_batches(self._look)

    def _look(self, parts: dict[str, BatchPart]) -> bool:
        loop = self.session.step
        if loop is None or loop.name not in WORKING_LOOPS:
            return False
        before = self._records.get(loop.name)
        is_due = before is None or before.sampled < _FIRST_BATCHES or loop.count >= _last_step(before) * _LATER
        if is_due:
            self._records = {**self._records, loop.name: _with_batch(before, loop.count, parts)}
            self._due_step[loop.name] = loop.count * _LATER + 1
        return self._records[loop.name].sampled < _FIRST_BATCHES


def _last_step(record: Batches) -> int:
    return record.counts[-1].step if record.counts else 0


def _with_batch(before: Batches | None, step: int, parts: dict[str, BatchPart]) -> Batches:
    tensors = [BatchTensor(name, list(part.shape), part.dtype) for name, part in parts.items()]
    before = before or Batches(tensors, sampled=0)
    differs = [each.shape[1:] for each in tensors] != [each.shape[1:] for each in before.tensors]
    grids = {name: _grid(part) for name, part in parts.items() if _may_show_padding(name, part)}
    found = padding.sequences(grids, {name: part.shape for name, part in parts.items()})
    counts = before.counts
    if found is not None:
        lengths = found.lengths
        counts = [*counts, TokenCount(step, len(lengths), found.width, int(lengths.max()), int(lengths.sum()))]
    return Batches(
        tensors=before.tensors,
        sampled=before.sampled + 1,
        other_shapes=before.other_shapes + differs,
        counts=counts,
        padded=before.padded or (found.source if found else ""),
        has_mask=before.has_mask or bool(found and found.has_mask),
        elements=[*before.elements, sum(math.prod(part.shape) for part in parts.values())][-_MOST_SIZES:],
    )


def _may_show_padding(name: str, part: BatchPart) -> bool:
    is_ids = part.dtype in _IDS or (part.dtype in _FLOATS and "mask" in name.lower())
    return is_ids and part.values is not None and len(part.shape) == 2 and math.prod(part.shape) <= _MOST_ELEMENTS


def _grid(part: BatchPart) -> padding.Grid:
    if isinstance(part.values, torch.Tensor):
        return part.values.detach().clone().numpy()  # a copy, since a tensor that NumPy has seen can never be resized
    return np.asarray(part.values)
