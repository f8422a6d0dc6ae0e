"""Snapshot the objects, numbers and RNG states inside a dataset, without running any user code."""

from __future__ import annotations

import itertools
import random
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from lightning_prof import signals
from lightning_prof.probes.lines.frames import is_library
from lightning_prof.probes.memory.attributes import own_attributes

_MAX_DEPTH = 5
_MAX_ITEMS = 16  # of a list or a dictionary
_MAX_OBJECTS = 500
_NOT_DATA = (type, types.ModuleType, types.FunctionType, types.MethodType, torch.Tensor, np.ndarray, str, bytes)
_CONFIG_CLASSES = ("SimpleNamespace", "Namespace")


class DatasetState:
    def __init__(self, datasets: Iterable[object]) -> None:
        self.names: set[str] = set()  # attribute names
        self.ids: set[int] = set()
        self.classes: set[type] = set()
        self.numbers: dict[str, object] = {}  # by attribute path: numbers in the user's objects, and RNG states
        self.has_rng = False
        for dataset in datasets:
            self._visit(dataset, f"{id(dataset)}/{type(dataset).__name__}", _MAX_DEPTH, is_user_owned=False)

    def first_change(self, earlier: DatasetState) -> str | None:
        """The path of the first attribute whose value differs from the `earlier` snapshot, or None."""
        changed = (path for path, value in self.numbers.items() if earlier.numbers.get(path, value) != value)
        return next((path.partition("/")[2] for path in changed), None)

    def _visit(self, obj: Any, path: str, depth: int, is_user_owned: bool) -> None:
        kind = type(obj)
        if kind in (int, float, bool):
            if is_user_owned and obj == obj:
                self.numbers[path] = obj
        elif (state := _rng_state(obj)) is not None:
            self.numbers[path] = state
            self.has_rng = True
        elif obj is not None and id(obj) not in self.ids and len(self.ids) < _MAX_OBJECTS:
            self.ids.add(id(obj))
            if depth and kind is types.FunctionType and not is_library(obj.__code__.co_filename):
                for name, inner in _reachable_rngs_and_functions(obj):
                    self._visit(inner, f"{path.partition('/')[0]}/{name}", depth - 1, is_user_owned=False)
            if depth and not issubclass(kind, _NOT_DATA):
                is_user_owned = (
                    is_user_owned
                    if kind in (list, tuple, dict)
                    else is_user_class(kind) or kind.__name__ in _CONFIG_CLASSES
                )
                for name, inner in self._members(obj):
                    self._visit(inner, path + name, depth - 1, is_user_owned)

    def _members(self, obj: Any) -> Iterator[tuple[str, object]]:
        kind = type(obj)
        if kind in (list, tuple):
            yield from ((f"[{index}]", each) for index, each in enumerate(obj[:_MAX_ITEMS]))
        elif kind is dict:
            items = list(itertools.islice(obj.items(), _MAX_ITEMS))
            yield from ((f"[{key!r}]", each) for key, each in items if type(key) is str)
        else:
            self.classes.add(kind)
            class_attributes = [vars(each) for each in kind.__mro__[::-1] if is_user_class(each)]
            attributes = {
                name: each for namespace in (*class_attributes, own_attributes(obj)) for name, each in namespace.items()
            }
            for name, each in attributes.items():
                if type(each) is types.FunctionType:
                    if name != "__init__":
                        yield f".{name}", each
                elif not name.startswith("__") and not isinstance(each, property):
                    self.names.add(name)
                    yield f".{name}", each


def _reachable_rngs_and_functions(function: types.FunctionType) -> Iterator[tuple[str, object]]:
    """The random generators and functions in a function's closure and among the globals that it may read."""
    codes = [function.__code__, *(each for each in function.__code__.co_consts if isinstance(each, types.CodeType))]
    reached = {name: function.__globals__.get(name) for code in codes for name in code.co_names}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with signals.suppress(ValueError):  # the cell is empty
            reached[name] = cell.cell_contents
    for name, each in reached.items():
        if type(each) is types.FunctionType or _rng_state(each) is not None:
            yield name, each


def is_user_class(kind: type) -> bool:
    file = own_attributes(sys.modules.get(kind.__module__)).get("__file__")
    return kind.__module__ == "__main__" if file is None else not is_library(file)


def _rng_state(obj: Any) -> object | None:
    kind = type(obj)
    if kind is random.Random:
        return hash(obj.getstate())
    if kind is np.random.Generator:
        return _bit_generator_state(obj.bit_generator)
    if kind is np.random.RandomState:
        return _bit_generator_state(obj._bit_generator)
    if kind is torch.Generator and obj.device.type == "cpu":
        return hash(obj.get_state().numpy().tobytes())
    return None


def _bit_generator_state(bit_generator: Any) -> object:
    return [each.tobytes() if isinstance(each, np.ndarray) else each for each in bit_generator.state["state"].values()]


def global_random_state() -> list[object]:
    """The states of the global RNGs of Python, NumPy and torch, which torch seeds in each worker."""
    return [
        random.getstate(),
        _rng_state(np.random.mtrand._rand),
        _rng_state(torch.default_generator),
    ]
