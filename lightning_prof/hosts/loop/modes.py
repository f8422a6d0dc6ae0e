"""Detect whether a loop has called `eval()` on the trained model, and not merely on a teacher or a frozen part."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch.nn import Module

from lightning_prof.patching import Function, Patches
from lightning_prof.weak import WeakObjects


class Modes:
    def __init__(self, patches: Patches) -> None:
        self._set_to_eval: WeakObjects[Module] = WeakObjects()
        self._in_train_call = False  # `Module.train` recurses into the module's children
        patches.function(Module, "train", self._around_train)

    def forget(self) -> None:
        self._set_to_eval.clear()

    def is_evaluating(self, optimizers: Iterable[torch.optim.Optimizer]) -> bool:
        """Whether most of some optimiser's parameters are in modules that were put in eval mode since `forget`."""
        modules = [each for each in self._set_to_eval.values() if not each.training]
        in_eval_mode = {id(parameter) for module in modules for parameter in Module.parameters(module)}
        for optimizer in optimizers:
            trained = {id(each) for group in optimizer.param_groups for each in group["params"] if each.requires_grad}
            if 2 * len(trained & in_eval_mode) > len(trained):
                return True
        return False

    def _around_train(self, train: Function) -> Function:
        def call(module: Any, mode: bool = True) -> Any:
            if mode or torch.compiler.is_compiling() or self._in_train_call:
                return train(module, mode)
            self._set_to_eval.add(module)
            self._in_train_call = True
            try:
                return train(module, mode)
            finally:
                self._in_train_call = False

        return call
