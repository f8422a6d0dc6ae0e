"""The `memory` tool: the activations that each module saves for backward, and on CUDA the allocator's history.

It reads the graph just before backward. Hooks for saved tensors around the forward pass would be simpler, but they
make torch.func raise, and make the compiler compile again.
"""

from __future__ import annotations

import bisect
import json
from collections.abc import Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lightning_prof import native, torch_private
from lightning_prof.capture.tools.backward_passes import around_backward, is_in_backward
from lightning_prof.capture.tools.module_hooks import ModuleHooks, ModuleNames
from lightning_prof.capture.tools.tool import Options, Output, Tool, Unavailable
from lightning_prof.patching import Around, Function, Patches
from lightning_prof.probes.memory import graphs
from lightning_prof.recording.observer import do_nothing
from lightning_prof.store.format import MEMORY_SNAPSHOT
from lightning_prof.store.results import MemoryResult
from lightning_prof.store.state import Activations

_MAX_ALLOCATIONS = 100_000


class _Owners(ModuleHooks):
    """Records which module was the innermost one running when each autograd node was created."""

    name = "Following the modules' memory"

    def __init__(self, names: ModuleNames, types: dict[str, str]) -> None:
        self._types = types
        self._thread = native.get_ident()
        self._open = [""]
        self._from_number: list[int] = []
        self._owners: list[str] = []
        super().__init__(names)

    def on_enter(self, module: torch.nn.Module, name: str | None) -> None:
        if name is not None and native.get_ident() == self._thread and not is_in_backward():
            self._types[name] = type(module).__name__
            self._open.append(name)
            self._mark()

    def on_exit(self, module: torch.nn.Module, name: str | None, output: object) -> None:
        if name == self._open[-1] and native.get_ident() == self._thread and not is_in_backward():
            self._open.pop()
            self._mark()

    def owner_of(self, node: graphs.Node) -> str:
        index = bisect.bisect_right(self._from_number, graphs.sequence_number_of(node))
        return self._owners[index - 1] if index else ""

    def forget(self) -> None:
        self._open = [""]
        self._from_number.clear()
        self._owners.clear()

    def _mark(self) -> None:
        self._from_number.append(graphs.next_sequence_number())
        self._owners.append(self._open[-1])


class SavedMemory(Tool):
    def __init__(self, options: Options, folder: Path, model: torch.nn.Module | None) -> None:
        super().__init__(options, folder, model)
        self._names = ModuleNames(model)
        self._types: dict[str, str] = {}
        self._patches = Patches()
        self._owners: _Owners | None = None
        self._hook_depths: list[
            tuple[int, int]
        ] = []  # (first node number, how many saved_tensors_hooks are open from it on)
        self._step = 0
        self._result = MemoryResult(step=None, activations=Activations(0), types=self._types)
        self._records_history = False

    def start(self) -> None:
        if self.model is not None and any(each.device.type == "xla" for each in self.model.parameters()):
            raise Unavailable("on XLA the compiler decides what is kept for backward.")
        self._owners = _Owners(self._names, self._types)
        around_backward(self._patches, self.name, self._measure, do_nothing)
        if not graphs.can_peek():
            for method_name in ("__enter__", "__exit__"):
                self._patches.function(
                    torch.autograd.graph.saved_tensors_hooks, method_name, self._around_hooks_method(method_name)
                )
        if _may_record_history():
            torch_private.RECORD_MEMORY_HISTORY(stacks="python", max_entries=_MAX_ALLOCATIONS)
            self._records_history = True

    def begin_step(self, loop: str, step: int) -> None:
        self._step = step
        self._hook_depths.clear()
        if self._owners is not None:
            self._owners.forget()

    def _around_hooks_method(self, method_name: str) -> Around:
        """Track which nodes are created inside `saved_tensors_hooks`, so that they can be skipped.

        Where torch cannot peek at a saved tensor, we must unpack it. Under a hook that could recompute a block.
        """

        def around(method: Function) -> Function:
            def call(*args: Any, **kwargs: Any) -> Any:
                result = method(*args, **kwargs)
                if not torch.compiler.is_compiling() and not is_in_backward():
                    open_hooks = self._hook_depths[-1][1] if self._hook_depths else 0
                    self._hook_depths.append(
                        (graphs.next_sequence_number(), open_hooks + (1 if method_name == "__enter__" else -1))
                    )
                return result

            return call

        return around

    def _is_packed(self, node: graphs.Node) -> bool:
        index = bisect.bisect_right(self._hook_depths, graphs.sequence_number_of(node), key=itemgetter(0))
        return index > 0 and self._hook_depths[index - 1][1] > 0

    def _measure(self, losses: Sequence[Any]) -> None:
        if self._owners is None:
            return
        weights = [each for root in self._names.roots for each in (*root.parameters(), *root.buffers())]
        with torch_private.DISABLE_TORCH_FUNCTION():
            nodes = graphs.autograd_nodes(each for each in losses if isinstance(each, Tensor))
            nodes = [node for node in nodes if not self._is_packed(node)]
            owners = [self._owners.owner_of(node) for node in nodes]
            found = graphs.saved_activations(
                nodes,
                owners,
                [each for each in weights if not torch.nn.parameter.is_lazy(each)],
                graphs.peek if graphs.can_peek() else graphs.unpack,
            )
        if self._result.step is None or found.saved_bytes > self._result.activations.saved_bytes:
            self._result = MemoryResult(step=self._step, activations=found, types=self._types)

    def forked(self) -> None:
        self.close()

    def close(self) -> None:
        self._patches.remove()
        if self._owners is not None:
            self._owners.remove()
            self._owners = None

    def stop(self, keep: bool) -> None:
        self.close()
        if self._records_history:
            self._records_history = False
            try:
                snapshot = torch_private.MEMORY_SNAPSHOT()
            finally:
                torch_private.RECORD_MEMORY_HISTORY(None)
            with open(self.folder / MEMORY_SNAPSHOT, "w", encoding="utf-8") as file:
                json.dump(snapshot, file)

    def finish(self, run_ended: bool) -> Output:
        if self.model is not None:  # a ModuleList is a block that is never called
            self._types.update({name: type(module).__name__ for name, module in self.model.named_modules() if name})
        return Output(self._result, self.folder, MEMORY_SNAPSHOT if (self.folder / MEMORY_SNAPSHOT).exists() else None)


def _may_record_history() -> bool:
    """Whether CUDA is in use and the user is not already recording the allocator's history."""
    return torch.cuda.is_initialized() and not torch_private.IS_MEMORY_HISTORY_ENABLED()
