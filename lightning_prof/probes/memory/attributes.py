"""Estimate what the attributes and global variables of a job hold. None of the user's code is run."""

from __future__ import annotations

import collections
import inspect
import itertools
import linecache
import math
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace
from torch import Tensor, nn

from lightning_prof import masking, signals, torch_private
from lightning_prof.probes.lines.frames import is_library
from lightning_prof.probes.lines.trimming import own_call
from lightning_prof.probes.memory import graphs, storages
from lightning_prof.probes.training import Training
from lightning_prof.store.state import Call, Retainer

_CONTAINERS: tuple[Any, ...] = (list, tuple, collections.deque, set, dict)
_PLAIN = (str, bytes, bytearray, int, float)
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_SAMPLED_ITEMS = 8
_DEEPEST = 3
_MOST_ATTRIBUTES = 20_000
_MOST_HOLDERS = 12
_LEAST_BYTES = 1 << 20
_MOST_GRAPHS = 32
_NODES_WALKED = 2000
_RESETS = re.compile(r"=\s*(\[\]|\{\}|\(\)|0\.?0*|None|\w+\(\))\s*(#.*)?$")


class _Attribute(NamedTuple):
    path: str
    name: str
    value: object
    owner: object  # an object, or a module of Python's


@dataclass
class _Content:
    held_bytes: float = 0
    python_bytes: float = 0
    graphs: float = 0
    with_graph: list[Tensor] = field(default_factory=list)  # one of them
    device_bytes: float = 0
    oldest_node: float = math.inf  # its number

    def add(self, other: _Content, times: float) -> None:
        self.held_bytes += other.held_bytes * times
        self.python_bytes += other.python_bytes * times
        self.graphs += other.graphs * times
        self.device_bytes += other.device_bytes * times
        self.oldest_node = min(self.oldest_node, other.oldest_node)
        self.with_graph = self.with_graph or other.with_graph


def largest_retainers(training: Training, nodes_per_step: float) -> list[Retainer]:
    datasets = training.datasets()
    of_datasets = {id(each) for each in datasets}
    found: list[tuple[Retainer, _Attribute]] = []
    walks = itertools.count(1)
    with torch_private.DISABLE_TORCH_FUNCTION():
        for attribute in itertools.islice(_attributes(training, datasets), _MOST_ATTRIBUTES):
            content = _Content()
            with signals.suppress(RuntimeError, IndexError):  # another thread is changing it
                content = _content(attribute.value, _DEEPEST)
            steps = 0.0
            if content.with_graph and next(walks) <= _MOST_GRAPHS:
                nodes = graphs.nodes_behind(content.with_graph, _NODES_WALKED)
                steps = (graphs.number_of(nodes[-1]) - graphs.number_of(nodes[0])) / max(nodes_per_step, 1)
            if content.held_bytes >= _LEAST_BYTES or content.graphs > 1 or steps > 1:
                retainer = Retainer(
                    name=attribute.path,
                    items=_length(attribute.value),
                    held_bytes=round(content.held_bytes),
                    graphs=round(content.graphs),
                    graph_steps=round(steps, 1),
                    is_of_dataset=id(attribute.owner) in of_datasets,
                    python_bytes=round(content.python_bytes),
                    device_bytes=round(content.device_bytes),
                    oldest_graph_steps=round(
                        max(0, graphs.next_number() - content.oldest_node) / max(nodes_per_step, 1), 1
                    ),
                )
                found.append((retainer, attribute))
    found.sort(
        key=lambda each: each[0].held_bytes + _LEAST_BYTES * max(each[0].graphs, each[0].graph_steps), reverse=True
    )
    return [replace(retainer, line=_line_that_adds(attribute)) for retainer, attribute in found[:_MOST_HOLDERS]]


def _attributes(training: Training, datasets: list[object]) -> Iterator[_Attribute]:
    model = training.model()
    seen: set[int] = set()
    for path, module in () if model is None else nn.Module.named_modules(model, prefix=type(model).__name__):
        yield from _of_object(module, path, seen, _DEEPEST)
    owners = [*training.callbacks(), *datasets]
    for owner in owners:
        yield from _of_object(owner, type(owner).__name__, seen, _DEEPEST)
    for name in dict.fromkeys(["__main__", *(type(each).__module__ for each in (model, *owners))]):
        if _is_users_module(name):
            yield from _of_object(sys.modules[name], "", seen, _DEEPEST)


def _of_object(owner: object, path: str, seen: set[int], depth: int) -> Iterator[_Attribute]:
    if id(owner) in seen:
        return
    seen.add(id(owner))
    values = _own_values(owner)
    if issubclass(type(owner), nn.Module):  # a running mean in a buffer keeps a graph as well as any
        buffers = {
            name: each
            for name, each in values.get(torch_private.BUFFERS.name, {}).items()
            if each is not None and each.grad_fn
        }
        values = {name: value for name, value in values.items() if name not in _OF_EVERY_MODULE} | buffers
    for name, value in values.items():
        inner_path = f"{path}.{name}".lstrip(".")
        kind = type(value)
        if str(name).startswith("__") or id(value) in seen or issubclass(kind, nn.Parameter):
            continue
        if issubclass(kind, (Tensor, np.ndarray, *_CONTAINERS)):
            seen.add(id(value))
            yield _Attribute(inner_path, str(name), value, owner)
        elif depth and _is_users_module(kind.__module__):
            yield from _of_object(value, inner_path, seen, depth - 1)


