"""The `tensors` tool: statistics of each parameter, gradient, update and module's output, for each step."""

from __future__ import annotations

import array
import fnmatch
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, get_args

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import optimizer as all_optimizers

from lightning_prof import dynamo, native, torch_private
from lightning_prof.capture.tools import tensor_stats
from lightning_prof.capture.tools.backward_passes import around_backward, is_in_backward
from lightning_prof.capture.tools.module_hooks import ModuleHooks, ModuleNames
from lightning_prof.capture.tools.tensor_stats import Reduced
from lightning_prof.capture.tools.tool import Options, Output, Tool, Unavailable
from lightning_prof.faults import Faults
from lightning_prof.patching import Function, Patches
from lightning_prof.probes.memory import limits, storages
from lightning_prof.recording.observer import do_nothing
from lightning_prof.store.results import TENSOR_COLUMNS, TensorFacts, TensorKind, TensorsResult

MAX_ROWS = 200_000
_MAX_CALLS = 20_000  # module calls that are read in one step
_MAX_NOT_FINITE = 8  # module names kept for each step
_SHARE_OF_FREE_MEMORY = 0.5
_NEAR_ZERO = 0.01  # times a typical weight's size
_FIRST_UPDATE_MEMORY_FACTOR = 3  # times the gradients' size: Adam's two moments, and a temporary


class _Measured(NamedTuple):
    facts: TensorFacts
    reduced: Reduced


class _Outputs(ModuleHooks):
    name = "Reading the modules' outputs"

    def __init__(self, names: ModuleNames, on_output: Callable[[str, Tensor, bool], None]) -> None:
        self._on_output = on_output
        self._thread = native.get_ident()
        super().__init__(names)

    @dynamo.uncompiled
    def on_exit(self, module: torch.nn.Module, name: str | None, output: object) -> None:
        if name is None or native.get_ident() != self._thread or is_in_backward() or _is_tracing():
            return
        with tensor_stats.untracked():
            found = (each for each in storages.tensors_in(output) if tensor_stats.readable(each) is not None)
            if (first := next(found, None)) is not None:
                self._on_output(name, first, _may_die(module))


def _may_die(module: torch.nn.Module) -> bool:
    """Whether zeros in the output can mean dead units: true of an activation, or a block that may end in one.

    Zeros from a linear layer or a reshape have other causes.
    """
    module_path = type(module).__module__
    return module_path == "torch.nn.modules.activation" or not module_path.startswith(("torch.", "torchmetrics."))


def _is_tracing() -> bool:
    """Whether jit, functorch or a CUDA graph is tracing. Our operators would be traced, or get a batched tensor."""
    is_recording_a_graph = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    return bool(torch_private.IS_JIT_TRACING() or torch_private.IS_FUNCTORCH_ACTIVE() or is_recording_a_graph)


