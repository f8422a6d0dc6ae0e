"""The hot path: an action's start and stop each append one integer to a list.

It is the clock's reading plus the event's number shifted above it. One append cannot be torn by a signal, the
collector or another thread. Inside a real step, where caches are cold, it also measured faster than a pair of integers
and than `array.array`.
"""

from __future__ import annotations

import array
import collections
import contextlib
import functools
import os
import threading
from collections.abc import Callable
from threading import get_ident
from typing import Any, TypeVar, cast

import numpy as np
from torch.compiler import is_dynamo_compiling

from lightning_prof.actions import Action
from lightning_prof.recording.faults import Faults
from lightning_prof.recording.ledger import Ledger
from lightning_prof.recording.nesting import MAX_KINDS, Nesting
from lightning_prof.recording.threads import OtherThreads
from lightning_prof.store.run import Record
from lightning_prof.store.table import Table

Clock = Callable[[], int]
Hooks = tuple[Callable[[], Any], Callable[[Any], object]]
F = TypeVar("F", bound=Callable[..., Any])

# Numbers of events. Steps fold them between them, so that no action pays; the second is for code without steps.
_FOLD_BETWEEN_STEPS = 80_000
_FOLD_AT_ONCE = 34_000
# Events are told from times by the time of the last fold, which has to be less than 13 days (2**50 ns) back.
_TIME_BITS = 50
_SLACK_NS = 1 << 40
_LONGEST_NAME = 1000


class Observer:
    """Something that must act at the very moment of an action or a step. One that raises is dropped."""

    name = "An observer"
    other_threads: tuple[str, ...] = ()  # the actions that it hears of from any thread

    def watch(self, action: Action) -> Hooks | None:
        """What to call at the action's start, and at its stop with what the first call returned."""
        return None

    def begin_step(self, loop: str, step: int) -> None:
        """Called inside the step, before its first action."""

    def end_step(self, loop: str, step: int) -> None:
        """Called inside the step, after its last action."""

    def make_way(self, tool: Observer | None) -> None:
        """Called before a capture's tool starts, and with None after it has stopped."""

    def forked(self) -> None:
        """Called in a forked DataLoader worker, which must not stay profiled."""

    def close(self) -> None:
        """Called when the stage ends or the observer is dropped."""


class Span:
    """A reusable context manager for one action."""

    __slots__ = ("name", "phase", "recorder", "start", "stop")

    def __init__(self, recorder: Recorder, name: str, phase: str | None, kind: int) -> None:
        self.recorder, self.name, self.phase = recorder, name, phase
        self.start, self.stop = 2 * kind << _TIME_BITS, 2 * kind + 1 << _TIME_BITS

    def __enter__(self) -> str:
        raise NotImplementedError

    def __exit__(self, error_type: Any, error: Any, traceback: Any) -> None:
        raise NotImplementedError

    def __call__(self, function: F) -> F:
        @functools.wraps(function)
        def timed(*args: Any, **kwargs: Any) -> Any:
            with self.recorder.span(self.name, self.phase):
                return function(*args, **kwargs)

        return cast(F, timed)


class _SlotsAsMethods(type):
    """ExitStack calls `type(span).__enter__(span)`, and would get a slot. `with` never looks here."""

    __enter__ = property(lambda cls: lambda span: span.__enter__())
    __exit__ = property(lambda cls: lambda span, *error: span.__exit__(*error))


class _PlainSpan(Span, metaclass=_SlotsAsMethods):
    """`with` finds its two methods in slots, as plain functions. That saves binding them: 150 ns of 600."""

    __slots__ = ("__enter__", "__exit__")

    def __init__(self, recorder: Recorder, name: str, phase: str | None, kind: int, thread: int | None) -> None:
        """With `thread`, only that thread's time goes into the account: users may time code on any."""
        super().__init__(recorder, name, phase, kind)
        events, clock, start, stop = recorder.events, recorder.clock, self.start, self.stop

        # Defaults lie in one tuple, and a closure's cells all over the heap.
        def enter(events: list[int] = events, clock: Clock = clock, start: int = start, name: str = name) -> str:
            events.append(clock() + start)
            return name

        def leave(
            kind: Any, error: Any, traceback: Any, events: list[int] = events, clock: Clock = clock, stop: int = stop
        ) -> None:
            events.append(clock() + stop)
            if len(events) > _FOLD_AT_ONCE:
                recorder.fold(wait=False)

        def enter_on_any_thread() -> str:
            if get_ident() == thread:
                events.append(clock() + start)
            else:
                recorder.other_threads.begin(name)
            return name

        def leave_on_any_thread(kind: Any, error: Any, traceback: Any) -> None:
            if get_ident() == thread:
                events.append(clock() + stop)
                if len(events) > _FOLD_AT_ONCE:
                    recorder.fold(wait=False)
            else:
                recorder.other_threads.end(name)

        methods = (enter, leave) if thread is None else (enter_on_any_thread, leave_on_any_thread)
        self.__enter__, self.__exit__ = methods  # type: ignore[method-assign,assignment]


