"""Measure the memory of parameters, gradients, optimiser state and activations, early and at growing intervals."""

from __future__ import annotations

import functools
import gc
from collections.abc import Callable, Iterable, Sequence

import torch
from msgspec.structs import replace
from torch import Tensor, nn

from lightning_prof import resources, torch_private
from lightning_prof.probes.lines import snapshot
from lightning_prof.probes.losses.probe import LossProbe
from lightning_prof.probes.memory import graphs, storages
from lightning_prof.probes.probe import Probe, ProbeContext
from lightning_prof.probes.training import Training
from lightning_prof.store.state import Activations, Footprint, SavedActivations, State

_BACKOFF_FACTOR = 4  # the next reading is due when the number of steps has grown by this factor
_FIRST_STEPS = 2  # an optimiser creates its state during the first step
_MAX_BACKWARD_PASSES = 8  # measured during the first steps
_MAX_MODULES = 256


class FootprintProbe(Probe):
    name = "Counting the model's memory"

    def __init__(self, stage: ProbeContext) -> None:
        super().__init__(stage)
        self._record: Footprint | None = None
        self._due_step = _FIRST_STEPS * _BACKOFF_FACTOR
        self._backward_passes = 0
        self._unconfirmed: Activations | None = None  # a reading that may include collected garbage

    def use_device(self, device: torch.device) -> None:
        if self._record is None:
            self._measure()

    def start(self) -> None:
        self._request_loss()

    def tick(self) -> None:
        steps = self.session.loops[self.stage.main_loop].count
        if steps >= self._due_step:
            self._due_step = steps * _BACKOFF_FACTOR
            self._request_loss()

    def stop(self, failed: bool) -> None:
        # A model that has left XLA has copies of the optimiser's parameters. A paused stage has no model.
        if self.stage.settings.device != "xla" and not self.session.recorder.is_paused:
            self._measure()

    def store(self, state: State) -> None:
        state.footprint = self._record

    def _request_loss(self) -> None:
        self.stage.probe(LossProbe).on_next_loss(self._before_backward)

    def _before_backward(self, loss: Tensor) -> Callable[[], object] | None:
        if self.session.loop.name == "tune":  # the Tuner's batches differ from the job's
            self._request_loss()
            return None
        self._backward_passes += 1
        if self.session.loop.count < _FIRST_STEPS - 1 and self._backward_passes < _MAX_BACKWARD_PASSES:
            self._request_loss()
        batch = self.stage.training.batch_in(snapshot.live_frames(self.session.thread))
        elements = sum(torch.Size(tensor.shape).numel() for tensor in batch.values())
        if graphs.can_peek() and loss.device.type != "xla":
            self._measure(replace(measure_activations([loss], self.stage.training)[0], batch_elements=elements))
        elif (gauge := _allocated_gauge(loss.device)) is not None:
            collected = _collected_objects()
            before_bytes = gauge() - self._gradients_bytes()
            return functools.partial(self._measure_from_freed_memory, gauge, before_bytes, collected, elements)
        return self._measure

    def _measure_from_freed_memory(
        self, gauge: resources.Gauge, before_bytes: int, collected: int, elements: int
    ) -> None:
        """Estimate activations where torch does not expose saved tensors: backward frees them, and adds gradients.

        A garbage collection during backward frees other memory too. Then the next backward pass is measured as well,
        and the smaller reading counts.
        """
        freed_bytes = before_bytes - (gauge() - self._gradients_bytes())
        reading = Activations(max(0, freed_bytes), batch_elements=elements)
        earlier, self._unconfirmed = self._unconfirmed, None
        if _collected_objects() == collected:
            self._measure(reading)
        elif earlier is not None:
            self._measure(min(earlier, reading, key=lambda each: each.saved_bytes))
        else:
            self._unconfirmed = reading
            self._request_loss()
            self._measure()

    def _gradients_bytes(self) -> int:
        return footprint_of(self.stage.training).gradients_bytes or 0

    def _measure(self, activations: Activations | None = None) -> None:
        now = footprint_of(self.stage.training)
        before = self._record or now
        measured = [each for each in (before.activations, activations) if each is not None]
        self._record = replace(
            now,
            gradients_bytes=_larger(before.gradients_bytes, now.gradients_bytes),
            optimizer_bytes=_larger(before.optimizer_bytes, now.optimizer_bytes),
            activations=max(measured, key=lambda each: each.saved_bytes, default=None),
        )


def _larger(*counts: int | None) -> int | None:
    return max((count for count in counts if count is not None), default=None)


def _collected_objects() -> int:
    return sum(generation["collected"] for generation in gc.get_stats())


def _allocated_gauge(device: torch.device) -> resources.Gauge | None:
    if device.type == "cuda":
        return functools.partial(torch.cuda.memory_allocated, device)
    return resources.heap_gauge() if device.type == "cpu" else None


def footprint_of(training: Training) -> Footprint:
    """The current memory of the parameters, gradients and optimiser state."""
    parameters = training.named_parameters().values()
    optimizers = [getattr(each, "optim", each) for each in training.optimizers()]  # ZeRO keeps its shard in another
    states = [tensor for each in optimizers for tensor in storages.tensors_in(each.state, depth=3)]
    with torch_private.DISABLE_TORCH_FUNCTION():
        trained = [each for each in parameters if each.requires_grad and each.is_leaf]
        return Footprint(
            parameters_bytes=storages.total_bytes(parameters),
            trained_bytes=storages.total_bytes(trained),
            gradients_bytes=storages.total_bytes(each.grad for each in trained if each.grad is not None),
            optimizer_bytes=storages.total_bytes(states),
        )


def measure_activations(tensors: Iterable[Tensor], training: Training) -> tuple[Activations, set[int]]:
    """The activations that the tensors' autograd graph saves, and the ids of the trainable leaves that it reaches.

    No hook says which module created a node, so each is attributed to the module whose parameter was last used before
    it.
    """
    model = training.model()
    parameters = training.named_parameters()
    names = {id(each): name for name, each in parameters.items()}
    buffers = [] if model is None else [each for each in nn.Module.buffers(model) if not nn.parameter.is_lazy(each)]
    with torch_private.DISABLE_TORCH_FUNCTION():
        nodes = graphs.autograd_nodes(tensors)
        reached: set[int] = set()
        owners = []
        owner = ""
        for node in nodes:
            for leaf in graphs.leaf_inputs(node):
                reached.add(id(leaf))
                owner = names[id(leaf)].rpartition(".")[0] if id(leaf) in names else owner
            owners.append(owner)
        found = graphs.saved_activations(nodes, owners, [*parameters.values(), *buffers])
    return replace(found, modules=_merge_deepest(found.modules)), reached


def _merge_deepest(modules: Sequence[SavedActivations]) -> list[SavedActivations]:
    """Merge the deepest modules into their parents, until the list is short enough to save with every snapshot."""
    while len(modules) > _MAX_MODULES:
        depth = max(each.module.count(".") for each in modules)
        merged: dict[str, SavedActivations] = {}
        for each in modules:
            name = ".".join(each.module.split(".")[:depth])
            before = merged.get(name) or SavedActivations(name, 0, each.input_bytes)
            merged[name] = before._replace(saved_bytes=before.saved_bytes + each.saved_bytes)
        modules = list(merged.values())
    return list(modules)
