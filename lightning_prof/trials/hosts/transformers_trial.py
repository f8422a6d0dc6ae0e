"""What a trial needs of the Trainer of transformers. Its steps are timed as those of any loop."""

from __future__ import annotations

from typing import Any

from lightning_prof.patching import Function, Patches
from lightning_prof.trials.hosts.loop_trial import Length


def length_of(trainer: Any) -> Length:
    return Length(trainer.state.max_steps - trainer.state.global_step, trainer.args.gradient_accumulation_steps)


def keep_from_saving(trainer: Any) -> None:
    """Its reporters, such as that for MLflow, leave, and it neither saves nor evaluates."""
    handler = trainer.callback_handler
    handler.callbacks = [each for each in handler.callbacks if ".integrations" not in type(each).__module__]

    def without_pauses(method: Function) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            control = method(*args, **kwargs)
            control.should_save = control.should_evaluate = False
            return control

        return call

    Patches().method(handler, "on_step_end", without_pauses)
