"""Let a profiler be pickled although the user gave it a lambda or a closure.

A Trainer holds its profiler. If that could not be pickled, a spawned fit would fail, and Lightning would drop every
hyperparameter that leads to the Trainer from the checkpoint.
"""

from __future__ import annotations

import functools
import types
from typing import Any

import cloudpickle

from lightning_prof import faults, native, signals
from lightning_prof.patching import pickled_as

_being_pickled: set[tuple[int, int]] = set()  # (thread id, function id)


class _ByValue:
    def __init__(self, function: object) -> None:
        self.function = function

    def __deepcopy__(self, memo: object) -> _ByValue:
        return self  # a copy shares its functions with the original, as always

    def __reduce__(self) -> tuple[Any, ...]:
        key = (native.get_ident(), id(self.function))
        if key in _being_pickled:  # its closure leads back to the profiler
            return pickled_as(None)
        _being_pickled.add(key)
        try:
            return cloudpickle.loads, (cloudpickle.dumps(self.function),)
        except Exception as error:
            signals.raise_if_from_a_handler(error)
            faults.warn(f"A pickle of the profiler leaves out {self.function!r}: {faults.describe(error)}")
            return pickled_as(None)
        finally:
            _being_pickled.remove(key)


def pack(value: object) -> object:
    """Wrap a lambda or closure so that it is pickled by value. For use in `__getstate__`."""
    function = value.func if isinstance(value, functools.partial) else value
    if isinstance(function, types.FunctionType) and "<" in function.__qualname__:  # <lambda> or <locals>
        return _ByValue(value)
    return value


def unpack(value: object) -> Any:
    """Undo `pack`. For use in `__setstate__`."""
    return value.function if isinstance(value, _ByValue) else value
