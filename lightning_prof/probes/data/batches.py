"""Sample the shapes and padding of each loop's batches: the first few, and then at growing intervals."""

from __future__ import annotations

import math

import numpy as np
import torch

from lightning_prof.actions import WORKING_LOOPS
from lightning_prof.probes.data import padding
from lightning_prof.probes.probe import Probe, ProbeContext
from lightning_prof.probes.training import BatchEntry
from lightning_prof.store.state import Batches, BatchTensor, State, TokenCount

_FIRST_BATCHES = 16
_BACKOFF_FACTOR = 1.1  # between the step numbers of two samples, so that a billion steps give 200 samples
_MAX_ELEMENTS = 1 << 21  # a larger tensor is not read, since that would take over 20 ms
_MAX_SIZES = 200
_ID_DTYPES = ("bool", "uint8", "int8", "int16", "int32", "int64")
_FLOAT_DTYPES = ("float32", "float64")


class BatchProbe(Probe):
    name = "Looking at batches"

    def __init__(self, stage: ProbeContext) -> None:
        super().__init__(stage)
        self._records: dict[str, Batches] = {}
        self._due_step: dict[str, float] = dict.fromkeys(WORKING_LOOPS, 0)

    def enter_loop(self) -> None:
        self._request_batch()

    def tick(self) -> None:
        loop = self.session.step
        if loop is not None and loop.name in self._records and loop.count >= self._due_step[loop.name]:
            self._due_step[loop.name] = loop.count * _BACKOFF_FACTOR + 1  # even if the host passes us no batch
            self.stage.between_steps(self._request_batch)

    def store(self, state: State) -> None:
        state.batches = self._records

    def _request_batch(self) -> None:
        self.stage.inspect_batches(self._inspect)

    def _inspect(self, batch: dict[str, BatchEntry]) -> bool:
        loop = self.session.step
        if loop is None or loop.name not in WORKING_LOOPS:
            return False
        before = self._records.get(loop.name)
        is_due = before is None or before.sampled < _FIRST_BATCHES or loop.count >= _last_step(before) * _BACKOFF_FACTOR
        if is_due:
            self._records = {**self._records, loop.name: _with_batch(before, loop.count, batch)}
            self._due_step[loop.name] = loop.count * _BACKOFF_FACTOR + 1
        return self._records[loop.name].sampled < _FIRST_BATCHES


def _last_step(record: Batches) -> int:
    return record.counts[-1].step if record.counts else 0


def _with_batch(before: Batches | None, step: int, batch: dict[str, BatchEntry]) -> Batches:
    tensors = [BatchTensor(name, list(tensor.shape), tensor.dtype) for name, tensor in batch.items()]
    before = before or Batches(tensors, sampled=0)
    differs = [each.shape[1:] for each in tensors] != [each.shape[1:] for each in before.tensors]
    matrices = {name: _to_matrix(tensor) for name, tensor in batch.items() if _may_show_padding(name, tensor)}
    found = padding.sequences(matrices, {name: tensor.shape for name, tensor in batch.items()})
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
        elements=[*before.elements, sum(math.prod(tensor.shape) for tensor in batch.values())][-_MAX_SIZES:],
    )


def _may_show_padding(name: str, tensor: BatchEntry) -> bool:
    is_ids = tensor.dtype in _ID_DTYPES or (tensor.dtype in _FLOAT_DTYPES and "mask" in name.lower())
    return is_ids and tensor.values is not None and len(tensor.shape) == 2 and math.prod(tensor.shape) <= _MAX_ELEMENTS


def _to_matrix(tensor: BatchEntry) -> padding.Matrix:
    if isinstance(tensor.values, torch.Tensor):
        return tensor.values.detach().clone().numpy()  # a copy, since a tensor shared with NumPy can never be resized
    return np.asarray(tensor.values)
