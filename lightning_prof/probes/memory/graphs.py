"""Read autograd's graph: its nodes, and what they keep for backward. Nothing here changes it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_prof import signals, torch_private
from lightning_prof.probes.memory import storages
from lightning_prof.store.state import Activations, SavedActivations

MOST_NODES = 100_000  # a second's work
_SAVED = torch_private.RAW_SAVED_PREFIX.name

Node = Any
ReadSaved = Callable[[Node, str], list[object]]  # gets a node, and the name of something that it saves


def next_number() -> int:
    """Each thread numbers its nodes as it makes them."""
    return int(torch_private.NEXT_SEQUENCE_NUMBER())


def number_of(node: Node) -> int:
    return int(torch_private.SEQUENCE_NUMBER.of(node)())


def nodes_behind(tensors: Iterable[Tensor], most: int = MOST_NODES) -> list[Node]:
    """In the order in which they were made, without the leaves. Of a larger graph, those nearest to the tensors."""
    found = list(dict.fromkeys(tensor.grad_fn for tensor in tensors if tensor.grad_fn is not None))
    seen = set(found)
    for node in found:
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen and not _is_leaf(earlier) and len(found) < most:
                seen.add(earlier)
                found.append(earlier)
    return sorted(found, key=number_of)


def leaves_of(node: Node) -> list[Tensor]:
    """The trained tensors that go straight into it."""
    return [earlier.variable for earlier, _ in node.next_functions if _is_leaf(earlier)]


def _is_leaf(node: Node) -> bool:
    return type(node).__name__ == "AccumulateGrad"


def can_peek() -> bool:
    """Whether this torch shows a saved tensor as it is. Unpacking one would run a checkpointed block again."""
    return hasattr(torch_private.SAVED_TENSOR.get(), "data")


def peek(node: Node, name: str) -> list[object]:
    return [saved.data for saved in _as_list(getattr(node, _SAVED + name)) if saved is not None]


def unpack(node: Node, name: str) -> list[object]:
    """Only for a node that was made under no hook for saved tensors."""
    is_users = isinstance(node, torch.autograd.function.BackwardCFunction)
    return _as_list(node.saved_tensors if is_users else getattr(node, torch_private.SAVED_PREFIX.name + name))


def _as_list(saved: Any) -> list[Any]:
    return list(saved) if isinstance(saved, tuple) else [saved]


def kept_by(
    nodes: Sequence[Node], owners: Sequence[str], weights: Iterable[Tensor], read: ReadSaved = peek
) -> Activations:
    """`owners` names the module of each node. The weights, and views of them, are there in any case."""
    of_weights = set(storages.pieces_of_all(weights))
    counted: dict[Hashable, Tensor] = {}  # the tensors stay, so that no other storage gets the same key
    modules: dict[str, SavedActivations] = {}
    largest_bytes = 0
    for node, owner in zip(nodes, owners, strict=True):
        for tensor in _saved_tensors(node, read):
            for key, size_bytes in storages.pieces(tensor).items():
                if key in of_weights:
                    continue
                # A batch may be a slice of the whole dataset.
                if not tensor.requires_grad and torch_private.IS_VIEW.of(tensor)():
                    size_bytes = min(size_bytes, tensor.numel() * tensor.element_size())
                before = modules.get(owner) or SavedActivations(owner, 0, size_bytes)
                modules[owner] = before._replace(saved_bytes=before.saved_bytes + size_bytes * (key not in counted))
                counted[key] = tensor
                largest_bytes = max(largest_bytes, size_bytes)
    return Activations(sum(each.saved_bytes for each in modules.values()), list(modules.values()), largest_bytes)


def _saved_tensors(node: Node, read: ReadSaved) -> Iterator[Tensor]:
    """Not those that a hook has packed into something else, as checkpointing and offloading do."""
    node_type: Any = type(node)
    for name in _names_of_saved(node_type):
        with signals.suppress(RuntimeError):  # backward has freed it, or will refuse it
            yield from (each for each in read(node, name) if isinstance(each, Tensor) and not _is_parameter(each))


def _is_parameter(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) or isinstance(torch_private.VIEW_BASE.of(tensor), nn.Parameter)


@functools.lru_cache(maxsize=1024)
def _names_of_saved(node_type: type) -> list[str]:
    return [name.removeprefix(_SAVED) for name in dir(node_type) if name.startswith(_SAVED)]
