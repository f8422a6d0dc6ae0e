"""`record`: users' own ranges."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable, Generator
from threading import get_ident
from typing import TYPE_CHECKING, Any, TypeVar, cast

from torch.compiler import is_dynamo_compiling

from lightning_prof.actions import PHASES

if TYPE_CHECKING:
    from lightning_prof.recording.session import Session

F = TypeVar("F", bound=Callable[..., Any])

# The stages that are being recorded, oldest first. A forked DataLoader worker starts with none.
sessions: list[Session] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=sessions.clear)


def is_recording() -> bool:
    """Whether a profiler is recording a stage in this process, so that `record` would be kept."""
    return not is_dynamo_compiling() and bool(sessions)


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
        self.name, self.phase = name, phase
        self._open: list[tuple[int, Any]] = []

    def begin(self) -> record:
        if is_dynamo_compiling() or not sessions:
            return self
        thread, running = get_ident(), sessions[:]
        span: Any = None
        for session in running:
            if session.thread == thread:
                span = session.recorder.span(self.name, self.phase)
        if span is None and running:
            span = running[-1].other_threads.span(self.name)
        if span is not None:
            self._open.append((thread, span))
            span.__enter__()
        return self

    def end(self, *_: object) -> None:
        if is_dynamo_compiling() or not self._open:
            return
        entries, thread = self._open[::-1], get_ident()
        entry = next((entry for entry in entries if entry[0] == thread), entries[0])
        self._open.remove(entry)
        entry[1].__exit__(None, None, None)

    __enter__ = begin
    __exit__ = end

    def __reduce__(self) -> tuple[Any, ...]:
        return record, (self.name, self.phase)

    def __call__(self, function: F) -> F:
        name, phase = self.name, self.phase

        def call(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or not sessions:
                return function(*args, **kwargs)
            with record(name, phase):
                return function(*args, **kwargs)

        async def await_call(*args: Any, **kwargs: Any) -> Any:
            with record(name, phase):
                return await function(*args, **kwargs)

        def generate(*args: Any, **kwargs: Any) -> Any:
            return (yield from _timed(function(*args, **kwargs), record(name, phase)))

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
            resume, sent = generator.send, (yield item)
        except BaseException as error:
            resume, sent = generator.throw, error
