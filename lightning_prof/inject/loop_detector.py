"""In a script without a Trainer: detect where training starts, and begin the profile or the trial there."""

from __future__ import annotations

import gc
import itertools
import sys
from collections.abc import Callable
from typing import Any

import torch

from lightning_prof import dynamo, imports, native, torch_private
from lightning_prof.faults import Faults
from lightning_prof.inject.request import Request
from lightning_prof.patching import Function, Patches
from lightning_prof.recording.ranges import is_recording

_LIGHTNING_MODULES = ("pytorch_lightning.core.module", "lightning.pytorch.core.module")


class LoopDetector:
    """Detects the start of training: the first DataLoader iteration or backward pass after an optimiser is created."""

    def __init__(self, request: Request, on_found: Callable[[], object]) -> None:
        self._request = request
        self._on_found = on_found
        self._patches = Patches()
        self._is_detecting = True
        self._loaders_trigger = True
        self._block: Any = None
        self._parameter_ids: set[int] = set()  # the ids of the first optimiser's parameters
        self._patches.function(torch.optim.Optimizer, "__init__", self._around_optimizer)
        self._begin_before(torch.autograd, "backward")
        self._begin_before(torch_private.LOADER_ITERATOR_CLASS.get(), "__next__")
        self.watch_loader(torch.utils.data.DataLoader)

    def watch_loader(self, loader_class: type) -> None:
        if self._is_detecting:
            self._begin_before(loader_class, "__iter__")

    def ignore_loaders(self) -> None:
        """Stop treating DataLoader iteration as training. transformers' Trainer also iterates them to evaluate."""
        self._loaders_trigger = False

    def stop_for_a_trainer(self) -> None:
        self._stop_detecting()
        if self._block is not None:
            self._block.close()

    def _stop_detecting(self) -> None:
        self._is_detecting = False
        self._patches.remove()

    def _around_optimizer(self, make: Function) -> Function:
        def call(optimizer: Any, *args: Any, **kwargs: Any) -> None:
            make(optimizer, *args, **kwargs)
            if not self._parameter_ids:
                self._parameter_ids = {id(each) for group in optimizer.param_groups for each in group["params"]}
                _import_the_profiler()

        return call

    def _begin_before(self, owner: Any, name: str) -> None:
        def around(original: Function) -> Function:
            def call(*args: Any, **kwargs: Any) -> Any:
                is_trigger = self._loaders_trigger or owner is torch.autograd
                if (
                    torch.compiler.is_compiling()
                    or not self._parameter_ids
                    or not is_trigger
                    or _is_other_thread_or_worker()
                ):
                    return original(*args, **kwargs)
                self._stop_detecting()
                is_outermost = getattr(owner, name) is original  # else another's wrapper has run, and must not again
                self._begin()
                return (getattr(owner, name) if is_outermost else original)(*args, **kwargs)

            return call

        self._patches.function(owner, name, around)

    def _begin(self) -> None:
        self._on_found()
        dynamo.uncompiled(self._open_block)()

    def _open_block(self) -> None:
        request = self._request
        may_change = False
        profiler = model = None
        with Faults().guard("Starting the profile"):
            modules = _all_modules()
            may_change = not _expects_lightning_trainer(modules)
            model = _module_with(self._parameter_ids, modules)
            if may_change if request.is_trial else not is_recording():
                profiler = request.new_profiler()
                self._block = _open_blocks().OpenBlock(profiler)
                if profiler._running_stage is not None and model is not None:
                    profiler._block_host.use_model(model)
        if may_change and (undo := request.begin_changes(profiler, model)) is not None:
            self._patches.also(undo)


def _all_modules() -> list[torch.nn.Module]:
    """All live modules, from the garbage collector. A hook on module creation would be traced by `torch.compile`."""
    objects = gc.get_objects()
    is_a_module = map(type.__subclasscheck__, itertools.repeat(torch.nn.Module), map(type, objects))
    return [each for each in itertools.compress(objects, is_a_module) if torch_private.SUBMODULES.name in vars(each)]


def _expects_lightning_trainer(modules: list[torch.nn.Module]) -> bool:
    """Whether the script has a LightningModule and no Fabric. Settings are then meant for its fit, not this loop."""
    bases = [sys.modules[name].LightningModule for name in _LIGHTNING_MODULES if name in sys.modules]
    has_fabric = any(type(each).__name__ == "_FabricModule" for each in modules)
    return any(base.__subclasses__() for base in bases) and not has_fabric


def _module_with(parameter_ids: set[int], modules: list[torch.nn.Module]) -> torch.nn.Module | None:
    """The smallest module that has the most of those parameters, which leaves out wrappers such as DDP's."""

    def score(module: torch.nn.Module) -> tuple[int, bool, int]:
        held = sum(id(each) in parameter_ids for each in torch.nn.Module.parameters(module))
        size = sum(1 for _ in torch.nn.Module.modules(module))
        return held, size > 1, -size  # a lone layer is the model only if nothing holds it

    best = max(modules, key=score, default=None)
    return best if best is not None and score(best)[0] else None


def _open_blocks() -> Any:
    return imports.module("lightning_prof.profilers.open_block")


def _import_the_profiler() -> None:
    """Import the profiler early. All ranks create their optimiser together, so none is timed waiting for this."""
    with Faults().guard("Importing the profiler"):
        _open_blocks()
        dynamo.hide_our_code()  # or a step that is compiled whole would hide its backward pass from us


def _is_other_thread_or_worker() -> bool:
    return not native.is_first_thread() or torch.utils.data.get_worker_info() is not None
