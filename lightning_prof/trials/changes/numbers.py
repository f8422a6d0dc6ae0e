"""Settings for numeric precision and for autograd's anomaly detection."""

from __future__ import annotations

import functools

import torch

from lightning_prof.trials.changes.change import NotApplicable, SettingChange
from lightning_prof.trials.options import Options


class Precision(SettingChange):
    names = ("precision",)

    def can_try(self, options: Options) -> bool:
        is_fused = self.options.fused_optimizer or any(
            group.get("fused") for each in self.target.optimizers for group in each.param_groups
        )
        return not is_fused or self.target.allows_fused_optimizer(str(options.precision))

    def at_start(self) -> None:
        if self.options.precision == "16-mixed" and self.target.device.type == "cpu":
            raise NotApplicable("the fit runs on a CPU, where mixed precision is bf16-mixed")
        self.target.set_precision(self.given["precision"])


class TensorFloat(SettingChange):
    names = ("matmul_precision",)

    def at_start(self) -> None:
        try:
            before = torch.get_float32_matmul_precision()
        except RuntimeError:  # from torch 2.9, the two ways to set it exclude each other
            raise NotApplicable("the script sets torch.backends' fp32_precision itself") from None
        self.target.at_end(functools.partial(torch.set_float32_matmul_precision, before))
        torch.set_float32_matmul_precision(self.given["matmul_precision"])


class AnomalyMode(SettingChange):
    names = ("detect_anomaly",)

    def at_start(self) -> None:
        self.target.set_anomaly_mode(self.given["detect_anomaly"])
