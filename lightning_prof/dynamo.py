"""All that we need of torch._dynamo, the front end of `torch.compile`."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

from lightning_prof import torch_private

P = ParamSpec("P")
R = TypeVar("R")
_NEEDED = (
    torch_private.COMPILE_START_CALLBACKS,
    torch_private.COMPILE_END_CALLBACKS,
    torch_private.SKIP_CODE,
    torch_private.SET_FRAME_HOOK,
    torch_private.FRAME_COUNTER,
    torch_private.GUARD_FAILURES,
    torch_private.IS_AUTOGRAD_COMPILED,
)

_hidden_modules: set[str] = set()
_searched: list[object] = []


def missing_names() -> list[str]:
    """The compiler's private names that this torch lacks. A module that the job has not imported is not checked."""
    return [str(name) for name in _NEEDED if name.module in sys.modules and name.find() is None]


def has_compiled() -> bool:
    return bool(torch_private.FRAME_COUNTER.find())


def compiles_autograd() -> bool:
    """Whether a backward pass that starts now would be compiled, hooks and all."""
    return bool(torch_private.IS_AUTOGRAD_COMPILED.find())


def guard_failures() -> dict[types.CodeType, list[Any]]:
    """For each compiled function, the reasons for which it was compiled again."""
    return dict(torch_private.GUARD_FAILURES.find() or {})


def is_for_backward(callback_argument: object) -> bool:
    """Whether the compile that a callback hears of is of a backward graph. torch 2.6 does not say."""
    return _trigger(callback_argument) == "LAZY_BACKWARD"


def is_graph_recording(callback_argument: object) -> bool:
    """The callbacks also run when a CUDA graph is recorded."""
    return _trigger(callback_argument) == "CUDAGRAPH_RECORDING"


def _trigger(callback_argument: object) -> str:
    return str(getattr(getattr(callback_argument, "callback_trigger", None), "name", ""))


class CompileCallbacks:
    """Two functions that run around each compile, from the first `hook` until `close`."""

    def __init__(self, on_start: Callable[..., None], on_end: Callable[..., None]) -> None:
        self._on_start = on_start
        self._on_end = on_end
        self._closed = False

    def hook(self) -> None:
        """Safe to repeat, and repeated: `torch.compiler.reset()` drops all callbacks."""
        starts, ends = _callback_lists()
        if not self._closed and self._on_start not in starts:
            ends.append(self._on_end)
            starts.append(self._on_start)

    def close(self) -> None:
        self._closed = True
        starts, ends = _callback_lists()
        starts[:] = [callback for callback in starts if callback != self._on_start]
        ends[:] = [callback for callback in ends if callback != self._on_end]


def _callback_lists() -> tuple[list[Any], list[Any]]:
    starts = torch_private.COMPILE_START_CALLBACKS.find()
    ends = torch_private.COMPILE_END_CALLBACKS.find()
    return ([], []) if starts is None or ends is None else (starts, ends)


def uncompiled(function: Callable[P, R]) -> Callable[P, R]:
    """For work of ours after a graph break, where the compiler would take each library function that it calls."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        set_hook = torch_private.SET_FRAME_HOOK.find()
        if set_hook is None:
            return function(*args, **kwargs)
        hook = set_hook(None)
        try:
            return function(*args, **kwargs)
        finally:
            set_hook(hook)

    return call


def hide_our_code() -> None:
    """Tell the compiler to leave every function of this package alone.

    After a graph break it compiles each function that is called, ours too, and again for each action's name.
    """
    skip_code = torch_private.SKIP_CODE.find()
    imported = len(sys.modules)
    if skip_code is None or imported in _searched:  # a search takes milliseconds
        return
    _searched[:] = [imported]
    for name, module in list(sys.modules.items()):
        if name.startswith("lightning_prof.") and name not in _hidden_modules:
            _hidden_modules.add(name)
            for code in _code_in(module, name):
                skip_code(code)


def _code_in(thing: object, module_name: str) -> Iterator[types.CodeType]:
    """The code of a module, a class or a function, with all that is defined inside it."""
    inside: list[object] = []
    if isinstance(thing, types.CodeType):
        yield thing
        inside = list(thing.co_consts)
    elif isinstance(thing, types.FunctionType):
        inside = [getattr(thing, "__wrapped__", None)]
        if thing.__globals__.get("__name__") == module_name:
            inside.append(thing.__code__)
    elif isinstance(thing, (staticmethod, classmethod, functools._lru_cache_wrapper)):
        inside = [thing.__wrapped__]
    elif isinstance(thing, property):
        inside = [thing.fget]
    elif thing is sys.modules[module_name] or (isinstance(thing, type) and thing.__module__ == module_name):
        inside = list(vars(thing).values())
    for each in inside:
        yield from _code_in(each, module_name)


def replace_call(module: Any, around: Callable[[Callable[..., Any]], Callable[..., Any]]) -> Callable[[], None]:
    """Where `Module.compile` puts its work, which pickles, copies and scripts leave out. Returns what undoes it."""
    name = torch_private.COMPILED_CALL.name
    before = getattr(module, name)
    setattr(module, name, around(before or torch_private.EAGER_CALL.of(module)))
    return functools.partial(setattr, module, name, before)
