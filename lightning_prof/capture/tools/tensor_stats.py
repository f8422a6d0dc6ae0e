"""Tensor statistics: reduced in chunks on the tensor's device, and combined on the CPU."""

from __future__ import annotations

import collections
import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_prof import torch_private
from lightning_prof.probes.memory import storages
from lightning_prof.store.table import Array

_MAX_CHUNK_ELEMENTS = 1 << 22  # elements, so that temporaries stay small and float32 counts exactly


class Reduced(NamedTuple):
    """A tensor reduced chunk by chunk. A chunk is [mean, std, min, max, non-zero count, finite count]."""

    chunks: list[Tensor]
    sizes: list[int]
    implicit_zeros: int = 0  # of a sparse tensor
    scale: Tensor | None = None  # the gradient scaler's factor, which the values must be divided by


class Statistics(NamedTuple):
    norm: float
    mean: float
    std: float
    min: float
    max: float
    zero_share: float
    not_finite: int


@contextlib.contextmanager
def untracked() -> Iterator[None]:
    """Hides our operators from autograd and from every mode. Selective checkpointing, for one, counts operators."""
    with torch.no_grad(), torch_private.DISABLE_TORCH_FUNCTION(), torch_private.DISABLE_TORCH_DISPATCH():
        yield


def readable(tensor: Tensor) -> Tensor | None:
    """This rank's local tensor, or None if reading it could block, start a collective or change a graph."""
    tensor = storages.local(tensor)
    if storages.is_wrapper(tensor) or tensor.is_nested or tensor.device.type in ("meta", "xla", "lazy"):
        return None
    if not (tensor.is_floating_point() or tensor.is_complex()) or not tensor.numel():
        return None
    if tensor.is_sparse:
        return tensor
    # FSDP frees the storage of a parameter between its uses.
    return tensor if tensor.layout is torch.strided and tensor.untyped_storage().nbytes() else None


def is_shard(tensor: Tensor) -> bool:
    if storages.is_wrapper(tensor) and hasattr(tensor, "placements"):
        return not all(placement.is_replicate() for placement in tensor.placements)
    return hasattr(tensor, "ds_id") or any(hasattr(tensor, mark.name) for mark in torch_private.FSDP_MARKS)


def reduce(tensor: Tensor) -> Reduced:
    values = tensor.detach()
    if values.is_sparse:
        values = values.coalesce().values()
    implicit_zeros = tensor.numel() - values.numel()
    if values.is_complex():
        values = torch.view_as_real(values.resolve_conj())
    chunks = list(_chunks(values))
    return Reduced([_reduce_chunk(each) for each in chunks], [each.numel() for each in chunks], implicit_zeros)


def _chunks(values: Tensor) -> Iterator[Tensor]:
    if values.numel() <= _MAX_CHUNK_ELEMENTS:
        yield from [values] if values.numel() else []
    elif len(values) == 1:
        yield from _chunks(values[0])
    else:
        for part in values.split(max(1, len(values) * _MAX_CHUNK_ELEMENTS // values.numel())):
            yield from _chunks(part)


def _reduce_chunk(values: Tensor) -> Tensor:
    if values.dtype is not torch.float64:
        values = values.float()
    std, mean = torch.std_mean(values, correction=0)
    counts = torch.stack([values.count_nonzero(), values.isfinite().count_nonzero()])
    return torch.cat([torch.stack([mean, std, *torch.aminmax(values)]), counts.to(values.dtype)])


def fetch(reduced: Sequence[Reduced]) -> list[Reduced]:
    """Copy reduced tensors to the CPU, in one transfer for each device and dtype."""
    groups: dict[object, list[Tensor]] = collections.defaultdict(list)
    for each in reduced:
        for tensor in each.chunks if each.scale is None else [*each.chunks, each.scale]:
            groups[tensor.device, tensor.dtype].append(tensor)
    on_host: dict[int, Tensor] = {}
    for tensors in groups.values():
        parts = torch.cat(tensors).cpu().split([len(each) for each in tensors])
        on_host.update(zip(map(id, tensors), parts, strict=True))
    return [
        each._replace(chunks=[on_host[id(chunk)] for chunk in each.chunks], scale=on_host.get(id(each.scale)))
        for each in reduced
    ]


def has_not_finite(fetched: Reduced) -> bool:
    return any(chunk[-1].item() < size for size, chunk in zip(fetched.sizes, fetched.chunks, strict=True))


def statistics(parts: Sequence[Reduced]) -> Statistics:
    """Statistics over all values of the fetched tensors. They match torch's own, with NaN where torch gives NaN."""
    rows = np.array([row for part in parts for row in _rows(part)], np.float64)
    sizes, means, stds, lows, highs, nonzero, finite = rows.T
    count = sizes.sum()
    with np.errstate(all="ignore"):
        mean = _mean(sizes, means, lows, highs)
        squares = sizes @ (stds**2 + (means - mean) ** 2)
        norm = np.sqrt(squares + count * mean**2)
        if finite.sum() < count and not np.isnan(highs).any():
            norm = math.inf
        figures = (norm, mean, np.sqrt(squares / (count - 1)), lows.min(), highs.max(), 1 - nonzero.sum() / count)
    return Statistics._make([*map(float, figures), round(count - finite.sum())])


def _mean(sizes: Array, means: Array, lows: Array, highs: Array) -> float:
    """The mean of all chunks. Infinities are handled apart: a running mean turns one into NaN, and a sum does not."""
    bounds = lows.min() + highs.max()
    return float(sizes @ means / sizes.sum() if np.isfinite([lows, highs]).all() else bounds)


def _rows(part: Reduced) -> Iterator[list[float]]:
    scale = 1.0 if part.scale is None else part.scale.item()
    for size, chunk in zip(part.sizes, part.chunks, strict=True):
        *values, nonzero, finite = chunk.tolist()
        yield [size, *(value / (scale or math.nan) for value in values), nonzero, finite]
    if part.implicit_zeros:
        yield [part.implicit_zeros, 0, 0, 0, 0, 0, part.implicit_zeros]
