"""The settings that a run really had, as plain data, so that advice can fit them."""

from __future__ import annotations

import math
import numbers
import platform
import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset

from lightning_prof.profilers.namespaces import CHECKPOINTS
from lightning_prof.recording.system import usable_cores
from lightning_prof.store.run import Record

_VERSIONED = ("lightning_prof", "torch", "pytorch_lightning", "lightning", "torch_xla")


def versions() -> Record:
    found = {name: getattr(sys.modules.get(name), "__version__", None) for name in _VERSIONED}
    return {"python": platform.python_version(), **{name: str(version) for name, version in found.items() if version}}


def of_machine() -> Record:
    return {"cores": usable_cores(), "torch_threads": torch.get_num_threads()}


def of_trainer(trainer: Any) -> Record:
    checkpoints = [each for each in trainer.callbacks if isinstance(each, CHECKPOINTS)]
    return {
        "model": type(trainer.lightning_module).__name__,
        "strategy": type(trainer.strategy).__name__,
        "processes_per_node": trainer.num_devices,
        "precision": str(trainer.precision),
        "accumulate_grad_batches": trainer.accumulate_grad_batches,
        "log_every_n_steps": trainer.log_every_n_steps,
        "loggers": [type(logger).__name__ for logger in trainer.loggers],
        "checkpoints": [_of_checkpoint(each) for each in checkpoints],
        "checkpoint_io": type(trainer.strategy.checkpoint_io).__name__,
        "val_check_interval": _plain(trainer.val_check_interval),
        "check_val_every_n_epoch": trainer.check_val_every_n_epoch,
        "limit_val_batches": _plain(trainer.limit_val_batches),
        "reload_dataloaders_every_n_epochs": trainer.reload_dataloaders_every_n_epochs,
    }


def of_schedule(trainer: Any) -> Record:
    """What Lightning works out once it has the training loader."""
    if trainer.state.fn != "fit":
        return {}
    return {
        "batches_per_epoch": _plain(trainer.num_training_batches),
        "val_check_batch": _plain(getattr(trainer, "val_check_batch", None)),
    }


def _of_checkpoint(callback: Any) -> Record:
    interval = getattr(callback, "_train_time_interval", None)
    return {
        "name": type(callback).__name__,
        "every_n_train_steps": getattr(callback, "_every_n_train_steps", None) or None,
        "every_n_epochs": getattr(callback, "_every_n_epochs", None) or None,
        "train_time_interval_s": interval.total_seconds() if interval else None,
    }


def of_loaders(loaders: Iterable[Any]) -> list[Record]:
    return [_of_loader(loader) for loader in loaders]


def _of_loader(loader: Any) -> Record:
    for inner in ("_dataloader", "_loader"):  # Fabric's and torch_xla's wrappers
        if isinstance(getattr(loader, inner, None), DataLoader):
            loader = getattr(loader, inner)
    if not isinstance(loader, DataLoader):
        return {"dataset": type(loader).__name__, "method": "__iter__", "batch_size": None, "num_workers": None}
    dataset = loader.dataset
    while type(dataset) in (Subset, ConcatDataset):  # the user's class is inside
        dataset = dataset.dataset if isinstance(dataset, Subset) else dataset.datasets[0]  # type: ignore[attr-defined]
    collate, size = loader.collate_fn, loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
    return {
        "dataset": type(dataset).__name__,
        "method": "__iter__" if isinstance(dataset, IterableDataset) else "__getitem__",
        "batch_size": int(size) if isinstance(size, numbers.Integral) else None,
        "num_workers": int(loader.num_workers),
        "persistent_workers": bool(loader.persistent_workers),
        "pin_memory": bool(loader.pin_memory),
        "collate_fn": None
        if str(getattr(collate, "__module__", "")).startswith("torch.")
        else getattr(collate, "__name__", type(collate).__name__),
    }


def _plain(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, int) else str(value)
