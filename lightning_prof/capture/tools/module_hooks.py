"""Hooks around every module's forward that know the module's name, without modifying the model."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch.nn.modules import module as all_modules

from lightning_prof import dynamo, faults

_FABRIC_WRAPPER = "_forward_module."
_HOOK_WARNING = "Using `torch.compile.module.` when there are global hooks"


class ModuleNames:
    """Maps modules to their names. Without a model, each outermost module becomes a root when it is first called."""

    def __init__(self, model: torch.nn.Module | None) -> None:
        self.roots: list[torch.nn.Module] = []
        self._names: dict[int, str] = {}
        self._has_no_model = model is None
        if model is not None:
            self._name_submodules(model, "")

    def of(self, module: torch.nn.Module) -> str | None:
        if self._has_no_model and id(module) not in self._names:
            self._name_submodules(module, type(module).__name__)
        return self._names.get(id(module))

    def parameters(self) -> dict[str, torch.Tensor]:
        """The current parameters by name. A shared parameter appears once."""
        found: dict[int, tuple[str, torch.Tensor]] = {}
        for root in self.roots:
            for module in root.modules():
                for name, parameter in module.named_parameters(self._names.get(id(module), ""), recurse=False):
                    found.setdefault(id(parameter), (name, parameter))
        return {name: each for name, each in found.values() if not torch.nn.parameter.is_lazy(each)}

    def _name_submodules(self, root: torch.nn.Module, root_name: str) -> None:
        names = {id(module): path.removeprefix(_FABRIC_WRAPPER) or root_name for path, module in root.named_modules()}
        has_weights = any(True for _ in root.parameters())
        if has_weights and not set(self._names.values()).isdisjoint(names.values()):  # as a GAN's two models would
            prefix = f"{root_name}{len(self.roots) + 1}"
            names = {key: prefix if key == id(root) else f"{prefix}.{name}" for key, name in names.items()}
        if has_weights:  # a loss module may be created anew in each step
            self.roots.append(root)
        self._names = {key: name for key, name in names.items() if name} | self._names


class ModuleHooks:
    """Global hooks, so that the model carries nothing into a copy, a checkpoint or a script."""

    name = "Following the modules"

    def __init__(self, names: ModuleNames) -> None:
        self._names = names
        self._handles: list[Any] = []
        warnings.filterwarnings("ignore", _HOOK_WARNING)
        self._filter = warnings.filters[0]
        # Code that is compiled while global hooks exist is guarded on them, and would compile again without them.
        # Older torch guards on their absence too, so there they must stay away from a job that compiles.
        can_rehook = torch.__version__ >= "2.9"
        self._compiles = dynamo.CompileCallbacks(self._unhook, self._hook if can_rehook else self._unhook)
        self._compiles.hook()
        if can_rehook or not dynamo.has_compiled():
            self._hook()

    def on_enter(self, module: torch.nn.Module, name: str | None) -> None:
        """Called before a module's forward. `name` is None for a module outside the model."""

    def on_exit(self, module: torch.nn.Module, name: str | None, output: object) -> None:
        """Called after a module's forward. If it raised, `output` is None."""

    def remove(self) -> None:
        self._compiles.close()
        self._unhook()
        if self._filter in warnings.filters:
            warnings.filters.remove(self._filter)  # type: ignore[attr-defined]

    def _hook(self, *_: object) -> None:
        self._unhook()
        self._handles += [
            all_modules.register_module_forward_pre_hook(self._enter),
            all_modules.register_module_forward_hook(self._leave, always_call=True),
        ]

    def _unhook(self, *_: object) -> None:
        while self._handles:
            self._handles.pop().remove()

    def _enter(self, module: torch.nn.Module, args: Any) -> None:
        if torch.compiler.is_compiling():
            return
        try:
            self.on_enter(module, self._names.of(module))
        except Exception as error:
            self._give_up(error)

    def _leave(self, module: torch.nn.Module, args: Any, output: Any) -> None:
        if torch.compiler.is_compiling():
            return
        try:
            self.on_exit(module, self._names.of(module), output)
        except Exception as error:
            self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        self._compiles.close()
        self._unhook()
        faults.Faults().fail(self.name, error)
