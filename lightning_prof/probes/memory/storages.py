"""The memory that tensors hold on this rank, with each piece of it counted once."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch import Tensor

from lightning_prof import torch_private

_WITHOUT_ADDRESSES = ("xla", "lazy", "meta")
_VALUES_OF: dict[type, Any] = {dict: dict.values, list: list.__iter__, tuple: tuple.__iter__}


def local(tensor: Tensor) -> Tensor:
    """Of a DTensor, this rank's part. Asking it for anything else could start a collective."""
    return getattr(tensor, torch_private.LOCAL_SHARD.name, tensor) if is_wrapper(tensor) else tensor


def is_wrapper(tensor: Tensor) -> bool:
    """Whether its class answers operators itself, and may have no memory of its own."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def pieces(tensor: Tensor) -> dict[Hashable, int]:
    """The bytes of each storage that it rests on, by a key that is the same for all who share that storage."""
    if is_wrapper(tensor) and hasattr(tensor, "__tensor_flatten__"):  # such as a DTensor, or a quantised weight
        inner = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
        return pieces_of_all(each for each in inner if isinstance(each, Tensor))
    if tensor.is_sparse:
        return pieces_of_all([torch_private.SPARSE_INDICES.of(tensor)(), torch_private.SPARSE_VALUES.of(tensor)()])
    if is_wrapper(tensor) or tensor.layout is not torch.strided or tensor.device.type in _WITHOUT_ADDRESSES:
        return {id(tensor): 0 if tensor.is_meta else tensor.numel() * tensor.element_size()}
    storage = tensor.untyped_storage()
    return {torch_private.STORAGE_ADDRESS.of(storage): storage.nbytes()}


def pieces_of_all(tensors: Iterable[Tensor]) -> dict[Hashable, int]:
    return {key: count for tensor in tensors for key, count in pieces(tensor).items()}


def total_bytes(tensors: Iterable[Tensor]) -> int:
    return sum(pieces_of_all(tensors).values())


def tensors_in(thing: Any, depth: int = 2) -> list[Tensor]:
    """In the built-in containers, and without running any code of a subclass."""
    kind = type(thing)
    if issubclass(kind, Tensor):
        return [thing]
    for base, values in _VALUES_OF.items():
        if depth and issubclass(kind, base):
            return [tensor for each in list(values(thing)) for tensor in tensors_in(each, depth - 1)]
    return []