def _own_values(owner: object) -> dict[str, Any]:
    try:
        return dict(object.__getattribute__(owner, "__dict__"))
    except AttributeError:
        return {}


def _is_users_module(name: str) -> bool:
    file = _own_values(sys.modules.get(name)).get("__file__")
    return name == "__main__" or (type(file) is str and not is_library(file))


def _length(value: object) -> int:
    return next((base.__len__(value) for base in _CONTAINERS if issubclass(type(value), base)), 1)


def _content(value: Any, depth: int) -> _Content:
    kind = type(value)
    if issubclass(kind, Tensor):
        if issubclass(kind, nn.Parameter) or value.is_nested:
            return _Content()
        held = storages.local(value)
        held_bytes = held.numel() * held.element_size()
        device_bytes = 0 if held.is_cpu else held_bytes
        if value.grad_fn is None:
            return _Content(held_bytes, device_bytes=device_bytes)
        return _Content(held_bytes, 0, 1, [value], device_bytes, graphs.number_of(value.grad_fn))
    if kind is np.ndarray and value.dtype != object:
        return _Content(value.nbytes)
    own_bytes = sys.getsizeof(value) if kind in (*_PLAIN, *_CONTAINERS) else object.__sizeof__(value)
    content = _Content(own_bytes, own_bytes)
    items, count = _some_items(value) if depth else ([], 0)
    for item in items:
        content.add(_content(item, depth - 1), count / len(items))
    return content


def _some_items(value: Any) -> tuple[list[object], int]:
    """A few, from the latest backwards, and how many there are in all."""
    kind = type(value)
    if kind is np.ndarray:
        return list(value.flat[:_SAMPLED_ITEMS]), value.size
    if issubclass(kind, dict):
        keys = _from_both_ends(reversed(dict.keys(value)), iter(dict.keys(value)), _length(value))
        values = _from_both_ends(reversed(dict.values(value)), iter(dict.values(value)), _length(value))
        return [*keys, *values], 2 * _length(value)
    for base in (list, tuple):
        if issubclass(kind, base):
            count = _length(value)
            spread = range(count - 1, -1, -max(1, count // _SAMPLED_ITEMS))
            return [base.__getitem__(value, index) for index in spread], count  # type: ignore[arg-type]
    for base in _CONTAINERS:
        if issubclass(kind, base):
            items = base.__reversed__(value) if hasattr(base, "__reversed__") else base.__iter__(value)
            return _from_both_ends(items, base.__iter__(value), _length(value)), _length(value)
    if _is_users_module(kind.__module__) and not issubclass(kind, nn.Module):
        return _some_items(_own_values(value))
    return [], 0


def _from_both_ends(latest: Iterator[object], oldest: Iterator[object], count: int) -> list[object]:
    return [*itertools.islice(latest, _SAMPLED_ITEMS), *itertools.islice(oldest, int(count > _SAMPLED_ITEMS))]


def _line_that_adds(attribute: _Attribute) -> Call | None:
    """Of the lines that write to it, one that neither starts it afresh nor is in the constructor."""
    is_global = issubclass(type(attribute.owner), type(sys))
    prefix = r"(?<![\w.])" if is_global else r"\bself\."
    writes = re.compile(rf"^[^#]*{prefix}{re.escape(attribute.name)}(\[.*\])?(\s*[-+*|]?=(?!=)|\.(append|extend|add))")
    if is_global:
        calls = _lines_of_file(str(_own_values(attribute.owner).get("__file__")))
    else:
        calls = [own_call(code, line, "") for code in _methods(type(attribute.owner)) for line in _lines_of(code)]
    found = [call._replace(source=masking.shown_source(call.source)) for call in calls if writes.search(call.source)]
    return min(found, key=lambda call: (bool(_RESETS.search(call.source)), "__init__" in call.function), default=None)


def _methods(kind: type) -> list[CodeType]:
    functions = (value for base in kind.__mro__ for value in vars(base).values() if type(value) is FunctionType)
    codes = (inspect.unwrap(function).__code__ for function in functions)
    return [code for code in codes if not is_library(code.co_filename)]


def _lines_of(code: CodeType) -> list[int]:
    return sorted({line for _, _, line in code.co_lines() if line})


def _lines_of_file(file: str) -> list[Call]:
    return [Call("", "", file, line, text.strip()) for line, text in enumerate(linecache.getlines(file), 1)]


def own_attributes(thing: object) -> dict[str, Any]:
    """Without going through its `__getattribute__` or `__getattr__`."""
    try:
        attributes: dict[str, Any] = object.__getattribute__(thing, "__dict__")
    except AttributeError:
        return {}
    return attributes
