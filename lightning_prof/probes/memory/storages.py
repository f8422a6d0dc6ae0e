"""Count the memory of tensors on this rank, with each storage counted once."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch import Tensor

from lightning_prof import torch_private

_WITHOUT_ADDRESSES = ("xla", "lazy", "meta")
_VALUES_OF: dict[type, Any] = {dict: dict.values, list: list.__iter__, tuple: tuple.__iter__}


def local(tensor: Tensor) -> Tensor:
    """A DTensor's local shard, or any other tensor itself. Other operations on a DTensor could start a collective."""
    return getattr(tensor, torch_private.LOCAL_SHARD.name, tensor) if is_wrapper(tensor) else tensor


def is_wrapper(tensor: Tensor) -> bool:
    """Whether the tensor's class overrides `__torch_dispatch__`, and so may have no storage of its own."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def storage_sizes(tensor: Tensor) -> dict[Hashable, int]:
    """The size in bytes of each storage behind the tensor. Tensors that share a storage get the same key."""
    if is_wrapper(tensor) and hasattr(tensor, "__tensor_flatten__"):  # such as a DTensor, or a quantised weight
        inner = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
        return storage_sizes_of_all(each for each in inner if isinstance(each, Tensor))
    if tensor.is_sparse:
        return storage_sizes_of_all(
            [torch_private.SPARSE_INDICES.of(tensor)(), torch_private.SPARSE_VALUES.of(tensor)()]
        )
    if is_wrapper(tensor) or tensor.layout is not torch.strided or tensor.device.type in _WITHOUT_ADDRESSES:
        return {id(tensor): 0 if tensor.is_meta else tensor.numel() * tensor.element_size()}
    storage = tensor.untyped_storage()
    return {torch_private.STORAGE_ADDRESS.of(storage): storage.nbytes()}


def storage_sizes_of_all(tensors: Iterable[Tensor]) -> dict[Hashable, int]:
    return {key: count for tensor in tensors for key, count in storage_sizes(tensor).items()}


def total_bytes(tensors: Iterable[Tensor]) -> int:
    return sum(storage_sizes_of_all(tensors).values())


def tensors_in(obj: Any, depth: int = 2) -> list[Tensor]:
    """The tensors inside nested dicts, lists and tuples, found without running any code of a subclass."""
    kind = type(obj)
    if issubclass(kind, Tensor):
        return [obj]
    for base, values in _VALUES_OF.items():
        if depth and issubclass(kind, base):
            return [tensor for each in list(values(obj)) for tensor in tensors_in(each, depth - 1)]
    return []
