"""`TrainerCallback`: the profiler for Hugging Face's `Trainer`. It needs no import of transformers."""

from collections.abc import Callable
from typing import Any

from lightning_prof.profilers.base import Profiler
from lightning_prof.profilers.open_block import OpenBlock
from lightning_prof.profilers.simple import SimpleProfiler
from lightning_prof.recording.ranges import is_recording


class TrainerCallback:
    """Profiles each call of ``train()``: ``transformers.Trainer(..., callbacks=[TrainerCallback()])``.

    Args:
        profiler: One of this package's profilers. By default a `SimpleProfiler`.
    """

    def __init__(self, profiler: Profiler | None = None) -> None:
        if profiler is not None and not isinstance(profiler, Profiler):
            raise TypeError(f"TrainerCallback takes a profiler of lightning_prof, not {profiler!r}.")
        self.profiler = profiler or SimpleProfiler()
        self._block: OpenBlock | None = None

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        if self._block is not None:  # the last call ended in an error
            self._block.close(InterruptedError("train() was called again before it had ended"))
        self._block = None if is_recording() else OpenBlock(self.profiler)

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        if self._block is not None:
            self._block.close()
        self._block = None

    def __getattr__(self, name: str) -> Callable[..., None]:
        """Return a no-op for every other `on_*` event, since the Trainer calls all events on all callbacks."""
        if not name.startswith("on_"):
            raise AttributeError(name)
        return _ignore


def _ignore(*args: Any, **kwargs: Any) -> None:
    pass
