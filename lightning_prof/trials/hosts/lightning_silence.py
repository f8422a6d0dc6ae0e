"""In a trial, a Trainer logs nothing and saves nothing, so that only training is timed."""

from __future__ import annotations

from typing import Any

from lightning_prof.hosts.lightning import private_names as names
from lightning_prof.hosts.lightning.packages import CHECKPOINTS, package_of


class _Nothing:
    """Takes whatever a script does with an experiment."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self

    __getitem__ = __setitem__ = __enter__ = __call__

    def __exit__(self, *error: object) -> None:
        pass

    def __iter__(self) -> Any:
        return iter(())


class _SilentLogger(_Nothing):
    """Passes for the logger that it replaces, since scripts look for theirs by its class."""

    name = "trial"
    version = 0

    def __init__(self, replaced: type, folder: str) -> None:
        self._replaced = replaced
        self.save_dir = self.log_dir = self.root_dir = folder

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # type: ignore[override]
        return self._replaced

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return _SilentLogger, (self._replaced, self.save_dir)


def silence_loggers(trainer: Any, folder: str) -> None:
    trainer.loggers = [_SilentLogger(logger.__class__, folder) for logger in trainer.loggers]
    names.Internals(trainer).write(names.ROOT_DIR, folder)


def silence_callback(trainer: Any, callback: Any) -> None:
    """It stays in the Trainer, where the script may look for it."""
    for hook in vars(package_of(trainer).Callback):
        if hook.startswith("on_") or hook in ("setup", "teardown"):
            setattr(callback, hook, _Nothing())


def _save_an_empty_file(filepath: Any, *args: Any, **kwargs: Any) -> None:
    """The script may go on to copy it."""
    open(filepath, "wb").close()


def silence_checkpoints(trainer: Any) -> None:
    trainer.save_checkpoint = _save_an_empty_file
    for callback in trainer.callbacks:
        if isinstance(callback, CHECKPOINTS):
            silence_callback(trainer, callback)
