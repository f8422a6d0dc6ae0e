"""Base classes from both of Lightning's packages, so that either Trainer, and either CLI, accepts ours."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

import pytorch_lightning


def _packages() -> list[Any]:
    try:
        return [pytorch_lightning, importlib.import_module("lightning.pytorch")]
    except ImportError:
        return [pytorch_lightning]


PACKAGES = _packages()
PASS_THROUGH = tuple(package.profilers.PassThroughProfiler for package in PACKAGES)
CHECKPOINTS = tuple(package.callbacks.Checkpoint for package in PACKAGES)
CSV_LOGGERS = tuple(package.loggers.CSVLogger for package in PACKAGES)
TENSORBOARD_LOGGERS = tuple(package.loggers.TensorBoardLogger for package in PACKAGES)
TUNERS = tuple(getattr(each.callbacks, name) for each in PACKAGES for name in ("BatchSizeFinder", "LearningRateFinder"))

if TYPE_CHECKING:
    AnyCallback = pytorch_lightning.Callback
else:

    class AnyCallback(*(package.Callback for package in PACKAGES)):
        pass


def disable_unused_hooks(callback: Any) -> None:
    """Set the hooks that `callback` does not override to None.

    Lightning skips a hook that is not callable, and otherwise builds a name and an action for it in each step.
    """
    always_called = ("on_save_checkpoint", "on_load_checkpoint")
    for name, default in vars(pytorch_lightning.Callback).items():
        if name.startswith("on_") and name not in always_called and getattr(type(callback), name) is default:
            setattr(callback, name, None)


def package_of(trainer: Any) -> Any:
    return next((each for each in PACKAGES if isinstance(trainer, each.Trainer)), pytorch_lightning)
