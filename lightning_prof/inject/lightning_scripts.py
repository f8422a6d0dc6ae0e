"""Inside a script that has made a Lightning Trainer: give it a profiler, or run its fit as a trial or with settings."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any

import msgspec
import torch

from lightning_prof import faults
from lightning_prof.callback import ProfilerCallback
from lightning_prof.hosts.lightning import slot
from lightning_prof.inject.changing import APPLIED_TO, refuse
from lightning_prof.profilers.simple import SimpleProfiler
from lightning_prof.trials.hosts import lightning_silence
from lightning_prof.trials.hosts.lightning_controls import TrainerControls, is_a_real_fit
from lightning_prof.trials.hosts.lightning_trial import run_fit
from lightning_prof.trials.options import Options
from lightning_prof.trials.processes import spec_of_this_process


def equip(trainer: Any, settings: dict[str, Any]) -> None:
    profiler = slot.ours_in(trainer.profiler)
    if profiler is None:  # the script's own profiler is kept, so that the stage is recorded once
        callbacks = [each for each in trainer.callbacks if isinstance(each, ProfilerCallback)]
        profiler = callbacks[0].profiler if callbacks else SimpleProfiler()
        profiler._joins_short_stages = not callbacks
        trainer.profiler = slot.with_ours(trainer.profiler, profiler)
    profiler.dirpath = profiler.dirpath or settings.get("dirpath")
    profiler.hang_after_s = settings.get("hang_after_s", profiler.hang_after_s)
    profiler._samples_lines &= settings.get("lines", True)


def silence_trainer(trainer: Any) -> None:
    lightning_silence.silence_loggers(trainer, spec_of_this_process().folder)


def run_in_trial(trainer: Any, model: torch.nn.Module, run: Callable[[], Any]) -> Any:
    silence_trainer(trainer)
    trainer.profiler = SimpleProfiler(save=False, hang_after_s=None)
    for callback in trainer.callbacks:
        if isinstance(callback, ProfilerCallback):
            lightning_silence.silence_callback(trainer, callback)
    if not is_a_real_fit(trainer):
        return run()
    run_fit(trainer, model, spec_of_this_process(), run)


def run_with(settings: str, trainer: Any, model: torch.nn.Module, run: Callable[[], Any]) -> Any:
    """The settings were found for the first fit, so a later one gets them only if its model is of the same class."""
    name = type(model).__name__
    if not is_a_real_fit(trainer) or os.environ.get(APPLIED_TO, name) != name:
        return run()
    options = msgspec.json.decode(settings, type=Options)
    is_first = APPLIED_TO not in os.environ

    def on_not_applicable(reason: str) -> None:
        if not is_first or controls.has_trained:
            faults.warn(f"{reason} Training goes on without it.")
            return
        refuse(reason, slot.ours_in(trainer.profiler))

    controls = TrainerControls(trainer, model, options, on_not_applicable)
    with controls.applied():
        controls.at_end(functools.partial(os.environ.setdefault, APPLIED_TO, name))
        return run()
