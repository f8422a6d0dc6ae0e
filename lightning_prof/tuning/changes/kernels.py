"""Other kernels for the same arithmetic."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import torch
from torch import nn

from lightning_prof.analysis import model_time
from lightning_prof.analysis.rules import arithmetic, updates
from lightning_prof.probes.model import could_fuse
from lightning_prof.tuning.changes.change import Account, Change
from lightning_prof.tuning.controls import Misfit
from lightning_prof.tuning.options import Options
from lightning_prof.tuning.records import Proposal

_LEAST_COMPILING_S = 20  # even a small model takes this long
_COMPILING_SAVES = 0.2  # of the model's time, typically
_LEAST_CONVOLUTIONS = 0.01  # of the parameters: a small convolution can do most of the work


class ChannelsLast(Change):
    """Only the weights are converted. A convolution then gives its output in their layout."""

    names = ("channels_last",)

    def propose(self, account: Account) -> Iterator[Proposal]:
        model = account.model
        if model.convolution_parameters < _LEAST_CONVOLUTIONS * sum(model.parameters.values()):
            return
        if any(not each.is_contiguous(memory_format=torch.channels_last) for each in self._kernels()):
            saves = 0.2 if arithmetic.half_type(account.job, model) is None else 0.4
            promise = saves * account.share(model_time.arithmetic_s(account.job))
            yield Proposal(Options(channels_last=True), "rounding", promise, touches=account.narrowed_to("model"))

    def on_model(self) -> None:
        if not self.options.channels_last:
            return
        if not self._kernels():
            raise Misfit("the model has no 2-D convolution")
        if any(nn.parameter.is_lazy(each) or each.ndim == 5 for each in self.controls.model.parameters()):
            raise Misfit("the model has lazy or 3-D layers, which torch does not convert")
        self.controls.model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def on_optimizers(self) -> None:
        """A fused kernel takes it for granted that a restored state is laid out as its parameter is."""
        for optimizer in self.controls.optimizers:
            for parameter, state in optimizer.state.items():
                for name, value in state.items():
                    if isinstance(value, torch.Tensor) and value.ndim == 4 and value.shape == parameter.shape:
                        state[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)

    def lines(self) -> list[str]:
        return ["model.to(memory_format=torch.channels_last)  # before trainer.fit"]

    def _kernels(self) -> list[nn.Parameter]:
        return [each for each in self.controls.model.parameters() if not nn.parameter.is_lazy(each) and each.ndim == 4]


class CudnnBenchmark(Change):
    names = ("cudnn_benchmark",)

    def propose(self, account: Account) -> Iterator[Proposal]:
        if arithmetic.suits_cudnn_benchmark(account.job):
            promise = 0.15 * account.share(model_time.arithmetic_s(account.job))
            yield Proposal(Options(cudnn_benchmark=True), "rounding", promise)

    def at_start(self) -> None:
        if self.options.cudnn_benchmark and self.controls.device.type != "cuda":
            raise Misfit("the fit does not run on a GPU")
        cudnn = torch.backends.cudnn
        self.controls.at_end(functools.partial(setattr, cudnn, "benchmark", cudnn.benchmark))
        cudnn.benchmark = self.given["cudnn_benchmark"]

    def lines(self) -> list[str]:
        return [f"Trainer(..., benchmark={self.options.cudnn_benchmark})"]


class FusedOptimizer(Change):
    names = ("fused_optimizer",)

    def propose(self, account: Account) -> Iterator[Proposal]:
        if promise := account.share(updates.fusing_saves_s(account.job)):
            yield Proposal(Options(fused_optimizer=True), "rounding", promise, touches=account.narrowed_to("optimizer"))

    def on_optimizers(self) -> None:
        if not self.options.fused_optimizer:
            return
        if not self.controls.allows_fused_optimizer:
            raise Misfit("Lightning refuses a fused optimiser together with mixed precision and gradient clipping")
        for optimizer in filter(could_fuse, self.controls.optimizers):
            _fuse(optimizer)
        if not self._fused():
            kinds = " and ".join(type(each).__name__ for each in self.controls.optimizers) or "missing"
            raise Misfit(
                f"only Adam, AdamW and SGD on dense real parameters can be fused, and the optimiser is {kinds}"
            )

    def lines(self) -> list[str]:
        return [f"torch.optim.{name}(..., fused=True)" for name in self._fused()]

    def _fused(self) -> list[str]:
        return sorted({type(each).__name__ for each in self.controls.optimizers if each.param_groups[0].get("fused")})


def _fuse(optimizer: torch.optim.Optimizer) -> None:
    for group in (optimizer.defaults, *optimizer.param_groups):
        group.update(fused=True, foreach=None)
    for parameter, state in optimizer.state.items():  # a fused kernel counts its steps on the device
        if "step" in state:
            state["step"] = torch.as_tensor(state["step"], dtype=torch.float32, device=parameter.device)


class Compile(Change):
    """The model's parts are compiled in place, so `self.log` stays outside and checkpoints keep their keys."""

    names = ("compile",)

    def propose(self, account: Account) -> Iterator[Proposal]:
        job = account.job
        if job.part.state.compiles.events or not any(_parts(self.controls.model, "self")):
            return
        saving_s = _COMPILING_SAVES * account.share(model_time.own_s(job)) * account.fit_s - _LEAST_COMPILING_S
        caveat = (
            "" if account.is_length_known else "Compiling takes time at each start, which a short fit does not repay."
        )
        if saving_s > 0:  # halved, so that it comes after the trials that take less of the budget
            yield Proposal(Options(compile=True), "rounding", saving_s / account.fit_s / 2, caveat)

    def on_model(self) -> None:
        if not self.options.compile:
            return
        parts = dict(_parts(self.controls.model, "self"))
        if not parts:
            raise Misfit("the model has no submodule with parameters")
        for part in parts.values():
            part.compile()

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
