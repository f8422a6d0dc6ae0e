"""All that we need of torch._dynamo, the front end of `torch.compile`. Its private names stand only here."""

from __future__ import annotations

import functools
import operator
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")
_HANDLER = ("torch._dynamo", "callback_handler")
_SKIP_CODE = ("torch._dynamo.eval_frame", "skip_code")
_SET_FRAME_HOOK = ("torch", "_C._dynamo.eval_frame.set_eval_frame")
_FRAME_COUNTER = ("torch._dynamo.convert_frame", "FRAME_COUNTER")
_GUARD_FAILURES = ("torch._dynamo.utils", "guard_failures")
_COMPILED_AUTOGRAD = ("torch._dynamo.compiled_autograd", "compiled_autograd_enabled")
PRIVATE_NAMES = (
    ("torch._dynamo", "callback_handler.start_callbacks"),
    ("torch._dynamo", "callback_handler.end_callbacks"),
    _SKIP_CODE,
    _SET_FRAME_HOOK,
    _FRAME_COUNTER,
    _GUARD_FAILURES,
    _COMPILED_AUTOGRAD,
)

_hidden_modules: set[str] = set()
_searched: list[object] = []


def _look_up(module_name: str, path: str) -> Any:
    """None if the name is gone, or if the job has not imported the module: then it has not used it either."""
    try:
        return operator.attrgetter(path)(sys.modules[module_name])
    except (KeyError, AttributeError):
        return None


def missing_names() -> list[str]:
    return [
        f"{module_name}.{path}"
        for module_name, path in PRIVATE_NAMES
        if module_name in sys.modules and _look_up(module_name, path) is None
    ]


def has_compiled() -> bool:
    return bool(_look_up(*_FRAME_COUNTER))


def compiles_autograd() -> bool:
    """Whether a backward pass that starts now would be compiled, hooks and all."""
    return bool(_look_up(*_COMPILED_AUTOGRAD))


def guard_failures() -> dict[types.CodeType, list[Any]]:
    """For each compiled function, the reasons for which it was compiled again."""
    return dict(_look_up(*_GUARD_FAILURES) or {})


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
    handler = _look_up(*_HANDLER)
    return getattr(handler, "start_callbacks", []), getattr(handler, "end_callbacks", [])


def uncompiled(function: Callable[P, R]) -> Callable[P, R]:
    """For work of ours after a graph break, where the compiler would take each library function that it calls."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        set_hook = _look_up(*_SET_FRAME_HOOK)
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
    skip_code = _look_up(*_SKIP_CODE)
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
    before = module._compiled_call_impl
    module._compiled_call_impl = around(before or module._call_impl)
    return functools.partial(setattr, module, "_compiled_call_impl", before)
