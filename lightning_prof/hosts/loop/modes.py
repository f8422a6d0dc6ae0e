"""Whether a loop has called `eval()` on its model, and not merely on a teacher or a frozen part."""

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
        self._is_inside = False  # a call, which goes on to the module's children
        patches.function(Module, "train", self._around_train)

    def forget(self) -> None:
        self._set_to_eval.clear()

    def is_evaluating(self, optimizers: Iterable[torch.optim.Optimizer]) -> bool:
        """Most of some optimiser's parameters are in modules that were set to that mode since `forget`."""
        modules = [each for each in self._set_to_eval.values() if not each.training]
        held = {id(parameter) for module in modules for parameter in Module.parameters(module)}
        for optimizer in optimizers:
            trained = {id(each) for group in optimizer.param_groups for each in group["params"] if each.requires_grad}
            if 2 * len(trained & held) > len(trained):
                return True
        return False

    def _around_train(self, train: Function) -> Function:
        def call(module: Any, mode: bool = True) -> Any:
            if mode or torch.compiler.is_compiling() or self._is_inside:
                return train(module, mode)
            self._set_to_eval.add(module)
            self._is_inside = True
            try:
                return train(module, mode)
            finally:
                self._is_inside = False

        return call
