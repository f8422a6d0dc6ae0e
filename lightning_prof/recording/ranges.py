"""`record`: ranges that users time under their own names."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable, Generator
from typing import Any, TypeVar, cast

from torch.compiler import is_dynamo_compiling

from lightning_prof.actions import PHASES
from lightning_prof.native import get_ident
from lightning_prof.recording.recorder import Source
from lightning_prof.recording.session import Session
from lightning_prof.recording.threads import OtherThreads

F = TypeVar("F", bound=Callable[..., Any])

# The stages that are being recorded, oldest first. A forked DataLoader worker starts with none.
sessions: list[Session] = []
in_worker: list[OtherThreads] = []  # has one item in a DataLoader worker of a recorded stage

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=in_worker.clear)


def is_recording() -> bool:
    """Whether a profiler is recording this process, so that `record` has an effect."""
    return not is_dynamo_compiling() and bool(sessions or in_worker)


class record:
    """Time a range under a name: as a context manager, as a decorator, or with `begin()` and `end()`.

    Its self time goes to `phase`, or else to the phase of the action around it. It does nothing when no profiler
    is recording, and inside code that `torch.compile` traces, whose graphs it must not change.
    """

    __slots__ = ("_open", "name", "phase")

    def __init__(self, name: str, phase: str | None = None) -> None:
        if not isinstance(name, str):
            raise TypeError(f'record() needs a name, as in @record("load"); it got {name!r}.')
        if phase is not None and phase not in PHASES:
            raise ValueError(f"record({name!r}) got the phase {phase!r}. Choose from: {', '.join(PHASES)}.")
        self.name = name
        self.phase = phase
        self._open: dict[int, list[Any]] = {}  # by thread

    def begin(self) -> record:
        if is_dynamo_compiling():
            return self
        for ranges in in_worker:
            ranges.begin(self.name)
        if not sessions:
            return self
        thread = get_ident()
        try:
            session = sessions[-1]
        except IndexError:  # the stage ended just now, on another thread
            return self
        if session.thread != thread:  # Trainers can run side by side, each on a thread
            session = next((each for each in sessions if each.thread == thread), session)
        span = session.recorder.span(self.name, self.phase, Source.RANGE)
        self._open.setdefault(thread, []).append(span)
        span.__enter__()
        return self

    def end(self, *_: object) -> None:
        if is_dynamo_compiling():
            return
        for ranges in in_worker:
            ranges.end(self.name)
        if self._open and (spans := self._open.get(get_ident())):
            spans.pop().__exit__(None, None, None)

    __enter__ = begin
    __exit__ = end

    def __reduce__(self) -> tuple[Any, ...]:
        return record, (self.name, self.phase)

    def __call__(self, function: F) -> F:
        name = self.name
        phase = self.phase

        def call(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or not is_recording():  # not `sessions`: cloudpickle stores what this names
                return function(*args, **kwargs)
            with record(name, phase):
                return function(*args, **kwargs)

        async def await_call(*args: Any, **kwargs: Any) -> Any:
            with record(name, phase):
                return await function(*args, **kwargs)

        def generate(*args: Any, **kwargs: Any) -> Any:
            return (yield from _timed(function(*args, **kwargs), record(name, phase)))

        # torch.compile limits its graphs for each code object, so decorated functions must not share one.
        call.__code__ = call.__code__.replace(co_name=getattr(function, "__name__", "call"))
        if inspect.isgeneratorfunction(function):
            return cast(F, functools.wraps(function)(generate))
        return cast(F, functools.wraps(function)(await_call if inspect.iscoroutinefunction(function) else call))


def _timed(generator: Generator[Any, Any, Any], each: record) -> Generator[Any, Any, Any]:
    """Time a generator's work for each item, and not its consumer's."""
    resume: Callable[[Any], Any] = generator.send
    sent: Any = None
    while True:
        try:
            with each:
                item = resume(sent)
        except StopIteration as stop:
            return stop.value
        try:
            sent = yield item
            resume = generator.send
        except BaseException as error:
            resume = generator.throw
            sent = error
