"""What can still be known when a loss is not finite. Only tensors in the host's memory are read."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from lightning_prof.probes import storages
from lightning_prof.probes.training import BatchPart, Training
from lightning_prof.store.state import BatchValues, Weights

_IGNORED_BY_DEFAULT = -100


def of_batch(parts: dict[str, BatchPart], model: nn.Module | None) -> list[BatchValues] | None:
    readable = {name: part.values for name, part in parts.items() if part.values is not None}
    if not readable:
        return None
    modules = () if model is None else nn.Module.modules(model)
    ignored = {
        _IGNORED_BY_DEFAULT,
        *(label for each in modules if type(label := vars(each).get("ignore_index")) is int),
    }
    found = [_of_values(name, values, ignored) for name, values in readable.items()]
    return [each for each in found if each.not_finite or each.is_all_ignored]


def _of_values(name: str, values: Tensor | np.ndarray, ignored: set[int]) -> BatchValues:
    if isinstance(values, Tensor):
        is_float = values.is_floating_point()
        is_label = not is_float and not values.is_complex() and values.dtype is not torch.bool
        not_finite = int((~values.isfinite()).sum()) if is_float else 0
    else:
        is_label = values.dtype.kind in "iu"
        not_finite = int((~np.isfinite(values)).sum()) if values.dtype.kind == "f" else 0
    if is_label and 0 not in values.shape and (lowest := int(values.min())) in ignored:
        return BatchValues(name, is_all_ignored=lowest == int(values.max()))
    return BatchValues(name, not_finite)


def of_weights(training: Training) -> Weights | None:
    bounds = {name: _largest(tensor) for name, tensor in _readable_weights(training)}
    if not bounds:
        return None
    broken = [name for name, largest in bounds.items() if not math.isfinite(largest)]
    return Weights(len(broken), broken[0] if broken else "", max(filter(math.isfinite, bounds.values()), default=0.0))


def _readable_weights(training: Training) -> Iterator[tuple[str, Tensor]]:
    for name, parameter in training.named_parameters().items():
        tensor = storages.local(parameter)
        is_plain = not storages.is_wrapper(tensor) and tensor.is_cpu and tensor.layout is torch.strided
        if is_plain and tensor.is_floating_point() and tensor.numel() and tensor.untyped_storage().nbytes():
            yield name, tensor.detach()


def _largest(tensor: Tensor) -> float:
    """Without a temporary of the tensor's size. Both bounds are NaN if any value is."""
    lowest, highest = torch.aminmax(tensor)
    return max(abs(float(lowest)), abs(float(highest)))


def learning_rates(training: Training) -> list[float]:
    rates = (group.get("lr") for optimizer in training.optimizers() for group in optimizer.param_groups)
    return sorted({float(rate) for rate in rates if isinstance(rate, (int, float)) and math.isfinite(rate)})[-4:]
