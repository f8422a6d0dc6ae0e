"""The same account for Fabric and plain PyTorch: `with profiler:` and `profiler.iterate(loader)`."""

from __future__ import annotations

import contextlib
import gc
import os
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import FrameType
from typing import Any, TypeVar

import torch
from torch.optim import optimizer as all_optimizers

from lightning_prof import action_names
from lightning_prof.hosts.batches import batch_size, parts_of, show_batch
from lightning_prof.hosts.gradient_wait import time_gradient_wait
from lightning_prof.hosts.host import EndStage, Host
from lightning_prof.hosts.loaders import datasets_of, describe_loader
from lightning_prof.hosts.losses import heard_by
from lightning_prof.patching import Function, Patches
from lightning_prof.probes.training import BatchPart, HearLoss, Look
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
        self._hear_loss: HearLoss | None = None
        self._unscaled: list[object] = []  # the loss that a gradient scaler was just given
        self._has_scaler = False
        self._batch: object = None
        self._is_out_of_batches = False
        self._last_shapes: dict[str, BatchPart] = {}  # of the batch at which a loop was left
        self._datasets: weakref.WeakValueDictionary[str, object] = weakref.WeakValueDictionary()  # by loop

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
        patches.function(torch.amp.GradScaler, "scale", self._around_scaling)
        if stage.world_size > 1:
            time_gradient_wait(stage.session, patches)
        self._outermost.enter_context(self._span("set-up", "setup"))

    def is_last_report(self) -> bool:
        return not self._is_attached

    def optimizers(self) -> list[torch.optim.Optimizer]:
        return list(self._optimizers.values())

    def look_at_batches(self, look: Look) -> None:
        self._look = look

    def datasets(self) -> list[object]:
        return list(self._datasets.values())

    def batch_in(self, frames: Sequence[FrameType]) -> dict[str, BatchPart]:
        return self._last_shapes if self._batch is None else parts_of(self._batch)

    def is_out_of_batches(self) -> bool:
        return self._is_out_of_batches

    def listen_to_losses(self, hear: HearLoss) -> None:
        self._hear_loss = hear

    def scales_gradients(self) -> bool:
        return self._has_scaler

    def stop_training(self) -> None:
        self._is_stopped = True

    def close(self, error: BaseException | None) -> None:
        """At the end of the block."""
        if self._is_attached:
            self._is_attached = False
            with self._session.faults.guard("Ending the loop"):
                if error is not None:
                    self._session.note_error(error)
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
            self._is_out_of_batches = False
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
            for dataset in datasets_of([loader]):
                with contextlib.suppress(TypeError):  # a list, which has no attributes to search
                    self._datasets[loop.name] = dataset
        self._last_shapes = {}
        session.epoch = epoch
        session.begin_pass(loop)
        with self._span(action_names.loader_start(loop.name)):
            batches = iter(loader)
        fetch = action_names.fetch(loop.name)
        body = action_names.forward(loop.name)
        while not self._stage.finished and not (self._is_stopped and loop.name == "train"):
            self._end_step()
            self._batch = None
            session.begin_step(loop)
            try:
                with self._span(fetch):
                    try:
                        batch = next(batches)
                    except StopIteration:
                        self._is_out_of_batches |= loop.name == "train"
                        return
                self._batch = batch
                session.samples = batch_size(batch, nominal_size)
                if self._look is not None and not show_batch(batch, self._look, session.faults):
                    self._look = None
                self._body.enter_context(self._span(body))
                yield batch
            except BaseException as error:  # one in the loop's body closes this generator, and so comes here too
                session.note_error(error)
                self._let_go_of_batch()
                raise
            finally:
                if session.step is loop:
                    self._end_step()
        if self._stage.finished:  # the block was left, and the loop goes on unprofiled
            yield from batches

    def _let_go_of_batch(self) -> None:
        with self._session.faults.guard("Reading the last batch"):
            self._last_shapes = {name: part._replace(values=None) for name, part in parts_of(self._batch).items()}
        self._batch = None

    def _end_step(self) -> None:
        while self._updates:  # an update that raised never reached the second hook
            self._updates.pop().__exit__(None, None, None)
        self._unscaled.clear()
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
                    return heard_by(self._hear)(backward)(*args, **kwargs)
            finally:
                self._in_backward = False

        return call

    def _hear(self, loss: object) -> Callable[[], object] | None:
        loss = self._unscaled.pop() if self._unscaled else loss
        return None if self._hear_loss is None else self._hear_loss(loss)

    def _around_scaling(self, scale: Function) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            scaled = scale(*args, **kwargs)
            if not torch.compiler.is_compiling() and len(args) == 2 and self._session.on_training_thread():
                self._has_scaler |= scaled is not args[1]  # one that is switched off returns what it was given
                self._unscaled[:] = args[1:]
            return scaled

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
