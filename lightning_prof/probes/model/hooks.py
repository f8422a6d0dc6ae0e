"""Count the model's forward hooks periodically. A hook that is added in each step and never removed slows training."""

from __future__ import annotations

import functools
import linecache
import re
from collections.abc import Callable
from types import CodeType
from typing import Any

import msgspec
import torch

from lightning_prof import torch_private
from lightning_prof.probes.lines.trimming import own_call
from lightning_prof.probes.probe import Probe, ProbeContext
from lightning_prof.store.state import Call, ForwardHooks, State

_BACKOFF_FACTOR = 1.5  # the next count is due when the number of steps has grown by this factor
_REGISTER_CALL = re.compile(r"^[^#]*?register_(?:module_)?forward_(?:pre_)?hook\(")
_FUNCTION_DEF = re.compile(r"\s*def (\w+)")


def forward_hooks(model: torch.nn.Module) -> dict[int, Callable[..., Any]]:
    """The model's forward hooks and pre-hooks, global ones included, by handle id. Later hooks have higher ids."""
    hooks = {**torch_private.GLOBAL_FORWARD_HOOKS.get(), **torch_private.GLOBAL_FORWARD_PRE_HOOKS.get()}
    for module in torch.nn.Module.modules(model):
        for attribute in (torch_private.FORWARD_HOOKS, torch_private.FORWARD_PRE_HOOKS):
            if found := getattr(module, attribute.name, None):
                hooks.update(found.items())
    return hooks


class HookProbe(Probe):
    name = "Counting forward hooks"

    def __init__(self, stage: ProbeContext) -> None:
        super().__init__(stage)
        self._record: ForwardHooks | None = None
        self._newest: CodeType | None = None  # the code of the most recently added hook
        self._due_step = 1.0

    def tick(self) -> None:
        steps = self.session.loops[self.stage.main_loop].count
        if steps >= self._due_step:
            self._due_step = steps * _BACKOFF_FACTOR + 1
            self.stage.between_steps(self._count)

    def store(self, state: State) -> None:
        record = self._record
        if record is not None and (code := self._newest) is not None:
            record = msgspec.structs.replace(record, newest=_registration_line(code), function=code.co_name)
        state.forward_hooks = record

    def _count(self) -> None:
        model = self.stage.training.model()
        if model is None:
            return
        hooks = {number: hook for number, hook in forward_hooks(model).items() if not _is_ours(hook)}
        before = self._record or ForwardHooks(len(hooks), len(hooks))
        if len(hooks) > before.most:
            self._newest = getattr(_function_of(hooks[max(hooks)]), "__code__", None)
            before = ForwardHooks(before.first, len(hooks), before.rises + 1)
        self._record = before


def _function_of(hook: Callable[..., Any]) -> object:
    while isinstance(hook, functools.partial):
        hook = hook.func
    return hook


def _is_ours(hook: Callable[..., Any]) -> bool:
    return str(getattr(_function_of(hook), "__module__", "")).startswith("lightning_prof.")


@functools.lru_cache(maxsize=16)
def _registration_line(hook: CodeType) -> Call:
    """The line in the hook's file that registers it or, if that is ambiguous, the line that defines it."""
    text = linecache.getlines(hook.co_filename)
    registering = [number for number, line in enumerate(text, 1) if _REGISTER_CALL.search(line)]
    name = hook.co_name.strip("<>")
    found = [number for number in registering if name in _REGISTER_CALL.split(text[number - 1])[-1]] or registering
    if len(found) != 1:
        return own_call(hook, hook.co_firstlineno, "")
    functions = [match[1] for line in text[: found[0]] if (match := _FUNCTION_DEF.match(line)) and match[1] != name]
    return own_call(hook, found[0], "")._replace(function=functions[-1] if functions else "<module>")
