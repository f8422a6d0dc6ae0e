"""What parameters, gradients, the optimiser's state and activations hold: in the first steps, then ever more seldom."""

from __future__ import annotations

import functools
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

_LATER = 4  # times the steps at the last reading
_FIRST_STEPS = 2  # an optimiser makes its state in the first
_MOST_PASSES = 8  # of backward in those
_MOST_MODULES = 256


class FootprintProbe(Probe):
    name = "Counting the model's memory"

    def __init__(self, stage: ProbeContext) -> None:
        super().__init__(stage)
        self._record: Footprint | None = None
        self._due_step = _FIRST_STEPS * _LATER
        self._passes = 0

    def use_device(self, device: torch.device) -> None:
        if self._record is None:
            self._count()

    def start(self) -> None:
        self._ask()

    def tick(self) -> None:
        steps = self.session.loops[self.stage.main_loop].count
        if steps >= self._due_step:
            self._due_step = steps * _LATER
            self._ask()

    def stop(self, failed: bool) -> None:
        # A model that has left XLA has copies of the optimiser's parameters. A paused stage has no model.
        if self.stage.settings.device != "xla" and not self.session.recorder.is_paused:
            self._count()

    def store(self, state: State) -> None:
        state.footprint = self._record

    def _ask(self) -> None:
        self.stage.probe(LossProbe).show_next(self._before_backward)

    def _before_backward(self, loss: Tensor) -> Callable[[], object] | None:
        if self.session.loop.name == "tune":  # its batches are not the job's
            self._ask()
            return None
        self._passes += 1
        if self.session.loop.count < _FIRST_STEPS - 1 and self._passes < _MOST_PASSES:
            self._ask()
        parts = self.stage.training.batch_in(snapshot.live_frames(self.session.thread))
        elements = sum(torch.Size(part.shape).numel() for part in parts.values())
        if graphs.can_peek() and loss.device.type != "xla":
            self._count(replace(activations_behind([loss], self.stage.training)[0], batch_elements=elements))
        elif (gauge := _allocated_gauge(loss.device)) is not None:
            return functools.partial(self._count_what_was_freed, gauge, gauge() - self._gradients_bytes(), elements)
        return self._count

    def _count_what_was_freed(self, gauge: resources.Gauge, before_bytes: int, elements: int) -> None:
        """For a torch that does not show what is saved: backward frees the activations, and adds the gradients."""
        freed_bytes = before_bytes - (gauge() - self._gradients_bytes())
        self._count(Activations(max(0, freed_bytes), batch_elements=elements))

    def _gradients_bytes(self) -> int:
        return footprint_of(self.stage.training).gradients_bytes or 0

    def _count(self, activations: Activations | None = None) -> None:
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


def _allocated_gauge(device: torch.device) -> resources.Gauge | None:
    if device.type == "cuda":
        return functools.partial(torch.cuda.memory_allocated, device)
    return resources.heap_gauge() if device.type == "cpu" else None


def footprint_of(training: Training) -> Footprint:
    """At this moment."""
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


def activations_behind(tensors: Iterable[Tensor], training: Training) -> tuple[Activations, set[int]]:
    """What their graph keeps, and the ids of the trained tensors that it has reached.

    No hook says which module made a node. So each belongs to the module whose parameter was last used before it.
    """
    model = training.model()
    parameters = training.named_parameters()
    names = {id(each): name for name, each in parameters.items()}
    buffers = [] if model is None else [each for each in nn.Module.buffers(model) if not nn.parameter.is_lazy(each)]
    with torch_private.DISABLE_TORCH_FUNCTION():
        nodes = graphs.nodes_behind(tensors)
        reached: set[int] = set()
        owners = []
        owner = ""
        for node in nodes:
            for leaf in graphs.leaves_of(node):
                reached.add(id(leaf))
                owner = names[id(leaf)].rpartition(".")[0] if id(leaf) in names else owner
            owners.append(owner)
        found = graphs.kept_by(nodes, owners, [*parameters.values(), *buffers])
    return replace(found, modules=_fewer(found.modules)), reached


def _fewer(modules: Sequence[SavedActivations]) -> list[SavedActivations]:
    """The innermost become one with those around them, until the list is short enough for each save of the state."""
    while len(modules) > _MOST_MODULES:
        depth = max(each.module.count(".") for each in modules)
        merged: dict[str, SavedActivations] = {}
        for each in modules:
            name = ".".join(each.module.split(".")[:depth])
            before = merged.get(name) or SavedActivations(name, 0, each.input_bytes)
            merged[name] = before._replace(saved_bytes=before.saved_bytes + each.saved_bytes)
        modules = list(merged.values())
    return list(modules)
