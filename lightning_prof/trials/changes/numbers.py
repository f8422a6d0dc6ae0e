"""The type of number that the model computes in, and autograd's checks of it."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import torch

from lightning_prof.analysis.model import arithmetic, model_time
from lightning_prof.trials.changes.change import Account, SettingChange, as_arguments
from lightning_prof.trials.controls import NotApplicable
from lightning_prof.trials.options import Options
from lightning_prof.trials.records import Proposal


class Precision(SettingChange):
    names = ("precision",)

    def propose(self, account: Account) -> Iterator[Proposal]:
        settings = account.job.settings
        promise = 0.6 * account.share(model_time.arithmetic_s(account.job))
        present = settings.precision or ""
        fast = account.model.fast_types
        half = arithmetic.half_type(account.job, account.model)
        if present == "64-true" or ("mixed" in present and fast is not None and half not in fast):
            yield Proposal(Options(precision="32-true"), "numerics", promise)
        if half is not None or arithmetic.main_dtype(account.model) != "float32":
            return
        is_fused = self.options.fused_optimizer or any(
            group.get("fused") for each in self.controls.optimizers for group in each.param_groups
        )
        if is_fused and settings.clips_gradients:  # which Lightning refuses together with mixed precision
            return
        caveat = "A few steps cannot show how the model converges in mixed precision: check it on a whole run."
        if fast is None or "bf16" in fast:
            yield Proposal(Options(precision="bf16-mixed"), "numerics", promise, caveat)
        elif "fp16" in fast and settings.device == "cuda":
            yield Proposal(Options(precision="16-mixed"), "numerics", promise, caveat)

    def at_start(self) -> None:
        if self.options.precision == "16-mixed" and self.controls.device.type == "cpu":
            raise NotApplicable("the fit runs on a CPU, where mixed precision is bf16-mixed")
        self.controls.set_precision(self.given["precision"])

    def lines(self) -> list[str]:
        return [f"Trainer(..., {as_arguments(self.given)})"]


class TensorFloat(SettingChange):
    names = ("matmul_precision",)

    def propose(self, account: Account) -> Iterator[Proposal]:
        is_float32 = arithmetic.half_type(account.job, account.model) is None
        if is_float32 and "tf32" in (account.model.fast_types or ()) and not account.job.settings.tf32:
            promise = 0.4 * account.share(model_time.arithmetic_s(account.job))
            yield Proposal(Options(matmul_precision="high"), "numerics", promise)

    def at_start(self) -> None:
        try:
            before = torch.get_float32_matmul_precision()
        except RuntimeError:  # from torch 2.9, the two ways to set it exclude each other
            raise NotApplicable("the script sets torch.backends' fp32_precision itself") from None
        self.controls.at_end(functools.partial(torch.set_float32_matmul_precision, before))
        torch.set_float32_matmul_precision(self.given["matmul_precision"])

    def lines(self) -> list[str]:
        return [f'torch.set_float32_matmul_precision("{self.options.matmul_precision}")  # at the start of the script']


class AnomalyMode(SettingChange):
    names = ("detect_anomaly",)

    def propose(self, account: Account) -> Iterator[Proposal]:
        if account.job.settings.detect_anomaly:
            yield Proposal(Options(detect_anomaly=False), "none", 0.7)

    def at_start(self) -> None:
        self.controls.set_anomaly_mode(self.given["detect_anomaly"])

    def lines(self) -> list[str]:
        return [f"Trainer(..., {as_arguments(self.given)})"]
