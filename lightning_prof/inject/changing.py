"""Inside a script under `tune` or `run --apply`: run a loop that was found as a trial, or with other settings."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any, NoReturn

import msgspec
import torch

from lightning_prof import faults
from lightning_prof.cli import terminal
from lightning_prof.cli.main import BAD_INPUT
from lightning_prof.hosts.transformers import host
from lightning_prof.trials.hosts.loop_controls import LoopControls
from lightning_prof.trials.hosts.loop_trial import LoopTrial
from lightning_prof.trials.options import Options
from lightning_prof.trials.processes import spec_of_this_process

APPLIED_TO = "LIGHTNING_PROF_APPLIED_TO"  # in the environment, where the children of a later fit see it too


def try_loop(profiler: Any, model: torch.nn.Module | None, trainer: Any) -> None:
    """The trainer is that of transformers, or None."""
    trial = LoopTrial(spec_of_this_process(), profiler._plain_host, lambda: profiler.run, model)
    if trainer is not None:
        host.keep_from_saving(trainer)
        trial.steps_left = trainer.state.max_steps - trainer.state.global_step
        trial.batches_per_step = trainer.args.gradient_accumulation_steps
    trial.begin()


def apply_to_loop(settings: str, profiler: Any, model: torch.nn.Module | None) -> Callable[[], object] | None:
    """Returns what undoes it."""
    name = type(model).__name__
    if os.environ.get(APPLIED_TO, name) != name:
        return None
    is_first = APPLIED_TO not in os.environ

    def on_not_applicable(reason: str) -> None:
        if is_first and not controls.has_trained:
            refuse(reason, profiler)
        faults.warn(f"{reason} Training goes on without it.")

    controls = LoopControls(model, msgspec.json.decode(settings, type=Options), on_not_applicable)
    controls.at_end(functools.partial(os.environ.setdefault, APPLIED_TO, name))
    controls.apply()
    if profiler is not None and profiler._plain_host is not None:
        profiler._plain_host.listener = controls
    return controls.undo


def refuse(reason: str, profiler: Any) -> NoReturn:
    if profiler is not None:
        profiler._abandon_stage()  # a report of no training would bury the message
    terminal.say(f"lightning-prof: {reason} Take it out of the file that --apply names, or tune again.")
    raise SystemExit(BAD_INPUT)
