"""What a change needs of the framework that runs the fit."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

import torch

from lightning_prof.patching import Around


class NotApplicable(Exception):
    """A setting cannot be applied to this script. The message completes "It does not fit, because"."""


class Controls(Protocol):
    """A setter raises `Misfit` if it cannot do what it is asked. What it does is undone when the fit ends."""

    model: torch.nn.Module
    accumulation: int  # as the script has it
    training_loaders: list[Any]  # as they are used

    @property
    def device(self) -> torch.device: ...

    @property
    def optimizers(self) -> list[torch.optim.Optimizer]: ...

    @property
    def ddp(self) -> torch.nn.parallel.DistributedDataParallel | None: ...

    @property
    def allows_fused_optimizer(self) -> bool: ...

    def set_precision(self, precision: str) -> None: ...

    def set_anomaly_mode(self, is_on: bool) -> None: ...

    def set_accumulation(self, batches: int) -> None: ...

    def check_accumulation(self, batches: int) -> None:
        """Once the schedulers are made and a checkpoint is restored: whether they can take that change."""

    def set_ddp(self, arguments: dict[str, Any]) -> None: ...

    def around_calls(self, module: torch.nn.Module, around: Around) -> None:
        """In training. Nothing of it is in a pickle, a copy or an export of the module."""

    def at_end(self, undo: Callable[[], object]) -> None: ...
