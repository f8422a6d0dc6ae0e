"""A loader's settings, so that advice can fit them. As with a batch, none of the loader's own code is run."""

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

_WRAPPED_AS = ("_dataloader", "_loader", "base_dataloader")  # by Fabric, torch_xla and Accelerate


def describe_loader(given: object) -> Loader:
    loader = data_loader_in(given)
    if loader is None:
        return Loader(type(given).__name__, "__iter__", batch_size=None, num_workers=None)
    settings = own_attributes(loader)
    dataset = _users_dataset(settings["dataset"])
    size = settings.get("batch_size") or inspect.getattr_static(settings.get("batch_sampler"), "batch_size", None)
    return Loader(
        dataset=type(dataset).__name__,
        method="__iter__" if issubclass(type(dataset), IterableDataset) else "__getitem__",
        batch_size=int(size) if issubclass(type(size), numbers.Integral) else None,
        num_workers=int(settings.get("num_workers", 0)),
        persistent_workers=bool(settings.get("persistent_workers")),
        pin_memory=bool(settings.get("pin_memory")),
        collate_fn=_name_unless_torchs(settings.get("collate_fn")),
        takes_batches=settings.get("batch_sampler") is None or _has_batch_method(dataset),
    )


def datasets_of(loaders: Iterable[object]) -> list[object]:
    found = (data_loader_in(each) for each in loaders)
    return [_users_dataset(own_attributes(loader)["dataset"]) for loader in found if loader is not None]


def plain_loaders() -> list[type]:
    """Those whose `__iter__` gives one of torch's iterators."""
    stateful = getattr(sys.modules.get("torchdata.stateful_dataloader"), "StatefulDataLoader", None)
    return [DataLoader] if stateful is None else [DataLoader, stateful]


def loader_behind(iterator: object) -> DataLoader[Any]:
    """One with the settings that torch's iterator has kept, for where the loader itself was not seen."""
    kept = own_attributes(iterator)
    loader: DataLoader[Any] = DataLoader.__new__(DataLoader)
    vars(loader).update({name: kept.get(copy.name) for name, copy in torch_private.COPIED_SETTINGS.items()})
    makes_batches = kept.get(torch_private.AUTO_COLLATION.name)
    vars(loader).update(batch_sampler=kept.get(torch_private.INDEX_SAMPLER.name) if makes_batches else None)
    return loader


def prefetching_loaders() -> list[type]:
    """Accelerate's stay a batch ahead, so their steps are not those of the DataLoader inside."""
    module = sys.modules.get("accelerate.data_loader")
    return [getattr(module, name) for name in ("DataLoaderShard", "DataLoaderDispatcher") if hasattr(module, name)]


def data_loader_in(given: object) -> object | None:
    attributes = own_attributes(given)
    candidates = [*(attributes.get(name) for name in _WRAPPED_AS), given]
    if issubclass(type(given), DataLoader):  # a subclass that skips __init__ stands for a loader that it holds
        candidates += attributes.values()
    return next(filter(_is_whole_data_loader, candidates), None)


def _is_whole_data_loader(thing: object) -> bool:
    return issubclass(type(thing), DataLoader) and "dataset" in own_attributes(thing)


def _users_dataset(dataset: Any) -> object:
    if type(dataset) is Subset:
        return _users_dataset(dataset.dataset)
    if type(dataset) is ConcatDataset:
        return _users_dataset(dataset.datasets[0])
    return dataset


def _has_batch_method(dataset: object) -> bool:
    return inspect.getattr_static(dataset, "__getitems__", None) is not None


def _name_unless_torchs(collate: Any) -> str | None:
    if type(collate).__name__ == "RemoveColumnsCollator":  # transformers puts it around the user's
        collate = own_attributes(collate).get("data_collator")
    named = collate if type(collate) in (types.FunctionType, types.MethodType) else type(collate)
    if collate is None or str(named.__module__).startswith("torch."):
        return None
    return str(named.__name__)
