"""Find the steps of a loop that does not say where they are: a plain one, Fabric's or Accelerate's.

A step runs from one batch of a DataLoader to the next. The script gets torch's own iterators, so it behaves as ever.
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
from lightning_prof.hosts.loaders import loader_behind, plain_loaders, prefetching_loaders
from lightning_prof.hosts.loop.modes import Modes
from lightning_prof.hosts.stepped import SteppedHost, Stopped
from lightning_prof.hosts.timed_calls import timed_as
from lightning_prof.patching import Function, Patches
from lightning_prof.recording import ranges
from lightning_prof.recording.session import Loop
from lightning_prof.store.format import FIRST_OF_PASS, UNMEASURED

_NAME = "Finding the loop"
_LONE_UPDATES = 2  # outside any step, after which updates make the steps. One may only finish an accumulation
_AFTER_THE_LOOP = 5  # times the step before: a last step that is so long has run into the rest of the script


@dataclass(eq=False)
class _Pass:
    loop: Loop


class LoopFinder:
    def __init__(self, host: SteppedHost, known_loop: Callable[[], str | None]) -> None:
        """`known_loop` gives the loop of every loader, where a framework knows it."""
        self._known_loop = known_loop
        self._patches = Patches()
        self._is_on = False
        self._host = host
        self._is_inside = False  # a fetch, which may read other loaders, or a save of several files
        self._passes: dict[int, _Pass] = {}  # by the id of its iterator
        self._leader: _Pass | None = None  # whose batch began the open step
        self._training_loader: weakref.ref[object] | None = None
        self._has_trained = self._step_has_backward = False
        self._step_outlives_its_pass = False
        self._lone_updates = 0
        self._leading_optimizer = self._last_optimizer = 0  # their ids
        self._last_step_ns = 0

    def start(self) -> None:
        self._session = self._host.stage.session
        self._is_on = True
        patches = self._patches
        self._modes = Modes(patches)
        for loader_class in plain_loaders():
            patches.function(loader_class, "__iter__", self._around_start)
        patches.function(torch_private.LOADER_ITERATOR_CLASS.get(), "__next__", self._around_fetch)
        for loader_class in prefetching_loaders():
            patches.function(loader_class, "__iter__", self._around_generator)
        patches.function(torch.autograd, "backward", self._around_backward)
        patches.function(torch, "save", self._around_save)
        patches.also(all_optimizers.register_optimizer_step_post_hook(self._after_update).remove)
        self._host.on_close(self._drop_last_step)

    def stop(self) -> None:
        self._is_on = False
        self._patches.remove()

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        was_inside = self._is_inside
        self._is_inside = True
        try:
            yield
        finally:
            self._is_inside = was_inside

    def _is_watching(self) -> bool:
        if torch.compiler.is_compiling() or self._is_inside:
            return False
        return self._session.on_training_thread() and ranges.sessions[-1:] == [self._session]

    def _begin_pass(self, loader: object) -> _Pass:
        name = self._known_loop() or ("validate" if self._seems_to_validate(loader) else "train")
        begun = _Pass(self._session.loops[name])
        if self._is_beside_the_leader(begun):
            return begun
        with self._session.faults.guard(_NAME):
            if name == "train":
                self._training_loader = weakref.ref(loader)
            self._forget_unless_trained()
            self._host.enter_loop(name)
            self._host.begin_pass(loader, begun.loop)
        return begun

    def _seems_to_validate(self, loader: object) -> bool:
        """If that is wrong, the first update of the pass corrects it."""
        if not torch.is_grad_enabled():
            return True
        with self._session.faults.guard(_NAME):
            is_known = self._training_loader is not None and self._training_loader() is loader
            return not is_known and self._modes.is_evaluating(self._host.optimizers())
        return False

    def _is_beside_the_leader(self, other: _Pass) -> bool:
        """As the second of two loaders that are zipped."""
        leader = self._leader
        is_in_its_step = leader is not None and self._session.step is other.loop and not self._step_has_backward
        return is_in_its_step and leader is not other

    def _around_start(self, start: Function) -> Function:
        def call(loader: Any) -> Any:
            if not self._is_watching():
                return start(loader)
            begun = self._begin_pass(loader)
            with self._session.recorder.span(action_names.loader_start(begun.loop.name)), self.suspended():
                iterator = start(loader)
            self._follow(iterator, begun)
            return iterator

        return call

    def _follow(self, iterator: object, begun: _Pass) -> None:
        if id(iterator) not in self._passes:  # with persistent workers it serves pass after pass
            signals.when_freed(iterator, functools.partial(self._iterator_was_freed, id(iterator)))
        self._pass_was_left(self._passes.get(id(iterator)))
        self._passes[id(iterator)] = begun

    def _adopt(self, iterator: object) -> _Pass | None:
        """It was made before the profile began, or by a subclass's own `__iter__`."""
        with self._session.faults.guard(_NAME):
            self._follow(iterator, self._begin_pass(loader_behind(iterator)))
        return self._passes.get(id(iterator))

    def _iterator_was_freed(self, identity: int) -> None:
        self._pass_was_left(self._passes.pop(identity))

    def _around_fetch(self, fetch: Function) -> Function:
        def call(iterator: Any) -> Any:
            if not self._is_watching() or (its_pass := self._passes.get(id(iterator)) or self._adopt(iterator)) is None:
                return fetch(iterator)
            return self._next_batch(its_pass, fetch, iterator)

        return call

    def _around_generator(self, start: Function) -> Function:
        def generate(loader: Any) -> Generator[Any, None, None]:
            its_pass = None
            try:
                with contextlib.closing(start(loader)) as batches, contextlib.suppress(StopIteration):
                    while True:
                        if self._is_watching():
                            its_pass = its_pass or self._begin_pass(loader)
                            yield self._next_batch(its_pass, next, batches)
                        else:
                            yield next(batches)
            finally:
                self._pass_was_left(its_pass)

        return lambda loader: signals.closed_when_freed(generate(loader))

    def _next_batch(self, its_pass: _Pass, fetch: Callable[[Any], Any], iterator: Any) -> Any:
        loop = its_pass.loop
        leads = not self._is_beside_the_leader(its_pass)
        if leads:
            self._begin_step(loop)
            self._leader = its_pass
            self._lone_updates = 0
        try:
            with self._session.recorder.span(action_names.fetch(loop.name)), self.suspended():
                batch = fetch(iterator)
        except StopIteration:
            if leads:
                self._leave_pass(is_cut_short=False)
            raise
        if leads:
            with self._session.faults.guard(_NAME):
                self._host.take_batch(batch, loop)
                self._host.begin_body(loop)
        return batch

    def _begin_step(self, loop: Loop) -> None:
        with self._session.faults.guard(_NAME):
            if self._session.step is loop:
                self._last_step_ns = self._session.recorder.clock() - self._session.step_started_ns
            self._forget_unless_trained()
            self._host.enter_loop(loop.name)
        if self._host.is_stopped:
            raise Stopped
        with self._session.faults.guard(_NAME):
            self._host.begin_step(loop)
        self._step_has_backward = self._step_outlives_its_pass = False

    def _pass_was_left(self, leader: _Pass | None) -> None:
        """With `break`, or by an error."""
        if leader is None or leader is not self._leader:
            return
        self._leader = None
        if not self._is_watching():
            return
        training = self._session.loops["train"]
        is_first_of_its_pass = self._session.step is training and training.flags & FIRST_OF_PASS
        if is_first_of_its_pass and self._has_trained and not self._step_has_backward:  # `next(iter(loader))`
            self._step_outlives_its_pass = True
        else:
            self._session.note_error(GeneratorExit())
            self._leave_pass(is_cut_short=True)

    def _leave_pass(self, is_cut_short: bool) -> None:
        self._leader = None
        with self._session.faults.guard(_NAME):
            self._forget_unless_trained()
            self._host.leave_pass(is_cut_short)

    def _forget_unless_trained(self) -> None:
        """A pass before the first backward, as for the data's mean, has no steps of training. Nor has a mere look."""
        trains = self._step_has_backward if self._step_outlives_its_pass else self._has_trained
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
        if not self._leading_optimizer or id(optimizer) == self._last_optimizer:  # as the next fold's takes over
            self._leading_optimizer = id(optimizer)
        self._last_optimizer = id(optimizer)
        leader = self._leader
        if leader is not None and self._session.step is not None:
            leader.loop = training
        elif id(optimizer) == self._leading_optimizer:
            self._lone_updates += 1
            if self._lone_updates >= _LONE_UPDATES or not (self._session.steps_done or self._step_outlives_its_pass):
                self._begin_step(training)
                self._host.begin_body(training)

    def _drop_last_step(self, error: BaseException | None) -> None:
        """Nothing tells when the last step of a loop such as `while True: next(batches)` is over."""
        session = self._session
        if self._is_on and error is None and session.step is not None and self._last_step_ns:
            is_too_long = session.recorder.clock() - session.step_started_ns > _AFTER_THE_LOOP * self._last_step_ns
            session.samples = None if is_too_long else session.samples
