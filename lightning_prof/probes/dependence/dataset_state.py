"""The objects that a dataset is made of, and the numbers in them. None of the user's code is run."""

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

_DEEPEST = 5
_MOST_ITEMS = 16  # of a list or a dictionary
_MOST_OBJECTS = 500
_NOT_DATA = (type, types.ModuleType, types.FunctionType, types.MethodType, torch.Tensor, np.ndarray, str, bytes)
_SETTINGS = ("SimpleNamespace", "Namespace")


class DatasetState:
    def __init__(self, datasets: Iterable[object]) -> None:
        self.names: set[str] = set()  # of attributes
        self.ids: set[int] = set()
        self.classes: set[type] = set()
        self.numbers: dict[str, object] = {}  # by path: those of the user's own objects, and the states of generators
        self.has_a_generator = False
        for dataset in datasets:
            self._visit(dataset, f"{id(dataset)}/{type(dataset).__name__}", _DEEPEST, is_users=False)

    def first_change(self, earlier: DatasetState) -> str | None:
        """The attribute that has another value now."""
        changed = (path for path, value in self.numbers.items() if earlier.numbers.get(path, value) != value)
        return next((path.partition("/")[2] for path in changed), None)

    def _visit(self, thing: Any, path: str, depth: int, is_users: bool) -> None:
        kind = type(thing)
        if kind in (int, float, bool):
            if is_users and thing == thing:
                self.numbers[path] = thing
        elif (state := _state_of_generator(thing)) is not None:
            self.numbers[path] = state
            self.has_a_generator = True
        elif thing is not None and id(thing) not in self.ids and len(self.ids) < _MOST_OBJECTS:
            self.ids.add(id(thing))
            if depth and kind is types.FunctionType and not is_library(thing.__code__.co_filename):
                for name, inner in _generators_and_functions_of(thing):
                    self._visit(inner, f"{path.partition('/')[0]}/{name}", depth - 1, is_users=False)
            if depth and not issubclass(kind, _NOT_DATA):
                is_users = (
                    is_users if kind in (list, tuple, dict) else is_users_class(kind) or kind.__name__ in _SETTINGS
                )
                for name, inner in self._members(thing):
                    self._visit(inner, path + name, depth - 1, is_users)

    def _members(self, thing: Any) -> Iterator[tuple[str, object]]:
        kind = type(thing)
        if kind in (list, tuple):
            yield from ((f"[{index}]", each) for index, each in enumerate(thing[:_MOST_ITEMS]))
        elif kind is dict:
            items = list(itertools.islice(thing.items(), _MOST_ITEMS))
            yield from ((f"[{key!r}]", each) for key, each in items if type(key) is str)
        else:
            self.classes.add(kind)
            of_classes = [vars(each) for each in kind.__mro__[::-1] if is_users_class(each)]
            attributes = {name: each for its in (*of_classes, own_attributes(thing)) for name, each in its.items()}
            for name, each in attributes.items():
                if type(each) is types.FunctionType:
                    if name != "__init__":
                        yield f".{name}", each
                elif not name.startswith("__") and not isinstance(each, property):
                    self.names.add(name)
                    yield f".{name}", each


def _generators_and_functions_of(function: types.FunctionType) -> Iterator[tuple[str, object]]:
    """Among the globals that it may read, and in its closure."""
    codes = [function.__code__, *(each for each in function.__code__.co_consts if isinstance(each, types.CodeType))]
    reached = {name: function.__globals__.get(name) for code in codes for name in code.co_names}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with signals.suppress(ValueError):  # it is empty
            reached[name] = cell.cell_contents
    for name, each in reached.items():
        if type(each) is types.FunctionType or _state_of_generator(each) is not None:
            yield name, each


def is_users_class(kind: type) -> bool:
    file = own_attributes(sys.modules.get(kind.__module__)).get("__file__")
    return kind.__module__ == "__main__" if file is None else not is_library(file)


def _state_of_generator(thing: Any) -> object | None:
    kind = type(thing)
    if kind is random.Random:
        return hash(thing.getstate())
    if kind is np.random.Generator:
        return _state_of_bits(thing.bit_generator)
    if kind is np.random.RandomState:
        return _state_of_bits(thing._bit_generator)
    if kind is torch.Generator and thing.device.type == "cpu":
        return hash(thing.get_state().numpy().tobytes())
    return None


def _state_of_bits(bits: Any) -> object:
    return [each.tobytes() if isinstance(each, np.ndarray) else each for each in bits.state["state"].values()]


def global_random_state() -> list[object]:
    """Of the generators that torch seeds in each worker."""
    return [
        random.getstate(),
        _state_of_generator(np.random.mtrand._rand),
        _state_of_generator(torch.default_generator),
    ]
