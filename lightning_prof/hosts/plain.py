"""The same account for Fabric and plain PyTorch: `with profiler:` and `profiler.iterate(loader)`."""

from __future__ import annotations

import contextlib
import gc
import os
import sys
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch.optim import optimizer as all_optimizers

from lightning_prof import action_names
from lightning_prof.hosts.batches import batch_size, show_batch
from lightning_prof.hosts.gradient_wait import time_gradient_wait
from lightning_prof.hosts.host import EndStage, Host
from lightning_prof.hosts.loaders import describe_loader
from lightning_prof.patching import Function, Patches
from lightning_prof.probes.probe import Look
from lightning_prof.recording.session import Loop
from lightning_prof.recording.span import Span
from lightning_prof.stage.stage import Stage

T = TypeVar("T")
_MOST_EMPTY_PASSES = 1000


class Stopped(BaseException):
    """Leaves the block when, after stop_after, a loop such as `while step < limit` keeps asking for batches."""


class PlainHost(Host):
    """A step runs from asking for a batch to asking for the next. Its body is forward, less what is found in it."""

    _stage: Stage

    def __init__(self) -> None:
        self._is_attached = False
        self._outermost = contextlib.ExitStack()  # the set-up, and from the first batch on the training loop
        self._body = contextlib.ExitStack()
        self._updates: list[Span] = []
        self._in_backward = False
        self._has_started = False
        self._is_stopped = False
        self._epochs = 0
        self._empty_passes = 0
        self._optimizers: weakref.WeakValueDictionary[int, torch.optim.Optimizer] = weakref.WeakValueDictionary()
        self._look: Look | None = None

    def prepare(self) -> str:
        return os.getcwd()

    def attach(self, stage: Stage, end_stage: EndStage) -> None:
        self._stage = stage
        self._session = stage.session
        self._span = stage.session.recorder.span
        self._is_attached = True
        stage.on_unhook(all_optimizers.register_optimizer_step_pre_hook(self._before_update).remove)
        stage.on_unhook(all_optimizers.register_optimizer_step_post_hook(self._after_update).remove)
        patches = Patches()
        stage.on_unhook(patches.remove)
        # torch has no global hook for backward. Tensor.backward looks this function up at each call.
        patches.function(torch.autograd, "backward", self._around_backward)
        if stage.world_size > 1:
            time_gradient_wait(stage.session, patches)
        self._outermost.enter_context(self._span("set-up", "setup"))

    def is_last_report(self) -> bool:
        return not self._is_attached

    def optimizers(self) -> list[torch.optim.Optimizer]:
        return list(self._optimizers.values())

    def look_at_batches(self, look: Look) -> None:
        self._look = look

    def stop_training(self) -> None:
        self._is_stopped = True

    def close(self) -> None:
        """At the end of the block."""
        if self._is_attached:
            self._is_attached = False
            with self._session.faults.guard("Ending the loop"):
                self._end_step()
                self._outermost.close()

    def iterate(self, loader: Iterable[T], loop: str) -> Iterator[T]:
        if not self._is_attached or self._stage.finished:
            yield from loader
            return
        self._end_step()  # validation inside a training step's body is a loop of its own
        if not self._has_started:
            self._has_started = True
            self._find_device()
            self._outermost.close()
            self._outermost.enter_context(self._stage.running("train"))
        if loop != "train":
            with self._stage.running(loop):
                yield from self._one_pass(loader, self._session.loops[loop], epoch=self._epochs - 1)
        elif not self._is_stopped:
            self._epochs += 1
            yield from self._one_pass(loader, self._session.loops[loop], epoch=self._epochs - 1)
        else:
            self._empty_passes += 1
            if self._empty_passes > _MOST_EMPTY_PASSES:
                raise Stopped

    def _one_pass(self, loader: Iterable[T], loop: Loop, epoch: int) -> Iterator[T]:
        session = self._session
        nominal_size = None
        with session.faults.guard("Reading the loaders' settings"):
            described = describe_loader(loader)
            nominal_size = described.batch_size
            self._stage.describe_loaders(loop.name, [described])
        session.epoch = epoch
        session.begin_pass(loop)
        with self._span(action_names.loader_start(loop.name)):
            batches = iter(loader)
        fetch = action_names.fetch(loop.name)
        body = action_names.forward(loop.name)
        while not self._stage.finished and not (self._is_stopped and loop.name == "train"):
            self._end_step()
            session.begin_step(loop)
            try:
                with self._span(fetch):
                    try:
                        batch = next(batches)
                    except StopIteration:
                        return
                session.samples = batch_size(batch, nominal_size)
                if self._look is not None and not show_batch(batch, self._look, session.faults):
                    self._look = None
                self._body.enter_context(self._span(body))
                yield batch
            finally:
                if session.step is loop:
                    self._end_step()
        if self._stage.finished:  # the block was left, and the loop goes on unprofiled
            yield from batches

    def _end_step(self) -> None:
        while self._updates:  # an update that raised never reached the second hook
            self._updates.pop().__exit__(None, None, None)
        self._body.close()
        self._session.end_step()

    def _find_device(self) -> None:
        with self._session.faults.guard("Finding the device"):
            if (device := _accelerator_in_use()) is not None:
                self._stage.use_device(device)

    def _around_backward(self, backward: Function) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or self._in_backward or not self._session.on_training_thread():
                return backward(*args, **kwargs)  # activation checkpointing calls it from inside itself
            self._in_backward = True
            try:
                with self._span(action_names.BACKWARD):
                    return backward(*args, **kwargs)
            finally:
                self._in_backward = False

        return call

    def _before_update(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_compiling() or not self._session.on_training_thread():
            return
        if self._stage.settings.device is None:  # no accelerator held anything before the first step
            with self._session.faults.guard("Finding the device"):
                parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
                self._stage.use_device(parameters[0].device)
        self._optimizers[id(optimizer)] = optimizer
        self._updates.append(self._span(action_names.UPDATE))
        self._updates[-1].__enter__()

    def _after_update(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if not torch.compiler.is_compiling() and self._updates and self._session.on_training_thread():
            self._updates.pop().__exit__(None, None, None)


def _accelerator_in_use() -> torch.device | None:
    """The loop shows us no model, so this is the device that already holds one. Asking initialises nothing."""
    if torch.cuda.is_initialized():
        index = max(range(torch.cuda.device_count()), key=torch.cuda.memory_allocated)
        if torch.cuda.memory_allocated(index):
            return torch.device("cuda", index)
    if "torch_xla" in sys.modules:
        parameters = (each for each in gc.get_objects() if type(each) is torch.nn.Parameter)
        return next((each.device for each in parameters if each.device.type == "xla"), None)
    return None
