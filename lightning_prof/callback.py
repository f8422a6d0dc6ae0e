"""`ProfilerCallback`: the same profiler, given as a callback."""

from pathlib import Path
from typing import Any

from lightning_prof.capture.config import ConfigFile
from lightning_prof.profilers import boundaries, pair
from lightning_prof.profilers.base import Profiler
from lightning_prof.profilers.live_scalars import LiveScalars
from lightning_prof.profilers.namespaces import AnyCallback, quiet_hooks
from lightning_prof.profilers.simple import SimpleProfiler

_LATE = (
    "The callback starts after prepare_data and the DataModule's setup, so those are not in the account. "
    "Trainer(profiler=...) includes them."
)


class ProfilerCallback(AnyCallback):
    """Profiles each stage of a Trainer. Beside ``Trainer(profiler=...)`` the stage is recorded once.

    Args:
        profiler: One of this package's profilers. By default the Trainer's, if it has one, else a `SimpleProfiler`.
        config: A YAML or JSON file of captures, read again when it changes.
        log: Send phase times, throughput and memory to the Trainer's loggers, at its logging interval.
    """

    def __init__(
        self, profiler: Profiler | None = None, *, config: str | Path | None = None, log: bool = False
    ) -> None:
        if profiler is not None and not isinstance(profiler, Profiler):
            raise TypeError(
                f"ProfilerCallback takes a profiler of lightning_prof, not {profiler!r}. "
                "Give any other to Trainer(profiler=...), where it keeps working beside the callback."
            )
        self.profiler = self._own = profiler or SimpleProfiler()
        quiet_hooks(self)
        self._chosen = profiler is not None
        self._config = None if config is None else ConfigFile(config)
        self._log_scalars = log  # Lightning puts the module's own `log` on every callback

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        host = pair.ours_in(trainer.profiler)
        if host is None or host._current is None or host._current.finished:
            host = self._own
            self._take_over(trainer, stage)
        elif self._chosen and self._own._current is not host._current:
            self._own._join(host, trainer)
        self.profiler, current = self._own if self._chosen else host, host._current
        assert current is not None
        if current.folder is not None and self._own._trail.in_child:  # the parent's copy of us never hears of `host`
            with current.session.faults.guard("Telling the parent process where the run is"):
                self._own._trail.leave(str(current.folder))
        if self._config is not None:
            current.follow(self._config)
        if self._log_scalars and trainer.is_global_zero and trainer.loggers:
            current.session.recorder.attach(LiveScalars(trainer, current))
        current.scheduler.begin()

    def _take_over(self, trainer: Any, name: str) -> None:
        present, profiler = trainer.profiler, self._own
        local_rank = trainer.local_rank if trainer.world_size > 1 else None
        stage = profiler._begin(name, trainer, local_rank, boundaries.log_dir(trainer))
        stage.session.faults.note(_LATE)
        trainer.profiler = pair.beside(present, profiler)
        stage.on_finish(lambda: setattr(trainer, "profiler", present))
