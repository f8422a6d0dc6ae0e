"""Ranges in a torch trace: a single one, and one around each module's forward."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch

from lightning_prof import native, torch_private
from lightning_prof.capture.tools.module_hooks import ModuleHooks, ModuleNames
from lightning_prof.capture.tools.tool import tracer_name
from lightning_prof.traces.names import MODULE


class Range:
    """An open range in the trace. `record_function` calls operators, which would land in a traced or exported model."""

    def __init__(self, name: str) -> None:
        self._handle = torch_private.ENTER_RANGE(name)

    def close(self) -> None:
        torch_private.EXIT_RANGE(self._handle)


class _Entered(NamedTuple):
    module_id: int
    opened: Range


class ModuleRanges(ModuleHooks):
    name = "Naming modules in the trace"

    def __init__(self, model: torch.nn.Module | None, may_open: Callable[[], bool]) -> None:
        self._may_open = may_open
        self._labels: dict[int, str] = {}
        self._entered: dict[int, list[_Entered]] = {}  # by thread
        super().__init__(ModuleNames(model))

    def close_open_ranges(self) -> None:
        """Close this thread's open ranges, for when the trace stops inside a forward pass."""
        for entered in reversed(self._entered.pop(native.get_ident(), [])):
            entered.opened.close()

    def on_enter(self, module: torch.nn.Module, name: str | None) -> None:
        if not self._may_open() or name is None:  # any module's call counts towards the limit
            return
        if id(module) not in self._labels:
            self._labels[id(module)] = tracer_name(f"{MODULE}{type(module).__module__}.{type(module).__name__}: {name}")
        entered = _Entered(id(module), Range(self._labels[id(module)]))
        self._entered.setdefault(native.get_ident(), []).append(entered)

    def on_exit(self, module: torch.nn.Module, name: str | None, output: object) -> None:
        stack = self._entered.get(native.get_ident())
        if stack and stack[-1].module_id == id(module):
            stack.pop().opened.close()
