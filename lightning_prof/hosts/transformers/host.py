"""Hugging Face's `Trainer`. A step is one of its own: an update, with all the batches that it accumulates."""

from __future__ import annotations

import sys
from typing import Any

from lightning_prof import action_names
from lightning_prof.hosts.loop.finder import LoopFinder
from lightning_prof.hosts.loop.host import PlainHost
from lightning_prof.hosts.timed_calls import timed_as
from lightning_prof.patching import Function, Patches
from lightning_prof.store.state import CheckpointSettings, Settings
from lightning_prof.weak import WeakObjects

_NAME = "Following the Trainer of transformers"
_CHECKPOINTS = "Checkpoint"
# The Trainer's methods, with their actions from the inside out. One that a release lacks is passed over.
_TIMED = {
    "training_step": [action_names.forward("train")],
    "_prepare_inputs": ["[Strategy]Trainer.batch_to_device"],
    "_clip_grad_norm": ["[Strategy]Trainer.configure_gradient_clipping"],
    "_save_checkpoint": ["save_checkpoint", f"[Callback]{_CHECKPOINTS}.save"],
}


def follow_trainers(host: PlainHost, finder: LoopFinder) -> None:
    trainer_class = getattr(sys.modules.get("transformers.trainer"), "Trainer", None)
    if trainer_class is not None and hasattr(trainer_class, "get_batch_samples"):  # else its loop is found as any other
        follower = _Follower(host, finder)
        host.finders.function(trainer_class, "get_batch_samples", follower.around_fetch)
        if hasattr(trainer_class, "_evaluate"):
            host.finders.function(trainer_class, "_evaluate", follower.around_evaluation)


class _Follower:
    def __init__(self, host: PlainHost, finder: LoopFinder) -> None:
        self._host = host
        self._finder = finder
        self._session = host.stage.session
        self._trainers: WeakObjects[Any] = WeakObjects()
        self._is_in_a_pass = False

    def around_fetch(self, fetch: Function) -> Function:
        def call(trainer: Any, *args: Any, **kwargs: Any) -> Any:
            session = self._session
            if not session.on_training_thread():
                return fetch(trainer, *args, **kwargs)
            loop = session.loops["train"]
            with session.faults.guard(_NAME):
                self._begin_step(trainer)
            with session.recorder.span(action_names.fetch("train")), self._finder.standing_back():
                fetched = fetch(trainer, *args, **kwargs)
            with session.faults.guard(_NAME):
                for batch in fetched[0]:
                    self._host.take_batch(batch, loop)
            return fetched

        return call

    def around_evaluation(self, evaluate: Function) -> Function:
        """It has `compute_metrics` after its batches, and may come before the first step."""

        def call(*args: Any, **kwargs: Any) -> Any:
            if not self._session.on_training_thread():
                return evaluate(*args, **kwargs)
            self._finder.loop_of_all = "validate"
            with self._session.faults.guard(_NAME):
                self._host.stay_in("validate")
            result = evaluate(*args, **kwargs)  # after an error, its step stays open for the report
            with self._session.faults.guard(_NAME):
                self._host.stay_in("train")
            return result

        return call

    def _begin_step(self, trainer: Any) -> None:
        host = self._host
        if trainer not in self._trainers:
            self._trainers.add(trainer)
            self._attach(trainer)
        host.stay_in("train")
        if not self._is_in_a_pass:
            self._is_in_a_pass = True
            host.begin_pass(trainer.callback_handler.train_dataloader, self._session.loops["train"])
        host.begin_step(self._session.loops["train"])
        trainer.control.should_training_stop |= host.is_stopped

    def _attach(self, trainer: Any) -> None:
        patches = self._host.finders
        self._finder.loop_of_all = "validate"
        self._host.use_model(trainer.model)
        self._session.recorder.ledger.nesting.checkpoint_callbacks.add(_CHECKPOINTS)
        _add_settings(self._host.stage.settings, trainer)
        for method, actions in _TIMED.items():
            for action in actions if hasattr(trainer, method) else ():
                patches.method(trainer, method, timed_as(self._session, action))
        if hasattr(trainer, "_save_checkpoint"):  # its calls of torch.save are no checkpoints of their own
            patches.method(trainer, "_save_checkpoint", self._finder.standing_back())
        patches.method(trainer.callback_handler, "on_epoch_end", self._after_the_pass)
        for callback in trainer.callback_handler.callbacks:
            name = type(callback).__name__
            for event in _own_events(callback):
                action = action_names.logger_call(name, event) if event == "on_log" else f"[Callback]{name}.{event}"
                patches.method(callback, event, timed_as(self._session, action))

    def _after_the_pass(self, method: Function) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            self._is_in_a_pass = False
            with self._session.faults.guard(_NAME):
                self._host.leave_pass(is_cut_short=False)
            return method(*args, **kwargs)

        return call


def _own_events(callback: object) -> set[str]:
    """Without those that only the base class has, and without ours, which end the stage."""
    classes = [
        each for each in type(callback).__mro__ if each.__name__ not in ("TrainerCallback", "DefaultFlowCallback")
    ]
    return {
        name for each in classes for name, value in vars(each).items() if name.startswith("on_") and callable(value)
    }


def _add_settings(settings: Settings, trainer: Any) -> None:
    arguments = trainer.args
    state = trainer.state
    settings.host = "transformers"
    settings.precision = "bf16-mixed" if arguments.bf16 else "16-mixed" if arguments.fp16 else "32-true"
    settings.batches_per_step = int(arguments.gradient_accumulation_steps)
    settings.clips_gradients = bool(arguments.max_grad_norm)
    settings.log_every_n_steps = int(state.logging_steps) if arguments.logging_strategy == "steps" else None
    saves_every = int(state.save_steps) if arguments.save_strategy == "steps" else None
    settings.checkpoints = [CheckpointSettings(_CHECKPOINTS, every_n_train_steps=saves_every)]
    if arguments.eval_strategy == "steps":
        settings.val_check_interval = settings.val_check_batch = int(state.eval_steps)


def keep_from_saving(trainer: Any) -> None:
    """In a trial. Its reporters, such as that for MLflow, leave, and it neither saves nor evaluates."""
    handler = trainer.callback_handler
    handler.callbacks = [each for each in handler.callbacks if ".integrations" not in type(each).__module__]

    def without_pauses(method: Function) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            control = method(*args, **kwargs)
            control.should_save = control.should_evaluate = False
            return control

        return call

    Patches().method(handler, "on_step_end", without_pauses)
