"""Detect the steps of a loop that does not report them: a plain PyTorch loop, or one with Fabric or Accelerate.

A step runs from one batch of a DataLoader to the next. The script gets torch's own iterators, so it behaves the same.
In a loop without a DataLoader, a step runs from one update to the next.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import optimizer as all_optimizers

from lightning_prof import action_names, signals, torch_private
from lightning_prof.hosts.loaders import loader_from_iterator, plain_loaders, prefetching_loaders
from lightning_prof.hosts.loop.modes import Modes
from lightning_prof.hosts.stepped import SteppedHost, Stopped
from lightning_prof.hosts.timed_calls import timed_as
from lightning_prof.patching import Function, Patches
from lightning_prof.recording import ranges
from lightning_prof.recording.session import Loop
from lightning_prof.store.format import FIRST_OF_PASS, UNMEASURED

_NAME = "Finding the loop"
# After this many optimiser updates outside any step, updates define the steps. A single one may just finish a
# gradient accumulation.
_MIN_UPDATES_OUTSIDE_STEPS = 2
# A last step that is this many times longer than the one before has run on into the rest of the script.
_MAX_LAST_STEP_RATIO = 5


@dataclass(eq=False)
class _Pass:
    loop: Loop


class LoopFinder:
    def __init__(self, host: SteppedHost, known_loop: Callable[[], str | None]) -> None:
        """`known_loop` returns the loop that every detected loader belongs to, if the framework knows it."""
        self._known_loop = known_loop
        self._patches = Patches()
        self._is_active = False
        self._host = host
        self._is_suspended = False  # during a fetch, which may read other loaders, or a save of several files
        self._passes: dict[int, _Pass] = {}  # by the id of its iterator
        self._leading_pass: _Pass | None = None  # the pass whose batch began the open step
        self._training_loader: weakref.ref[object] | None = None
        self._has_trained = self._step_has_backward = False
        self._step_outlives_pass = False
        self._updates_outside_steps = 0
        self._leading_optimizer = self._last_optimizer = 0  # their ids
        self._last_step_ns = 0

    def start(self) -> None:
        self._session = self._host.stage.session
        self._is_active = True
        patches = self._patches
        self._modes = Modes(patches)
        for loader_class in plain_loaders():
            patches.function(loader_class, "__iter__", self._around_iter)
        patches.function(torch_private.LOADER_ITERATOR_CLASS.get(), "__next__", self._around_fetch)
        for loader_class in prefetching_loaders():
            patches.function(loader_class, "__iter__", self._around_generator)
        patches.function(torch.autograd, "backward", self._around_backward)
        patches.function(torch, "save", self._around_save)
        patches.also(all_optimizers.register_optimizer_step_post_hook(self._after_update).remove)
        self._host.on_close(self._drop_last_step)

    def stop(self) -> None:
        self._is_active = False
        self._patches.remove()

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        was_suspended = self._is_suspended
        self._is_suspended = True
        try:
            yield
        finally:
            self._is_suspended = was_suspended

    def _is_watching(self) -> bool:
        if torch.compiler.is_compiling() or self._is_suspended:
            return False
        return self._session.on_training_thread() and ranges.sessions[-1:] == [self._session]

    def _begin_pass(self, loader: object) -> _Pass:
        name = self._known_loop() or ("validate" if self._seems_to_validate(loader) else "train")
        new_pass = _Pass(self._session.loops[name])
        if self._is_secondary_pass(new_pass):
            return new_pass
        with self._session.faults.guard(_NAME):
            if name == "train":
                self._training_loader = weakref.ref(loader)
            self._discard_step_unless_trained()
            self._host.enter_loop(name)
            self._host.begin_pass(loader, new_pass.loop)
        return new_pass

    def _seems_to_validate(self, loader: object) -> bool:
        """Guess whether a new pass is validation. If it is not, its first optimiser update corrects the guess."""
        if not torch.is_grad_enabled():
            return True
        with self._session.faults.guard(_NAME):
            is_known = self._training_loader is not None and self._training_loader() is loader
            return not is_known and self._modes.is_evaluating(self._host.optimizers())
        return False

    def _is_secondary_pass(self, other: _Pass) -> bool:
        """Whether `other` fetches within the leading pass's step, as the second of two zipped loaders does."""
        leader = self._leading_pass
        is_in_leaders_step = leader is not None and self._session.step is other.loop and not self._step_has_backward
        return is_in_leaders_step and leader is not other

    def _around_iter(self, start: Function) -> Function:
        def call(loader: Any) -> Any:
            if not self._is_watching():
                return start(loader)
            new_pass = self._begin_pass(loader)
            with self._session.recorder.span(action_names.loader_start(new_pass.loop.name)), self.suspended():
                iterator = start(loader)
            self._track_iterator(iterator, new_pass)
            return iterator

        return call

    def _track_iterator(self, iterator: object, new_pass: _Pass) -> None:
        if id(iterator) not in self._passes:  # with persistent workers one iterator serves many passes
            signals.when_freed(iterator, functools.partial(self._on_iterator_freed, id(iterator)))
        self._on_pass_abandoned(self._passes.get(id(iterator)))
        self._passes[id(iterator)] = new_pass

    def _track_unknown_iterator(self, iterator: object) -> _Pass | None:
        """Begin a pass for an iterator that was created before profiling began, or by a subclass's `__iter__`."""
        with self._session.faults.guard(_NAME):
            self._track_iterator(iterator, self._begin_pass(loader_from_iterator(iterator)))
        return self._passes.get(id(iterator))

    def _on_iterator_freed(self, iterator_id: int) -> None:
        self._on_pass_abandoned(self._passes.pop(iterator_id))

    def _around_fetch(self, fetch: Function) -> Function:
        def call(iterator: Any) -> Any:
            if (
                not self._is_watching()
                or (loader_pass := self._passes.get(id(iterator)) or self._track_unknown_iterator(iterator)) is None
            ):
                return fetch(iterator)
            return self._next_batch(loader_pass, fetch, iterator)

        return call

    def _around_generator(self, start: Function) -> Function:
        def generate(loader: Any) -> Generator[Any, None, None]:
            loader_pass = None
            try:
                with contextlib.closing(start(loader)) as batches, contextlib.suppress(StopIteration):
                    while True:
                        if self._is_watching():
                            loader_pass = loader_pass or self._begin_pass(loader)
                            yield self._next_batch(loader_pass, next, batches)
                        else:
                            yield next(batches)
            finally:
                self._on_pass_abandoned(loader_pass)

        return lambda loader: signals.closed_when_freed(generate(loader))

    def _next_batch(self, loader_pass: _Pass, fetch: Callable[[Any], Any], iterator: Any) -> Any:
        loop = loader_pass.loop
        leads = not self._is_secondary_pass(loader_pass)
        if leads:
            self._begin_step(loop)
            self._leading_pass = loader_pass
            self._updates_outside_steps = 0
        try:
            with self._session.recorder.span(action_names.fetch(loop.name)), self.suspended():
                batch = fetch(iterator)
        except StopIteration:
            if leads:
                self._end_pass(is_cut_short=False)
            raise
        if leads:
            with self._session.faults.guard(_NAME):
                self._host.record_batch(batch, loop)
                self._host.begin_body(loop)
        return batch

    def _begin_step(self, loop: Loop) -> None:
        with self._session.faults.guard(_NAME):
            if self._session.step is loop:
                self._last_step_ns = self._session.recorder.clock() - self._session.step_started_ns
            self._discard_step_unless_trained()
            self._host.enter_loop(loop.name)
        if self._host.is_stopped:
            raise Stopped
        with self._session.faults.guard(_NAME):
            self._host.begin_step(loop)
        self._step_has_backward = self._step_outlives_pass = False

    def _on_pass_abandoned(self, leader: _Pass | None) -> None:
        """Handle a pass that was left by `break` or by an error."""
        if leader is None or leader is not self._leading_pass:
            return
        self._leading_pass = None
        if not self._is_watching():
            return
        training = self._session.loops["train"]
        is_first_of_pass = self._session.step is training and training.flags & FIRST_OF_PASS
        if is_first_of_pass and self._has_trained and not self._step_has_backward:  # `next(iter(loader))`
            self._step_outlives_pass = True
        else:
            self._session.note_error(GeneratorExit())
            self._end_pass(is_cut_short=True)

    def _end_pass(self, is_cut_short: bool) -> None:
        self._leading_pass = None
        with self._session.faults.guard(_NAME):
            self._discard_step_unless_trained()
            self._host.end_pass(is_cut_short)

    def _discard_step_unless_trained(self) -> None:
        """Do not count the open step as training if nothing was trained.

        That holds for a pass before the first backward, such as one that computes the data's mean, and for a peek at a
        single batch.
        """
        trains = self._step_has_backward if self._step_outlives_pass else self._has_trained
        if not trains and self._session.step is self._session.loops["train"] and self._known_loop() is None:
            self._session.samples = None

    def _around_save(self, save: Function) -> Function:
        timed = timed_as(self._session, "save_checkpoint")(save)

        def call(*args: Any, **kwargs: Any) -> Any:
            return (timed if self._is_watching() else save)(*args, **kwargs)

        return call

    def _around_backward(self, backward: Function) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            if self._is_watching():
                self._has_trained = self._step_has_backward = True
                self._modes.forget()
                if self._session.step is not None and self._session.samples is None:
                    self._session.samples = UNMEASURED
            return backward(*args, **kwargs)

        return call

    def _after_update(self, optimizer: Any, *_: object) -> None:
        if not self._is_watching() or self._known_loop() is not None:
            return
        training = self._session.loops["train"]
        if not self._leading_optimizer or id(optimizer) == self._last_optimizer:  # such as a new CV fold's
            self._leading_optimizer = id(optimizer)
        self._last_optimizer = id(optimizer)
        leader = self._leading_pass
        if leader is not None and self._session.step is not None:
            leader.loop = training
        elif id(optimizer) == self._leading_optimizer:
            self._updates_outside_steps += 1
            if self._updates_outside_steps >= _MIN_UPDATES_OUTSIDE_STEPS or not (
                self._session.steps_done or self._step_outlives_pass
            ):
                self._begin_step(training)
                self._host.begin_body(training)

    def _drop_last_step(self, error: BaseException | None) -> None:
        """Discard an overlong last step, since nothing marks its end in a loop like `while True: next(batches)`."""
        session = self._session
        if self._is_active and error is None and session.step is not None and self._last_step_ns:
            is_too_long = session.recorder.clock() - session.step_started_ns > _MAX_LAST_STEP_RATIO * self._last_step_ns
            session.samples = None if is_too_long else session.samples
