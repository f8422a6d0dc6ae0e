"""Settings for DataLoader workers and torch's threads, which share the cores, and for the batch size."""

from __future__ import annotations

import copy
import functools
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from lightning_prof.remedies.records import Setting
from lightning_prof.remedies.workers import USUAL_PREFETCH
from lightning_prof.trials.changes.change import NotApplicable, SettingChange
from lightning_prof.trials.options import Options


def is_data_loader(loader: Any) -> bool:
    """Whether it is a DataLoader that can be changed, which a subclass that skips `__init__` is not."""
    return isinstance(loader, DataLoader) and "num_workers" in vars(loader)


def _copy_with(loader: DataLoader[Any], values: dict[str, Any]) -> DataLoader[Any]:
    """A copy of the loader with other attributes.

    A DataLoader refuses most assignments, and its subclasses have constructors of their own.
    """
    changed = copy.copy(loader)
    vars(changed).update(values, _iterator=None)
    return changed


class Workers(SettingChange):
    """Sets the worker options of the training loaders, and of those validation loaders that can take them."""

    names = ("num_workers", "persistent_workers", "pin_memory", "prefetch_factor")

    def can_try(self, options: Options) -> bool:
        loaders = self.target.training_loaders
        if not loaders or not all(map(is_data_loader, loaders)):
            return False
        if options.prefetch_factor is not None:
            return all(each.num_workers and each.prefetch_factor <= USUAL_PREFETCH for each in loaders)
        return options.num_workers is None or not any(isinstance(each.dataset, IterableDataset) for each in loaders)

    def on_loader(self, loader: Any, is_training: bool) -> Any:
        try:
            return self._changed(loader)
        except NotApplicable:
            if is_training:
                raise
            return loader

    def _changed(self, loader: Any) -> DataLoader[Any]:
        if not is_data_loader(loader):
            raise NotApplicable(f"the batches come from a {type(loader).__name__}, which is no DataLoader")
        values = self.given
        workers = values.get("num_workers", loader.num_workers)
        if workers != loader.num_workers and isinstance(loader.dataset, IterableDataset):
            name = type(loader.dataset).__name__
            raise NotApplicable(
                f"{name} is an IterableDataset, whose samples can repeat or go missing with other workers"
            )
        if workers:
            return _copy_with(loader, {"prefetch_factor": loader.prefetch_factor or USUAL_PREFETCH, **values})
        if values.get("persistent_workers") or "prefetch_factor" in values:
            raise NotApplicable("the loader has no workers")
        return _copy_with(loader, {**values, "prefetch_factor": None, "persistent_workers": False, "timeout": 0})

    def as_settings(self) -> list[Setting]:
        remark = "for training and validation"
        if self.options.num_workers == 0:
            remark += "; remove persistent_workers and prefetch_factor"
        return [each.with_remark(remark) for each in super().as_settings()]


class Threads(SettingChange):
    names = ("threads",)

    def can_try(self, options: Options) -> bool:
        return self.options.threads is None or options.num_workers is not None

    def at_start(self) -> None:
        self.target.at_end(functools.partial(torch.set_num_threads, torch.get_num_threads()))
        torch.set_num_threads(self.given["threads"])


class MicroBatches(SettingChange):
    """Trades gradient accumulation for a larger batch size, with the same samples in each update."""

    names = ("batch_size", "accumulate_grad_batches")

    def can_try(self, options: Options) -> bool:
        loaders = self.target.training_loaders
        return not self.given and len(loaders) == 1 and _has_plain_batches(loaders[0])

    def on_optimizers(self) -> None:
        self.target.check_accumulation(self.given["accumulate_grad_batches"])

    def on_loader(self, loader: Any, is_training: bool) -> Any:
        if not is_training:
            return loader
        if not _has_plain_batches(loader):
            raise NotApplicable("the training loader is no DataLoader with a batch_size of its own")
        size = self.given["batch_size"]
        accumulation = self.given["accumulate_grad_batches"]
        effective = loader.batch_size * self.target.accumulation
        if size * accumulation != effective:
            raise NotApplicable(
                f"the script's effective batch is {effective}, and this would make it {size * accumulation}"
            )
        self.target.set_accumulation(accumulation)
        return _copy_with(
            loader, {"batch_size": size, "batch_sampler": BatchSampler(loader.sampler, size, loader.drop_last)}
        )

    def as_settings(self) -> list[Setting]:
        return [
            Setting({"batch_size": self.given["batch_size"]}, remarks=("for training",)),
            Setting(
                {"accumulate_grad_batches": self.given["accumulate_grad_batches"]},
                remarks=("limits and intervals that count batches shrink alike",),
            ),
        ]


def _has_plain_batches(loader: Any) -> bool:
    return is_data_loader(loader) and bool(loader.batch_size) and type(loader.batch_sampler) is BatchSampler


def has_whole_updates(loader: Any, accumulation: int) -> bool:
    """Whether an epoch ends with a full update of full batches."""
    try:
        return _has_plain_batches(loader) and not len(loader.sampler) % (loader.batch_size * accumulation)
    except TypeError:  # a stream
        return False
