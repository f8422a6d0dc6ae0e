"""Read a batch's size and its tensors.

A batch can be any object of the user's: lazy, one that counts its reads, or one that loads on access. So none of its
own code is run. Only what the built-in types store is read.
"""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_prof import signals, torch_private
from lightning_prof.faults import Faults
from lightning_prof.probes.memory.attributes import own_attributes
from lightning_prof.probes.training import BatchEntry, BatchInspector
from lightning_prof.store.format import UNMEASURED

_MAX_DEPTH = 4
_MAX_ITEMS = 8
_MAX_TENSORS = 32  # of a batch, and of each container in it
_MAX_KEY_LENGTH = 60
# Gives 0 for a scalar tensor. `shape` builds an object, and with cold caches that took 2% of a trivial step.
_length: Callable[[Tensor], int] = super(Tensor, Tensor).__len__


def batch_size(batch: Any, nominal: int | None) -> int:
    """The number of samples in a batch: the first dimension of its first tensor.

    Falls back to `nominal`, the loader's batch size, if there is no such dimension or it is larger, and so is time.
    """
    try:
        if type(batch) is Tensor:
            found: int | None = _length(batch) or _leading_size(batch, nominal, 0)
        else:
            found = _leading_size(batch, nominal, _MAX_DEPTH)
    except Exception as error:  # a tensor without dimensions, or a nested one
        signals.raise_if_from_a_handler(error)
        found = None
    if type(found) is not int or (nominal and found > nominal):
        return nominal or UNMEASURED
    return found


def _leading_size(item: Any, nominal: int | None, depth: int) -> int | None:
    kind = type(item)  # not isinstance, which asks the object for its `__class__`
    inner: Iterable[Any]
    if kind is Tensor:
        return _length(item) or (0 if item.ndim else None)
    if issubclass(kind, (list, tuple)):
        base: Any = list if issubclass(kind, list) else tuple
        length: int = base.__len__(item)
        if length and (issubclass(type(base.__getitem__(item, 0)), str) or (length == nominal and length > 2)):
            return length  # one entry for each sample
        inner = base.__iter__(item)
    elif issubclass(kind, dict):
        inner = dict.values(item)
    elif issubclass(kind, Mapping):  # such as a UserDict, which keeps a real one in an attribute
        inner = [value for value in own_attributes(item).values() if issubclass(type(value), dict)]
    else:
        shape = _shape(item)
        return shape[0] if shape else None
    for each in itertools.islice(inner, _MAX_ITEMS if depth else 0):
        if (found := _leading_size(each, nominal, depth - 1)) is not None:
            return found
    return None


def _shape(item: Any) -> tuple[int, ...] | None:
    if issubclass(type(item), Tensor):
        with torch_private.DISABLE_TORCH_FUNCTION():
            return tuple(Tensor.size(item))
    if issubclass(type(item), np.ndarray):
        return tuple(vars(np.ndarray)["shape"].__get__(item))
    shape = inspect.getattr_static(item, "shape", None)
    return shape if type(shape) in (tuple, torch.Size) else None


def run_batch_inspector(batch: object, inspector: BatchInspector, faults: Faults) -> bool:
    """Pass the batch's tensors to `inspector`. Returns whether it wants the next batch too."""
    with faults.guard("Looking at batches"), torch_private.DISABLE_TORCH_FUNCTION():
        return inspector(batch_tensors(batch))
    return False


def batch_tensors(batch: object) -> dict[str, BatchEntry]:
    """The tensors and arrays in a batch, by name."""
    with torch_private.DISABLE_TORCH_FUNCTION():
        return dict(itertools.islice(_named_tensors(batch, "", _MAX_DEPTH), _MAX_TENSORS))


def _named_tensors(item: Any, name: str, depth: int) -> Iterator[tuple[str, BatchEntry]]:
    kind = type(item)
    if issubclass(kind, Tensor):
        if not Tensor.is_nested.__get__(item):  # type: ignore[attr-defined]
            is_plain = kind is Tensor and item.is_cpu and item.layout is torch.strided
            dtype = str(Tensor.dtype.__get__(item)).removeprefix("torch.")  # type: ignore[attr-defined]
            yield name or "batch", BatchEntry(_shape(item) or (), dtype, item if is_plain else None)
    elif issubclass(kind, np.ndarray):
        dtype = vars(np.ndarray)["dtype"].__get__(item).name
        yield name or "batch", BatchEntry(_shape(item) or (), dtype, item if kind is np.ndarray else None)
    elif depth:
        for key, inner in itertools.islice(_members(item), _MAX_TENSORS):
            yield from _named_tensors(inner, _name_of_member(name, key), depth - 1)


def _members(item: Any) -> Iterable[tuple[object, object]]:
    """The keys and values of a container. A key of None adds nothing to the member's name."""
    kind = type(item)
    if issubclass(kind, dict):
        return dict.items(item)
    if issubclass(kind, list):
        return enumerate(list.__iter__(item))
    if issubclass(kind, tuple):
        fields = inspect.getattr_static(kind, "_fields", None)
        return zip(fields if type(fields) is tuple else itertools.count(), tuple.__iter__(item), strict=False)
    attributes = own_attributes(item)
    if issubclass(kind, Mapping):
        return [(None, value) for value in attributes.values() if issubclass(type(value), dict)]
    is_dataclass = inspect.getattr_static(kind, "__dataclass_fields__", None) is not None
    return [(key, value) for key, value in attributes.items() if is_dataclass or issubclass(type(value), Tensor)]


def _name_of_member(outer: str, key: object) -> str:
    if key is None:
        return outer
    if type(key) is str:
        return f"{outer}.{key[:_MAX_KEY_LENGTH]}" if outer else key[:_MAX_KEY_LENGTH]
    return f"{outer or 'batch'}[{key if type(key) is int else '?'}]"
