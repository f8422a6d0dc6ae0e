"""Count the model's forward hooks now and then. One that is added in each step and never removed slows all others."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from lightning_prof.probes.probe import Probe, Surroundings
from lightning_prof.probes.sampling.trimming import own_call
from lightning_prof.store.state import Call, ForwardHooks, State

_LATER = 1.5  # times the steps at the last count


def forward_hooks(model: torch.nn.Module) -> dict[int, Callable[..., Any]]:
    """By their handles' numbers, which rise. Those for all modules count too."""
    everywhere = torch.nn.modules.module
    hooks = {**everywhere._global_forward_hooks, **everywhere._global_forward_pre_hooks}
    for module in torch.nn.Module.modules(model):
        for name in ("_forward_hooks", "_forward_pre_hooks"):
            if found := getattr(module, name, None):
                hooks.update(found.items())
    return hooks


class HookProbe(Probe):
    name = "Counting forward hooks"

    def __init__(self, stage: Surroundings) -> None:
        super().__init__(stage)
        self._record: ForwardHooks | None = None
        self._due_step = 1.0

    def tick(self) -> None:
        steps = self.session.loops[self.stage.main_loop].count
        if steps >= self._due_step:
            self._due_step = steps * _LATER + 1
            self.stage.between_steps(self._count)

    def store(self, state: State) -> None:
        state.forward_hooks = self._record

    def _count(self) -> None:
        model = self.stage.model()
        if model is None:
            return
        hooks = {number: hook for number, hook in forward_hooks(model).items() if not _is_ours(hook)}
        before = self._record or ForwardHooks(len(hooks), len(hooks))
        if len(hooks) > before.most:
            before = ForwardHooks(before.first, len(hooks), _definition(hooks[max(hooks)]))
        self._record = before


def _function_of(hook: Callable[..., Any]) -> object:
    while isinstance(hook, functools.partial):
        hook = hook.func
    return hook


def _is_ours(hook: Callable[..., Any]) -> bool:
    return str(getattr(_function_of(hook), "__module__", "")).startswith("lightning_prof.")


def _definition(hook: Callable[..., Any]) -> Call | None:
    code = getattr(_function_of(hook), "__code__", None)
    return None if code is None else own_call(code, code.co_firstlineno, "")
