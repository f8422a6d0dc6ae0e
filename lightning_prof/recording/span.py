"""The hot path: an action's start and stop each append one integer to an array.

The integer is the clock's reading plus the event's number in the high bits. One append cannot be torn by a signal, the
garbage collector or another thread. A real step runs with cold CPU caches, so the cost is the memory that a span
touches.
"""

from __future__ import annotations

import array
import functools
from collections.abc import Callable
from types import MethodType
from typing import Any, NamedTuple, TypeVar, cast

from lightning_prof.native import get_ident
from lightning_prof.recording.observer import Hooks, Observer
from lightning_prof.recording.threads import OtherThreads

Clock = Callable[[], int]
Fold = Callable[[], None]
FindSpan = Callable[[str, "str | None"], "Span"]
F = TypeVar("F", bound=Callable[..., Any])

# Separating an event's number from its time needs the last fold's time, which must be under 13 days (2**50 ns) ago.
TIME_BITS = 50
_FOLD_AFTER_NS = 1 << TIME_BITS - 2
_MAX_BUFFERED_EVENTS = 34_000  # events; only code without steps gets this far


def new_events() -> array.array[int]:
    # "L" takes an integer 60 ns faster than "Q", and has 64 bits except on Windows.
    return array.array("L" if array.array("L").itemsize == 8 else "Q")


class SpanHandlers(NamedTuple):
    """The functions that enter and leave a span. Many spans share them, so that they stay in the CPU cache."""

    enter: Callable[..., str]
    leave: Callable[..., None]


class Span:
    """A reusable context manager for one action."""

    __slots__ = ("find", "name", "phase", "start", "stop")

    def __init__(self, find: FindSpan, name: str, phase: str | None, kind: int) -> None:
        self.find = find
        self.name = name
        self.phase = phase
        self.start = (2 * kind) << TIME_BITS
        self.stop = (2 * kind + 1) << TIME_BITS

    def __enter__(self) -> str:
        raise NotImplementedError

    def __exit__(self, error_type: Any, error: Any, traceback: Any) -> None:
        raise NotImplementedError

    def __call__(self, function: F) -> F:
        @functools.wraps(function)
        def timed(*args: Any, **kwargs: Any) -> Any:
            with self.find(self.name, self.phase):  # not `self`: an observer may have been attached since
                return function(*args, **kwargs)

        return cast(F, timed)


class _SlotsAsMethods(type):
    """Makes spans work with ExitStack, which calls `type(span).__enter__(span)` and would get a slot.

    A `with` statement never uses these properties.
    """

    @property
    def __enter__(cls) -> Callable[[Span], str]:
        return lambda span: span.__enter__()

    @property
    def __exit__(cls) -> Callable[..., None]:
        return lambda span, *error: span.__exit__(*error)


class PlainSpan(Span, metaclass=_SlotsAsMethods):
    """A span without observers. Its `__enter__` and `__exit__` are pre-bound in slots, which saves 10% of its cost."""

    __slots__ = ("__enter__", "__exit__")

    def __init__(self, find: FindSpan, name: str, phase: str | None, kind: int, handlers: SpanHandlers) -> None:
        super().__init__(find, name, phase, kind)
        target = Span(find, name, phase, kind)  # binding to `self` would make a cycle, which leaks if gc is disabled
        self.__enter__ = MethodType(handlers.enter, target)  # type: ignore[method-assign]
        self.__exit__ = MethodType(handlers.leave, target)  # type: ignore[method-assign]


