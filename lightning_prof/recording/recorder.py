"""Hand out spans, tell observers, and pass the spans' events on to the ledger."""

from __future__ import annotations

import collections
import contextlib
import functools
import os
import threading
from collections.abc import Callable
from typing import Any, cast

import numpy as np
from torch.compiler import is_dynamo_compiling

from lightning_prof.actions import Action
from lightning_prof.recording.faults import Faults
from lightning_prof.recording.ledger import Ledger
from lightning_prof.recording.marks import Marks
from lightning_prof.recording.nesting import MAX_KINDS, Nesting
from lightning_prof.recording.observer import Observer
from lightning_prof.recording.span import (
    TIME_BITS,
    Clock,
    ObservedSpan,
    PlainSpan,
    Span,
    edges,
    edges_on_any_thread,
    new_events,
)
from lightning_prof.recording.threads import OtherThreads
from lightning_prof.store.run import Record
from lightning_prof.store.table import Table

_SLACK_NS = 1 << 40
_LONGEST_NAME = 1000


class Recorder:
    def __init__(self, clock: Clock, root_phase: str, faults: Faults, origin_ns: int | None = None) -> None:
        """Time counts from `origin_ns`, or else from the first event."""
        self.clock, self.faults, self.origin_ns = clock, faults, origin_ns
        self.events = new_events()
        self.marks = Marks()
        self.finished_steps: list[Table] = []
        self.observers: tuple[Observer, ...] = ()
        self.ledger = Ledger(Nesting(root_phase, faults))
        self.lock = threading.RLock()
        self.closed = False
        self.thread = threading.get_ident()
        self._pid = os.getpid()
        self._folding = False
        self._folded_at_ns = clock() if origin_ns is None else origin_ns
        self._edges = edges(self)
        # Outside a stage no thread is the training thread.
        self._users_edges = self._edges if origin_ns is None else edges_on_any_thread(self)
        self.other_threads = OtherThreads(self.now_ns)

        # The cache is as fast as a dict's __getitem__, and it also takes Lightning's keyword `action_name`.
        @functools.cache
        def span(action_name: str, phase: str | None = None) -> Span:
            if is_dynamo_compiling():  # it traces past the cache, and must find a no-op, as with Lightning's default
                return cast(Span, contextlib.nullcontext(action_name))
            return self._make_span(action_name, phase)

        self.span = span

    def leave_folding_to_steps(self) -> None:
        """For Lightning's actions, of which only so many fall between two steps."""
        self._edges = edges(self, folds=False)
        self.span.cache_clear()

    def kind(self, name: str, phase: str | None = None) -> int:
        with self.lock:
            return self.ledger.nesting.kind(str(name)[:_LONGEST_NAME], phase)

    def plain_span(self, name: str, phase: str | None = None) -> Span:
        """A span that no observer hears of."""
        # In a forked worker the lock may be held by a thread that no longer exists, and nothing is kept anyway.
        if os.getpid() != self._pid:
            return PlainSpan(self, name, phase, 0, self._edges)
        kind = self.kind(name, phase)
        users = self.ledger.nesting.kinds[kind].action.is_users
        return PlainSpan(self, name, phase, kind, self._users_edges if users else self._edges)

    def _make_span(self, action_name: str, phase: str | None = None) -> Span:
        if self.span.cache_info().currsize > 2 * MAX_KINDS:
            self.span.cache_clear()
        span = self.plain_span(action_name, phase)
        if self.observers and os.getpid() == self._pid:
            action = self.ledger.nesting.kinds[self.kind(action_name, phase)].action
            for observer in self.observers:
                if hooks := self.notify(observer, observer.watch, action):
                    span = ObservedSpan(span, observer, hooks)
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

    def fold(self, wait: bool = True) -> None:
        if self.closed or os.getpid() != self._pid:
            del self.events[:]
            self.marks.clear()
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
            taken = self.events[:]
            del self.events[: len(taken)]
            if not taken:
                return
            values = np.frombuffer(taken, np.int64)
            values -= since_ns
            events = np.empty(len(values), np.int16)
            np.right_shift(values, TIME_BITS, out=events, casting="unsafe")
            values &= (1 << TIME_BITS) - 1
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
                self.events.append(now + (2 * kind + 1 << TIME_BITS))
            self.events.append(now + self.plain_span("[Profiler]end").stop)  # a lone stop only moves the clock
            self.fold()
            self.closed = True
