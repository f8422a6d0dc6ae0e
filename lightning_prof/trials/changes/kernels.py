"""Other kernels for the same arithmetic."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from lightning_prof.analysis.model import arithmetic, model_time, updates
from lightning_prof.patching import Function
from lightning_prof.probes.model.probe import could_fuse
from lightning_prof.remedies import effects
from lightning_prof.trials.changes.change import Account, SettingChange
from lightning_prof.trials.controls import NotApplicable
from lightning_prof.trials.options import Options
from lightning_prof.trials.records import Proposal
from lightning_prof.weak import WeakObjects

_LEAST_COMPILING_S = 20  # even a small model takes this long
_COMPILING_SAVES = 0.2  # of the model's time, typically
_LEAST_CONVOLUTIONS = 0.01  # of the parameters: a small convolution can do most of the work


class ChannelsLast(SettingChange):
    """Each convolution gets its input in that layout, and gives its output in it.

    The weights keep theirs, since safetensors and `view` refuse any other, and a script may save at any moment.
    """

    names = ("channels_last",)

    def propose(self, account: Account) -> Iterator[Proposal]:
        model = account.model
        if model.convolution_parameters < _LEAST_CONVOLUTIONS * sum(model.parameters.values()):
            return
        if any(not each.is_contiguous(memory_format=torch.channels_last) for each in self._kernels()):
            saves = 0.2 if arithmetic.half_type(account.job, model) is None else 0.4
            promise = saves * account.share(model_time.arithmetic_s(account.job))
            effect = effects.of_reordering(account.job)
            yield Proposal(Options(channels_last=True), effect, promise, touches=account.narrowed_to("model"))

    def on_model(self) -> None:
        if not self.options.channels_last:
            return
        if not self._convolutions():
            raise NotApplicable("the model has no 2-D convolution")
        for convolution in self._convolutions():
            self.controls.around_calls(convolution, _with_channels_last)

    def lines(self) -> list[str]:
        return ["images = images.contiguous(memory_format=torch.channels_last)  # before the first convolution"]

    def _convolutions(self) -> list[nn.Module]:
        return [each for each in self.controls.model.modules() if isinstance(each, (nn.Conv2d, nn.ConvTranspose2d))]

    def _kernels(self) -> list[nn.Parameter]:
        return [each for each in self.controls.model.parameters() if not nn.parameter.is_lazy(each) and each.ndim == 4]


def _with_channels_last(convolve: Function) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        if args and type(args[0]) is torch.Tensor and args[0].ndim == 4:
            args = (args[0].contiguous(memory_format=torch.channels_last), *args[1:])
        return convolve(*args, **kwargs)

    return call


class CudnnBenchmark(SettingChange):
    names = ("cudnn_benchmark",)

    def propose(self, account: Account) -> Iterator[Proposal]:
        if arithmetic.suits_cudnn_benchmark(account.job):
            promise = 0.15 * account.share(model_time.arithmetic_s(account.job))
            yield Proposal(Options(cudnn_benchmark=True), "rounding", promise)

    def at_start(self) -> None:
        if self.options.cudnn_benchmark and self.controls.device.type != "cuda":
            raise NotApplicable("the fit does not run on a GPU")
        cudnn = torch.backends.cudnn
        self.controls.at_end(functools.partial(setattr, cudnn, "benchmark", cudnn.benchmark))
        cudnn.benchmark = self.given["cudnn_benchmark"]

    def lines(self) -> list[str]:
        return [f"Trainer(..., benchmark={self.options.cudnn_benchmark})"]


class FusedOptimizer(SettingChange):
    names = ("fused_optimizer",)

    def propose(self, account: Account) -> Iterator[Proposal]:
        if promise := account.share(updates.fusing_saves_s(account.job)):
            yield Proposal(Options(fused_optimizer=True), "rounding", promise, touches=account.narrowed_to("optimizer"))

    def on_optimizers(self) -> None:
        if not self.options.fused_optimizer:
            return
        if not self.controls.allows_fused_optimizer:
            raise NotApplicable(
                "Lightning refuses a fused optimiser together with mixed precision and gradient clipping"
            )
        for optimizer in self.controls.optimizers:
            if could_fuse(optimizer) and optimizer not in self._optimizers:
                self._optimizers.add(optimizer)
                self.controls.at_end(_FusedUpdates(optimizer).remove)
        if not self._fused():
            kinds = " and ".join(type(each).__name__ for each in self.controls.optimizers) or "missing"
            raise NotApplicable(
                f"only Adam, AdamW and SGD on dense real parameters can be fused, and the optimiser is {kinds}"
            )

    def lines(self) -> list[str]:
        return [f"torch.optim.{name}(..., fused=True)" for name in self._fused()]

    def _fused(self) -> list[str]:
        optimizers = self.controls.optimizers
        fused = [each for each in optimizers if each in self._optimizers or each.param_groups[0].get("fused")]
        return sorted({type(each).__name__ for each in fused})

    @functools.cached_property
    def _optimizers(self) -> WeakObjects[torch.optim.Optimizer]:
        return WeakObjects()


class _FusedUpdates:
    """The optimiser is fused only inside `step`, so what a script saves of it has the script's own settings."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._before: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self._hooks = [optimizer.register_step_pre_hook(self._fuse), optimizer.register_step_post_hook(self._restore)]
        for parameter, state in optimizer.state.items():  # a fused kernel counts its steps on the device
            if "step" in state:
                state["step"] = torch.as_tensor(state["step"], dtype=torch.float32, device=parameter.device)

    def remove(self) -> None:
        self._restore()
        for hook in self._hooks:
            hook.remove()

    def _fuse(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        self._restore()  # an update that raised never reached the second hook
        for group in optimizer.param_groups:
            self._before.append((group, {"fused": group.get("fused"), "foreach": group.get("foreach")}))
            group.update(fused=True, foreach=None)

    def _restore(self, *_: object) -> None:
        while self._before:
            group, settings = self._before.pop()
            group.update(settings)


class Compile(SettingChange):
    """The model's parts are compiled in place, so `self.log` stays outside and checkpoints keep their keys."""

    names = ("compile",)

    def propose(self, account: Account) -> Iterator[Proposal]:
        job = account.job
        if job.state.compiles.events or not any(_parts(self.controls.model, "self")):
            return
        saving_s = _COMPILING_SAVES * account.share(model_time.own_s(job)) * account.fit_s - _LEAST_COMPILING_S
        caveat = (
            "" if account.is_length_known else "Compiling takes time at each start, which a short fit does not repay."
        )
        if saving_s > 0:  # halved, so that it comes after the trials that take less of the budget
            yield Proposal(Options(compile=True), effects.of_reordering(job), saving_s / account.fit_s / 2, caveat)

    def on_model(self) -> None:
        if not self.options.compile:
            return
        parts = dict(_parts(self.controls.model, "self"))
        if not parts:
            raise NotApplicable("the model has no submodule with parameters")
        for part in parts.values():
            self.controls.around_calls(part, torch.compile)

    def lines(self) -> list[str]:
        return [f"{name}.compile()  # at the end of __init__" for name, _ in _parts(self.controls.model, "self")]


def _parts(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    """The outermost submodules that can be called, each with the expression that gives it."""
    for name, child in module.named_children():
        where = f"{path}.{name}"
        if isinstance(module, nn.ModuleList):
            where = f"{path}[{name}]"
        elif isinstance(module, nn.ModuleDict) or not name.isidentifier():
            where = f"{path}.get_submodule({name!r})"
        if type(child).forward is nn.Module.forward:
            yield from _parts(child, where)
        elif any(True for _ in child.parameters()):
            yield where, child
