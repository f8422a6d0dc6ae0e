"""Read a loader's settings, so that advice can fit them. None of the loader's own code is run."""

from __future__ import annotations

import inspect
import numbers
import sys
import types
from collections.abc import Iterable
from typing import Any

from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset

from lightning_prof import torch_private
from lightning_prof.probes.memory.attributes import own_attributes
from lightning_prof.store.state import Loader

_WRAPPED_LOADER_ATTRIBUTES = ("_dataloader", "_loader", "base_dataloader")  # of Fabric, torch_xla and Accelerate


def describe_loader(given: object) -> Loader:
    loader = data_loader_in(given)
    if loader is None:
        return Loader(type(given).__name__, "__iter__", batch_size=None, num_workers=None)
    settings = own_attributes(loader)
    dataset = _unwrap_dataset(settings["dataset"])
    size = settings.get("batch_size") or inspect.getattr_static(settings.get("batch_sampler"), "batch_size", None)
    return Loader(
        dataset=type(dataset).__name__,
        method="__iter__" if issubclass(type(dataset), IterableDataset) else "__getitem__",
        batch_size=int(size) if issubclass(type(size), numbers.Integral) else None,
        num_workers=int(settings.get("num_workers", 0)),
        persistent_workers=bool(settings.get("persistent_workers")),
        pin_memory=bool(settings.get("pin_memory")),
        collate_fn=_custom_collate_name(settings.get("collate_fn")),
        takes_batches=settings.get("batch_sampler") is None or _has_batch_method(dataset),
    )


def datasets_of(loaders: Iterable[object]) -> list[object]:
    found = (data_loader_in(each) for each in loaders)
    return [_unwrap_dataset(own_attributes(loader)["dataset"]) for loader in found if loader is not None]


def plain_loaders() -> list[type]:
    """The loader classes whose `__iter__` returns one of torch's iterators."""
    stateful = getattr(sys.modules.get("torchdata.stateful_dataloader"), "StatefulDataLoader", None)
    return [DataLoader] if stateful is None else [DataLoader, stateful]


def loader_from_iterator(iterator: object) -> DataLoader[Any]:
    """Rebuild a DataLoader from the settings that torch's iterator copied, for when the loader is not known."""
    attributes = own_attributes(iterator)
    loader: DataLoader[Any] = DataLoader.__new__(DataLoader)
    vars(loader).update({name: attributes.get(copy.name) for name, copy in torch_private.COPIED_SETTINGS.items()})
    makes_batches = attributes.get(torch_private.AUTO_COLLATION.name)
    vars(loader).update(batch_sampler=attributes.get(torch_private.INDEX_SAMPLER.name) if makes_batches else None)
    return loader


def prefetching_loaders() -> list[type]:
    """Accelerate's loader classes. They fetch a batch ahead, so their steps are not those of the inner DataLoader."""
    module = sys.modules.get("accelerate.data_loader")
    return [getattr(module, name) for name in ("DataLoaderShard", "DataLoaderDispatcher") if hasattr(module, name)]


def data_loader_in(given: object) -> object | None:
    """The DataLoader that `given` wraps or is, or None."""
    attributes = own_attributes(given)
    candidates = [*(attributes.get(name) for name in _WRAPPED_LOADER_ATTRIBUTES), given]
    if issubclass(type(given), DataLoader):  # a subclass that skips __init__ stands for a loader that it holds
        candidates += attributes.values()
    return next(filter(_is_initialized_loader, candidates), None)


def _is_initialized_loader(obj: object) -> bool:
    return issubclass(type(obj), DataLoader) and "dataset" in own_attributes(obj)


def _unwrap_dataset(dataset: Any) -> object:
    if type(dataset) is Subset:
        return _unwrap_dataset(dataset.dataset)
    if type(dataset) is ConcatDataset:
        return _unwrap_dataset(dataset.datasets[0])
    return dataset


def _has_batch_method(dataset: object) -> bool:
    return inspect.getattr_static(dataset, "__getitems__", None) is not None


def _custom_collate_name(collate: Any) -> str | None:
    if type(collate).__name__ == "RemoveColumnsCollator":  # transformers puts it around the user's
        collate = own_attributes(collate).get("data_collator")
    named = collate if type(collate) in (types.FunctionType, types.MethodType) else type(collate)
    if collate is None or str(named.__module__).startswith("torch."):
        return None
    return str(named.__name__)
