"""Never lose what a signal's handler raises.

Python runs a handler in whatever frame comes next, which may be ours. There its exception must not be caught as a fault
of our own, nor dropped, as Python drops those of a finaliser and of a callback of the collector.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` makes an enum of each answer, at fifty times the cost
import ctypes
import functools
import itertools
import sys
import traceback
import types
import weakref
from collections.abc import Callable, Generator, Iterator
from typing import Any, TypeVar

T = TypeVar("T")

_SIGNALS = tuple(_signal.valid_signals())
_handlers: set[types.CodeType | None] = set()
_watched: dict[object, weakref.ref[Any]] = {}
_undelivered: list[_Raising] = []
_add_pending_call = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.py_object)(
    ("Py_AddPendingCall", ctypes.pythonapi)
)


def remember_handlers() -> None:
    """A handler may take itself out before it raises, so as to run only once."""
    _handlers.update(map(_code_of, filter(callable, map(_signal.getsignal, _SIGNALS))))


def is_from_a_handler(error: BaseException) -> bool:
    remember_handlers()
    return any(frame.f_code in _handlers for frame, _ in traceback.walk_tb(error.__traceback__))


def running_handler() -> types.FrameType | None:
    remember_handlers()
    return next((frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code in _handlers), None)


def raise_if_from_a_handler(error: BaseException) -> None:
    """The first thing to do with a caught error. A time limit raises TimeoutError, which is an OSError."""
    if is_from_a_handler(error):
        raise error


def _code_of(handler: object) -> types.CodeType | None:
    while isinstance(handler, functools.partial):
        handler = handler.func
    if callable(handler) and not hasattr(handler, "__code__"):
        handler = type(handler).__call__
    return getattr(handler, "__code__", None)


class suppress:
    """As `contextlib.suppress`, except for what a handler has raised."""

    def __init__(self, *kinds: type[BaseException]) -> None:
        self._kinds = kinds

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        return isinstance(error, self._kinds) and not is_from_a_handler(error)


def when_freed(thing: object, work: Callable[[], object]) -> None:
    """As `weakref.finalize`, but what is raised meanwhile reaches the code that runs next, as a signal's error does.

    A function would run a waiting handler before its `try` begins. A generator goes on from inside its `try`, and all
    else here is a call into C.
    """
    key = object()
    steps = _catching(work, key)
    next(steps)
    asks_for_truth = ctypes.cast(ctypes.pythonapi.PyObject_IsTrue, ctypes.c_void_p).value
    callback = functools.partial(next, map(_add_pending_call, itertools.repeat(asks_for_truth), steps))
    # The callback lets go of the reference that it is called with. Only through `__call__` does a tuple hold that.
    _watched[key] = weakref.ref(thing, callback.__call__)


def _catching(work: Callable[[], object], key: object) -> Generator[_Raising | None, None, None]:
    errors: list[BaseException] = []
    try:
        yield None
    except GeneratorExit:
        return
    except BaseException as error:
        errors.append(error)
    try:
        del _watched[key]
        work()
    except BaseException as error:
        if isinstance(error, Exception) and not errors and not is_from_a_handler(error):
            raise  # Python prints it, and goes on
        errors.append(error)
    if errors:
        _undelivered.append(_Raising(errors.pop(0)))  # a pending call does not keep its argument alive
        yield _undelivered[-1]


class _Raising:
    def __init__(self, error: BaseException) -> None:
        self._errors = [error]

    def __bool__(self) -> bool:
        raise self._errors.pop()


class _Items(itertools.chain):  # type: ignore[type-arg]
    """Unlike a generator, it runs no Python when it is freed."""

    close: Callable[[], None]


def closed_when_freed(generator: Generator[T, None, None]) -> Iterator[T]:
    """For a generator that has work to do when its loop is left early."""
    items = _Items(generator)
    items.close = generator.close
    when_freed(items, generator.close)
    return items