def any_thread_handlers(events: array.array[int], clock: Clock, fold: Fold, folded_at_ns: int) -> SpanHandlers:
    """Handlers for spans that count towards the stage's time on whichever thread they run, as compiling does.

    Outside a stage all spans use these, and nothing else would fold their events in time.
    """
    due_ns = folded_at_ns + _FOLD_AFTER_NS

    def fold_when_due(now_ns: int) -> None:
        nonlocal due_ns
        fold()
        due_ns = now_ns + _FOLD_AFTER_NS

    def enter(span: Span) -> str:
        if (now_ns := clock()) > due_ns:
            fold_when_due(now_ns)
        events.append(now_ns + span.start)
        return span.name

    def leave(span: Span, kind: Any, error: Any, traceback: Any) -> None:
        if (now_ns := clock()) > due_ns:
            fold_when_due(now_ns)
        events.append(now_ns + span.stop)
        if len(events) > _MAX_BUFFERED_EVENTS:
            fold()

    return SpanHandlers(enter, leave)


def gc_callback(events: array.array[int], clock: Clock, span: Span) -> Callable[..., object]:
    """An entry for `gc.callbacks` that is made of calls into C alone.

    In a Python function there, the handler of a signal that came during the collection would run, and what it raised
    would be dropped. The collector calls `getattr(handlers, "start", info)` and then the same with "stop".
    """

    def appending(event: int) -> property:
        return property(functools.partial(next, map(events.append, map(event.__add__, iter(clock, None)))))

    handlers = type("Edges", (), {"start": appending(span.start), "stop": appending(span.stop)})
    return functools.partial(getattr, handlers())


def unchecked_handlers(events: array.array[int], clock: Clock) -> SpanHandlers:
    """Handlers without a thread check, for actions that only the loop runs. It saves 0.5% of a trivial step.

    Most of a step's actions are of this kind.
    """

    def enter(span: Span) -> str:
        events.append(clock() + span.start)
        return span.name

    def leave(span: Span, kind: Any, error: Any, traceback: Any) -> None:
        events.append(clock() + span.stop)

    return SpanHandlers(enter, leave)


def training_thread_handlers(
    events: array.array[int], clock: Clock, thread: int, others: OtherThreads, fold: Fold
) -> SpanHandlers:
    """The default handlers for actions and ranges, which check that they run on the training thread.

    Even Lightning's own actions run on other threads, when a checkpoint is saved or a batch is moved there. Those are
    recorded in `others`, outside the stage's time breakdown.
    """

    def enter(span: Span) -> str:
        if get_ident() == thread:
            events.append(clock() + span.start)
        else:
            others.begin(span.name)
        return span.name

    def leave(span: Span, kind: Any, error: Any, traceback: Any) -> None:
        if get_ident() == thread:
            events.append(clock() + span.stop)
            if len(events) > _MAX_BUFFERED_EVENTS:
                fold()
        else:
            others.end(span.name)

    return SpanHandlers(enter, leave)


def _enter_nothing(span: Span) -> str:
    return span.name


def _leave_nothing(span: Span, kind: Any, error: Any, traceback: Any) -> None:
    pass


NO_OP_HANDLERS = SpanHandlers(_enter_nothing, _leave_nothing)


class ObservedSpan(Span):
    """Another span, with one observer's hooks inside it."""

    __slots__ = ("_after", "_any_thread", "_before", "_inner", "_observer", "_on_fault", "_thread", "_tokens")

    def __init__(
        self,
        inner: Span,
        observer: Observer,
        hooks: Hooks,
        thread: int,
        on_fault: Callable[[Observer, Exception], None],
    ) -> None:
        self.find = inner.find
        self.name = inner.name
        self.phase = inner.phase
        self._inner = inner
        self._observer = observer
        self._before, self._after = hooks
        self._thread = thread
        self._any_thread = inner.name in observer.other_threads
        self._on_fault = on_fault
        self._tokens: list[Any] = []

    def __enter__(self) -> str:
        self._inner.__enter__()
        try:
            if get_ident() == self._thread or self._any_thread:
                self._tokens.append(self._before())
        except Exception as error:
            self._on_fault(self._observer, error)
        return self.name

    def __exit__(self, error_type: Any, error: Any, traceback: Any) -> None:
        try:
            if self._tokens and (get_ident() == self._thread or self._any_thread):
                self._after(self._tokens.pop())
        except Exception as fault:
            self._on_fault(self._observer, fault)
        self._inner.__exit__(None, None, None)
