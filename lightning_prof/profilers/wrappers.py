"""Put a function around one object's method for the length of a stage, and take it away again."""

from __future__ import annotations

import functools
import operator
import types
from collections.abc import Callable
from typing import Any

_ABSENT = object()


class Wrapper:
    """Pickles, copies and compares as the method that it wraps.

    Loggers get pickled, and `self.log` checks that each call has an equal `strategy.reduce`.
    """

    __slots__ = ("__call__", "__wrapped__")
    __call__: Callable[..., Any]
    __wrapped__: Callable[..., Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ([self.__wrapped__], 0)

    def __eq__(self, other: object) -> bool:
        return bool(self.__wrapped__ == (other.__wrapped__ if isinstance(other, Wrapper) else other))

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)


class Wrappers:
    def __init__(self) -> None:
        self._placed: list[tuple[Any, str, bool, Any]] = []

    def wrap(self, owner: Any, name: str, make: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
        """`make` gets the method, and returns what to call in its place."""
        wrapper = Wrapper()
        wrapper.__wrapped__ = getattr(owner, name)
        wrapper.__call__ = make(wrapper.__wrapped__)
        self._placed.append((owner, name, _is_own_attribute(owner, name), wrapper))
        setattr(owner, name, wrapper)

    def wrap_hot(self, owner: Any, name: str, make: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
        """The same for a method of each step, at a third of the cost. Both functions take the owner first.

        A bound method with the right name also pickles and copies as the one that it replaces.
        """
        if _is_own_attribute(owner, name):
            self.wrap(owner, name, lambda method: functools.partial(make(lambda _, *args: method(*args)), owner))
            return
        function = getattr(type(owner), name)
        wrapper = types.MethodType(functools.wraps(function)(make(function)), owner)
        self._placed.append((owner, name, False, wrapper))
        setattr(owner, name, wrapper)

    def remove(self) -> None:
        while self._placed:
            owner, name, was_own, wrapper = self._placed.pop()
            if isinstance(wrapper, Wrapper):
                wrapper.__call__ = wrapper.__wrapped__  # for those who kept a reference to it
            if getattr(owner, name) is not wrapper:
                continue  # someone wrapped ours in turn, and theirs stays
            if was_own:
                setattr(owner, name, wrapper.__wrapped__)
            else:
                delattr(owner, name)


def _is_own_attribute(owner: Any, name: str) -> bool:
    # Not `name in vars(owner)`: from Python 3.11 asking for an object's dict slows all its attributes for good.
    return getattr(getattr(owner, name), "__func__", _ABSENT) is not getattr(type(owner), name, None)
