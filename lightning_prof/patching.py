"""Monkey-patch methods and functions, and undo it. All of the profiler's patching goes through here.

Whatever pickles or copies a Trainer walks through the attributes of its loops, its strategy and its loggers. So a
method is never patched by adding an attribute to its object. Its class gets a descriptor, which hands our wrapper to
that one object and the plain method to every other.
"""

from __future__ import annotations

import functools
import operator
import pkgutil
import types
from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]
Around = Callable[[Function], Function]  # gets the original, and returns what to call in its place


def pickled_as(value: object) -> tuple[Any, ...]:
    """A result for `__reduce__` that makes every pickler, and `deepcopy`, give `value` instead."""
    return operator.getitem, ([value], 0)


class _Wrapper:
    """A patched method that pickles, copies and compares like the original.

    Others keep references to it: Lightning's fetcher does, and `self.log` wants an equal `strategy.reduce` each time.
    """

    __slots__ = ("__call__", "__wrapped__")
    __call__: Function  # a slot, so that a call adds no Python frame
    __wrapped__: Function

    def __init__(self, method: Function, replacement: Function) -> None:
        self.__wrapped__ = method
        self.__call__ = replacement

    def __reduce__(self) -> str | tuple[Any, ...]:
        method = self.__wrapped__
        if isinstance(method, types.MethodType) and hasattr(method.__self__, method.__name__):
            return method.__reduce__()
        return pickled_as(method)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, _Wrapper):
            other = other.__wrapped__
        return bool(self.__wrapped__ == other)

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)


class _Builtin(_Wrapper):
    """A patched builtin. Like a real one, it does not become a method when it is stored in a class."""

    __slots__ = ("_where",)

    def __init__(self, function: Function, replacement: Function, where: str) -> None:
        super().__init__(function, replacement)
        self._where = where

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self._where,)  # under the original's name pickle would find this, and refuse


class _PatchedMethod:
    """A descriptor that replaces a method in its class while any instance has that method patched."""

    def __init__(self, original: Any) -> None:
        self.original = original
        self.by_object_id: dict[int, Function] = {}

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self.by_object_id.get(id(instance)) or self.original.__get__(instance, owner)

    def __reduce__(self) -> tuple[Any, ...]:
        return pickled_as(self.original)  # cloudpickle and dill store a script's classes with their methods


class Patches:
    """Patches that are removed together. A wrapper must pass on whatever arguments it is given."""

    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []

    def method(self, owner: object, name: str, around: Around, may_be_stored: bool = True) -> None:
        """Patch a method of one object.

        `may_be_stored=False` promises that callers keep no reference to the method, which makes each call cheaper.
        """
        method = getattr(owner, name)
        wrapper = _Wrapper(method, around(method))
        self._undo.append(functools.partial(setattr, wrapper, "__call__", method))  # for callers that keep a reference
        defining_class = next((cls for cls in type(owner).__mro__ if name in vars(cls)), None)
        if defining_class is not None and _is_defined_by(defining_class, owner, name, method):
            self._patch_class(defining_class, name, owner, wrapper if may_be_stored else wrapper.__call__)
        elif name in getattr(owner, "__dict__", ()):  # the user has put a function there, and it pickles as theirs
            self._replace(owner, name, wrapper)

    def function(self, owner: types.ModuleType | type, name: str, around: Around) -> None:
        """Patch a module's function, or a method for all objects of a class."""
        original = getattr(owner, name)
        replacement = around(original)

        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return replacement(*args, **kwargs)

        def switch_off() -> None:
            nonlocal replacement
            replacement = original

        if isinstance(owner, types.ModuleType):
            patched.__module__ = owner.__name__  # where pickle finds it: `torch.save` is defined elsewhere
        self._undo.append(switch_off)
        self._replace(owner, name, patched)

    def builtin(self, module: types.ModuleType, name: str, around: Around) -> None:
        """Patch a function that others put into classes and sets, as they do with those of `os`."""
        original = getattr(module, name)
        self._replace(module, name, _Builtin(original, around(original), f"{module.__name__}:{name}"))

    def also(self, undo: Callable[[], object]) -> None:
        """Register another cleanup, such as removing a hook, to run when the patches are removed."""
        self._undo.append(undo)

    def remove(self) -> None:
        while self._undo:
            self._undo.pop()()

    def _replace(self, owner: Any, name: str, replacement: object) -> None:
        inherited = name not in vars(owner)
        original = vars(owner).get(name)

        def restore() -> None:
            if vars(owner).get(name) is not replacement:
                return  # someone has wrapped ours in turn, and theirs stays
            if inherited:
                delattr(owner, name)
            else:
                setattr(owner, name, original)

        self._undo.append(restore)
        setattr(owner, name, replacement)

    def _patch_class(self, defining_class: type, name: str, owner: object, wrapper: Function) -> None:
        present = vars(defining_class)[name]
        patched = present if isinstance(present, _PatchedMethod) else _PatchedMethod(present)
        earlier = patched.by_object_id.get(id(owner))  # two Trainers can share a logger

        def restore() -> None:
            if patched.by_object_id.get(id(owner)) is wrapper:
                if earlier is None:
                    del patched.by_object_id[id(owner)]
                else:
                    patched.by_object_id[id(owner)] = earlier
            if not patched.by_object_id and vars(defining_class).get(name) is patched:
                setattr(defining_class, name, patched.original)

        self._undo.append(restore)
        patched.by_object_id[id(owner)] = wrapper
        setattr(defining_class, name, patched)


def _is_defined_by(defining_class: type, owner: object, name: str, method: Function) -> bool:
    # Not `name in vars(owner)`: from Python 3.11 asking for an object's dict slows all its attributes for good.
    in_class = vars(defining_class)[name]
    is_method = isinstance(in_class, (types.FunctionType, _PatchedMethod))
    return is_method and in_class.__get__(owner, type(owner)) == method
