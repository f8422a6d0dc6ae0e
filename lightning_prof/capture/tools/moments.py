"""Statistics of tensors: reduced where they lie, a piece at a time, and put together on the host."""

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

_LARGEST_PIECE = 1 << 22  # elements, so that temporaries stay small and float32 counts exactly


class Reduced(NamedTuple):
    """A tensor's pieces. Each is its mean, spread, least and greatest value, and its non-zero and finite counts."""

    pieces: list[Tensor]
    sizes: list[int]
    implicit_zeros: int = 0  # of a sparse tensor
    scale: Tensor | None = None  # by which its values are too large


class Statistics(NamedTuple):
    norm: float
    mean: float
    std: float
    min: float
    max: float
    zero_share: float
    not_finite: int


@contextlib.contextmanager
def unseen() -> Iterator[None]:
    """Hides our operators from autograd and from every mode. Selective checkpointing, for one, counts operators."""
    with torch.no_grad(), torch_private.DISABLE_TORCH_FUNCTION(), torch_private.DISABLE_TORCH_DISPATCH():
        yield


def readable(tensor: Tensor) -> Tensor | None:
    """This rank's part of it, unless reading that could wait, start a collective or change a graph."""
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
    pieces = list(_pieces(values))
    return Reduced([_reduce_piece(each) for each in pieces], [each.numel() for each in pieces], implicit_zeros)


def _pieces(values: Tensor) -> Iterator[Tensor]:
    if values.numel() <= _LARGEST_PIECE:
        yield from [values] if values.numel() else []
    elif len(values) == 1:
        yield from _pieces(values[0])
    else:
        for part in values.split(max(1, len(values) * _LARGEST_PIECE // values.numel())):
            yield from _pieces(part)


def _reduce_piece(values: Tensor) -> Tensor:
    if values.dtype is not torch.float64:
        values = values.float()
    spread, mean = torch.std_mean(values, correction=0)
    counts = torch.stack([values.count_nonzero(), values.isfinite().count_nonzero()])
    return torch.cat([torch.stack([mean, spread, *torch.aminmax(values)]), counts.to(values.dtype)])


def fetch(reduced: Sequence[Reduced]) -> list[Reduced]:
    """The same on the host, in one transfer for each device and type."""
    groups: dict[object, list[Tensor]] = collections.defaultdict(list)
    for each in reduced:
        for tensor in each.pieces if each.scale is None else [*each.pieces, each.scale]:
            groups[tensor.device, tensor.dtype].append(tensor)
    on_host: dict[int, Tensor] = {}
    for tensors in groups.values():
        parts = torch.cat(tensors).cpu().split([len(each) for each in tensors])
        on_host.update(zip(map(id, tensors), parts, strict=True))
    return [
        each._replace(pieces=[on_host[id(piece)] for piece in each.pieces], scale=on_host.get(id(each.scale)))
        for each in reduced
    ]


def has_not_finite(fetched: Reduced) -> bool:
    return any(piece[-1].item() < size for size, piece in zip(fetched.sizes, fetched.pieces, strict=True))


def statistics(parts: Sequence[Reduced]) -> Statistics:
    """Over all the values of fetched tensors. They are torch's own figures, NaN where torch would give that."""
    rows = np.array([row for part in parts for row in _rows(part)], np.float64)
    sizes, means, spreads, lows, highs, nonzero, finite = rows.T
    count = sizes.sum()
    with np.errstate(all="ignore"):
        mean = _mean(sizes, means, lows, highs)
        squares = sizes @ (spreads**2 + (means - mean) ** 2)
        norm = np.sqrt(squares + count * mean**2)
        if finite.sum() < count and not np.isnan(highs).any():
            norm = math.inf
        figures = (norm, mean, np.sqrt(squares / (count - 1)), lows.min(), highs.max(), 1 - nonzero.sum() / count)
    return Statistics._make([*map(float, figures), round(count - finite.sum())])


def _mean(sizes: Array, means: Array, lows: Array, highs: Array) -> float:
    """A running mean turns an infinity into NaN, which a sum does not."""
    bounds = lows.min() + highs.max()
    return float(sizes @ means / sizes.sum() if np.isfinite([lows, highs]).all() else bounds)


def _rows(part: Reduced) -> Iterator[list[float]]:
    scale = 1.0 if part.scale is None else part.scale.item()
    for size, piece in zip(part.sizes, part.pieces, strict=True):
        *values, nonzero, finite = piece.tolist()
        yield [size, *(value / (scale or math.nan) for value in values), nonzero, finite]
    if part.implicit_zeros:
        yield [part.implicit_zeros, 0, 0, 0, 0, 0, part.implicit_zeros]