class Tensors(Tool):
    """The `tensors` tool. It reduces gradients after each backward pass, and keeps those that an optimiser uses."""

    def __init__(self, options: Options, folder: Path, model: torch.nn.Module | None) -> None:
        super().__init__(options, folder, model)
        self._kinds = set(options.get("kinds") or get_args(TensorKind))
        self._patterns = list(options.get("names") or ["*"])
        self._selection_cache: dict[str, bool] = {}
        self._names = ModuleNames(model)
        self._thread = native.get_ident()
        self._patches = Patches()
        self._undo: list[Callable[[], object]] = []
        self._faults = Faults()
        self._scale: Tensor | None = None
        self._has_scaler = False
        self._gradients: dict[str, _Measured] = {}  # as the latest backward pass left them
        self._copies: dict[str, Tensor] = {}
        self._measured: list[_Measured] = []  # in this step
        self._used: dict[str, _Measured] = {}  # the gradients that an optimiser has used in this step
        self._has_read_parameters = False
        self._has_seen_update = False
        self._weight_sizes: list[float] = []
        self._indices: dict[tuple[str, str], int] = {}
        self._tensors: list[TensorFacts] = []
        self._rows = array.array("d")
        self._first_not_finite: dict[str, list[str]] = {}

    def start(self) -> None:
        if any(each.device.type == "xla" for each in self._parameters().values()):
            raise Unavailable("on XLA, reading tensors in each step would change the graphs.")
        self._undo.append(_Outputs(self._names, self._on_output).remove)
        self._undo.append(all_optimizers.register_optimizer_step_post_hook(self._after_update).remove)
        around_backward(self._patches, self.name, do_nothing, self._after_backward)
        self._patches.function(torch.amp.GradScaler, "scale", self._around_scaling)
        self._patches.function(torch.amp.GradScaler, "step", self._around_scaled_update)

    def forked(self) -> None:
        self.close()

    def close(self) -> None:
        self._patches.remove()
        while self._undo:
            self._undo.pop()()
        self._copies.clear()

    def stop(self, keep: bool) -> None:
        self.close()

    def finish(self, run_ended: bool) -> Output:
        if not self._tensors and "names" in self.options:
            self._faults.note(f"No parameter or module matches {', '.join(map(repr, self._patterns))}.")
        result = TensorsResult(
            tensors=self._tensors,
            rows=np.asarray(self._rows, "<f8").tobytes(),
            has_scaler=self._has_scaler,
            begins_at_zero=_has_one_near_zero(self._weight_sizes),
            first_not_finite=self._first_not_finite,
            notes=list(self._faults.notes.values()),
        )
        return Output(result, self.folder)

    # Within a step

    def _is_selected(self, name: str) -> bool:
        """Whether a name matches a pattern or lies inside a matching module. Case is ignored: capture files lose it."""
        if name not in self._selection_cache:
            patterns = (each for pattern in self._patterns for each in (pattern, f"{pattern}.*"))
            self._selection_cache[name] = any(
                fnmatch.fnmatchcase(name.lower(), pattern.lower()) for pattern in patterns
            )
        return self._selection_cache[name]

    def _parameters(self) -> dict[str, Tensor]:
        return {name: each for name, each in self._names.parameters().items() if self._is_selected(name)}

    def _on_output(self, name: str, output: Tensor, may_die: bool) -> None:
        if "output" not in self._kinds or not self._is_selected(name):
            return
        if len(self._measured) < _MAX_CALLS:
            for facts, reduced in _measure(name, "output", output):
                self._measured.append(_Measured(facts._replace(may_die=may_die), reduced))
        else:
            self._faults.note(f"Only the first {_MAX_CALLS:,} calls of modules in a step were read.")

    def _after_backward(self) -> None:
        scale = self._scale
        self._scale = None
        if _is_tracing():
            return
        with tensor_stats.untracked():
            parameters = self._parameters()
            self._read_parameters(parameters)
            for name, parameter in parameters.items():
                if parameter.is_leaf and parameter.grad is not None:
                    for facts, reduced in _measure(name, "gradient", parameter.grad, like=parameter):
                        self._gradients[name] = _Measured(facts, reduced._replace(scale=scale))
            if "update" in self._kinds and not self._copies:
                self._copy({name: parameters[name] for name in self._gradients if name in parameters})

    def _read_parameters(self, parameters: dict[str, Tensor]) -> None:
        """Measure the parameters once per step, before the update.

        The first step's are always measured, since the other statistics are judged against them.
        """
        if ("parameter" in self._kinds or not self._rows) and not self._has_read_parameters:
            self._has_read_parameters = True
            self._measured += [
                each for name, value in parameters.items() for each in _measure(name, "parameter", value)
            ]

    def _copy(self, parameters: dict[str, Tensor]) -> None:
        values = {
            name: value for name, each in parameters.items() if (value := tensor_stats.readable(each)) is not None
        }
        needed_bytes = sum(value.numel() * value.element_size() for value in values.values())
        if not values:
            return
        free_bytes = _free_bytes(next(iter(values.values())).device)
        if needed_bytes > _SHARE_OF_FREE_MEMORY * free_bytes:
            self._kinds.discard("update")
            self._faults.note("Updates are left out: a copy of the parameters would not fit. Choose fewer names.")
        elif needed_bytes > _SHARE_OF_FREE_MEMORY * (free_bytes - self._pending_state_bytes()):
            self._faults.note("The first update is left out, to leave room for the optimiser's state.")
        else:
            self._copies = {name: value.detach().clone() for name, value in values.items()}

    def _pending_state_bytes(self) -> int:
        """The memory that the optimiser may still allocate for its state, if its first update has not been seen."""
        if self._has_seen_update:
            return 0
        trained = [
            storages.local(each)
            for each in self._names.parameters().values()
            if each.requires_grad and not is_lazy(each)
        ]
        return _FIRST_UPDATE_MEMORY_FACTOR * sum(each.numel() * each.element_size() for each in trained)

    def _after_update(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if not torch.compiler.is_compiling() and native.get_ident() == self._thread:
            self._keep_gradients(optimizer)

    @dynamo.uncompiled
    def _keep_gradients(self, optimizer: torch.optim.Optimizer) -> None:
        with self._faults.guard(self.name):
            updated = {id(each) for group in optimizer.param_groups for each in group["params"]}
            for name, parameter in self._parameters().items():
                if id(parameter) in updated and name in self._gradients:
                    self._used[name] = self._gradients.pop(name)
            self._has_seen_update |= bool(optimizer.state) or not self._has_scaler  # a scaler skips the first few

    def _around_scaling(self, scale: Function) -> Function:
        def call(scaler: Any, *args: Any, **kwargs: Any) -> Any:
            scaled = scale(scaler, *args, **kwargs)
            if not torch.compiler.is_compiling() and scaler.is_enabled():
                with self._faults.guard(self.name), tensor_stats.untracked():
                    self._has_scaler = True
                    device = storages.tensors_in(scaled)[0].device
                    self._scale = scale(scaler, torch.ones(1, device=device))  # `get_scale` would synchronize
            return scaled

        return call

    def _around_scaled_update(self, update: Function) -> Function:
        """Report an update from `GradScaler.step` too: when a scaler skips the update, no optimiser hook is called."""

        def call(scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            result = update(scaler, optimizer, *args, **kwargs)
            self._after_update(optimizer)
            return result

        return call

    # At the end of a step

    def end_step(self, loop: str, step: int) -> None:
        try:
            with tensor_stats.untracked():
                if self._measured or self._gradients or self._used:  # else the step had no batch
                    parameters = self._parameters()
                    self._read_parameters(parameters)
                    gradients = self._used.values() if "gradient" in self._kinds else ()
                    self._add_rows(step, [*self._measured, *gradients, *self._updates(parameters)])
        finally:
            self._measured = []
            self._gradients = {}
            self._used = {}
            self._copies = {}
            self._has_read_parameters = False

    def _updates(self, parameters: dict[str, Tensor]) -> Iterator[_Measured]:
        for name in self._used:
            before = self._copies.pop(name, None)
            now = tensor_stats.readable(parameters[name])
            if before is not None and now is not None and before.shape == now.shape:
                yield from _measure(name, "update", before.neg_().add_(now), like=parameters[name])

    def _add_rows(self, step: int, measured: list[_Measured]) -> None:
        calls: dict[int, list[Reduced]] = {}
        not_finite = []
        for (facts, _), reduced in zip(measured, tensor_stats.fetch([each.reduced for each in measured]), strict=True):
            if facts.kind == "parameter" and not self._rows and "bias" not in facts.name.rpartition(".")[2]:
                self._weight_sizes.append(_typical_value(facts, reduced))
            if facts.kind == "parameter" and "parameter" not in self._kinds:
                continue
            index = self._indices.setdefault((facts.name, facts.kind), len(self._tensors))
            if index == len(self._tensors):
                self._tensors.append(facts)
            calls.setdefault(index, []).append(reduced)
            if facts.kind == "output" and tensor_stats.has_not_finite(reduced):
                not_finite.append(facts.name)
        if not_finite:
            self._first_not_finite[str(step)] = list(dict.fromkeys(not_finite))[:_MAX_NOT_FINITE]
        for index, parts in calls.items():
            self._rows.extend((step, index, *tensor_stats.statistics(parts)))
        if len(self._rows) >= MAX_ROWS * len(TENSOR_COLUMNS):
            self.ended_early = f"it is at its limit of {MAX_ROWS:,} rows. Choose fewer names or kinds."


def _measure(name: str, kind: TensorKind, tensor: Tensor, like: Tensor | None = None) -> list[_Measured]:
    """A list with the tensor's measurement, which is empty if the tensor cannot be read."""
    values = tensor_stats.readable(tensor)
    if values is None:
        return []
    facts = TensorFacts(
        name, kind, values.numel(), values.ndim, tensor_stats.is_shard(tensor if like is None else like)
    )
    return [_Measured(facts, tensor_stats.reduce(values))]


def _typical_value(facts: TensorFacts, reduced: Reduced) -> float:
    statistics = dict(zip(TENSOR_COLUMNS[2:], tensor_stats.statistics([reduced]), strict=True))
    return float(statistics["norm"] / max(facts.elements, 1) ** 0.5)


def _has_one_near_zero(sizes: list[float]) -> bool:
    finite = [each for each in sizes if np.isfinite(each)]
    return bool(finite and min(finite) < _NEAR_ZERO * np.quantile(finite, 0.75))


def _free_bytes(device: torch.device) -> int:
    """The memory that is free at a step's peak, since another backward pass may run while the copy is held."""
    if device.type != "cuda":
        return limits.free_bytes()
    free_bytes, _ = torch.cuda.mem_get_info(device)
    return free_bytes + torch.cuda.memory_reserved(device) - torch.cuda.max_memory_allocated(device)