class _ObservedSpan(Span):
    """Another span, with one observer's hooks inside it."""

    __slots__ = ("_after", "_any_thread", "_before", "_inner", "_observer", "_tokens")

    def __init__(self, inner: Span, observer: Observer, hooks: Hooks) -> None:
        self.recorder, self.name, self.phase = inner.recorder, inner.name, inner.phase
        self._inner, self._observer, (self._before, self._after) = inner, observer, hooks
        self._any_thread = inner.name in observer.other_threads
        self._tokens: list[Any] = []

    def __enter__(self) -> str:
        self._inner.__enter__()
        try:
            if get_ident() == self.recorder.thread or self._any_thread:
                self._tokens.append(self._before())
        except Exception as error:
            self.recorder.drop(self._observer, error)
        return self.name

    def __exit__(self, error_type: Any, error: Any, traceback: Any) -> None:
        try:
            if self._tokens and (get_ident() == self.recorder.thread or self._any_thread):
                self._after(self._tokens.pop())
        except Exception as fault:
            self.recorder.drop(self._observer, fault)
        self._inner.__exit__(None, None, None)


class Recorder:
    def __init__(self, clock: Clock, root_phase: str, faults: Faults, origin_ns: int | None = None) -> None:
        """Time counts from `origin_ns`, or else from the first event."""
        self.clock, self.faults, self.origin_ns = clock, faults, origin_ns
        self.events: list[int] = []
        self._packed = array.array("Q")
        self.marks: list[int] = []
        self.finished_steps: list[Table] = []
        self.observers: tuple[Observer, ...] = ()
        self.ledger = Ledger(Nesting(root_phase, faults))
        self.lock = threading.RLock()
        self.closed = False
        self.thread = threading.get_ident()
        self._pid = os.getpid()
        self._folding = False
        self._folded_at_ns = clock() if origin_ns is None else origin_ns
        self._is_alone = origin_ns is None  # then no thread is special
        self.other_threads = OtherThreads(self.now_ns)

        # The cache is as fast as a dict's __getitem__, and it also takes Lightning's keyword `action_name`.
        @functools.cache
        def span(action_name: str, phase: str | None = None) -> Span:
            if is_dynamo_compiling():  # it traces past the cache, and must find a no-op, as with Lightning's default
                return cast(Span, contextlib.nullcontext(action_name))
            return self._make_span(action_name, phase)

        self.span = span

    def kind(self, name: str, phase: str | None = None) -> int:
        with self.lock:
            return self.ledger.nesting.kind(str(name)[:_LONGEST_NAME], phase)

    def plain_span(self, name: str, phase: str | None = None) -> Span:
        """A span that no observer hears of."""
        # In a forked worker the lock may be held by a thread that no longer exists, and nothing is kept anyway.
        if os.getpid() != self._pid:
            return _PlainSpan(self, name, phase, 0, None)
        kind = self.kind(name, phase)
        users = self.ledger.nesting.kinds[kind].action.is_users
        return _PlainSpan(self, name, phase, kind, self.thread if users and not self._is_alone else None)

    def _make_span(self, action_name: str, phase: str | None = None) -> Span:
        if self.span.cache_info().currsize > 2 * MAX_KINDS:
            self.span.cache_clear()
        span = self.plain_span(action_name, phase)
        if self.observers and os.getpid() == self._pid:
            action = self.ledger.nesting.kinds[self.kind(action_name, phase)].action
            for observer in self.observers:
                if hooks := self.notify(observer, observer.watch, action):
                    span = _ObservedSpan(span, observer, hooks)
        return span

    def attach(self, observer: Observer) -> None:
        self.observers += (observer,)
        self.span.cache_clear()

    def detach(self, observer: Observer) -> None:
        self.observers = tuple(other for other in self.observers if other is not observer)
        self.span.cache_clear()

    def yield_to(self, tool: Observer | None) -> None:
        for observer in self.observers:
            self.notify(observer, observer.make_way, tool)

    def notify(self, observer: Observer, method: Callable[..., Any], *args: Any) -> Any:
        try:
            return method(*args)
        except Exception as error:
            self.drop(observer, error)
            return None

    def drop(self, observer: Observer, error: Exception) -> None:
        self.faults.fail(observer.name, error)
        if observer in self.observers:
            self.detach(observer)
            self.notify(observer, observer.close)

    def now_ns(self) -> int:
        return 0 if self.origin_ns is None else self.clock() - self.origin_ns

    def between_steps(self) -> None:
        """Pack the last steps' events while they are in the cache: later that took three times as long. Fold if due."""
        if self.lock.acquire(False):
            try:
                self._pack()
            finally:
                self.lock.release()
            if len(self._packed) > _FOLD_BETWEEN_STEPS:
                self.fold(wait=False)

    def _pack(self) -> None:
        before = len(self._packed)
        self._packed.fromlist(self.events)
        del self.events[: len(self._packed) - before]

    def fold(self, wait: bool = True) -> None:
        if self.closed or os.getpid() != self._pid:
            self.events.clear()
            self.marks.clear()
            del self._packed[:]
        elif self.lock.acquire(blocking=wait):
            try:
                if not self._folding:  # the collector can cut into a fold, and land here
                    self._fold()
            finally:
                self.lock.release()

    def _fold(self) -> None:
        self._folding = True
        try:
            since_ns, self._folded_at_ns = self._folded_at_ns - _SLACK_NS, self.clock()
            self._pack()
            taken, self._packed = self._packed, array.array("Q")
            if not taken:
                return
            values = np.frombuffer(taken, np.int64)
            values -= since_ns
            events = np.empty(len(values), np.int16)
            np.right_shift(values, _TIME_BITS, out=events, casting="unsafe")
            values &= (1 << _TIME_BITS) - 1
            if self.origin_ns is None:
                self.origin_ns = since_ns + int(values[0])
            values += since_ns - self.origin_ns
            steps = self.ledger.fold(events, values, self.marks)
            if len(steps):
                self.finished_steps.append(steps)
        except Exception as error:
            self.closed = True
            self.faults.fail("Recording", error)
        finally:
            self._folding = False

    def snapshot(self, until_now: bool = True) -> Record:
        """The totals up to now, or with `until_now` false up to the last event unless something is open."""
        with self.lock:
            self.fold()
            running = not self.closed and (until_now or self.ledger.open_kinds())
            return self.ledger.snapshot(self.now_ns() if running else 0)

    def phases_ns(self) -> collections.Counter[str]:
        with self.lock:
            self.fold()
            return self.ledger.phases_ns()

    def open_actions(self) -> list[Action]:
        with self.lock:
            self.fold()
            return [self.ledger.nesting.kinds[kind].action for kind in self.ledger.open_kinds()]

    def open_since(self) -> dict[str, int]:
        """The clock's reading at the start of each open action."""
        with self.lock:
            actions, starts_ns = self.open_actions(), self.ledger.opened_ns
            return {action.name: ns + (self.origin_ns or 0) for action, ns in zip(actions, starts_ns, strict=True)}

    def close(self) -> None:
        """Stop what is still open, and take no more events."""
        with self.lock:
            self.fold()
            now = self.clock()
            for kind in reversed(self.ledger.open_kinds()):
                action = self.ledger.nesting.kinds[kind].action
                if action.is_users:
                    self.faults.note(f"{action.name!r} was still open at the end, and was closed there.")
                self.events.append(now + (2 * kind + 1 << _TIME_BITS))
            self.events.append(now + self.plain_span("[Profiler]end").stop)  # a lone stop only moves the clock
            self.fold()
            self.closed = True
