"""Log the time of each phase to a Trainer's loggers while it runs."""

from __future__ import annotations

import collections
from typing import Any

from lightning_prof.analysis import scalars
from lightning_prof.hosts.lightning import private_names as names
from lightning_prof.probes.system.usage import SystemProbe
from lightning_prof.recording.observer import Observer
from lightning_prof.stage.stage import Stage


class LiveScalars(Observer):
    name = "Logging the profiler's scalars"

    def __init__(self, trainer: Any, stage: Stage) -> None:
        self._trainer = trainer
        self._internals = names.Internals(trainer)
        self._stage = stage
        self._phases_ns: collections.Counter[str] | None = None  # the totals when scalars were last logged
        self._steps = 0
        self._samples = 0

    def begin_step(self, loop: str, step: int) -> None:
        if self._phases_ns is None and loop == "train":
            self._phases_ns = self._stage.session.recorder.phases_ns()

    def end_step(self, loop: str, step: int) -> None:
        samples = self._stage.session.samples
        if loop != "train" or samples is None or self._phases_ns is None:
            return
        self._steps += 1
        self._samples += max(samples, 0)
        if not self._internals.read(names.SHOULD_LOG):
            return
        phases_ns = self._stage.session.recorder.phases_ns()
        phases_s = {phase: ns / 1e9 for phase, ns in (phases_ns - self._phases_ns).items()}
        values = scalars.of_interval(phases_s, self._steps, self._samples, self._stage.probe(SystemProbe).rss_bytes)
        self._phases_ns = phases_ns
        self._steps = self._samples = 0
        for logger in self._trainer.loggers:
            logger.log_metrics(values, step=self._internals.read(names.LOGGED_STEP))
